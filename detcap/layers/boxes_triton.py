# mypy: allow-untyped-defs
"""The kernels of `boxes.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .nms_triton import load_corners, overlap_of


def decode_boxes(
    deltas: Tensor, boxes: Tensor, scores: Tensor, sizes: Tensor, transform: Any
) -> tuple[Tensor, Tensor]:
    """`boxes.decode_boxes` on a GPU."""
    images, count, classes = *boxes.shape[:2], deltas.shape[2] // 4
    moved = boxes.new_empty(images, count * classes, 4, dtype=torch.float32)
    finite = boxes.new_empty(images, count, dtype=torch.bool)
    width = triton.next_power_of_2(max(classes, scores.shape[2]))
    rows = max(1, 256 // width)
    decode_kernel[(triton.cdiv(count, rows), images)](
        *(x.contiguous() for x in (deltas, boxes, scores, sizes)),
        *(moved, finite, count, *map(float, transform.weights), float(transform.scale_clamp)),
        CLASSES=classes,
        SCORES=scores.shape[2],
        ROWS=rows,
        WIDTH=width,
    )
    return moved, finite


@triton.jit
def _move(box, delta, moved, inside, wanted, weight, size_weight, largest, limit):
    """Decode along one axis. Returns whether both ends were finite."""
    low = tl.load(box, mask=inside, other=0.0).to(tl.float32)
    side = tl.load(box + 2, mask=inside, other=0.0).to(tl.float32) - low
    shift = tl.load(delta, mask=wanted, other=0.0).to(tl.float32) / weight
    growth = tl.load(delta + 2, mask=wanted, other=0.0).to(tl.float32) / size_weight
    half = 0.5 * tl.exp(tl.where(growth > largest, largest, growth)) * side  # keeps a NaN
    centre = shift * side + (low + 0.5 * side)
    low, high = centre - half, centre + half
    tl.store(moved, tl.minimum(tl.maximum(low, 0.0), limit), mask=wanted)
    tl.store(moved + 2, tl.minimum(tl.maximum(high, 0.0), limit), mask=wanted)
    return (tl.abs(low) < float("inf")) & (tl.abs(high) < float("inf"))


@triton.jit(do_not_specialize=["count"])
def decode_kernel(
    deltas,
    boxes,
    scores,
    sizes,
    moved,
    finite,
    count,
    wx,
    wy,
    ww,
    wh,
    largest,
    CLASSES: tl.constexpr,
    SCORES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A few rows of one image, with all their classes."""
    image = tl.program_id(1).to(tl.int64)
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row, inside = (image * count + i)[:, None], (i < count)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    wanted = inside & (column < CLASSES)
    box, at = boxes + row * 4, (row * CLASSES + column) * 4
    height = tl.load(sizes + image * 2).to(tl.float32)
    width = tl.load(sizes + image * 2 + 1).to(tl.float32)
    across = _move(box, deltas + at, moved + at, inside, wanted, wx, ww, largest, width)
    down = _move(box + 1, deltas + at + 1, moved + at + 1, inside, wanted, wy, wh, largest, height)
    score = tl.load(scores + row * SCORES + column, mask=inside & (column < SCORES), other=0.0)
    sound = across & down & (tl.abs(score.to(tl.float32)) < float("inf"))
    tl.store(finite + image * count + i, tl.min(sound.to(tl.int32), axis=1) != 0, mask=i < count)


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """`boxes.pairwise_iou` on a GPU."""
    overlaps = a.new_empty(*a.shape[:2], b.shape[1])
    iou_kernel[(triton.cdiv(overlaps[0].numel(), 256), len(a))](
        *(a.contiguous(), b.contiguous(), overlaps, a.shape[1], b.shape[1]),
        BLOCK=256,
        enable_fp_fusion=False,  # ties and thresholds must round as in PyTorch
    )
    return overlaps


@triton.jit(do_not_specialize=["rows", "columns"])
def iou_kernel(a, b, overlaps, rows, columns, BLOCK: tl.constexpr):
    """A block of one image's pairs."""
    image = tl.program_id(1).to(tl.int64)
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < rows * columns
    ax0, ay0, ax1, ay1 = load_corners(a, image * rows + pair // columns, inside)
    bx0, by0, bx1, by1 = load_corners(b, image * columns + pair % columns, inside)
    iou = overlap_of(ax0, ay0, ax1, ay1, bx0, by0, bx1, by1)
    tl.store(overlaps + image * rows * columns + pair, iou, mask=inside)
