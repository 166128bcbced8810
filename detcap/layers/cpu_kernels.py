"""Faster CPU kernels for large linear layers and 3x3 convolutions, in fp32 and bf16."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .backend import product_dtype
from .copies import WeightCopies, base_tensor, one_batch

# Below these sizes, the usual kernels are as fast.
MIN_WEIGHTS = 2**16
MIN_CHANNELS, MIN_PIXELS = 128, 900
SMALL_MODULE = 2**20  # weights in its largest layer

_FUSED_CONV: Any = getattr(torch.ops.mkldnn, "_convolution_pointwise", None)
_LINEAR: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
# Winograd's interpolation points. They give half the rounding error of the paper's 0, ±1 and ±2,
# which matters in bf16.
_POINTS = np.array([0, 0.75, -0.75, 1.5, -1.5])
# Tiles per round, times a value's bytes: enough for efficient products, few enough for the cache.
_ROUND = 1280


class CpuKernels(TorchFunctionMode):
    """A context in which this thread's layers use these kernels, for one batch of inference.

    Args:
        linear: gets the large fp32 linear layers first, and may pass them on by returning None.
        attention: takes the place of `F.scaled_dot_product_attention`.
    """

    def __init__(
        self,
        linear: Callable[..., Tensor | None] = lambda *_: None,
        attention: Callable[..., Tensor] = F.scaled_dot_product_attention,
    ) -> None:
        super().__init__()
        self._first = linear
        self._kernels: dict[Any, Any] = {
            F.conv2d: _conv2d,
            _FUSED_CONV: _fused_conv,
            F.linear: self._linear,
            F.scaled_dot_product_attention: attention,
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
        if func in self._kernels and not kwargs and _has_kernels_for(args[0]):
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
        """`torch.lstm_cell`, with its products by `_linear`."""
        if parameters[0].numel() < MIN_WEIGHTS:
            return torch.lstm_cell(x, state, *parameters)
        gates = self._linear(x, *parameters[::2]) + self._linear(state[0], *parameters[1::2])
        admit, keep, update, show = gates.chunk(4, -1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * update.tanh()
        return show.sigmoid() * cell.tanh(), cell


def plain_if_small(module: nn.Module) -> AbstractContextManager:
    """A context that runs a small module in fp32 on a CPU without `CpuKernels`.

    Its time is Python's, to which a mode would only add at each call.
    """
    is_small = all(x.is_cpu and x.numel() < SMALL_MODULE for x in module.parameters())
    plain = is_small and not torch.is_autocast_enabled("cpu")
    return torch._C.DisableTorchFunction() if plain else nullcontext()


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU's tanh approximation. As a sigmoid, it takes a CPU less than half the time."""
    if not _suits_sigmoid(x):
        return F.gelu(x, approximate="tanh")
    factor = 2 * math.sqrt(2 / math.pi)
    return x.square().mul_(0.044715 * factor).add_(factor).mul_(x).sigmoid_().mul_(x)


def tanh_(x: Tensor) -> Tensor:
    """tanh, which may overwrite its input. As a sigmoid, it takes a CPU a third of the time."""
    return x.mul_(2).sigmoid_().mul_(2).sub_(1) if _suits_sigmoid(x) else x.tanh()


def _suits_sigmoid(x: Tensor) -> bool:
    is_plain = x.is_cpu and x.dtype == torch.float32 and not x.requires_grad
    return is_plain and not torch.compiler.is_compiling()


def _has_kernels_for(x: Tensor) -> bool:
    if torch.is_grad_enabled() or x.dtype not in (torch.float32, torch.bfloat16):
        return False
    dtype = product_dtype(x)
    return dtype == torch.float32 or (dtype == torch.bfloat16 and has_fast_bf16())


def has_fast_bf16() -> bool:
    """Whether the processor has bf16 instructions, and `ONEDNN_MAX_CPU_ISA` leaves them on."""
    return _has("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@functools.cache
def _has(instructions: str) -> bool:
    return getattr(torch.cpu, f"_is_{instructions}_supported")()


@WeightCopies
def _packed(weight: Tensor) -> Tensor:
    """The weight in bf16 and oneDNN's order. Autocast would cast it for each batch."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16().contiguous(), None)


def _conv2d(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    if rest[1:] == ((1, 1), (1, 1), (1, 1), 1) and _suits_winograd(x, weight):
        return winograd_conv(x.to(product_dtype(x)), weight, rest[0])
    return F.conv2d(x, weight, *rest)


def _fused_conv(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """Takes the place of the oneDNN operator that `conv_relu` calls."""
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


def winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` with a quarter of the multiplications.

    This is F(4x4, 3x3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks",
    2016. It has no gradients, and its result is channels last and of x's type.

    Args:
        x: (B, C, H, W).
        weight, bias: (outputs, C, 3, 3) and (outputs,).
        relu: whether a ReLU follows.
    """
    images, channels, height, width = x.shape
    rows, columns, outputs = -(-height // 4), -(-width // 4), len(weight)
    (to_tiles, _, from_tiles), filters = _transforms(x.dtype), _filters(weight, x.dtype)
    result = x.new_empty(images, rows * 4, columns * 4, outputs)
    bias = x.new_zeros(outputs) if bias is None else bias.to(x.dtype)
    rounds = math.ceil(rows * columns * x.element_size() / _ROUND)
    step = math.ceil(rows / rounds)
    for image, target in zip(x.permute(0, 2, 3, 1), result, strict=True):
        for row in range(0, rows, step):
            top, bottom = 4 * row - 1, 4 * min(row + step, rows) + 1
            margins = 1, 4 * columns + 1 - width, max(-top, 0), max(bottom - height, 0)
            band = F.pad(image[max(top, 0) : bottom], (0, 0, *margins))
            tiles = band.unfold(0, 6, 4).unfold(1, 6, 4).permute(3, 4, 0, 1, 2).reshape(36, -1)
            products = torch.bmm((to_tiles @ tiles).view(36, -1, channels), filters)
            tiles = (from_tiles @ products.flatten(1)).view(4, 4, -1, columns, outputs)
            out = target[top + 1 : bottom - 1].view(-1, 4, columns, 4, outputs)
            torch.add(tiles.permute(2, 0, 3, 1, 4), bias, out=out)
            if relu:
                out.relu_()
    return result[:, :height, :width].contiguous().permute(0, 3, 1, 2)


@functools.cache
def _transforms(dtype: torch.dtype) -> list[Tensor]:
    """Toom-Cook's matrices in two dimensions: (36, 36) input, (36, 9) filter, (16, 36) output."""
    others = [np.delete(_POINTS, i) for i in range(len(_POINTS))]
    inputs = np.array([*(np.append(np.poly(x)[::-1], 0) for x in others), np.poly(_POINTS)[::-1]])
    scales = np.array([*(np.prod(p - x) for p, x in zip(_POINTS, others, strict=True)), 1])
    filters, outputs = (
        np.vstack([np.vander(_POINTS, n, increasing=True), np.eye(n)[-1]]) for n in (3, 4)
    )
    matrices = inputs, filters / scales[:, None], outputs.T
    return [torch.tensor(np.kron(m, m), dtype=dtype, device="cpu") for m in matrices]


@WeightCopies
def _filters(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """(36, inputs, outputs)"""
    filters = _transforms(torch.float32)[1] @ weight.float().permute(2, 3, 0, 1).reshape(9, -1)
    return filters.view(36, *weight.shape[:2]).to(dtype).mT
