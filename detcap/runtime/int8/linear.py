"""Linear layers in int8. Each row has a scale of its own, so they need no calibration."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...layers.copies import WeightCopies
from .sessions import INPUT, WEIGHT_LEVELS, GraphWriter, start_session

# One of the 255 steps is spare, so that a zero stays exact.
_ZERO, _LEVELS = 128, 254
# With fewer rows, as in a beam, repacking the weights would be most of ONNX Runtime's work.
_FEW_ROWS = 32
# Values that are rounded at a time, so that they stay in the cache.
_CHUNK = 2**18


def int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` without gradients. It keeps an int8 copy of the weight up to date.

    Args:
        x: (..., inputs) fp32.
        weight, bias: (outputs, inputs) and (outputs,).
    """
    rows = x.detach().reshape(-1, x.shape[-1])
    integers = rows.new_empty(rows.shape, dtype=torch.uint8)
    steps, zeros = rows.new_empty(2, len(rows), 1)
    for part, rounded, step, zero in _in_chunks(rows, integers, steps, zeros):
        # The levels span the row's own range, which after a ReLU or GELU doubles the precision.
        low, high = part.amin(1, keepdim=True).clamp_(max=0), part.amax(1, keepdim=True)
        step.copy_(high.clamp_(min=0).sub_(low)).clamp_(min=1e-30).div_(_LEVELS)
        zero.copy_(low.div_(step).neg_().ceil_())
        rounded.copy_((part / step).add_(zero + 0.5).short())  # only this cast is vectorised
    multiply, sums = _product(weight, has_onednn())
    result = multiply(integers).addcmul_(_ZERO - zeros, sums).mul_(steps)
    return (result if bias is None else result.add_(bias.detach())).view(*x.shape[:-1], -1)


@functools.cache
def has_onednn() -> bool:
    """Whether to multiply with oneDNN. It shares PyTorch's threads, but is slow without VNNI."""
    return torch.cpu._is_vnni_supported() and hasattr(torch.ops.onednn, "qlinear_prepack")


def _in_chunks(*tensors: Tensor) -> Iterable[Sequence[Tensor]]:
    count = max(1, _CHUNK // tensors[0].shape[1])
    if count >= len(tensors[0]):
        return [tensors]
    return zip(*(x.split(count) for x in tensors), strict=True)


@WeightCopies
def _product(weight: Tensor, onednn: bool) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """A function from uint8 rows, less 128, to products with the weight; and its rows' sums."""
    integers = weight.new_empty(weight.shape, dtype=torch.int8)
    scale, sums = weight.new_empty(2, len(weight))
    for part, rounded, step, total in _in_chunks(weight, integers, scale, sums):
        step.copy_(part.abs().amax(1)).clamp_(min=1e-30).div_(WEIGHT_LEVELS)
        rounded.copy_(levels := (part / step[:, None]).round_())
        total.copy_(levels.sum(1).mul_(step))
    return (_in_onednn if onednn else _InOnnxRuntime)(integers, scale), sums


def _in_onednn(integers: Tensor, scale: Tensor) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.onednn.qlinear_prepack(integers, None)
    operands = 1.0, _ZERO, packed, scale, torch.zeros(len(scale), dtype=torch.long), None
    output: Any = 1.0, 0, torch.float32, "none", [], ""
    return lambda rows: torch.ops.onednn.qlinear_pointwise(rows, *operands, *output)


class _InOnnxRuntime:
    def __init__(self, integers: Tensor, scale: Tensor) -> None:
        self._weight, self._scale = integers.T.contiguous().numpy(), scale.numpy()

    def __call__(self, rows: Tensor) -> Tensor:
        feed = {INPUT: rows.numpy(), "scale": self._scale}
        if len(rows) < _FEW_ROWS:  # either way, the results are the same to the bit
            return torch.from_numpy(self._packed.run(None, feed)[0])
        shared = _shared(torch.get_num_threads())
        return torch.from_numpy(shared.run(None, feed | {"weight": self._weight})[0])

    @functools.cached_property
    def _packed(self) -> Any:
        """A session that holds the weights. It has one thread, as there may be hundreds."""
        return start_session(_model(self._weight), 1)


@functools.cache
def _shared(threads: int) -> Any:
    return start_session(_model(None), threads)


def _model(weight: np.ndarray | None) -> bytes:
    """The ONNX model of rows times weights. With None, the weights are an input too."""
    graph, given = GraphWriter(), "weight" if weight is None else weight
    operands = INPUT, given, np.float32(1), "scale", np.uint8(_ZERO)
    product = graph.node("MatMulIntegerToFloat", *operands, contributed=True)
    inputs: dict[str, type] = {INPUT: np.uint8, "scale": np.float32}
    return graph.finish(inputs | ({"weight": np.int8} if weight is None else {}), [product])
