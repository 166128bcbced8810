# mypy: allow-untyped-defs
"""The kernel of `recurrent.py`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .pointwise_triton import read, tanh

BLOCK = 256


def lstm_cell(gates: Tensor, more: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """`recurrent.lstm_cell` on a GPU."""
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
    cell_kernel[(cell.shape[:-1].numel(), triton.cdiv(cell.shape[-1], BLOCK))](
        *(gates, more, cell, *rest),
        UNITS=cell.shape[-1],
        BIAS=more.ndim == 1,
        BACKWARD=backward,
        BLOCK=BLOCK,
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
