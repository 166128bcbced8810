"""Train and evaluate with `GRUHead` registered: train.py CONFIG [KEY VALUE ...]"""

import importlib
import sys

import torch
from detectron2.config import get_cfg
from detectron2.engine import default_setup
from detectron2.utils.logger import setup_logger

from detcap import CaptionTrainer, add_detcap_config, merge_file


def main(config_file: str, *overrides: str) -> None:
    importlib.import_module("gru_head")
    cfg = get_cfg()
    add_detcap_config(cfg)
    merge_file(cfg, config_file)
    cfg.MODEL.CAPTION.HEADS = ["GRUHead"]
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.merge_from_list(overrides)
    default_setup(cfg, None)
    setup_logger(cfg.OUTPUT_DIR, name="detcap")

    trainer = CaptionTrainer(cfg, resume=True)
    trainer.resume_or_load(resume=True)
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
