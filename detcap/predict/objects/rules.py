"""Which of the listed things a photo shows, and how they join the model's own detections.

The classifier says what the photo is of, and the open-vocabulary detector says where that is.
The best of many names fits well by chance, so a longer list needs more evidence.
"""

import math
from typing import NamedTuple

import torch
from detectron2.structures import Boxes, pairwise_ioa
from torch import Tensor
from torchvision.ops import box_area, box_iou, nms

THRESHOLD = 0.5
MAX_THINGS = 10
# A list this short is of things that the user wants named even where they are not the subject.
SHORT_LIST = 20
# The classifier's logits below which a thing is not the subject, and not in the photo at all.
_SUBJECT_FIT, _PRESENT_FIT = -6.0, -10.0
# A box of this score and share of the photo speaks neither for nor against a subject.
_USUAL_SCORE, _USUAL_AREA = 0.2, 0.3
# The detector's score at which it sees something.
_SEEN = 0.1
# Intersections over union: two detectors' boxes of one place, and one detector's of one object.
_SAME_PLACE, _SAME_OBJECT = 0.5, 0.7
_INSIDE = 0.8


class Evidence(NamedTuple):
    """What the two models make of one photo. T listed things, C classes, N boxes."""

    boxes: Tensor  # (N, 4) as fractions of the photo
    scores: Tensor  # (N, T) the detector's
    class_scores: Tensor  # (N, C)
    fits: Tensor | None = None  # (T,) the classifier's logits of the whole photo, if there is one
    class_fit: float = -math.inf  # the highest among the classes


class Thing(NamedTuple):
    """One box of a listed thing."""

    name: int
    box: int
    score: float
    is_subject: bool = False


def find_things(seen: Evidence, threshold: float) -> list[Thing]:
    """The photo's subject, if it is a listed thing, and then others that are clearly there."""
    subject = _subject_by_detector(seen) if seen.fits is None else _subject(seen, seen.fits)
    found = _all_boxes_of(seen, subject) if subject.score >= threshold else []
    best, names = seen.scores.max(1)
    scores = _odds(best / (0.1 * (1 + math.log(seen.scores.shape[1]))))
    likely = (scores >= threshold) & (best > seen.class_scores.amax(1)) & (box_area(seen.boxes) > 0)
    if seen.fits is not None:
        likely &= seen.fits[names] > _PRESENT_FIT
    likely &= ~_within(seen.boxes, seen.boxes[[thing.box for thing in found]])
    found += [Thing(int(names[i]), i, float(scores[i])) for i in _distinct(seen, scores, likely)]
    return found[:MAX_THINGS]


def displaced(seen: Evidence, things: list[Thing], boxes: Tensor, classes: Tensor) -> Tensor:
    """(D,) which of the model's own detections are one of the things, under a worse name.

    A detection stays if the open-vocabulary detector sees its class there as another object: a
    rider on a camel, but not the camel as a horse.

    Args:
        seen, things: what the two models saw, and the things that were found in that.
        boxes: (D, 4) the detections, as fractions of the photo.
        classes: (D,) their classes.
    """
    theirs = seen.boxes[[thing.box for thing in things]]
    apart = (box_iou(seen.boxes, theirs) < _SAME_OBJECT).all(1)
    there = (box_iou(boxes, seen.boxes) > _SAME_PLACE) * seen.class_scores[:, classes].T
    score, best = there.max(1)
    covered = (box_iou(boxes, theirs) > _SAME_PLACE).any(1)
    covered |= _within(boxes, theirs[[thing.is_subject for thing in things]])
    return covered & ~((score >= _SEEN) & apart[best])


def _subject(seen: Evidence, fits: Tensor) -> Thing:
    """The likeliest subject. Size counts, since the surest box is often a part."""
    chance = math.log(seen.scores.shape[1])
    weights, boxes = (seen.scores * box_area(seen.boxes)[:, None].sqrt()).max(0)
    logits = fits + 0.5 * (weights / (_USUAL_SCORE * _USUAL_AREA**0.5)).log()
    name = int(logits.argmax())
    margin = logits[name] - max(seen.class_fit + 0.3 * chance, _SUBJECT_FIT)
    return Thing(name, int(boxes[name]), float(margin.sigmoid()), True)


def _subject_by_detector(seen: Evidence) -> Thing:
    """Without a classifier, the subject must outweigh the classes that the detector sees."""
    sizes, count = box_area(seen.boxes) ** 0.25, seen.scores.shape[1]
    weights, rivals = seen.scores * sizes[:, None], seen.class_scores.amax(1) * sizes
    box, name = divmod(int(weights.argmax()), count)
    same = box_iou(seen.boxes, seen.boxes[box, None])[:, 0] > _SAME_OBJECT
    # A short list names what matters, even beside a person. A long one fits her clothes too.
    elsewhere = (rivals * ~same).max() * min(0.04 * count**0.5, 1.5)
    # Where no class fits the photo, a faint box is the best account of it.
    least = (2 * rivals.max()).clamp(_SEEN / 2, _SEEN)
    bar = torch.stack([(rivals * same).max(), elsewhere, least]).max()
    return Thing(name, box, float(_odds(weights[box, name] / bar)), True)


def _all_boxes_of(seen: Evidence, subject: Thing) -> list[Thing]:
    """The subject, and other boxes of the same thing elsewhere in the photo."""
    scores, box = seen.scores[:, subject.name], seen.boxes[subject.box, None]
    likely = scores >= max(_SEEN, 0.6 * float(scores[subject.box]))
    likely &= ~_within(seen.boxes, box) & (box_iou(seen.boxes, box)[:, 0] < 0.3)
    likely &= box_area(seen.boxes) > 0.2 * box_area(box)
    likely &= pairwise_ioa(Boxes(seen.boxes), Boxes(box))[:, 0] < _INSIDE
    return [subject, *(subject._replace(box=i) for i in _distinct(seen, scores, likely))]


def _distinct(seen: Evidence, scores: Tensor, likely: Tensor) -> list[int]:
    rows = likely.nonzero()[:, 0]
    return rows[nms(seen.boxes[rows], scores[rows], 0.3)].tolist()


def _within(boxes: Tensor, others: Tensor) -> Tensor:
    """Which boxes lie mostly inside one of the others."""
    return (pairwise_ioa(Boxes(others), Boxes(boxes)) > _INSIDE).any(0)


def _odds(ratio: Tensor) -> Tensor:
    """A score from the ratio of some evidence to the least that is needed; 0.5 at a ratio of 1."""
    return torch.sigmoid(2 * ratio.log())
