"""Train and evaluate config.py with Detectron2's own loop: train.py [key=value ...]"""

import os
import sys

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, instantiate
from detectron2.engine import SimpleTrainer, default_writers, hooks
from detectron2.evaluation import inference_on_dataset, print_csv_format
from detectron2.utils.logger import setup_logger


def main(overrides: list[str]) -> None:
    cfg = LazyConfig.load(os.path.join(os.path.dirname(__file__), "config.py"))
    cfg = LazyConfig.apply_overrides(cfg, overrides)
    setup_logger(cfg.run.output_dir)

    model = instantiate(cfg.model).to("cuda" if torch.cuda.is_available() else "cpu")
    checkpointer = DetectionCheckpointer(model, cfg.run.output_dir)
    checkpointer.load(cfg.run.weights)
    groups = [
        {"params": model.detector.parameters(), "lr": cfg.run.detector_lr},
        {"params": model.caption_heads.parameters(), "lr": cfg.run.head_lr},
    ]
    optimizer = torch.optim.Adam(groups)

    trainer = SimpleTrainer(model, instantiate(cfg.train_loader), optimizer)
    trainer.register_hooks(
        [
            hooks.PeriodicCheckpointer(checkpointer, 5000),
            hooks.PeriodicWriter(default_writers(cfg.run.output_dir, cfg.run.max_iter)),
        ]
    )
    trainer.train(0, cfg.run.max_iter)
    loader = instantiate(cfg.test_loader)
    print_csv_format(inference_on_dataset(model, loader, instantiate(cfg.evaluator)))


if __name__ == "__main__":
    main(sys.argv[1:])
