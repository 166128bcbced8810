"""Which of the listed things a photo shows, and how they join the model's own detections.

The classifier says what the photo is of, and the open-vocabulary detector says where that is.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou, nms

THRESHOLD = 0.5
# A thing scores 0.5 where its logit is this high, and this far above every name of a class.
MIN_FIT, MARGIN = -7.0, 2.0
# It scores 0.5 too where the detector alone is this sure, and prefers it to all other names.
SURE_BOX = 0.4
MAX_THINGS = 10
_SAME = 0.5


class Evidence(NamedTuple):
    """What the two models make of one photo. T listed things, C classes, N boxes."""

    fits: Tensor  # (T,) the classifier's logit of the whole photo
    class_fits: Tensor  # (C,)
    boxes: Tensor  # (N, 4) as fractions of the photo
    scores: Tensor  # (N, T) the detector's
    class_scores: Tensor  # (N, C)


class Thing(NamedTuple):
    """One box of a listed thing."""

    index: int
    box: int
    score: float
    is_subject: bool = False


def find_things(seen: Evidence, threshold: float) -> list[Thing]:
    """The photo's subject, if it is a listed thing, and then others that are clearly there."""
    found = _subject(seen, threshold)
    best, which = seen.scores.max(1)
    scores = best / (best + SURE_BOX) * (best > seen.class_scores.amax(1))
    taken = seen.boxes[[thing.box for thing in found]]
    scores = scores * ~(box_iou(seen.boxes, taken) > _SAME).any(1)
    rows = [i for i in nms(seen.boxes, scores, 0.3).tolist() if scores[i] >= max(threshold, 1e-6)]
    found += [Thing(int(which[i]), i, float(scores[i])) for i in rows]
    return found[:MAX_THINGS]


def displaced(seen: Evidence, things: list[Thing], boxes: Tensor, classes: Tensor) -> Tensor:
    """(D,) which of the model's own detections are one of the things, under a worse name."""
    return (box_iou(boxes, seen.boxes[[thing.box for thing in things]]) > _SAME).any(1)


def _subject(seen: Evidence, threshold: float) -> list[Thing]:
    fit, index = seen.fits.max(0)
    score = float(torch.minimum(fit - MIN_FIT, fit - seen.class_fits.max() - MARGIN).sigmoid())
    if score < threshold:
        return []
    box = (seen.scores[:, index] * box_area(seen.boxes) ** 0.5).argmax()
    return [Thing(int(index), int(box), score, True)]
