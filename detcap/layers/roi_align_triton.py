# mypy: allow-untyped-defs
"""Multi-level RoIAlign in Triton. Maps are channels-last, so each sample is one contiguous read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .backend import product_dtype


def transfer(
    maps: list[Tensor],
    pooled: Tensor,
    boxes: Tensor,
    levels: Tensor,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
    *,
    backward: bool,
) -> None:
    """Pool (B, H, W, C) maps into (B * N, rows, columns, C), or add that back into the maps."""
    count, rows, columns, channels = pooled.shape
    block = min(triton.next_power_of_2(channels), 256)
    boxes, levels = boxes.contiguous(), levels.contiguous()
    with torch.cuda.device_of(pooled):
        for level, (feature, scale) in enumerate(zip(maps, scales, strict=True)):
            pool_kernel[(count, rows, triton.cdiv(channels, block))](
                *(feature, pooled, boxes, levels, level, scale),
                *(levels.shape[1], feature.shape[1], feature.shape[2]),
                CHANNELS=channels,
                ROWS=rows,
                COLUMNS=columns,
                RATIO=sampling_ratio,
                ALIGNED=aligned,
                BACKWARD=backward,
                BLOCK=block,
                WIDTH=triton.next_power_of_2(columns),
            )


@triton.jit
def _neighbours(position, cells):
    """The two cells around a position, and their weights; zero outside the map."""
    inside = ((position >= -1.0) & (position <= cells)).to(tl.float32)
    position = tl.minimum(tl.maximum(position, 0.0), cells - 1.0)
    low = position.to(tl.int32)
    share = position - low
    return low, tl.minimum(low + 1, cells - 1), (1.0 - share) * inside, share * inside


@triton.jit
def _tap(values, address, weight, mask, BACKWARD: tl.constexpr):
    if BACKWARD:
        tl.atomic_add(address, values * weight, mask=mask, sem="relaxed")
    else:
        values += tl.load(address, mask=mask, other=0.0).to(tl.float32) * weight
    return values


@triton.jit(do_not_specialize=["level", "per_image", "height", "width"])
def pool_kernel(
    feature,
    pooled,
    boxes,
    levels,
    level,
    scale,
    per_image,
    height,
    width,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RATIO: tl.constexpr,
    ALIGNED: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One row of bins of one box."""
    box, row = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tl.load(levels + box) == level:
        x0, y0 = tl.load(boxes + box * 4) * scale, tl.load(boxes + box * 4 + 1) * scale
        across = tl.load(boxes + box * 4 + 2) * scale - x0
        down = tl.load(boxes + box * 4 + 3) * scale - y0
        if ALIGNED:
            x0, y0 = x0 - 0.5, y0 - 0.5
        else:
            across, down = tl.maximum(across, 1.0), tl.maximum(down, 1.0)
        # A rounded quotient just above a whole number would add a sample.
        across, down = tl.div_rn(across, COLUMNS * 1.0), tl.div_rn(down, ROWS * 1.0)
        if RATIO > 0:
            nx, ny = tl.full((), RATIO, tl.int32), tl.full((), RATIO, tl.int32)
        else:
            nx, ny = tl.ceil(across).to(tl.int32), tl.ceil(down).to(tl.int32)
        mean = 1.0 / tl.maximum(nx * ny, 1)

        column = tl.arange(0, WIDTH)[:, None]
        channel = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = (column < COLUMNS) & (channel < CHANNELS)
        bins = pooled + ((box * ROWS + row) * COLUMNS + column) * CHANNELS + channel
        image = feature + box // per_image * height * width * CHANNELS + channel
        if BACKWARD:
            values = tl.load(bins, mask=mask, other=0.0).to(tl.float32) * mean
        else:
            values = tl.zeros((WIDTH, BLOCK), tl.float32)
        for iy in range(ny):
            top, bottom, w_top, w_bottom = _neighbours(y0 + (row + (iy + 0.5) / ny) * down, height)
            upper, lower = image + top * width * CHANNELS, image + bottom * width * CHANNELS
            for ix in range(nx):
                x = x0 + (column + (ix + 0.5) / nx) * across
                left, right, w_left, w_right = _neighbours(x, width)
                values = _tap(values, upper + left * CHANNELS, w_top * w_left, mask, BACKWARD)
                values = _tap(values, upper + right * CHANNELS, w_top * w_right, mask, BACKWARD)
                values = _tap(values, lower + left * CHANNELS, w_bottom * w_left, mask, BACKWARD)
                values = _tap(values, lower + right * CHANNELS, w_bottom * w_right, mask, BACKWARD)
        if not BACKWARD:
            tl.store(bins, (values * mean).to(pooled.dtype.element_ty), mask=mask)


def bin_weights(boxes: Tensor, size: int, scale: float, height: int, width: int) -> Tensor:
    """`roi_align.bin_weights` on a GPU."""
    images, bins, cells = len(boxes), boxes.shape[1] * size * size, height * width
    weights = boxes.new_empty(images, bins, cells, dtype=product_dtype(boxes))
    weights_kernel[(images * bins, triton.cdiv(cells, 256))](
        boxes.contiguous(),
        weights,
        scale,
        height,
        width,
        SIZE=size,
        BLOCK=256,
        enable_fp_fusion=False,
    )
    return weights


@triton.jit
def _shares(low, high, scale, place, cell, cells, SIZE: tl.constexpr):
    """Each cell's share in the bin at `place`, along one axis."""
    start = low * scale - 0.5
    step = tl.div_rn(high * scale - 0.5 - start, SIZE * 1.0)
    count = tl.maximum(tl.ceil(step), 1.0)
    # The limit bounds the time that a box far larger than the map can take.
    samples = tl.minimum(count, tl.cdiv(cells, SIZE) + 1.0).to(tl.int32)
    total = tl.zeros(cell.shape, tl.float32)
    for sample in range(samples):
        position = start + (place + (sample + 0.5) / count) * step
        used = (step > 0) & (position >= -1.0) & (position <= cells)
        position = tl.minimum(tl.maximum(position, 0.0), cells - 1.0)
        total += tl.where(used, tl.maximum(1.0 - tl.abs(position - cell), 0.0), 0.0)
    return total / count


@triton.jit(do_not_specialize=["height", "width"])
def weights_kernel(boxes, weights, scale, height, width, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A block of the map's cells, for one bin of one box."""
    index = tl.program_id(0).to(tl.int64)
    box, row, column = boxes + index // (SIZE * SIZE) * 4, index // SIZE % SIZE, index % SIZE
    cell = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    down = _shares(tl.load(box + 1), tl.load(box + 3), scale, row, cell // width, height, SIZE)
    across = _shares(tl.load(box), tl.load(box + 2), scale, column, cell % width, width, SIZE)
    tl.store(weights + index * height * width + cell, down * across, mask=cell < height * width)
