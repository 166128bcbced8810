"""Faster R-CNN inference with fixed shapes: top-k and masks where Detectron2 filters.

It runs Detectron2's own modules and settings, and gives the same detections.
"""

from typing import Any

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling import FastRCNNOutputLayers, StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.proposal_generator import RPN
from torch import Tensor
from torch.nn import functional as F

from ....layers.boxes import decode_boxes, nms_mask, nonempty, take
from ....layers.masks import front
from ....layers.roi_align import multilevel_roi_align
from ....structures import PaddedDetections
from .stock import with_known_outputs


def unsupported(rpn: Any, heads: Any) -> str | None:
    """Why this detector needs the stock path, if it does."""
    # Exact types, since a subclass may override any of the steps re-expressed here.
    if type(rpn) is not RPN or type(heads) is not StandardROIHeads:
        return f"{type(rpn).__name__} with {type(heads).__name__} is not RPN with StandardROIHeads"
    if type(rpn.anchor_generator) is not DefaultAnchorGenerator:
        return "the anchors are not DefaultAnchorGenerator's"
    predictor = heads.box_predictor
    if type(predictor) is not FastRCNNOutputLayers or getattr(predictor, "use_sigmoid_ce", False):
        return "the box predictor is not a softmax FastRCNNOutputLayers"
    if heads.mask_on or heads.keypoint_on:
        return "the detector predicts masks or keypoints"
    if any(type(pooler) is not ROIAlign for pooler in heads.box_pooler.level_poolers):
        return "the box pooler is not ROIAlign"
    if predictor.test_topk_per_image <= 0:
        return "TEST.DETECTIONS_PER_IMAGE sets no limit"
    return None


def detect(
    rpn: RPN, heads: StandardROIHeads, features: dict[str, Tensor], sizes: Tensor, capacity: int
) -> tuple[PaddedDetections, Tensor]:
    """Run the RPN and the ROI heads.

    Args:
        rpn, heads: Detectron2's modules.
        features: (B, channels, h, w) maps by name.
        sizes: (B, 2) heights and widths without the padding.
        capacity: how many boxes may enter the final NMS.

    Returns:
        The detections, and (B,) where `capacity` may have dropped one that the stock path keeps.
    """
    proposals, valid = propose(rpn, features, sizes)
    logits, deltas = box_outputs(heads, features, proposals)
    return select_detections(heads.box_predictor, logits, deltas, proposals, valid, sizes, capacity)


