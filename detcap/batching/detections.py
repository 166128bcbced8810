"""Detections that do not come from the detector, and conversion to and from `Instances`."""

from collections.abc import Sequence

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ..structures import PaddedDetections
from .images import Input, image_sizes, round_up


def stack_maps(maps: Sequence[Tensor | None]) -> Tensor:
    """(C, h, w) maps as a batch. Edges are repeated, which is how RoIAlign reads past them.

    An image without pixels gets zeros.
    """
    real = [x for x in maps if x is not None]
    height, width = (max(x.shape[axis] for x in real) for axis in (1, 2))
    batch = real[0].new_empty(len(maps), height, width, len(real[0]))
    for row, feature in zip(batch, maps, strict=True):
        if feature is None:
            row.zero_()
            continue
        _, h, w = feature.shape
        row[:h, :w] = feature.permute(1, 2, 0)
        row[:h, w:] = row[:h, w - 1 : w]
        row[h:] = row[h - 1 : h]
    return batch.permute(0, 3, 1, 2)


def from_instances(instances: Sequence[Instances], rounded: bool = False) -> PaddedDetections:
    """Detectron2's predictions as padded tensors. A `rounded` width makes few graphs."""
    width = round_up(max(1, *map(len, instances)), 128 if rounded else 1)

    def stack(rows: list[Tensor]) -> Tensor:
        return _widen(pad_sequence(rows, batch_first=True), width)

    return PaddedDetections(
        stack([x.pred_boxes.tensor.float() for x in instances]),
        stack([x.scores.float() for x in instances]),
        stack([x.pred_classes for x in instances]),
        stack([torch.ones_like(x.scores, dtype=torch.bool) for x in instances]),
    )


def to_instances(detections: PaddedDetections, sizes: Sequence[tuple[int, int]]) -> list[Instances]:
    """The reverse of `from_instances`, for images of the given heights and widths."""
    boxes, scores, labels, mask = detections
    return [
        make_instances(size, boxes[i, :count], scores[i, :count], labels[i, :count])
        for i, (size, count) in enumerate(zip(sizes, mask.sum(1).tolist(), strict=False))
    ]


def make_instances(
    size: tuple[int, int], boxes: Tensor, scores: Tensor, labels: Tensor
) -> Instances:
    """One image's detections under Detectron2's field names.

    Args:
        size: the image's height and width.
        boxes: (N, 4) in its pixels.
        scores, labels: (N,).
    """
    return Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=labels)


def no_detections(size: tuple[int, int]) -> Instances:
    """The detections of an image in which nothing is found."""
    return make_instances(size, torch.zeros(0, 4), torch.zeros(0), torch.zeros(0).long())


def as_detected(found: Instances | None, item: Input) -> Instances:
    """A copy of the boxes, scores and classes, in pixels of the input's resized image.

    True boxes count as detections with score 1, and None stands for the input's own.
    """
    size, name = image_sizes([item])[0], item.get("file_name", "an input")
    found = item.get("instances") if found is None else found
    fields = found.get_fields() if isinstance(found, Instances) else {}
    if {"pred_boxes", "scores", "pred_classes"} <= set(fields):
        boxes, labels = fields["pred_boxes"].tensor, fields["pred_classes"]
        scores = fields["scores"]
    elif {"gt_boxes", "gt_classes"} <= set(fields) and "proposal_boxes" not in fields:
        boxes, labels = fields["gt_boxes"].tensor, fields["gt_classes"]
        scores = torch.ones_like(boxes[:, 0])
    else:
        raise ValueError(
            f"the instances of {name} must be `Instances` with pred_boxes, scores and "
            "pred_classes, or the true gt_boxes and gt_classes; proposals will not do, but "
            "`detcap.detect_proposals` turns them into detections"
        )
    assert found is not None
    scale = [new / old for new, old in zip(size[::-1], found.image_size[::-1], strict=True)]
    boxes = boxes.detach().float() * boxes.new_tensor(scale * 2, dtype=torch.float32)
    return make_instances(size, boxes, scores.detach().float(), labels.long())


def checked_detections(
    instances: Sequence[Instances] | None, inputs: Sequence[Input], classes: int
) -> list[Instances]:
    """`as_detected` for a batch.

    Args:
        instances: a user's, for each input; or None for the true ones.
        inputs: Detectron2's dicts.
        classes: how many there are.
    """
    given = [None] * len(inputs) if instances is None else instances
    if len(given) != len(inputs):
        raise ValueError(f"got instances for {len(given)} images, but {len(inputs)} inputs")
    found = [as_detected(x, item) for x, item in zip(given, inputs, strict=True)]
    labels = torch.cat([x.pred_classes for x in found])
    if ((labels < 0) | (labels >= classes)).any():
        raise ValueError(f"pred_classes must index the language's {classes} class names")
    return found


def widen(found: PaddedDetections, width: int) -> PaddedDetections:
    """Pad the detections to at least `width` for each image."""
    return PaddedDetections(*(_widen(x, width) for x in found))


def choose(
    use_first: Tensor, first: PaddedDetections, second: PaddedDetections
) -> PaddedDetections:
    """Each image's detections from `first` where the (B,) mask is True, else from `second`."""
    width = max(first.mask.shape[1], second.mask.shape[1])
    pairs = zip(widen(first, width), widen(second, width), strict=True)
    rows = (torch.where(use_first.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs)
    return PaddedDetections(*rows)


def ground_truth(boxes: Tensor, labels: Tensor) -> PaddedDetections:
    """Padded true boxes as detections with score 1."""
    return PaddedDetections(boxes, torch.ones_like(boxes[..., 0]), labels.clamp(min=0), labels >= 0)


def top_up(
    detections: PaddedDetections, truth: PaddedDetections, chance: Tensor, min_score: float
) -> PaddedDetections:
    """Add the true boxes to some images' detections, for a detector that finds little as yet.

    Args:
        detections: (B, D) the detector's.
        truth: (B, N) from `ground_truth`.
        chance: () with which an image gets its true boxes.
        min_score: the least score that those are given.
    """
    chosen = torch.rand_like(truth.scores[:, :1]) < chance
    # Scores are drawn, so that a head cannot tell these boxes from detections.
    scores = min_score + (1 - min_score) * torch.rand_like(truth.scores)
    truth = truth._replace(scores=scores, mask=truth.mask & chosen)
    return PaddedDetections(*(torch.cat(pair, 1) for pair in zip(detections, truth, strict=True)))


def _widen(values: Tensor, width: int) -> Tensor:
    spare = width - values.shape[1]
    return F.pad(values, (0, 0) * (values.ndim - 2) + (0, spare)) if spare > 0 else values
