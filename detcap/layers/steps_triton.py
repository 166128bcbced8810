# mypy: allow-untyped-defs
"""The kernels of `steps.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .backend import product_dtype

BLOCK = 512
CELL_BLOCK = 256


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
    """`steps.embed_relu` on a GPU."""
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
    """`steps.gated_tanh` on a GPU."""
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
    """`steps.add_norm` on a GPU."""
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


def lstm_cell(gates: Tensor, more: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """`steps.lstm_cell` on a GPU."""
    return _Cell.apply(gates.contiguous(), more.contiguous(), cell.contiguous())


class _Cell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, more: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(gates, more, cell)
        output, after = torch.empty_like(cell), torch.empty_like(cell)
        _launch(gates, more, cell, output, after, gates, cell, backward=False)
        return output, after

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        gates, more, cell = ctx.saved_tensors
        of_gates, of_cell = torch.empty_like(gates), torch.empty_like(cell)
        given = (x.contiguous() for x in grads)
        with torch.cuda.device_of(cell):
            _launch(gates, more, cell, *given, of_gates, of_cell, backward=True)
        return of_gates, of_gates.sum_to_size(more.shape), of_cell


def _launch(gates: Tensor, more: Tensor, cell: Tensor, *rest: Tensor, backward: bool) -> None:
    cell_kernel[(cell.shape[:-1].numel(), triton.cdiv(cell.shape[-1], CELL_BLOCK))](
        *(gates, more, cell, *rest),
        UNITS=cell.shape[-1],
        BIAS=more.ndim == 1,
        BACKWARD=backward,
        BLOCK=CELL_BLOCK,
    )


@triton.jit
def cell_kernel(
    gates,
    more,
    cell,
    output,
    after,
    of_gates,
    of_cell,
    UNITS: tl.constexpr,
    BIAS: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A block of one row. Going backward, `output` and `after` hold their gradients."""
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, first, inside = row * UNITS + i, row * 4 * UNITS + i, i < UNITS
    a = gates + first
    b = more + i if BIAS else more + first
    admit = tl.sigmoid(read(a, inside) + read(b, inside))
    keep = tl.sigmoid(read(a + UNITS, inside) + read(b + UNITS, inside))
    update = tanh(read(a + 2 * UNITS, inside) + read(b + 2 * UNITS, inside))
    show = tl.sigmoid(read(a + 3 * UNITS, inside) + read(b + 3 * UNITS, inside))
    old = read(cell + at, inside)
    new = keep * old + admit * update
    shown = tanh(new)
    if BACKWARD:
        of_output, out = read(output + at, inside), of_gates + first
        of_new = read(after + at, inside) + of_output * show * (1.0 - shown * shown)
        tl.store(out, of_new * update * admit * (1.0 - admit), mask=inside)
        tl.store(out + UNITS, of_new * old * keep * (1.0 - keep), mask=inside)
        tl.store(out + 2 * UNITS, of_new * admit * (1.0 - update * update), mask=inside)
        tl.store(out + 3 * UNITS, of_output * shown * show * (1.0 - show), mask=inside)
        tl.store(of_cell + at, of_new * keep, mask=inside)
    else:
        tl.store(output + at, show * shown, mask=inside)
        tl.store(after + at, new, mask=inside)
