"""Faster R-CNN's losses with fixed shapes. Given the same sample, they equal Detectron2's."""

from typing import Any, NamedTuple

import torch
from detectron2.modeling import FastRCNNOutputLayers, StandardROIHeads
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN
from torch import Tensor, nn
from torch.nn import functional as F

from ....layers.boxes import extents, take
from ....layers.masks import masked_mean
from ....layers.matching import match_boxes, sample
from ....structures import PaddedDetections
from . import fixed

# The NMS kernel keeps a bit for each pair of candidates.
MAX_CANDIDATES = 8192


class TrueBoxes(NamedTuple):
    """A batch's ground truth, padded."""

    boxes: Tensor  # (B, N, 4) in pixels
    labels: Tensor  # (B, N) -1 at padding, which comes last
    labelled: Tensor  # (B,) False where boxes were never labelled


def unsupported(rpn: Any, heads: Any, min_score: float, frozen: bool) -> str | None:
    """Why training on this detector needs the stock path, if it does."""
    if reason := fixed.unsupported(rpn, heads):
        return reason
    if capacity(rpn, heads, min_score) > MAX_CANDIDATES:
        return "MODEL.CAPTION.REGIONS.SCORE_THRESH lets too many boxes into the final NMS"
    if frozen:
        return None
    if {rpn.box_reg_loss_type, heads.box_predictor.box_reg_loss_type} != {"smooth_l1"}:
        return "a box regression loss is not smooth_l1"
    if getattr(heads.box_predictor, "use_fed_loss", False):
        return "the box predictor uses the federated loss"
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in heads.modules()):
        return "padding would enter the box head's batch statistics"
    return None


def capacity(rpn: RPN, heads: StandardROIHeads, min_score: float) -> int:
    """The most boxes that can score `min_score`, as a proposal's probabilities sum to one.

    Heads see no others, so with this many candidates training never needs the stock path.
    """
    threshold = max(min_score, heads.box_predictor.test_score_thresh, 1e-6)
    return rpn.post_nms_topk[False] * min(int(1 / threshold), heads.num_classes)


def train_step(
    rpn: RPN,
    heads: StandardROIHeads,
    features: dict[str, Tensor],
    sizes: Tensor,
    truth: TrueBoxes | None,
    min_score: float,
) -> tuple[dict[str, Tensor], PaddedDetections]:
    """The detector's losses, and its detections for the heads to train on.

    Args:
        rpn, heads, features, sizes: as in `fixed.detect`.
        truth: None for no losses.
        min_score: no detection that scores this much is left out.
    """
    candidates = capacity(rpn, heads, min_score)
    if truth is None:
        return {}, fixed.detect(rpn, heads, features, sizes, candidates)[0]
    maps = [features[name] for name in rpn.in_features]
    anchors = fixed.grid_anchors(rpn, maps)
    logits, deltas = fixed.rpn_outputs(rpn, maps)
    losses = _rpn_losses(
        rpn, torch.cat(anchors), torch.cat(logits, 1), torch.cat(deltas, 1), sizes, truth
    )
    with torch.no_grad():
        proposals, valid = fixed.select_proposals(rpn, anchors, logits, deltas, sizes)
    losses = _box_losses(heads, features, proposals, valid, truth) | losses

    with torch.no_grad():
        proposals, valid = (x[:, : rpn.post_nms_topk[False]] for x in (proposals, valid))
        outputs = fixed.box_outputs(heads, features, proposals)
        found, _ = fixed.select_detections(
            heads.box_predictor, *outputs, proposals, valid, sizes, candidates
        )
    return losses, found


