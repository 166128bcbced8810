# mypy: allow-untyped-defs
"""Box matching in Triton, without the matrix of a quarter of a million anchors by all boxes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .nms_triton import load_corners, overlap_of

BLOCK = 1024


def match_boxes_triton(
    boxes: Tensor, truth: Tensor, valid: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`match_boxes` on a GPU."""
    images, count = boxes.shape[:2]
    shared = boxes.stride(0) == 0  # anchors are the same for every image
    inputs = (boxes[0] if shared else boxes).contiguous(), truth.contiguous(), valid.sum(1).int()
    overlap = boxes.new_empty(images, count)
    index = torch.empty_like(overlap, dtype=torch.long)
    closest = torch.empty_like(overlap, dtype=torch.uint8)
    highest = truth.new_zeros(valid.shape)
    with torch.cuda.device_of(boxes):
        for second in False, True:
            match_kernel[(triton.cdiv(count, BLOCK), images)](
                *(*inputs, highest, overlap, index, closest),
                *(0 if shared else count, count, valid.shape[1]),
                SECOND=second,
                BLOCK=BLOCK,
                enable_fp_fusion=False,  # ties between anchors must round as in PyTorch
            )
    return overlap, index, closest.view(torch.bool)


@triton.jit(do_not_specialize=["stride", "count", "width"])
def match_kernel(
    boxes,
    truth,
    lengths,
    highest,
    overlap,
    index,
    closest,
    stride,
    count,
    width,
    SECOND: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The first pass finds each true box's highest IoU, and the second the boxes that reach it."""
    image = tl.program_id(1).to(tl.int64)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < count
    ax0, ay0, ax1, ay1 = load_corners(boxes, image * stride + i, inside)
    best = tl.zeros((BLOCK,), tl.float32)
    which = tl.zeros((BLOCK,), tl.int32)
    reaches = tl.zeros((BLOCK,), tl.int32)
    for n in range(tl.load(lengths + image)):
        entry = image * width + n
        bx0, by0, bx1, by1 = load_corners(truth, entry, n < width)
        iou = overlap_of(ax0, ay0, ax1, ay1, bx0, by0, bx1, by1)
        if SECOND:
            reaches = reaches | (iou == tl.load(highest + entry)).to(tl.int32)
            which = tl.where(iou > best, n, which)
            best = tl.maximum(iou, best)
        else:
            tl.atomic_max(highest + entry, tl.max(iou, axis=0), sem="relaxed")
    if SECOND:
        tl.store(overlap + image * count + i, best, mask=inside)
        tl.store(index + image * count + i, which.to(tl.int64), mask=inside)
        tl.store(closest + image * count + i, reaches.to(tl.uint8), mask=inside)
