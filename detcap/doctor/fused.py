"""Each function that is marked `fused`, against its own PyTorch body on the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..layers import attention, beams, boxes, pointwise, recurrent, roi_align
from .sample import random_boxes

_DIFFERENTIABLE = attention.two_attentions, recurrent.lstm_cell


def examples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """Functions with their arguments. Sizes are odd, and most need more than one block."""

    def values(*shape: int) -> Tensor:
        return torch.randn(shape).to(dtype)

    def flags(*shape: int) -> Tensor:
        return torch.rand(shape) < 0.7

    corners = random_boxes(torch.default_generator, 2, 70) * 100
    deltas, scores = values(2, 70, 12) * 5, torch.rand(2, 70, 4)
    deltas[0, 1, 2], deltas[0, 2, 5], deltas[0, 3, 3], scores[1, 4, 3] = torch.tensor(
        [torch.nan, torch.inf, 100, torch.nan]
    )
    sizes, transform = torch.tensor([[90, 60], [70, 80]]), Box2BoxTransform((10, 9, 5, 4))
    yield boxes.decode_boxes, deltas, corners, scores, sizes, transform
    yield boxes.pairwise_iou, corners[:, :5], corners
    yield roi_align.bin_weights, corners[:, :2], 2, 0.2, 15, 19

    ended, index = torch.tensor([[0, 1, 0], [0, 0, 0]]) > 0, torch.randint(3, (2, 3, 4))
    yield beams.best_extensions, torch.randn(2, 3, 1100), scores[:, 0, :3], ended, flags(2, 1, 1100)
    yield beams.take_each, index[:, 0], values(2, 3, 2, 600), flags(2, 3, 5), index[..., 0]
    yield beams.ancestors, index

    mask, weights = flags(2, 9), torch.randn(2, 300) / 10
    mask[1] = False
    keys = values(2, 9, 300), values(2, 5, 300)
    yield attention.two_attentions, values(2, 2, 600), *keys, weights, mask
    yield attention.pointer_scores, values(2, 2, 300), values(2, 2, 300), keys[0], weights[0]
    used, last = ~mask[:, None] | ~flags(2, 3, 9), torch.randint(1098, 1109, (2, 3))
    yield attention.words_or_slots, torch.randn(2, 3, 1100), torch.randn(2, 3, 10), mask, used, last
    position = index[:, :2, 0]
    hidden = torch.cat([~flags(2, 2, 7), torch.arange(4) > position[..., None]], 2)
    prefix, cache = (values(2, 2, 7, 6), values(2, 2, 7, 6)), values(2, 2, 2, 2, 4, 6)
    yield attention.cached_attention, values(2, 2, 36), *prefix, cache, position, hidden

    yield recurrent.lstm_cell, values(1, 2, 1200), values(1, 2, 1200), values(1, 2, 300)
    yield recurrent.lstm_cell, values(1, 2, 1200), values(1200), values(1, 2, 300)
    yield pointwise.embed_relu, position, torch.randn(3, 600)
    yield pointwise.gated_tanh, values(2, 300) * 3, values(2, 300) * 3
    yield pointwise.add_norm, torch.randn(2, 2, 50), values(2, 2, 50), *torch.randn(2, 50), 1e-5


def outcome(function: Any, args: list[Any], device: torch.device, exact: bool = False) -> Any:
    """The results, any gradients, and the arguments as they are left; `exact`: by the reference."""

    def place(x: Tensor) -> Tensor:
        real = x.is_floating_point()
        x = x.to(device, torch.float32 if exact and real else x.dtype, copy=True)
        return x.requires_grad_(real and function in _DIFFERENTIABLE)

    args = tree_map_only(Tensor, place, args)
    results = tree_leaves((function.__wrapped__ if exact else function)(*args))
    tensors = [x for x in args if isinstance(x, Tensor)]
    if function is boxes.decode_boxes:  # the boxes of a row that is not finite mean nothing
        results[0] = results[0].view(*results[1].shape, -1)[results[1]]
    if function in _DIFFERENTIABLE:
        slopes = [torch.arange(x.numel()).sin().view(x.shape).to(x) for x in results]
        results += torch.autograd.grad(results, [x for x in tensors if x.requires_grad], slopes)
    return [x.detach().cpu().double() for x in results + tensors]


def fused_cases(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Any, Any, float]]:
    """Each example's name, its outcome on the device, the reference's, and the tolerance."""
    tolerance = max(2e-4, 10 * torch.finfo(dtype).eps)
    for function, *args in examples(dtype):
        expected = outcome(function, args, torch.device("cpu"), exact=True)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            actual = outcome(function, args, device)
        yield function.__name__, actual, expected, tolerance
