"""Convolution, residual sum and ReLU in one kernel, where the device has one."""

import functools
import logging
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

logger = logging.getLogger(__name__)


class Geometry(NamedTuple):
    """A convolution's options, in the order of `F.conv2d`'s arguments."""

    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1


def conv_relu(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, residual: Tensor | None = None
) -> Tensor:
    """relu(conv(x) + residual), all of one type.

    Args:
        x: (B, C, H, W).
        weight, bias, geometry: as for `F.conv2d`.
        residual: of the result's shape. Without gradients it may be overwritten.
    """
    tensors = (x, weight) if residual is None else (x, weight, residual)
    needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    # cuDNN's fused engines want plain convolutions over aligned channels.
    fits = x.is_cpu or (geometry.groups == 1 and weight.shape[0] % 8 == weight.shape[1] % 8 == 0)
    if fits and not needs_grad and type(x) is Tensor and has_fused_kernel(x.device, x.dtype):
        return _fused(x, weight, bias, geometry, residual)
    return conv_relu_reference(x, weight, bias, geometry, residual)


def conv_relu_reference(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, residual: Tensor | None = None
) -> Tensor:
    """`conv_relu` as separate PyTorch operations."""
    result = F.conv2d(x, weight, bias, *geometry)
    return (result if residual is None else result.add_(residual)).relu_()


def breaks_channels_last(module: nn.Module) -> bool:
    """Whether training this layer on a CPU is unsafe with channels-last inputs or filters.

    oneDNN's AVX2 kernel for the weight gradient of a strided 1x1 convolution overruns its buffer
    with fewer than 8 input channels. It then crashes, hangs, or gives a wrong gradient.
    """
    if not isinstance(module, nn.Conv2d):
        return False
    is_narrow = module.in_channels // module.groups < 8
    return is_narrow and module.kernel_size == (1, 1) and max(module.stride) > 1


@functools.cache
def has_fused_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `conv_relu` is one kernel. That depends on the build, so a small case is tried."""
    # cuDNN's fusion has no bf16. oneDNN's works in place, and so could hide an overflow of fp16.
    unfused = {"cuda": torch.bfloat16, "cpu": torch.float16}
    if device.type not in unfused or dtype == unfused[device.type]:
        return False
    values = torch.arange(2 * 8 * 4 * 4, device=device).sin().to(dtype)
    x, weight, bias = values.view(2, 4, 4, 8), values[:64].view(8, 1, 1, 8), values[:8]
    args = x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, Geometry()
    try:
        for residual in None, args[0].clone():
            expected = conv_relu_reference(*args, residual)
            torch.testing.assert_close(_fused(*args, residual), expected, atol=0.1, rtol=0.05)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, AttributeError, RuntimeError) as error:
        logger.info("No fused convolution for %s on %s: %s", dtype, device, error)
        return False
    return True


def _fused(
    x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, residual: Tensor | None
) -> Tensor:
    if x.is_cuda:
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)
    args = weight, bias, geometry.padding, geometry.stride, geometry.dilation, geometry.groups
    if residual is None:
        return torch.ops.mkldnn._convolution_pointwise(x, *args, "relu", [], "")
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        residual, x, *args, "add", None, "relu", [], None
    )
