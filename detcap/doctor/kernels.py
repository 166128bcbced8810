"""Each fast kernel of a device against plain PyTorch or Detectron2 on the CPU."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..layers import backend, conv, matching, nms, roi_align
from ..layers.cpu_kernels import MIN_CHANNELS, MIN_PIXELS, CpuKernels
from ..runtime.compare import first_difference
from ..runtime.execution import Execution
from ..runtime.graphs import to_device
from ..runtime.int8.linear import int8_linear
from .fused import fused_cases
from .outcomes import Failed
from .sample import random_boxes

# A kernel's name, its result, the reference's, and the tolerance.
Cases = Iterator[tuple[str, Any, Any, float]]


def check_kernels(device: torch.device) -> str:
    """The `kernels` check."""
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
    boxes = (random_boxes(torch.default_generator, 2, 1100) * 200).round()
    args = boxes, torch.randint(3, (2, 1100)), torch.rand(2, 1100) < 0.9
    yield "NMS", nms.nms_mask(*to_device(args, device), 0.5), nms.nms_mask_reference(*args, 0.5), 0
    args = boxes, boxes[:, :6] + 3, torch.arange(6) < torch.tensor([[6], [2]])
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
    boxes = random_boxes(torch.default_generator, 2, 30) * 128
    expected = pooler(maps, [Boxes(row) for row in boxes])

    def pool() -> Tensor:
        return roi_align.multilevel_roi_align(pooler, *to_device((maps, boxes), device))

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
