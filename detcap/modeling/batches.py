"""A training batch as the model takes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from detectron2.structures import Instances
from torch import Tensor

from ..structures import CaptionTargets
from .images import Input, Size, image_sizes, pad_images
from .targets import TargetEncoder, padded_boxes


@dataclass
class StockInputs:
    """What Detectron2's own RPN and ROI heads need besides."""

    sizes: list[Size]
    instances: list[Instances | None]


class TrainingBatch(NamedTuple):
    images: Tensor  # (B, 3, H, W) not yet normalised
    sizes: Tensor  # (B, 2) heights and widths
    boxes: Tensor  # (B, N, 4) `targets.boxes` in pixels, unrounded
    targets: CaptionTargets
    stock: StockInputs | None  # None on the fixed-shape path


def make_batch(
    inputs: Sequence[Input], shape: Size, encode: TargetEncoder, fixed: bool, pin: bool
) -> TrainingBatch:
    stock = StockInputs(image_sizes(inputs), [item.get("instances") for item in inputs])
    return TrainingBatch(
        *pad_images(inputs, shape, "cpu", pin),
        padded_boxes(inputs, fixed)[0],
        encode(inputs, fixed),
        None if fixed else stock,
    )
