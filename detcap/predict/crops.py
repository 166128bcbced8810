"""Captioning a part of a photo: from the photo's pixels to a crop's, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from detectron2.structures import Instances

from ..batching.requests import check_pixels, checked_box, entries_of
from ..structures import Box, Caption, Guide
from .result import Result

MAX_BOXES = 256


def read_boxes(value: Any) -> list[Box]:
    """The option `box`, which is one box or several, as a list."""
    if value is None:
        return []
    try:
        boxes = np.array(getattr(value, "tolist", lambda: value)(), float, ndmin=2)
    except (TypeError, ValueError):
        boxes = np.empty(0)
    if boxes.ndim != 2 or boxes.shape[1] != 4 or not len(boxes):
        raise ValueError(f"box {value!r} must be four numbers, (x0, y0, x1, y1), or a list of such")
    if len(boxes) > MAX_BOXES:
        raise ValueError(f"there are {len(boxes):,} boxes to caption; give {MAX_BOXES} at most")
    for box in boxes:
        if not (np.isfinite(box).all() and (box[:2] < box[2:]).all()):
            raise ValueError(f"box {box.tolist()} is empty; give (x0, y0, x1, y1) in pixels")
    return [(x0, y0, x1, y1) for x0, y0, x1, y1 in boxes.tolist()]


@dataclass(frozen=True)
class Crop:
    """The whole pixels that a box touches."""

    sides: tuple[int, int, int, int]
    photo_size: tuple[int, int]
    """Height and width."""

    @classmethod
    def of(cls, box: Box, photo_size: tuple[int, int]) -> "Crop":
        """The part of the box that is in the photo, which must be half of it or more."""
        check_pixels([box], photo_size)
        x0, y0, x1, y1 = checked_box(box, photo_size)
        return cls((math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)), photo_size)

    def in_its_pixels(self, detections: Any, requests: dict[str, list[Guide]]) -> dict[str, Any]:
        """An input's "detections", "guides" and "required" for the crop, given the photo's."""
        moved = {key: list(map(self._guide, guides)) for key, guides in requests.items()}
        return {"detections": None if detections is None else self._given(detections), **moved}

    def _given(self, entries: Any) -> list[Any]:
        """Those of a photo's given "detections" that lie in the crop, in its pixels."""
        if isinstance(entries, Instances):
            entries = entries_of(entries, self.photo_size)
        entries = [entries] if isinstance(entries, dict) else list(entries)
        if not all(isinstance(x, dict) and "box" in x for x in entries):
            return entries  # the model says what is wrong with them
        boxes = [checked_box(x["box"], self.photo_size) for x in entries]
        check_pixels(boxes, self.photo_size)
        pairs = zip(entries, map(self._inside, boxes), strict=True)
        return [entry | {"box": box} for entry, box in pairs if box]

    def _guide(self, guide: Guide) -> Guide:
        """A guide with its box, if it has one, in the crop's pixels."""
        if guide.box is None:
            return guide
        if box := self._inside(checked_box(guide.box, self.photo_size)):
            return replace(guide, box=box)
        raise ValueError(
            f"the guide's box {list(guide.box)} lies outside the region {list(self.sides)}; "
            "caption that region in a call of its own"
        )

    def _inside(self, box: Box) -> Box | None:
        """A box of the photo, clipped and in the crop's pixels; None if most of it is outside."""
        left, top, right, bottom = self.sides
        x0, y0, x1, y1 = np.clip(box, (left, top) * 2, (right, bottom) * 2).tolist()
        if (x1 - x0) * (y1 - y0) < 0.5 * (box[2] - box[0]) * (box[3] - box[1]):
            return None
        return x0 - left, y0 - top, x1 - left, y1 - top

    def add_to(self, whole: Result, part: Result) -> None:
        """Add the crop's result to that of its photo."""
        whole.captions += map(self._in_photo, part.captions)
        found = [replace(x, box=self._moved(x.box)) for x in part.detections]
        whole.detections = list(dict.fromkeys([*whole.detections, *found]))
        whole.keywords = list(dict.fromkeys([*whole.keywords, *part.keywords]))

    def _in_photo(self, caption: Caption) -> Caption:
        groundings = [
            replace(x, box=self._moved(x.box), boxes=tuple(map(self._moved, x.boxes)))
            for x in caption.groundings
        ]
        words = [
            replace(x, attention=tuple((self._moved(box), y) for box, y in x.attention))
            for x in caption.words
        ]
        return replace(caption, groundings=groundings, words=words, region=self.sides)

    def _moved(self, box: Sequence[float]) -> Box:
        left, top = self.sides[:2]
        return box[0] + left, box[1] + top, box[2] + left, box[3] + top
