"""A training batch as the model takes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..structures import CaptionTargets, PaddedDetections
from . import detections as given
from .images import Input, Size, image_sizes, pad_images
from .requests import RequestEncoder
from .targets import padded_boxes


@dataclass
class StockInputs:
    """The dicts themselves, for Detectron2's own code. A class, so that they stay on the host."""

    inputs: Sequence[Input]


class PrecomputedBatch(NamedTuple):
    """What a feature cache or a layout gives in place of the images."""

    maps: Tensor | None  # (B, channels, h, w); None without pixels
    found: PaddedDetections
    simulated: Tensor | None = None  # (B, channels) layouts' whole-image features; 0 for photos


class TrainingBatch(NamedTuple):
    """A batch of training inputs as padded tensors."""

    images: Tensor | None  # (B, 3, H, W) not yet normalised; None with `precomputed`
    sizes: Tensor  # (B, 2) heights and widths
    boxes: Tensor  # (B, N, 4) `targets.boxes` in pixels, unrounded
    targets: CaptionTargets
    stock: StockInputs | None  # None on the fixed-shape path
    precomputed: PrecomputedBatch | None = None
    given: tuple[Tensor, PaddedDetections] | None = None  # which inputs bring boxes, and those


def make_batch(
    inputs: Sequence[Input],
    shape: Size,
    targets: CaptionTargets,
    *,
    fixed: bool,
    padded: bool,
    pin: bool,
) -> TrainingBatch:
    """`fixed` is for the fixed-shape detector path; `padded` gives the targets a fixed shape."""
    images, detected = None, None
    if "precomputed" in inputs[0]:
        maps, instances = zip(*(item["precomputed"] for item in inputs), strict=True)
        width = given.capacity(instances) if padded else None
        stacked = given.stack_maps(maps) if any(x is not None for x in maps) else None
        detected = PrecomputedBatch(
            stacked, given.from_instances(instances, width), _simulated(inputs)
        )
    else:
        images = pad_images(inputs, shape, "cpu", pin)[0]
    return TrainingBatch(
        images,
        torch.tensor(image_sizes(inputs)),
        padded_boxes(inputs, padded)[0],
        targets,
        None if fixed else StockInputs(inputs),
        detected,
    )


def _simulated(inputs: Sequence[Input]) -> Tensor | None:
    rows = [item.get("simulated_features", item["precomputed"].image_features) for item in inputs]
    blank = next((torch.zeros_like(row) for row in rows if row is not None), None)
    return None if blank is None else torch.stack([blank if x is None else x for x in rows])


def given_boxes(
    inputs: Sequence[Input], encoder: RequestEncoder, padded: bool
) -> tuple[Tensor, PaddedDetections] | None:
    """The inputs' own "detections", with the classes that a decoder reads for their labels."""
    brings = [item.get("detections") is not None for item in inputs]
    if not any(brings):
        return None
    instances = []
    for item, size in zip(inputs, image_sizes(inputs), strict=True):
        request = encoder.read(item) if item.get("detections") is not None else None
        found = given.no_detections(size) if request is None else request.given
        assert found is not None
        if request is not None:
            classes = len(encoder.substitutes.read_as)
            labels = torch.tensor([*range(classes), *request.read_as[classes:]])
            found.pred_classes = labels[found.pred_classes]
        instances.append(found)
    width = given.capacity(instances) if padded else None
    return torch.tensor(brings), given.from_instances(instances, width)
