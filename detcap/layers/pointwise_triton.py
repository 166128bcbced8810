# mypy: allow-untyped-defs
"""The kernels of `pointwise.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .backend import product_dtype

BLOCK = 512


@triton.jit
def read(address, inside):
    """Values as fp32; zero where not `inside`."""
    return tl.load(address, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def tanh(x):
    """Triton's own is in libdevice, which its interpreter lacks."""
    small = tl.exp(-2.0 * tl.abs(x))
    size = (1.0 - small) / (1.0 + small)
    return tl.where(x < 0, -size, size)


def embed_relu(tokens: Tensor, table: Tensor) -> Tensor:
    """`pointwise.embed_relu` on a GPU."""
    rows = table.new_empty(*tokens.shape, table.shape[1], dtype=product_dtype(table))
    embed_kernel[(tokens.numel(), triton.cdiv(table.shape[1], BLOCK))](
        tokens.contiguous(), table.contiguous(), rows, *table.shape, BLOCK=BLOCK
    )
    return rows


@triton.jit
def embed_kernel(tokens, table, rows, count, width, BLOCK: tl.constexpr):
    """A block of one token's row, which is NaN if the table has no such row."""
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row)
    inside = i < tl.where((token >= 0) & (token < count), width, 0)
    x = tl.load(table + token * width + i, mask=inside, other=float("nan")).to(tl.float32)
    tl.store(rows + row * width + i, tl.where(x < 0, 0.0, x), mask=i < width)


def gated_tanh(gate: Tensor, values: Tensor) -> Tensor:
    """`pointwise.gated_tanh` on a GPU."""
    result = gate.new_empty(gate.shape, dtype=torch.result_type(gate, values))
    gate_kernel[(triton.cdiv(gate.numel(), BLOCK),)](
        gate.contiguous(), values.contiguous(), result, gate.numel(), BLOCK=BLOCK
    )
    return result


@triton.jit
def gate_kernel(gate, values, result, count, BLOCK: tl.constexpr):
    """A block of values."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gated = tl.sigmoid(read(gate + i, i < count)) * tanh(read(values + i, i < count))
    tl.store(result + i, gated, mask=i < count)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """`pointwise.add_norm` on a GPU."""
    total = x.new_empty(x.shape, dtype=torch.result_type(x, residual))
    normed = torch.empty_like(total, dtype=product_dtype(total))
    norm_kernel[(x.shape[:-1].numel(),)](
        *(t.contiguous() for t in (x, residual, weight, bias)),
        *(total, normed, eps),
        UNITS=x.shape[-1],
        WIDTH=triton.next_power_of_2(x.shape[-1]),
    )
    return total, normed


@triton.jit
def norm_kernel(
    x, residual, weight, bias, total, normed, eps, UNITS: tl.constexpr, WIDTH: tl.constexpr
):
    """One row."""
    i = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0).to(tl.int64) * UNITS + i, i < UNITS
    values = read(x + at, inside) + read(residual + at, inside)
    tl.store(total + at, values, mask=inside)
    centred = tl.where(inside, values - tl.sum(values, axis=0) / UNITS, 0.0)
    scaled = centred / tl.sqrt(tl.sum(centred * centred, axis=0) / UNITS + eps)
    tl.store(normed + at, scaled * read(weight + i, inside) + read(bias + i, inside), mask=inside)
