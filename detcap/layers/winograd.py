"""3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .copies import WeightCopies

# These give half the rounding error of the paper's 0, ±1 and ±2, which matters in bf16.
_POINTS = np.array([0, 0.75, -0.75, 1.5, -1.5])
# Tiles per round, times a value's bytes: enough for efficient products, few enough for the cache.
_ROUND = 1280


def winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` in x's type, channels last and without gradients."""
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
