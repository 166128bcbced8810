"""Train and evaluate model.py with Detectron2's `DefaultTrainer`: train.py [KEY VALUE ...]"""

import importlib
import sys
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_train_loader
from detectron2.engine import DefaultTrainer, default_setup
from detectron2.evaluation import COCOEvaluator, DatasetEvaluators

from detcap import CaptionEvaluator, register_coco_captions  # captions

CONFIG = """
MODEL: {META_ARCHITECTURE: GridDetector}
DATASETS: {TRAIN: [shapes_train], TEST: [shapes_val]}
DATALOADER: {NUM_WORKERS: 0}
INPUT: {MIN_SIZE_TRAIN: [96], MIN_SIZE_TEST: 96, RANDOM_FLIP: none}  # a flip swaps left and right
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.005
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 20
  MAX_ITER: 900
SEED: 1
OUTPUT_DIR: output/own_model
"""


class Trainer(DefaultTrainer):
    """Detectron2's trainer, with AdamW."""

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), cfg.SOLVER.BASE_LR)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        # Detectron2 0.6 cannot gather the records itself under NumPy 2.
        records = DatasetCatalog.get(cfg.DATASETS.TRAIN[0])
        return build_detection_train_loader(cfg, dataset=records, mapper=DatasetMapper(cfg, True))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, name: str) -> DatasetEvaluators:
        evaluators = [COCOEvaluator(name, output_dir=cfg.OUTPUT_DIR)]
        evaluators += [CaptionEvaluator(metrics=["CIDEr"], dataset_name=name)]  # captions
        return DatasetEvaluators(evaluators)


def main(overrides: list[str]) -> None:
    importlib.import_module("model")
    cfg = get_cfg()
    cfg.merge_from_other_cfg(CfgNode.load_cfg(CONFIG))
    cfg.DATA, cfg.MODEL.DEVICE = "datasets/toy", "cuda" if torch.cuda.is_available() else "cpu"
    cfg.merge_from_list(overrides)
    default_setup(cfg, None)
    for part in "train", "val":
        files = f"captions_{part}.json", "images", f"instances_{part}.json"
        register_coco_captions(f"shapes_{part}", *(f"{cfg.DATA}/{x}" for x in files))  # captions

    trainer = Trainer(cfg)
    trainer.resume_or_load()
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1:])
