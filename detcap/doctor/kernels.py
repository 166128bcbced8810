"""Each fast kernel of a device against plain PyTorch or Detectron2 on the CPU."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..layers import attention, backend, beams, boxes, conv, matching, roi_align, steps
from ..layers.cpu_kernels import MIN_CHANNELS, MIN_PIXELS, CpuKernels
from ..runtime.compare import first_difference
from ..runtime.execution import Execution
from ..runtime.graphs import to_device
from ..runtime.int8.linear import int8_linear
from . import Failed
from .sample import random_boxes

# A kernel's name, its result, the reference's, and the tolerance.
Cases = Iterator[tuple[str, Any, Any, float]]
_DIFFERENTIABLE = attention.two_attentions, steps.lstm_cell


def check_kernels(device: torch.device) -> str:
    """Check that each fast kernel of the device equals its reference."""
    left_out = backend.too_old(device) if device.type == "cuda" else "Triton's kernels need a GPU."
    if not left_out and (problem := backend.triton_problem(device)):
        raise Failed(problem)
    torch.manual_seed(0)
    names = []
    for cases in _boxes, _fused, _pooling, _convolution, _cpu_only:
        for name, actual, expected, tolerance in cases(device):
            if difference := first_difference(actual, expected, tolerance, tolerance):
                raise Failed(f"{name}: {difference}")
            names.append(name)
    compared = f"equal to their references: {', '.join(dict.fromkeys(names))}"
    return f"{compared}. Not run: {left_out}" if left_out else compared


def _boxes(device: torch.device) -> Cases:
    corners = (random_boxes(torch.default_generator, 2, 1100) * 200).round()
    args = corners, torch.randint(3, (2, 1100)), torch.rand(2, 1100) < 0.9
    kept = boxes.nms_mask(*to_device(args, device), 0.5)
    yield "NMS", kept, boxes.nms_mask_reference(*args, 0.5), 0
    args = corners, corners[:, :6] + 3, torch.arange(6) < torch.tensor([[6], [2]])
    matches = matching.match_boxes(*to_device(args, device))
    yield "box matching", matches, matching.match_boxes_reference(*args), 1e-5


def _fused(device: torch.device) -> Cases:
    if backend.has_triton(device):
        used = (Execution().dtype(device, training) for training in (False, True))
        for dtype in dict.fromkeys([torch.float32, *used]):
            yield from fused_cases(device, dtype)


def _pooling(device: torch.device) -> Cases:
    pooler = ROIPooler(7, (1 / 4, 1 / 8, 1 / 16), 0, "ROIAlignV2", 32, 3)
    maps = [torch.randn(2, 40, 128 // x, 128 // x, requires_grad=True) for x in (4, 8, 16)]
    corners = random_boxes(torch.default_generator, 2, 30) * 128
    expected = pooler(maps, [Boxes(row) for row in corners])

    def pool() -> Tensor:
        return roi_align.multilevel_roi_align(pooler, *to_device((maps, corners), device))

    with torch.no_grad():
        pooled = pool()
    yield "RoIAlign", pooled, expected, 1e-3
    weights = torch.randn_like(expected)
    ours, theirs = (torch.autograd.grad(x, maps, weights) for x in (pool().cpu(), expected))
    yield "RoIAlign's gradient", ours, theirs, 1e-3


def _convolution(device: torch.device) -> Cases:
    geometry, dtype = conv.Geometry(padding=(1, 1)), Execution().dtype(device, training=False)
    if not conv.has_fused_kernel(device, dtype):
        return
    x, residual = torch.randn(2, 2, 16, 20, 24).to(dtype)
    weight, bias = (torch.randn(16, 16, 3, 3) / 12).to(dtype), torch.randn(16).to(dtype)
    for extra in [], [residual]:
        exact = [t.float().clone() for t in (x, weight, bias, *extra)]
        fast = [t.to(device, memory_format=torch.channels_last) for t in (x, weight, *extra)]
        yield (
            "fused convolution",
            conv.conv_relu(fast[0], fast[1], bias.to(device), geometry, *fast[2:]).float(),
            conv.conv_relu_reference(exact[0], exact[1], exact[2], geometry, *exact[3:]),
            0.05,
        )


def _cpu_only(device: torch.device) -> Cases:
    if device.type != "cpu":
        return
    wide, rows = MIN_CHANNELS, torch.randn(3, 512)
    image = torch.randn(1, wide, 30, MIN_PIXELS // 30)
    linear, usual = nn.Linear(512, 512), Execution().dtype(device, training=False)
    modules: tuple[tuple[str, nn.Module, list[Any]], ...] = (
        ("linear layer", linear, [rows]),
        ("LSTM cell", nn.LSTMCell(512, 512), [rows, (rows / 2, -rows)]),
        ("Winograd convolution", nn.Conv2d(wide, wide, 3, padding=1), [image]),
    )
    for (name, module, args), half in itertools.product(modules, {False, usual != torch.float32}):
        with torch.no_grad():
            with torch.autocast("cpu", enabled=half), CpuKernels():
                actual = tree_map(Tensor.float, module(*args))
            expected = module(*args)
        yield name + " in bf16" * half, actual, expected, 0.15 if half else 1e-3
    rounded = int8_linear(rows, linear.weight, linear.bias)
    yield "linear layer in int8", rounded, linear(rows).detach(), 0.05


def fused_examples(dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """Each `fused` function, with arguments of odd sizes that mostly need several blocks."""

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

    yield steps.lstm_cell, values(1, 2, 1200), values(1, 2, 1200), values(1, 2, 300)
    yield steps.lstm_cell, values(1, 2, 1200), values(1200), values(1, 2, 300)
    yield steps.embed_relu, position, torch.randn(3, 600)
    yield steps.gated_tanh, values(2, 300) * 3, values(2, 300) * 3
    yield steps.add_norm, torch.randn(2, 2, 50), values(2, 2, 50), *torch.randn(2, 50), 1e-5


def _outcome(function: Any, args: list[Any], device: torch.device, exact: bool = False) -> Any:
    """A call's results, gradients and arguments afterwards. `exact` calls the reference."""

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


def fused_cases(device: torch.device, dtype: torch.dtype) -> Cases:
    """Each example's name, its outcome on the device, the reference's, and the tolerance."""
    tolerance = max(2e-4, 10 * torch.finfo(dtype).eps)
    for function, *args in fused_examples(dtype):
        expected = _outcome(function, args, torch.device("cpu"), exact=True)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            actual = _outcome(function, args, device)
        yield function.__name__, actual, expected, tolerance
