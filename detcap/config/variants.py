"""Telling from a config whether one of Detectron2's variants can carry caption heads."""

import logging
from operator import attrgetter

import torch
from detectron2 import modeling
from detectron2.config import CfgNode
from detectron2.modeling.proposal_generator import RPN_HEAD_REGISTRY
from detectron2.utils.registry import Registry

logger = logging.getLogger(__name__)

WITH_ROI_HEADS = "CaptionRCNN", "GeneralizedRCNN", "PanopticFPN"
_PARTS = {
    "BACKBONE.NAME": modeling.BACKBONE_REGISTRY,
    "PROPOSAL_GENERATOR.NAME": modeling.PROPOSAL_GENERATOR_REGISTRY,
    "RPN.HEAD_NAME": RPN_HEAD_REGISTRY,
    "ANCHOR_GENERATOR.NAME": modeling.ANCHOR_GENERATOR_REGISTRY,
    "ROI_HEADS.NAME": modeling.ROI_HEADS_REGISTRY,
    "ROI_BOX_HEAD.NAME": modeling.ROI_BOX_HEAD_REGISTRY,
}
_EXTRAS: dict[str, tuple[str, Registry]] = {
    "MASK_ON": ("ROI_MASK_HEAD.NAME", modeling.ROI_MASK_HEAD_REGISTRY),
    "KEYPOINT_ON": ("ROI_KEYPOINT_HEAD.NAME", modeling.ROI_KEYPOINT_HEAD_REGISTRY),
}


def check_variant(cfg: CfgNode) -> None:
    """Refuse a detector that gives no upright boxes with classes, or whose code is not here."""
    model, kind = cfg.MODEL, cfg.MODEL.META_ARCHITECTURE
    kind = model.CAPTION.DETECTOR if kind == "CaptionedDetector" else kind
    if kind in ("ProposalNetwork", "SemanticSegmentor", "PanopticDeepLab"):
        raise ValueError(
            f"{kind} gives no boxes with classes; use a detector, such as Faster R-CNN"
        )
    if kind == "PanopticFPN" or (kind == "GeneralizedRCNN" and model.MASK_ON):
        raise ValueError(
            f'{kind} with masks cannot be wrapped; set MODEL.META_ARCHITECTURE to "CaptionRCNN", '
            "which loads its boxes and masks"
        )
    if kind not in (*WITH_ROI_HEADS, "RetinaNet"):
        return
    parts = {key: _PARTS[key] for key in ("BACKBONE.NAME", "ANCHOR_GENERATOR.NAME")}
    if kind in WITH_ROI_HEADS:
        if model.PROPOSAL_GENERATOR.NAME == "PrecomputedProposals":
            raise ValueError(
                "Fast R-CNN's PrecomputedProposals are not read; set MODEL.PROPOSAL_GENERATOR.NAME "
                "to an RPN"
            )
        parts = _PARTS | dict(part for switch, part in _EXTRAS.items() if model[switch])
    for key, registry in parts.items():
        name = attrgetter(key)(model)
        if name in ("RRPN", "RROIHeads", "RotatedAnchorGenerator"):
            raise ValueError(f"MODEL.{key} is {name}, and rotated boxes are not supported")
        if name and name not in registry:
            raise ValueError(
                f"MODEL.{key} is {name}, which is not part of Detectron2 itself; run detcap from "
                "Python after importing its project, or pass its boxes as --detections"
            )
    on_cpu = model.DEVICE == "cpu" or not torch.cuda.is_available()
    if on_cpu and any(model.RESNETS.DEFORM_ON_PER_STAGE) and model.RESNETS.DEFORM_MODULATED:
        raise ValueError("MODEL.RESNETS.DEFORM_MODULATED needs a GPU in Detectron2")


def drop_unknown_heads(cfg: CfgNode) -> None:
    """Leave out another project's mask or keypoint head, such as PointRend's. Boxes stay."""
    for switch, (key, registry) in _EXTRAS.items():
        if cfg.MODEL[switch] and (name := attrgetter(key)(cfg.MODEL)) not in registry:
            logger.warning("%s is not part of Detectron2 itself, so only the boxes are used", name)
            cfg.MODEL[switch] = False
