# mypy: allow-untyped-defs
"""The kernels of `boxes.py` and `matching.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MATCH_BLOCK = 1024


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


def nms_mask_triton(boxes: Tensor, labels: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """`nms_mask` on a GPU: the overlaps as bits in parallel, and then one sweep for each row."""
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


def match_boxes_triton(
    boxes: Tensor, truth: Tensor, valid: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`match_boxes` on a GPU, without the matrix of all anchors by all true boxes."""
    images, count = boxes.shape[:2]
    shared = boxes.stride(0) == 0  # anchors are the same for every image
    inputs = (boxes[0] if shared else boxes).contiguous(), truth.contiguous(), valid.sum(1).int()
    overlap = boxes.new_empty(images, count)
    index = torch.empty_like(overlap, dtype=torch.long)
    closest = torch.empty_like(overlap, dtype=torch.uint8)
    highest = truth.new_zeros(valid.shape)
    with torch.cuda.device_of(boxes):
        for second in False, True:
            match_kernel[(triton.cdiv(count, MATCH_BLOCK), images)](
                *(*inputs, highest, overlap, index, closest),
                *(0 if shared else count, count, valid.shape[1]),
                SECOND=second,
                BLOCK=MATCH_BLOCK,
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
