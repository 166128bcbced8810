"""Matching anchors or proposals to ground truth, and drawing a balanced sample of them."""

import torch
from torch import Tensor

from .backend import has_triton
from .boxes import pairwise_iou
from .masks import front

Matches = tuple[Tensor, Tensor, Tensor]


@torch.library.custom_op("detcap::match_boxes", mutates_args=())
def match_boxes(boxes: Tensor, truth: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Match each box to the true box that it overlaps most.

    Args:
        boxes: (B, A, 4) anchors or proposals.
        truth: (B, N, 4) true boxes.
        valid: (B, N) bool; the valid true boxes come first.

    Returns:
        Three (B, A) tensors: the highest IoU, or 0 without true boxes; the index of the first true
        box with that IoU; and whether the box is the closest one to some true box.
    """
    if has_triton(boxes.device):
        from .boxes_triton import match_boxes_triton

        return match_boxes_triton(boxes, truth, valid)
    # On a CPU the padding is cheap to cut off.
    counts = valid.sum(1).clamp(min=1).tolist() if boxes.is_cpu else [valid.shape[1]] * len(valid)
    images = [
        match_boxes_reference(boxes[i, None], truth[i, None, :count], valid[i, None, :count])
        for i, count in enumerate(counts)
    ]
    overlap, index, closest = (torch.cat(parts) for parts in zip(*images, strict=True))
    return overlap, index, closest


def match_boxes_reference(boxes: Tensor, truth: Tensor, valid: Tensor) -> Matches:
    """`match_boxes` through the full matrix of overlaps."""
    overlaps = pairwise_iou(truth, boxes) * valid[..., None]
    closest = (overlaps == overlaps.amax(2, keepdim=True)) & valid[..., None]
    overlap, index = overlaps.max(1)
    return overlap, index, closest.any(1)


@match_boxes.register_fake
def _match_boxes_fake(boxes: Tensor, truth: Tensor, valid: Tensor) -> Matches:
    shape = boxes.shape[:2]
    return boxes.new_empty(shape), boxes.new_empty(shape, dtype=torch.long), valid.new_empty(shape)


def sample(positive: Tensor, negative: Tensor, count: int, share: float) -> tuple[Tensor, Tensor]:
    """Detectron2's `subsample_labels`, with fixed shapes.

    Args:
        positive, negative: (B, A) bool.
        count: how many to draw for each image.
        share: the largest part of those that may be positives.

    Returns:
        (B, count) indices, and (B, count) whether each is a draw and not padding.
    """
    size, keys = positive.shape[1], sampling_keys(positive)
    first = keys.masked_fill(~positive, -1).topk(min(int(count * share), size))
    second = keys.masked_fill(~negative, -1).topk(min(count, size))
    drawn = torch.cat([first.values, second.values], 1) >= 0
    order = front(drawn)[:, :count]
    return torch.cat([first.indices, second.indices], 1).gather(1, order), drawn.gather(1, order)


def sampling_keys(mask: Tensor) -> Tensor:
    """A random rank for each entry; `sample` draws the highest."""
    return torch.rand(mask.shape, device=mask.device)