def propose(rpn: RPN, features: dict[str, Tensor], sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The RPN's (B, N, 4) proposals and their (B, N) mask."""
    rpn, maps = with_known_outputs(rpn, features), [features[name] for name in rpn.in_features]
    return select_proposals(rpn, grid_anchors(rpn, maps), *rpn_outputs(rpn, maps), sizes)


def grid_anchors(rpn: RPN, maps: list[Tensor]) -> list[Tensor]:
    """Per level, (anchors, 4) boxes. Detectron2's `main` builds them on the host."""
    generator, levels = rpn.anchor_generator, []
    finest = maps[generator.strides.index(min(generator.strides))]
    ys, xs = (torch.arange(n, device=finest.device) + generator.offset for n in finest.shape[2:])
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy") * 2, -1)
    for x, stride, cell in zip(maps, generator.strides, generator.cell_anchors, strict=True):
        anchors = torch.add(cell, centres[: x.shape[2], : x.shape[3], None], alpha=stride)
        levels.append(anchors.reshape(-1, 4))
    return levels


def rpn_outputs(rpn: RPN, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Per level, (B, anchors) logits and (B, anchors, 4) deltas."""
    logits, deltas = rpn.rpn_head(maps)
    return (
        [x.permute(0, 2, 3, 1).flatten(1) for x in logits],
        [x.permute(0, 2, 3, 1).reshape(len(x), -1, 4) for x in deltas],
    )


def select_proposals(
    rpn: RPN, anchors: list[Tensor], logits: list[Tensor], deltas: list[Tensor], sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """The RPN's top-k and NMS.

    Args:
        rpn: gives the settings.
        anchors: per level, (A, 4).
        logits, deltas: per level, (B, A) and (B, A, 4).
        sizes: (B, 2) heights and widths without the padding.

    Returns:
        (B, N, 4) proposals, best first and zero at padding, and their (B, N) mask.
    """
    # An export serves images of any size, so any of its levels may be too short.
    width, any_size = rpn.pre_nms_topk[rpn.training], torch.compiler.is_exporting()
    width = width if any_size else min(width, max(map(len, anchors)))
    levels, start = [], 0
    for level in logits:
        if any_size or level.shape[1] < width:  # padding is not finite, so it is dropped below
            scores, index = F.pad(level, (0, width), value=-torch.inf).topk(width)
            index = index.clamp(max=level.shape[1] - 1)
        else:
            scores, index = level.topk(width)
        levels.append((scores, index + start))
        start += level.shape[1]
    scores, index = (torch.cat(x, 1) for x in zip(*levels, strict=True))
    best = take(torch.cat(deltas, 1), index), torch.cat(anchors)[index], scores[..., None]
    boxes, valid = decode_boxes(*best, sizes, rpn.box2box_transform)
    valid = valid & nonempty(boxes, max(rpn.min_box_size, 0))

    by_level = valid.view(-1, width)
    no_labels = torch.zeros_like(by_level, dtype=torch.long)
    keep = nms_mask(boxes.view(-1, width, 4), no_labels, by_level, rpn.nms_thresh).view_as(valid)
    count = min(rpn.post_nms_topk[rpn.training], keep.shape[1])
    index = scores.masked_fill(~keep, -torch.inf).topk(count).indices
    valid = keep.gather(1, index)
    return take(boxes, index).masked_fill(~valid[..., None], 0), valid


def box_outputs(
    heads: StandardROIHeads, features: dict[str, Tensor], proposals: Tensor
) -> tuple[Tensor, Tensor]:
    """The box head's (B, N, classes + 1) logits and (B, N, 4 or 4 * classes) deltas.

    Args:
        heads: Detectron2's module.
        features: (B, channels, h, w) maps by name.
        proposals: (B, N, 4).
    """
    maps = [features[name] for name in heads.box_in_features]
    pooled = multilevel_roi_align(heads.box_pooler, maps, proposals)
    logits, deltas = heads.box_predictor(heads.box_head(pooled))
    return logits.unflatten(0, proposals.shape[:2]), deltas.unflatten(0, proposals.shape[:2])


def select_detections(
    predictor: FastRCNNOutputLayers,
    logits: Tensor,
    deltas: Tensor,
    proposals: Tensor,
    valid: Tensor,
    sizes: Tensor,
    capacity: int,
) -> tuple[PaddedDetections, Tensor]:
    """The score threshold and the final NMS. The results are those of `detect`.

    Args:
        predictor: gives the settings.
        logits, deltas: from `box_outputs`.
        proposals, valid: from `select_proposals`.
        sizes, capacity: as in `detect`.
    """
    probs = logits.softmax(-1, dtype=torch.float32)
    boxes, finite = decode_boxes(deltas, proposals, probs, sizes, predictor.box2box_transform)
    valid = valid & finite
    probs = probs[..., :-1]
    classes = probs.shape[-1]
    passed = ((probs > predictor.test_score_thresh) & valid[..., None]).flatten(1)

    count = min(capacity, passed.shape[1])
    scores, index = probs.flatten(1).masked_fill(~passed, -1).topk(count)
    labels = index % classes
    class_agnostic = deltas.shape[-1] == 4
    boxes = take(boxes, index // classes if class_agnostic else index)
    keep = nms_mask(boxes, labels, passed.gather(1, index), predictor.test_nms_thresh)

    limit = predictor.test_topk_per_image
    # Boxes left out score lower than all the rest, so they matter only while there is room.
    overflow = (passed.sum(1) > count) & (keep.sum(1) < limit)
    order = front(keep)[:, :limit]
    return PaddedDetections(*(take(x, order) for x in (boxes, scores, labels, keep))), overflow
