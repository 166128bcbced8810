"""Batched box arithmetic. Detectron2's `Boxes` reads from the device, and holds one image."""

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor

from .backend import fused

# Two boxes show the same object above this IoU.
SAME_OBJECT = 0.5


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick along the second axis: (B, N, ...) by (B, M) gives (B, M, ...)."""
    rest = values.shape[2:]
    return values.gather(1, index.reshape(*index.shape, *[1] * len(rest)).expand(-1, -1, *rest))


def extents(sizes: Tensor) -> Tensor:
    """(B, 1, 4) width, height, width, height, from (B, 2) heights and widths."""
    return sizes.flip(1).repeat(1, 2)[:, None].float()


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip (B, N, 4) boxes to images of (B, 2) heights and widths."""
    return torch.minimum(boxes.clamp(min=0), extents(sizes))


def nonempty(boxes: Tensor, min_size: float = 0.0) -> Tensor:
    """Whether both sides of each (..., 4) box exceed `min_size`."""
    return (boxes[..., 2:] - boxes[..., :2] > min_size).all(-1)


def area(boxes: Tensor) -> Tensor:
    """The area of each (..., 4) box."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


@fused(lambda deltas, boxes, scores, sizes, transform: type(transform) is Box2BoxTransform)
def decode_boxes(
    deltas: Tensor, boxes: Tensor, scores: Tensor, sizes: Tensor, transform: Box2BoxTransform
) -> tuple[Tensor, Tensor]:
    """Move (B, N, 4) boxes by (B, N, 4 * C) deltas, and clip them to images of these sizes.

    Returns:
        (B, N * C, 4) boxes, and (B, N) whether all of a row's boxes and (B, N, S) scores are
        finite before the clipping.
    """
    moved = transform.apply_deltas(deltas.flatten(0, 1), boxes.flatten(0, 1)).view(deltas.shape)
    finite = moved.isfinite().all(-1) & scores.isfinite().all(-1)
    return clip(moved.view(len(moved), -1, 4), sizes), finite


@fused(lambda a, b: len(a) == len(b) and a.dtype == b.dtype == torch.float32)
def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """(B, N, M) overlaps of (B, N, 4) and (B, M, 4) boxes; zero for empty ones."""
    a, b = a[:, :, None], b[:, None]
    sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    sides = sides.clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return torch.where(shared > 0, shared / (area(a) + area(b) - shared), 0)