def _rpn_losses(
    rpn: RPN, anchors: Tensor, logits: Tensor, deltas: Tensor, sizes: Tensor, truth: TrueBoxes
) -> dict[str, Tensor]:
    anchors = anchors.expand(len(sizes), -1, -1)
    usable = truth.labelled[:, None]
    if (margin := rpn.anchor_boundary_thresh) >= 0:
        inside = (anchors[..., :2] >= -margin) & (
            anchors[..., 2:] < extents(sizes)[..., 2:] + margin
        )
        usable = usable & inside.all(-1)
    index, drawn, positive, match = _match_and_sample(
        rpn, rpn.anchor_matcher, anchors, usable, truth
    )
    objectness = F.binary_cross_entropy_with_logits(
        logits.gather(1, index).float(), positive.float(), reduction="none"
    )
    regression = _regression_loss(
        rpn, take(deltas, index), take(anchors, index), take(truth.boxes, match), positive
    )
    total = rpn.batch_size_per_image * truth.labelled.sum().clamp(min=1)
    sums = {"loss_rpn_cls": objectness.masked_fill(~drawn, 0).sum(), "loss_rpn_loc": regression}
    return {name: loss / total * rpn.loss_weight.get(name, 1.0) for name, loss in sums.items()}


def _box_losses(
    heads: StandardROIHeads,
    features: dict[str, Tensor],
    proposals: Tensor,
    valid: Tensor,
    truth: TrueBoxes,
) -> dict[str, Tensor]:
    if heads.proposal_append_gt:
        proposals = torch.cat([proposals, truth.boxes], 1)
        valid = torch.cat([valid, truth.labels >= 0], 1)
    index, drawn, positive, match = _match_and_sample(
        heads, heads.proposal_matcher, proposals, valid & truth.labelled[:, None], truth
    )
    proposals = take(proposals, index).masked_fill(~drawn[..., None], 0)
    labels = truth.labels.gather(1, match).masked_fill(~positive, heads.num_classes)
    logits, deltas = fixed.box_outputs(heads, features, proposals)

    deltas = deltas.unflatten(-1, (-1, 4))  # one box, or one per class
    own = labels.clamp(max=deltas.shape[2] - 1)[..., None, None].expand(-1, -1, 1, 4)
    predictor = heads.box_predictor
    regression = _regression_loss(
        predictor, deltas.gather(2, own)[:, :, 0], proposals, take(truth.boxes, match), positive
    )
    log_probs = logits.float().log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    losses = {
        "loss_cls": masked_mean(-log_probs, drawn),
        "loss_box_reg": regression / drawn.sum().clamp(min=1),
    }
    return {name: loss * predictor.loss_weight.get(name, 1.0) for name, loss in losses.items()}


def _match_and_sample(
    stage: RPN | StandardROIHeads, matcher: Matcher, boxes: Tensor, usable: Tensor, truth: TrueBoxes
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(B, S) sampled indices, their mask, which are positive, and each one's true box."""
    overlap, match, closest = match_boxes(boxes, truth.boxes, truth.labels >= 0)
    kind = torch.full_like(match, matcher.labels[0], dtype=torch.int8)
    for low, label in zip(matcher.thresholds[1:-1], matcher.labels[1:], strict=True):
        kind = kind.masked_fill(overlap >= low, label)
    if matcher.allow_low_quality_matches:
        kind = kind.masked_fill(closest, 1)
    positive, negative = (kind == 1) & usable, (kind == 0) & usable
    index, drawn = sample(positive, negative, stage.batch_size_per_image, stage.positive_fraction)
    return index, drawn, positive.gather(1, index) & drawn, match.gather(1, index)


def _regression_loss(
    stage: RPN | FastRCNNOutputLayers,
    deltas: Tensor,
    boxes: Tensor,
    targets: Tensor,
    positive: Tensor,
) -> Tensor:
    """Summed over the positives. Detectron2's `get_deltas` checks its input on the host."""
    sides, target_sides = (x[..., 2:] - x[..., :2] for x in (boxes, targets))
    shift = (targets[..., :2] + 0.5 * target_sides - (boxes[..., :2] + 0.5 * sides)) / sides
    plain = torch.cat([shift, (target_sides / sides).log()], -1).unbind(-1)
    weights = stage.box2box_transform.weights
    wanted = torch.stack([w * x for w, x in zip(weights, plain, strict=True)], -1)
    deltas, wanted = (x.float().masked_fill(~positive[..., None], 0) for x in (deltas, wanted))
    return F.smooth_l1_loss(deltas, wanted, reduction="sum", beta=stage.smooth_l1_beta)
