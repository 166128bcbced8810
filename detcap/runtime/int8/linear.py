"""Linear layers in int8. Each row has a scale of its own, so they need no calibration."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...layers.copies import WeightCopies
from .sessions import INPUT, WEIGHT_LEVELS, GraphWriter, start_session

# With fewer rows, as in a beam, repacking the weights would be most of the work.
_FEW_ROWS = 32


@dataclass
class _Weights:
    integers: np.ndarray  # (inputs, outputs)
    scale: np.ndarray

    @functools.cached_property
    def packed(self) -> Any:
        """It has one thread, since there may be hundreds of these."""
        return start_session(_product(self.integers), 1)


def _rounded(weight: Tensor) -> _Weights:
    scale = weight.abs().amax(1).clamp(min=1e-30) / WEIGHT_LEVELS
    integers = (weight / scale[:, None]).round_().to(torch.int8).T.contiguous()
    return _Weights(integers.numpy(), scale.numpy())


class Int8Linear:
    """`F.linear` for parameters, whose int8 copies it keeps up to date."""

    def __init__(self) -> None:
        self._copies = WeightCopies(_rounded)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        copy = self._copies(weight)
        rows = np.ascontiguousarray(x.detach().numpy()).reshape(-1, x.shape[-1])
        feed = {INPUT: rows, "scale": copy.scale}
        if len(rows) < _FEW_ROWS:  # either way, the results are the same to the bit
            (product,) = copy.packed.run(None, feed)
        else:
            (product,) = self._shared.run(None, feed | {"weight": copy.integers})
        result = torch.from_numpy(product.reshape(*x.shape[:-1], -1))
        return result if bias is None else result.add_(bias)

    @functools.cached_property
    def _shared(self) -> Any:
        return start_session(_product(None), torch.get_num_threads())


def _product(weight: np.ndarray | None) -> bytes:
    """A model of the rounded rows times the weights. Without them, it takes them as an input."""
    graph, one, zero = GraphWriter(), np.float32(1), np.uint8(128)
    reach = graph.node("ReduceMax", graph.node("Abs", INPUT), axes=[1])
    step = graph.node("Div", graph.node("Max", reach, np.float32(1e-30)), np.float32(127))
    rows = graph.node("QuantizeLinear", graph.node("Div", INPUT, step), one, zero)
    operands = rows, "weight" if weight is None else weight, one, "scale", zero
    product = graph.node("MatMulIntegerToFloat", *operands, contributed=True)
    inputs: dict[str, type] = {INPUT: np.float32, "scale": np.float32}
    inputs |= {"weight": np.int8} if weight is None else {}
    return graph.finish(inputs, [graph.node("Mul", product, step)])
