"""Train and evaluate with `GRUDecoder` and `BlobDetector`: train.py CONFIG [KEY VALUE ...]"""

import importlib
import sys

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.engine import default_setup
from detectron2.utils.logger import setup_logger

from detcap import CaptionTrainer, add_detcap_config, merge_file

PARTS = """
MODEL:
  META_ARCHITECTURE: CaptionedDetector
  CAPTION:
    HEADS: [NBT, CGO]
    DETECTOR: BlobDetector
    FREEZE_DETECTOR: True
    REGIONS: {IN_FEATURE: colours}
    DECODER: {NAME: GRUDecoder}
"""


def main(config_file: str, *overrides: str) -> None:
    for module in "gru_decoder", "blob_detector":
        importlib.import_module(module)
    cfg = get_cfg()
    add_detcap_config(cfg)
    merge_file(cfg, config_file)
    cfg.merge_from_other_cfg(CfgNode.load_cfg(PARTS))
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    cfg.merge_from_list(overrides)
    default_setup(cfg, None)
    setup_logger(cfg.OUTPUT_DIR, name="detcap")

    trainer = CaptionTrainer(cfg, resume=True)
    trainer.resume_or_load(resume=True)
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
