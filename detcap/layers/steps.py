"""What a decoder computes at each step, apart from attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional as F

from .backend import fused, product_dtype


@fused()
def embed_relu(tokens: Tensor, table: Tensor) -> Tensor:
    """The ReLU of the table's rows at `tokens`, in the type that a product reads."""
    return F.embedding(tokens, table).relu().to(product_dtype(table))


@fused()
def gated_tanh(gate: Tensor, values: Tensor) -> Tensor:
    """sigmoid(gate) * tanh(values), of one shape."""
    return gate.sigmoid() * values.tanh()


@fused(lambda x, *_: x.shape[-1] <= 8192)
def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """`x + residual`, and the layer norm of that in the type that a product reads.

    Args:
        x, residual: (..., D).
        weight, bias, eps: the norm's.
    """
    x = x + residual
    return x, F.layer_norm(x, x.shape[-1:], weight, bias, eps).to(product_dtype(x))


@fused(differentiable=True)
def lstm_cell(gates: Tensor, more: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """An LSTM's next (..., H) output and cell.

    Args:
        gates: (..., 4 * H), before their activations.
        more: is added to the gates. It has their shape, or is a (4 * H,) bias.
        cell: (..., H).
    """
    admit, keep, update, show = (gates + more).chunk(4, -1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * update.tanh()
    return show.sigmoid() * cell.tanh(), cell


def joined(parts: Sequence[Tensor], dim: int, dtype: torch.dtype) -> Tensor:
    """`torch.cat(parts, dim).to(dtype)`, which without gradients copies each value only once."""
    if torch.is_grad_enabled() or all(x.dtype == dtype for x in parts):
        return torch.cat([x.to(dtype) for x in parts], dim)
    shape, sizes = list(parts[0].shape), [x.shape[dim] for x in parts]
    shape[dim] = sum(sizes)
    whole = parts[0].new_empty(shape, dtype=dtype)
    for target, part in zip(whole.split(sizes, dim), parts, strict=True):
        target.copy_(part)
    return whole


class SharedProduct:
    """Multiplies (B, K, in) rows by one (out, in) or (B, out, in) matrix, at every step.

    Autograd would make and add up a gradient of the whole matrix for each step. Here the steps
    only keep their rows, and one product at the end of the backward pass gives the sum.
    """

    def __init__(self, matrix: Tensor) -> None:
        self._steps = 0
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}
        self._learns = torch.is_grad_enabled() and matrix.requires_grad
        self._matrix = _SumOverSteps.apply(matrix, self._kept) if self._learns else matrix

    def __call__(self, rows: Tensor) -> Tensor:
        if not self._learns:
            return _product(rows, self._matrix)
        self._steps += 1
        return _Step.apply(rows.to(self._matrix.dtype), self._matrix, self._kept, self._steps)


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    return F.linear(rows, matrix) if matrix.ndim == 2 else rows @ matrix.mT


class _Step(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor, kept: dict, step: int) -> Tensor:
        ctx.save_for_backward(rows, matrix)
        ctx.kept, ctx.step = kept, step
        return _product(rows, matrix)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, matrix = ctx.saved_tensors
        ctx.kept[ctx.step] = grad, rows.detach()
        return grad @ matrix if ctx.needs_input_grad[0] else None, None, None, None


class _SumOverSteps(Function):
    """Autograd runs it after all the steps that read its result, though they hand it nothing."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, kept: dict) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.kept, ctx.batched = kept, matrix.ndim == 3
        return matrix.view_as(matrix)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None) -> Any:
        grads, rows = (torch.cat(x, 1) for x in zip(*ctx.kept.values(), strict=True))
        ctx.kept.clear()
        if not ctx.batched:
            grads, rows = grads.flatten(0, 1), rows.flatten(0, 1)
        return grads.mT @ rows, None
