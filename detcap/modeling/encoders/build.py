"""Choosing the encoder for MODEL.CAPTION.FEATURES."""

from detectron2.config import CfgNode

from .base import KEY, Encoder
from .dinov2 import Dinov2
from .hub_model import HubModel
from .siglip import SiglipImages

_BY_TYPE = {"dinov2": Dinov2, "siglip": SiglipImages}


def build_encoder(cfg: CfgNode) -> Encoder | None:
    """The encoder of the folder's `model_type`, or None if the config names none."""
    if not (reference := cfg.MODEL.CAPTION.FEATURES):
        return None
    if not cfg.MODEL.CAPTION.FREEZE_DETECTOR:
        raise ValueError(f"{KEY} needs MODEL.CAPTION.FREEZE_DETECTOR True")
    stored = HubModel(reference, KEY)
    if (kind := stored.config.get("model_type")) not in _BY_TYPE:
        raise ValueError(f"{KEY}: {stored.folder} must hold a SigLIP or a DINOv2, not a {kind}")
    return _BY_TYPE[kind](reference, cfg.INPUT.FORMAT)
