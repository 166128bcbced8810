"""Linear layers in int8. Each row has a scale of its own, so they need no calibration."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...layers.copies import WeightCopies
from .sessions import INPUT, WEIGHT_LEVELS, GraphWriter, start_session

_ZERO, _LEVELS = 128, 127
# With fewer rows, as in a beam, repacking the weights would be most of ONNX Runtime's work.
_FEW_ROWS = 32
# Values that are rounded at a time, so that they stay in the cache.
_CHUNK = 2**20


def int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` without gradients. It keeps an int8 copy of the weight up to date.

    Args:
        x: (..., inputs) fp32.
        weight, bias: (outputs, inputs) and (outputs,).
    """
    rows = x.detach().reshape(-1, x.shape[-1])
    integers, steps = rows.new_empty(rows.shape, dtype=torch.uint8), rows.new_empty(len(rows), 1)
    count = max(1, _CHUNK // rows.shape[1])
    for part, rounded, step in zip(*(y.split(count) for y in (rows, integers, steps)), strict=True):
        step.copy_(part.abs().amax(1, keepdim=True)).clamp_(min=1e-30).div_(_LEVELS)
        rounded.copy_((part / step).add_(_ZERO + 0.5).short())  # only this cast is vectorised
    result = _product(weight, has_onednn())(integers).mul_(steps)
    return (result if bias is None else result.add_(bias.detach())).view(*x.shape[:-1], -1)


@functools.cache
def has_onednn() -> bool:
    """Whether to multiply with oneDNN. It shares PyTorch's threads, but is slow without VNNI."""
    return torch.cpu._is_vnni_supported() and hasattr(torch.ops.onednn, "qlinear_prepack")


@WeightCopies
def _product(weight: Tensor, onednn: bool) -> Callable[[Tensor], Tensor]:
    """The function from uint8 rows to their fp32 products with the weight."""
    scale = weight.abs().amax(1).clamp(min=1e-30) / WEIGHT_LEVELS
    integers = (weight / scale[:, None]).round_().to(torch.int8).contiguous()
    if not onednn:
        return _InOnnxRuntime(integers, scale)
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
