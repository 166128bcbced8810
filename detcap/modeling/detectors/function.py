"""Any callable that returns boxes, labels and scores, as a detector."""

import logging
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from detectron2.structures import Instances
from PIL import Image

from ...batching.detections import make_instances
from ...batching.images import Input, Size, image_sizes
from ...runtime.int8.engine import int8_backbone
from ...structures import Maps
from ...text.lexicon import build_lexicon
from .base import Detector

logger = logging.getLogger(__name__)

DetectorFunction = Callable[[Image.Image], Any]
"""From an RGB photo to its boxes (corners, in pixels), labels and scores: a tuple, or a dict with
those keys. A label is a class's name, or its index among the model's classes."""

_KEYS = "boxes", "labels", "scores"


def call_detector(function: DetectorFunction, photo: Image.Image) -> list[dict[str, Any]]:
    """What a `DetectorFunction` finds, as an input's "detections"."""
    # It runs as its author wrote it, whatever the precision of the heads.
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        int8_backbone(None),
    ):
        output = function(photo)
    try:
        columns = [output[key] for key in _KEYS] if isinstance(output, Mapping) else output
        boxes, labels, scores = ([_plain(x) for x in _plain(column)] for column in columns)
        rows = [
            ((float(x0), float(y0), float(x1), float(y1)), label, float(score))
            for (x0, y0, x1, y1), label, score in zip(boxes, labels, scores, strict=True)
        ]
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"the detector returned {reprlib.repr(output)}; it must return N boxes as (x0, y0, x1, "
            "y1), N labels and N scores, as a tuple or as a dict with these names"
        ) from None
    found = []
    for box, label, score in rows:
        if not (box[0] <= box[2] and box[1] <= box[3] and 0 <= score <= 1):
            raise ValueError(
                f"the detector returned the box {box} with score {score}; boxes are (x0, y0, x1, "
                "y1), scores run from 0 to 1, and labels come before scores"
            )
        label = int(label) if isinstance(label, float) and label.is_integer() else label
        if box[0] < box[2] and box[1] < box[3]:
            found.append({"box": box, "label": label, "score": score})
    return found


def _plain(value: Any) -> Any:
    value = getattr(value, "tensor", value)  # Detectron2's `Boxes`
    return value.tolist() if hasattr(value, "tolist") else value


class FunctionDetector(Detector):
    """A `DetectorFunction` as a `Detector`, which has no maps and nothing in the state dict.

    Args:
        function: it is handed the resized photo.
        class_names: the model's. Boxes with another name are left out.
        input_format: the order of the channels in the inputs' images.
    """

    def __init__(
        self, function: DetectorFunction, class_names: Sequence[str], input_format: str = "BGR"
    ) -> None:
        super().__init__()
        self._function = [function]  # in a list, so that it is no child module
        self._lexicon, self._count = build_lexicon(class_names, ""), len(class_names)
        self._labels: dict[Any, int] = {name: i for i, name in enumerate(class_names)}
        self._reversed = input_format == "BGR"
        self._device = torch.device("cpu")

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        instances = []
        for item, size in zip(inputs, image_sizes(inputs), strict=True):
            found = []
            if item.get("detections") is None:
                pixels = item["image"].flip(0) if self._reversed else item["image"]
                photo = Image.fromarray(pixels.permute(1, 2, 0).byte().cpu().numpy())
                found = call_detector(self._function[0], photo)
            if found and min(size) > 2 and all(max(x["box"]) < 1.1 for x in found):
                raise ValueError("the detector's boxes look normalised to 0..1; give pixels")
            labels = torch.tensor([self._label(x["label"]) for x in found]).long()
            boxes = torch.tensor([x["box"] for x in found]).view(-1, 4)
            own = make_instances(size, boxes, torch.tensor([x["score"] for x in found]), labels)
            own.pred_boxes.clip(size)
            instances.append(own[labels >= 0].to(self._device))
        return {}, instances

    def refresh(self, device: torch.device) -> bool:
        self._device = device
        return False

    def _label(self, label: Any) -> int:
        if isinstance(label, int) and 0 <= label < self._count:
            return label
        if not isinstance(label, str):
            raise ValueError(
                f"the detector returned the label {label!r}, and the model has {self._count} "
                "classes; return their names"
            )
        if label not in self._labels:
            mention = self._lexicon.lookup(label)
            self._labels[label] = -1 if mention is None else mention.category
            if mention is None:
                logger.warning("Leaving out the detector's %r, which is no class here", label)
        return self._labels[label]
