"""Faster fp32 kernels for two cases in which PyTorch's choice on a CPU is slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .winograd import winograd_conv

# Below these sizes, measured on an AVX-512 Xeon, the usual kernels are as fast.
MIN_WEIGHTS = 2**17
MIN_CHANNELS, MIN_PIXELS = 256, 10_000
# With AVX2, multiplications cost twice as much beside the copies, so saving them pays sooner.
MIN_CHANNELS_AVX2, MIN_VALUES_AVX2 = 128, 900_000

_FUSED_CONV: Any = getattr(torch.ops.mkldnn, "_convolution_pointwise", None)


class CpuKernels(TorchFunctionMode):
    """For inference in this thread, without autocast. Modules need not know of it.

    Args:
        linear: gets the large linear layers first, and may pass them on by returning None.
    """

    def __init__(self, linear: Callable[..., Tensor | None] = lambda *_: None) -> None:
        super().__init__()
        self._first = linear
        self._kernels: dict[Any, Any] = {
            F.conv2d: _conv2d,
            _FUSED_CONV: _fused_conv,
            F.linear: self._linear,
            torch.lstm_cell: self._lstm_cell,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._kernels and not kwargs and args[0].dtype == torch.float32:
            return self._kernels[func](*args)
        return func(*args, **(kwargs or {}))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """BLAS repacks all the weights at each call, which is most of the work for a few beams."""
        if weight.numel() >= MIN_WEIGHTS and x.ndim >= 2 and x.numel():
            if (result := self._first(x, weight, bias)) is not None:
                return result
            if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
                onednn = torch.ops.mkldnn._linear_pointwise
                return onednn(x.contiguous(), weight, bias, "none", [], "")
        return F.linear(x, weight, bias)

    def _lstm_cell(self, x: Tensor, state: Any, *parameters: Any) -> tuple[Tensor, Tensor]:
        """In terms of `_linear`."""
        if parameters[0].numel() < MIN_WEIGHTS:
            return torch.lstm_cell(x, state, *parameters)
        gates = self._linear(x, *parameters[::2]) + self._linear(state[0], *parameters[1::2])
        admit, keep, update, show = gates.chunk(4, -1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * update.tanh()
        return show.sigmoid() * cell.tanh(), cell


def _conv2d(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    if rest[1:] == ((1, 1), (1, 1), (1, 1), 1) and _suits_winograd(x, weight):
        return winograd_conv(x, weight, rest[0])
    return F.conv2d(x, weight, *rest)


def _fused_conv(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """What `conv_relu` calls."""
    if rest[1:6] == ((1, 1), (1, 1), (1, 1), 1, "relu") and _suits_winograd(x, weight):
        return winograd_conv(x, weight, rest[0], relu=True)
    return _FUSED_CONV(x, weight, *rest)


def _suits_winograd(x: Tensor, weight: Tensor) -> bool:
    if x.ndim != 4 or weight.shape[2:] != (3, 3):
        return False
    channels, pixels = min(weight.shape[:2]), x.shape[2:].numel()
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        return channels >= MIN_CHANNELS_AVX2 and channels * pixels >= MIN_VALUES_AVX2
    return channels >= MIN_CHANNELS and pixels >= MIN_PIXELS
