"""Faster fp32 kernels for two cases in which PyTorch's choice on a CPU is slow."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .winograd import winograd_conv

# Below these sizes, measured on an AVX-512 Xeon, the usual kernels are as fast.
MIN_WEIGHTS = 2**17
MIN_CHANNELS, MIN_PIXELS = 256, 10_000


class CpuKernels(TorchFunctionMode):
    """For inference in this thread, without autocast. Modules need not know of it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KERNELS and not kwargs and args[0].dtype == torch.float32:
            return _KERNELS[func](*args)
        return func(*args, **(kwargs or {}))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """BLAS repacks all the weights at each call, which is most of the work for a few beams."""
    if weight.numel() < MIN_WEIGHTS or x.ndim < 2 or not x.numel():
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _lstm_cell(x: Tensor, state: Any, *parameters: Any) -> tuple[Tensor, Tensor]:
    """In terms of `_linear`."""
    if parameters[0].numel() < MIN_WEIGHTS:
        return torch.lstm_cell(x, state, *parameters)
    gates = _linear(x, *parameters[::2]) + _linear(state[0], *parameters[1::2])
    admit, keep, update, show = gates.chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * update.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _conv2d(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    plain = x.ndim == 4 and weight.shape[2:] == (3, 3) and rest[1:] == ((1, 1), (1, 1), (1, 1), 1)
    if plain and min(weight.shape[:2]) >= MIN_CHANNELS and x.shape[-2:].numel() >= MIN_PIXELS:
        return winograd_conv(x, weight, rest[0])
    return F.conv2d(x, weight, *rest)


_KERNELS: dict[Any, Any] = {F.conv2d: _conv2d}
if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
    _KERNELS |= {F.linear: _linear, torch.lstm_cell: _lstm_cell}
