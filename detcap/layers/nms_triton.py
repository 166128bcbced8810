# mypy: allow-untyped-defs
"""Greedy NMS in two Triton kernels: overlaps as bits in parallel, then one sweep per row."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def nms_mask_triton(boxes: Tensor, labels: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """`nms_mask` on a GPU."""
    rows, count = valid.shape
    words = triton.cdiv(count, 32)
    # Word w of box i has bit j set when the earlier box 32 w + j would suppress it.
    bits = torch.zeros(rows, words * 32, words, dtype=torch.int64, device=boxes.device)
    keep = torch.empty(rows, count, dtype=torch.uint8, device=boxes.device)
    overlap_kernel[(words, words, rows)](
        boxes.contiguous(), labels.contiguous(), bits, threshold, count, WORDS=words
    )
    sweep_kernel[(rows,)](
        bits,
        valid.contiguous().view(torch.uint8),
        keep,
        count,
        WORDS=words,
        WIDTH=triton.next_power_of_2(words),
    )
    return keep.view(torch.bool)


@triton.jit
def load_corners(boxes, index, inside):
    """The four coordinates of the boxes at `index`; zero where not `inside`."""
    return (
        tl.load(boxes + index * 4, mask=inside, other=0.0),
        tl.load(boxes + index * 4 + 1, mask=inside, other=0.0),
        tl.load(boxes + index * 4 + 2, mask=inside, other=0.0),
        tl.load(boxes + index * 4 + 3, mask=inside, other=0.0),
    )


@triton.jit
def overlap_of(ax0, ay0, ax1, ay1, bx0, by0, bx1, by1):
    """The IoU of two boxes, rounded as PyTorch rounds it."""
    width = tl.maximum(tl.minimum(ax1, bx1) - tl.maximum(ax0, bx0), 0.0)
    height = tl.maximum(tl.minimum(ay1, by1) - tl.maximum(ay0, by0), 0.0)
    shared = width * height
    union = (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - shared
    return tl.div_rn(shared, tl.where(shared > 0, union, 1.0))


@triton.jit
def overlap_kernel(boxes, labels, bits, threshold, count, WORDS: tl.constexpr):
    """Which of 32 earlier boxes would suppress each of 32 boxes."""
    block, word, row = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    if word <= block:
        lane = tl.arange(0, 32)
        i = (block * 32 + lane)[:, None]
        j = (word * 32 + lane)[None, :]
        ax0, ay0, ax1, ay1 = load_corners(boxes, row * count + i, i < count)
        bx0, by0, bx1, by1 = load_corners(boxes, row * count + j, j < count)
        iou = overlap_of(ax0, ay0, ax1, ay1, bx0, by0, bx1, by1)
        a_label = tl.load(labels + row * count + i, mask=i < count, other=0)
        b_label = tl.load(labels + row * count + j, mask=j < count, other=0)
        hit = (iou > threshold) & (a_label == b_label) & (j < i)
        packed = tl.sum(hit.to(tl.int64) << lane[None, :].to(tl.int64), axis=1)
        tl.store(bits + (row * WORDS * 32 + block * 32 + lane) * WORDS + word, packed)


@triton.jit
def sweep_kernel(bits, valid, keep, count, WORDS: tl.constexpr, WIDTH: tl.constexpr):
    """Settle one row's boxes in order of score, 32 at a time."""
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, 32)
    word = tl.arange(0, WIDTH)
    kept = tl.zeros((WIDTH,), tl.int64)
    for block in range(WORDS):
        i = block * 32 + lane
        start = bits + (row * WORDS * 32 + block * 32) * WORDS
        # Earlier blocks are settled, so their effect on all 32 boxes is one reduction.
        tile = tl.load(
            start + lane[:, None] * WORDS + word[None, :], mask=word[None, :] < WORDS, other=0
        )
        free = tl.max(tile & kept[None, :], axis=1) == 0
        free = free & (tl.load(valid + row * count + i, mask=i < count, other=0) != 0)
        alive = tl.sum(free.to(tl.int64) << lane.to(tl.int64), axis=0)
        for j in tl.static_range(32):
            beaten = (tl.load(start + j * WORDS + block) & alive) != 0
            alive = alive & ~(beaten.to(tl.int64) << j)
        kept = tl.where(word == block, alive, kept)
        flags = (alive >> lane.to(tl.int64)) & 1
        tl.store(keep + row * count + i, flags.to(tl.uint8), mask=i < count)
