"""The type in which a model computes, and noticing when fp16 overflows."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_FUSED_CONVS = torch.cudnn_convolution_relu, torch.cudnn_convolution_add_relu
# Fused outputs that are summed in one operator. More would save launches, and hold more memory.
_SUMMED_TOGETHER = 16


def compute_dtype(device: torch.device) -> torch.dtype:
    """The type of the active autocast, or fp32."""
    enabled = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else torch.float32


class Overflow(Exception):
    """A value was too large for fp16. A detector would hide that, by dropping the boxes."""


class OverflowWatch(TorchFunctionMode):
    """Sums the outputs of convolutions and linear layers in this thread, on the device.

    Every layer is watched, since a fused ReLU turns the NaN that follows an infinity into 0.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sums: list[Tensor] = []
        self._pending: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (func is F.conv2d or func is F.linear) and result.dtype == torch.float16:
            self._sums.append(result.sum(dtype=torch.float32))
        elif func in _FUSED_CONVS and result.dtype == torch.float16:
            self._pending.append(result)  # unlike the others, nothing overwrites these
            if len(self._pending) == _SUMMED_TOGETHER:
                self._sum_pending()
        return result

    def mark(self, values: Tensor) -> Tensor:
        """The values, or NaN in their place after an overflow. A graph can hold this."""
        self._sum_pending()
        return values + 0 * torch.stack(self._sums).sum() if self._sums else values

    def _sum_pending(self) -> None:
        if self._pending:
            self._sums += torch._foreach_norm(self._pending, 1, dtype=torch.float32)
            self._pending = []


def can_overflow(device: torch.device) -> bool:
    """Whether autocast computes in fp16. bf16 has the range of fp32."""
    return compute_dtype(device) == torch.float16


@contextmanager
def watching(device: torch.device) -> Iterator[OverflowWatch]:
    """A watch over the code inside, which costs nothing unless that runs in fp16."""
    watch = OverflowWatch()
    with watch if can_overflow(device) else nullcontext():
        yield watch


def refuse_nan(results: Any, device: torch.device) -> None:
    """Raise `Overflow` if nested results of fp16 hold a NaN. Infinities pass: masks use them."""
    if can_overflow(device):
        tensors = [x for x in tree_leaves(results) if isinstance(x, Tensor)]
        if any(x.is_floating_point() and x.isnan().any() for x in tensors):
            raise Overflow
