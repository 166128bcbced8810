"""Which of the listed things a photo shows, and how they join the model's own detections."""

import math
from typing import NamedTuple

import torch
from detectron2.structures import Boxes, pairwise_ioa
from torch import Tensor
from torchvision.ops import box_area, box_iou, nms

THRESHOLD = 0.5
MAX_THINGS = 10
# Intersections over union: two boxes of one place, and one detector's of one object.
SAME_PLACE, _SAME_OBJECT = 0.5, 0.7
_INSIDE = 0.8


class Weights(NamedTuple):
    """What tools/fit_objects.py fits."""

    terms: list[float]  # one for each of `box_terms`
    repeat: float  # how far a thing's further boxes may fall short of its best, in log-odds


WITH_CLASSIFIER = Weights(terms=[6.6, -0.64, 1.57, 0.71, -0.34, 0.4, 0.3], repeat=2.93)
ALONE = Weights(terms=[4.88, -0.54, 2.52, 0.78, -1.42], repeat=3.61)


class Evidence(NamedTuple):
    """What the two models make of N boxes. Columns are the model's classes, then the things."""

    classes: int
    boxes: Tensor  # (N, 4) as fractions of the photo
    scores: Tensor  # (N, columns) the detector's
    fits: Tensor | None = None  # (1 + N, columns) the classifier's logits: the photo's, each box's


class Thing(NamedTuple):
    """One box of a listed thing."""

    name: int
    box: int
    logit: float

    @property
    def score(self) -> float:
        return float(torch.tensor(self.logit).sigmoid())


def find_things(seen: Evidence, threshold: float, weights: Weights | None = None) -> list[Thing]:
    """The listed things that reach the threshold, best first. None lies inside another."""
    weights = weights or (ALONE if seen.fits is None else WITH_CLASSIFIER)
    names, terms = box_terms(seen)
    logits = terms @ torch.tensor(weights.terms)
    best = torch.where(names[:, None] == names, logits, -torch.inf).amax(1)
    likely = (logits.sigmoid() >= threshold) & (logits >= best - weights.repeat)
    rows = (likely & (box_area(seen.boxes) > 0)).nonzero()[:, 0]
    rows = rows[nms(seen.boxes[rows], logits[rows], SAME_PLACE)]
    nested = _holds(seen.boxes[rows], seen.boxes[rows])
    rows = rows[~(nested | nested.T).triu(1).any(0)][:MAX_THINGS]
    return [Thing(int(names[i]), i, float(logits[i])) for i in rows.tolist()]


def box_terms(seen: Evidence) -> tuple[Tensor, Tensor]:
    """Each box's likeliest thing, and (N, terms) the evidence for it."""
    count, logs = seen.classes, _log(seen.scores)
    votes = _votes(seen) if seen.fits is None else _votes(seen) + seen.fits[0]
    rows, columns = torch.arange(len(logs)), count + votes[:, count:].argmax(1)
    terms = [
        torch.tensor(1.0),
        torch.tensor(math.log(logs.shape[1] - count)),  # the best of many names fits by chance
        logs[rows, columns],
        _log(box_area(seen.boxes)),  # the surest box is often a part
        logs[:, :count].max(),  # a class may account for the photo
    ]
    if seen.fits is not None:
        of_photo, of_boxes = seen.fits[0], seen.fits[1:]
        terms += [of_photo[columns], of_boxes[rows, columns] - of_boxes[:, :count].amax(1)]
    return columns - count, torch.stack(torch.broadcast_tensors(*terms), 1)


def displaced(seen: Evidence, things: list[Thing], boxes: Tensor, classes: Tensor) -> Tensor:
    """(D,) which of the model's own detections are a thing or its part, under a worse name.

    A detection stays if the models see another object there, which its class fits better than the
    things do: a rider on a camel, but not the camel as a horse.

    Args:
        seen, things: what the two models saw, and the things that were found in that.
        boxes: (D, 4) the detections, as fractions of the photo.
        classes: (D,) their classes.
    """
    theirs, votes = seen.boxes[[x.box for x in things]], _votes(seen)
    covered = (box_iou(theirs, boxes) > SAME_PLACE) | _holds(theirs, boxes)
    there = (box_iou(boxes, seen.boxes) > SAME_PLACE) * seen.scores[:, classes].T
    score, best = there.max(1)
    is_apart = (score > 0) & (box_iou(theirs, seen.boxes[best]) < _SAME_OBJECT)
    is_better = votes[best, classes] > votes[best][:, [seen.classes + x.name for x in things]].T
    return (covered & ~(is_apart & is_better)).any(0)


def _votes(seen: Evidence) -> Tensor:
    """(N, columns) how well each name suits each box, by both models alike."""
    return _log(seen.scores) + (0 if seen.fits is None else seen.fits[1:])


def _holds(outer: Tensor, inner: Tensor) -> Tensor:
    """(outer, inner) whether the one box lies mostly inside the other."""
    return pairwise_ioa(Boxes(outer), Boxes(inner)) > _INSIDE


def _log(x: Tensor) -> Tensor:
    return x.clamp(min=torch.finfo(x.dtype).eps).log()
