"""3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications."""

import torch
from torch import Tensor
from torch.nn import functional as F

# Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_FILTER = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # times 24
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
# Tiles per round: enough for efficient products, few enough to stay in the cache.
TILES = 320


def winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)`, channels last and without gradients."""
    images, channels, height, width = x.shape
    rows, columns, outputs = -(-height // 4), -(-width // 4), len(weight)
    to_tiles, to_filters, from_tiles = (
        torch.kron(m, m) for m in map(x.new_tensor, (_INPUT, _FILTER, _OUTPUT))
    )
    filters = to_filters / 24**2 @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    filters = filters.view(36, outputs, channels).mT
    result = x.new_empty(images, rows * 4, columns * 4, outputs)
    bias = x.new_zeros(outputs) if bias is None else bias
    step = max(1, TILES // columns)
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
