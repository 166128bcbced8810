"""Faster kernels for two cases in which PyTorch's choice on a CPU is slow, in fp32 and bf16."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .backend import product_dtype
from .copies import WeightCopies, base_tensor, one_batch
from .winograd import winograd_conv

# Below these sizes, the usual kernels are as fast.
MIN_WEIGHTS = 2**16
MIN_CHANNELS, MIN_PIXELS = 128, 900

_FUSED_CONV: Any = getattr(torch.ops.mkldnn, "_convolution_pointwise", None)
_LINEAR: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)


class CpuKernels(TorchFunctionMode):
    """For one batch of inference in this thread. Modules need not know of it.

    Args:
        linear: gets the large fp32 linear layers first, and may pass them on by returning None.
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

    def __enter__(self) -> "CpuKernels":
        self._batch = one_batch()
        self._batch.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._batch.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._kernels and not kwargs and _is_served(args[0]):
            return self._kernels[func](*args)
        return func(*args, **(kwargs or {}))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """BLAS repacks all the weights at each call, which is most of the work for a few beams."""
        if weight.numel() < MIN_WEIGHTS or x.ndim < 2 or not x.numel():
            return F.linear(x, weight, bias)
        if (dtype := product_dtype(x)) == torch.float32:
            if (result := self._first(x, weight, bias)) is not None:
                return result
            if _LINEAR and weight.is_contiguous():
                return _LINEAR(x.contiguous(), weight, bias, "none", [], "")
        elif _LINEAR and isinstance(base_tensor(weight), nn.Parameter):
            bias = None if bias is None else bias.to(dtype)
            return _LINEAR(x.to(dtype).contiguous(), _packed(weight), bias, "none", [], "")
        return F.linear(x, weight, bias)

    def _lstm_cell(self, x: Tensor, state: Any, *parameters: Any) -> tuple[Tensor, Tensor]:
        """In terms of `_linear`."""
        if parameters[0].numel() < MIN_WEIGHTS:
            return torch.lstm_cell(x, state, *parameters)
        gates = self._linear(x, *parameters[::2]) + self._linear(state[0], *parameters[1::2])
        admit, keep, update, show = gates.chunk(4, -1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * update.tanh()
        return show.sigmoid() * cell.tanh(), cell


def _is_served(x: Tensor) -> bool:
    if torch.is_grad_enabled() or x.dtype not in (torch.float32, torch.bfloat16):
        return False
    dtype = product_dtype(x)
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _has("avx512_bf16"))


@functools.cache
def _has(instructions: str) -> bool:
    return getattr(torch.cpu, f"_is_{instructions}_supported")()


@WeightCopies
def _packed(weight: Tensor) -> Tensor:
    """In bf16 and oneDNN's order. Autocast would cast the weight for each batch."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16().contiguous(), None)


def _conv2d(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    if rest[1:] == ((1, 1), (1, 1), (1, 1), 1) and _suits_winograd(x, weight):
        return winograd_conv(x.to(product_dtype(x)), weight, rest[0])
    return F.conv2d(x, weight, *rest)


def _fused_conv(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """What `conv_relu` calls."""
    if rest[1:6] == ((1, 1), (1, 1), (1, 1), 1, "relu") and _suits_winograd(x, weight):
        return winograd_conv(x, weight, rest[0], relu=True)
    return _FUSED_CONV(x, weight, *rest)


def _suits_winograd(x: Tensor, weight: Tensor) -> bool:
    # AMX multiplies so fast that the transforms are expected to cost more than they save.
    if product_dtype(x) == torch.bfloat16 and _has("amx_tile"):
        return False
    if x.ndim != 4 or weight.shape[2:] != (3, 3):
        return False
    return min(weight.shape[:2]) >= MIN_CHANNELS and x.shape[2:].numel() >= MIN_PIXELS
