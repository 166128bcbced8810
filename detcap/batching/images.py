"""From images of any size to a padded batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Input = dict[str, Any]
Size = tuple[int, int]


def round_up(value: int, step: int) -> int:
    """The next multiple of `step`."""
    return -(-value // step) * step


@dataclass(frozen=True)
class Padding:
    """The rule by which images are padded, which bounds the number of shapes.

    A side up to `base` is padded to whole steps below it, a longer one to a multiple of `step`.
    With `base` the usual shorter side, that side needs no padding.
    """

    base: int = 32
    step: int = 32

    def shape(self, size: Size) -> Size:
        """The padded height and width of one image."""
        height, width = (
            round_up(side, self.step)
            if side > self.base
            else self.base - (self.base - side) // self.step * self.step
            for side in size
        )
        return height, width

    def batch_shape(self, inputs: Sequence[Input]) -> Size:
        heights, widths = zip(*image_sizes(inputs), strict=True)
        return self.shape((max(heights), max(widths)))

    def group(self, inputs: Sequence[Input]) -> dict[Size, list[int]]:
        """Indices of the inputs by padded shape, so that no image's padding depends on another."""
        groups: dict[Size, list[int]] = {}
        for index, size in enumerate(image_sizes(inputs)):
            groups.setdefault(self.shape(size), []).append(index)
        return groups


def image_sizes(inputs: Sequence[Input]) -> list[Size]:
    """Each input's height and width after resizing."""
    return [
        x["precomputed"].instances.image_size
        if "precomputed" in x
        else tuple(x["image"].shape[-2:])
        for x in inputs
    ]


def original_size(item: Input) -> Size:
    """An input's height and width before resizing."""
    height, width = image_sizes([item])[0]
    return item.get("height", height), item.get("width", width)


def pad_images(
    inputs: Sequence[Input], shape: Size, device: torch.device | str, pin: bool = False
) -> tuple[Tensor, Tensor]:
    """Stack the inputs' images, with zeros below and to the right.

    Args:
        inputs: dicts with an "image".
        shape: the padded height and width.
        device: of the results.
        pin: use pinned memory, for a faster copy to a GPU.

    Returns:
        (B, 3, H, W) pixels, not yet normalised, and (B, 2) heights and widths.
    """
    images = [x["image"] for x in inputs]
    dtype = torch.uint8 if all(x.dtype == torch.uint8 for x in images) else torch.float32
    size = len(images), len(images[0]), *shape
    batch = torch.zeros(size, dtype=dtype, device=device, pin_memory=pin)
    for row, image in zip(batch, images, strict=True):
        row[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch, torch.tensor(image_sizes(inputs), device=device)


def normalise(images: Tensor, sizes: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Normalise, leaving zeros in the padding as Detectron2 does.

    Args:
        images: (B, 3, H, W).
        sizes: (B, 2) heights and widths without the padding.
        mean, std: (3, 1, 1).
    """
    rows = torch.arange(images.shape[2], device=images.device) < sizes[:, :1]
    columns = torch.arange(images.shape[3], device=images.device) < sizes[:, 1:]
    return torch.where(rows[:, None, :, None] & columns[:, None, None], (images - mean) / std, 0)
