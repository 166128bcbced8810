"""A checkpoint's weights and config as one small file for inference.

Format 1 is a safetensors file of the model's state dict. Its metadata entry "detcap" is JSON with
"version", the "config" as YAML, and the "origin" of the detector's weights.
"""

import json
import os
from collections.abc import Sequence

import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from safetensors.torch import save

from ..config import add_detcap_config, overridden
from ..text.language import STATE_KEY
from ..utils.files import StrPath, write_whole
from ..utils.stored import EXPORT_VERSION, read_stored, weights_file
from .origin import origin_of


def stored_config(weights: str) -> CfgNode:
    """The config that a checkpoint or an exported model was trained with, set to load it."""
    weights = weights_file(weights)
    if not os.path.exists(weights) and "://" not in weights:
        raise FileNotFoundError(f"the weights {weights} do not exist")
    stored = read_stored(weights)
    if STATE_KEY not in stored.get("model", {}):
        raise ValueError(f"{weights} has no caption head; train one on it with `detcap fit`")
    if not stored.get("detcap", {}).get("config"):
        raise ValueError(
            f"{weights} holds no config; save it with `CaptionCheckpointer(model, cfg=cfg)`, or "
            "build its model yourself and load it into that"
        )
    cfg = get_cfg()
    add_detcap_config(cfg)
    cfg.set_new_allowed(True)  # Detectron2's releases, and other projects, have keys of their own
    try:
        cfg.merge_from_other_cfg(CfgNode.load_cfg(stored["detcap"]["config"]))
    except yaml.YAMLError as error:
        raise ValueError(f"the config in {weights} is not plain YAML: {error}") from None
    cfg.MODEL.WEIGHTS = weights
    return cfg


def export(weights: str, target: StrPath, half: bool = True, overrides: Sequence[str] = ()) -> None:
    """Write a checkpoint as an export.

    Args:
        half: store its matrices in fp16.
        overrides: `KEY VALUE ...` for the stored config, such as a search chosen on val.
    """
    if not os.fspath(target).endswith(".safetensors"):
        raise ValueError(f"{os.fspath(target)} must end in .safetensors; or pass another --format")
    cfg = overridden(stored_config(weights), overrides)
    origin = origin_of(cfg, weights)
    # What only training needs would tell strangers of the author's folders.
    cfg.MODEL.WEIGHTS = cfg.OUTPUT_DIR = cfg.DATASETS.ROOT = cfg.TEST.LEXICON = ""
    cfg.MODEL.CAPTION.FEATURE_CACHE = cfg.MODEL.CAPTION.LEXICON = ""
    cfg.DATASETS.DECLARE, cfg.DATASETS.DETECTION_FILES_TEST, cfg.TEST.ROWS = [], (), []
    cfg.DATASETS.DETECTION_FILES_TRAIN, cfg.TEST.DOCUMENT_FREQUENCIES = (), ""
    cfg.MODEL.CAPTION.SELF_CRITICAL.HEADS, cfg.DATASETS.TRAIN_LAYOUTS = [], ()
    cfg.SOLVER.LAYOUTS_PER_BATCH, cfg.MODEL.CAPTION.CALIBRATION = 0, ""
    origin = origin if "://" in origin else os.path.basename(origin)
    about = {"version": EXPORT_VERSION, "config": cfg.dump(), "origin": origin}

    def small(tensor: torch.Tensor) -> torch.Tensor:
        # Vectors stay as they are: they weigh little, and a norm's variance can leave fp16's range.
        fits = tensor.is_floating_point() and tensor.ndim > 1 and tensor.half().isfinite().all()
        return (tensor.half() if half and fits else tensor.clone()).contiguous()

    tensors = {key: small(value) for key, value in read_stored(weights)["model"].items()}
    with write_whole(target) as file:
        file.write(save(tensors, {"detcap": json.dumps(about)}))
