"""From images of any size to a padded batch, and from there to feature maps."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone, ResNet
from torch import Tensor

Input = dict[str, Any]
Size = tuple[int, int]


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True)
class Padding:
    """Pads each side to `base` plus or minus whole steps, which bounds the number of shapes."""

    base: int = 32
    step: int = 32

    def shape(self, size: Size) -> Size:
        height, width = (self.base + round_up(side - self.base, self.step) for side in size)
        return height, width

    def group(self, inputs: Sequence[Input]) -> dict[Size, list[int]]:
        """Indices of the inputs by padded shape, so that no image's padding depends on another."""
        groups: dict[Size, list[int]] = {}
        for index, size in enumerate(image_sizes(inputs)):
            groups.setdefault(self.shape(size), []).append(index)
        return groups


def image_sizes(inputs: Sequence[Input]) -> list[Size]:
    return [(x["image"].shape[-2], x["image"].shape[-1]) for x in inputs]


def original_size(item: Input) -> Size:
    height, width = item["image"].shape[-2:]
    return item.get("height", height), item.get("width", width)


def pad_images(inputs: Sequence[Input], shape: Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """(B, 3, H, W) pixels, not yet normalised, and (B, 2) heights and widths."""
    images = [x["image"] for x in inputs]
    dtype = torch.uint8 if all(x.dtype == torch.uint8 for x in images) else torch.float32
    batch = torch.zeros(len(images), len(images[0]), *shape, dtype=dtype, device=device)
    for row, image in zip(batch, images, strict=True):
        row[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch, torch.tensor(image_sizes(inputs), device=device)


def normalise(images: Tensor, sizes: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Normalise, leaving zeros in the padding as Detectron2 does."""
    rows = torch.arange(images.shape[2], device=images.device) < sizes[:, :1]
    columns = torch.arange(images.shape[3], device=images.device) < sizes[:, 1:]
    return torch.where(rows[:, None, :, None] & columns[:, None, None], (images - mean) / std, 0)


def trunk_of(backbone: Backbone) -> Backbone:
    """The network under an FPN, or else the backbone itself."""
    return getattr(backbone, "bottom_up", backbone)


def feature_shapes(backbone: Backbone) -> dict[str, ShapeSpec]:
    return {**trunk_of(backbone).output_shape(), **backbone.output_shape()}


def feature_maps(backbone: Backbone, images: Tensor) -> dict[str, Tensor]:
    """The backbone's outputs and those of the network under its FPN, from one pass."""
    trunk = trunk_of(backbone)
    if isinstance(trunk, ResNet):
        images = images.contiguous(memory_format=torch.channels_last)
    maps = trunk(images)
    if trunk is backbone:
        return maps
    # An FPN hides its inputs. A shallow copy can be handed them, and unlike a forward hook it
    # leaves nothing on the module for another thread to trip over.
    pyramid = copy.copy(backbone)
    pyramid.__dict__["bottom_up"] = lambda _: maps
    return {**maps, **pyramid(images)}
