"""Detection through Detectron2's own RPN and ROI heads: works with any of them."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.modeling.proposal_generator.rpn import RPN, StandardRPNHead
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn

from ....structures import Maps
from ...backbone.folding import Head
from ..base import evaluating


def detect(
    rpn: nn.Module, heads: nn.Module, images: ImageList, features: dict[str, Tensor]
) -> list[Instances]:
    """Each image's detections, whatever mode the modules are in."""
    with torch.no_grad(), evaluating(rpn, heads):
        proposals, _ = with_known_outputs(rpn, features)(images, features)
        return _roi_heads(heads, images, features, proposals)[0]


def train_step(
    rpn: nn.Module,
    heads: nn.Module,
    images: ImageList,
    features: dict[str, Tensor],
    truth: Sequence[Instances | None],
) -> tuple[dict[str, Tensor], list[Instances]]:
    """Detection losses over the images whose boxes are labelled, and detections for all.

    Args:
        rpn, heads: Detectron2's modules.
        images: the padded batch.
        features: its (B, channels, h, w) maps by name.
        truth: each image's boxes, or None where they were never labelled.
    """
    labelled = [i for i, instances in enumerate(truth) if instances is not None]
    if len(labelled) == len(truth):
        losses, proposals = _losses(rpn, heads, images, features, truth)
        limit = getattr(rpn, "post_nms_topk", {}).get(False)
        with torch.no_grad(), evaluating(heads):
            return losses, _roi_heads(heads, images, features, [p[:limit] for p in proposals])[0]

    # With no labelled image, one runs at weight zero: every rank must use every parameter.
    rows = labelled or [0]
    sizes = [images.image_sizes[i] for i in rows]
    targets = [truth[i] for i in labelled] or [no_objects(sizes[0], images.device)]
    subset = {name: feature[rows] for name, feature in features.items()}
    losses, _ = _losses(rpn, heads, ImageList(images.tensor[rows], sizes), subset, targets)
    losses = {name: loss * bool(labelled) for name, loss in losses.items()}
    return losses, detect(rpn, heads, images, features)


def _losses(
    rpn: nn.Module,
    heads: nn.Module,
    images: ImageList,
    features: dict[str, Tensor],
    truth: Sequence[Instances],
) -> tuple[dict[str, Tensor], list[Instances]]:
    proposals, rpn_losses = rpn(images, features, truth)
    _, box_losses = _roi_heads(heads, images, features, proposals, truth)
    return {**box_losses, **rpn_losses}, proposals


def _roi_heads(heads: nn.Module, images: ImageList, features: dict[str, Tensor], *args: Any) -> Any:
    """In half precision, Detectron2's RoIAlign rounds the boxes, and a CPU's softmax the scores."""
    features = {name: feature.float() for name, feature in features.items()}
    with torch.autocast("cpu", enabled=False):
        return heads(images, features, *args)


def no_objects(size: tuple[int, int], device: torch.device) -> Instances:
    """The ground truth of an empty image."""
    boxes, classes = Boxes(torch.zeros(0, 4)), torch.zeros(0, dtype=torch.long)
    return Instances(size, gt_boxes=boxes, gt_classes=classes).to(device)


_KINDS = "rpn logits", "rpn deltas"


def rpn_head(rpn: Any) -> Head | None:
    """The RPN's head as a part of the backbone's pass, so that in int8 the two are one network.

    None unless the head is known to read nothing but the maps.
    """
    if type(rpn) is not RPN or type(rpn.rpn_head) is not StandardRPNHead:
        return None

    def run(maps: Maps) -> Maps:
        outputs = rpn.rpn_head([maps[name] for name in rpn.in_features])
        return {
            f"{kind} {name}": x
            for kind, levels in zip(_KINDS, outputs, strict=True)
            for name, x in zip(rpn.in_features, levels, strict=True)
        }

    return Head(rpn.rpn_head, run)


def with_known_outputs(rpn: Any, maps: Maps) -> Any:
    """The RPN, or where its head's outputs are among the maps, a shallow copy that takes those."""
    if not any(name.startswith(_KINDS) for name in maps):
        return rpn
    outputs = [[maps[f"{kind} {name}"] for name in rpn.in_features] for kind in _KINDS]
    rpn = copy.copy(rpn)
    vars(rpn)["rpn_head"] = lambda _: outputs
    return rpn
