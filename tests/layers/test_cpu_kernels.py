import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from detcap.layers import cpu_kernels
from detcap.layers.conv import Geometry, conv_relu
from detcap.layers.copies import WeightCopies
from detcap.layers.cpu_kernels import CpuKernels, winograd_conv

needs_bf16 = pytest.mark.skipif(
    not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 here"
)


@pytest.fixture
def with_bf16(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_has", lambda instructions: instructions == "avx512_bf16")


def error(result, exact):
    return float((result - exact).norm() / exact.norm())


def operators(function):
    with torch.profiler.profile() as profile:
        result = function()
    return result, {event.name for event in profile.events()}


@pytest.mark.parametrize("size", [(1, 1), (4, 8), (7, 13), (38, 150), (5, 1400)])
@pytest.mark.parametrize("bias", [None, torch.arange(5.0)])
def test_winograd_equals_convolution(size, bias):
    x, weight = torch.randn(2, 3, *size), torch.randn(5, 3, 3, 3) / 5
    expected = F.conv2d(x, weight, bias, padding=1)
    torch.testing.assert_close(winograd_conv(x, weight, bias), expected, atol=2e-5, rtol=0)


def test_winograd_in_bf16_rounds_less_than_with_the_usual_points():
    x, weight = torch.randn(1, 64, 24, 24).relu(), torch.randn(64, 64, 3, 3)
    result = winograd_conv(x.bfloat16(), weight, None)
    # The points 0, ±1 and ±2 give 0.025.
    assert result.dtype == torch.bfloat16 and error(result, F.conv2d(x, weight, padding=1)) < 0.016


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=needs_bf16)])
@pytest.mark.parametrize(
    "module, shape, replaced",
    [
        (nn.Linear(512, 512), (2, 3, 512), True),
        (nn.Linear(512, 512, bias=False), (40, 512), True),
        (nn.LSTMCell(256, 256), (3, 256), True),
        (nn.Conv2d(128, 128, 3, padding=1), (1, 128, 29, 34), True),
        (nn.Conv2d(128, 128, 3, 2, 1), (1, 128, 29, 34), False),
        (nn.Linear(4, 4), (3, 4), False),
    ],
)
@torch.no_grad()
def test_cpu_kernels_equal_pytorchs(module, shape, replaced, bf16, with_bf16):
    args = [torch.randn(shape)]
    if isinstance(module, nn.LSTMCell):
        args.append((torch.randn(shape), torch.randn(shape)))
    with torch.autocast("cpu", enabled=bf16), CpuKernels():
        result, names = operators(lambda: module(*args))
    assert bool({"aten::linear", "aten::conv2d"} & names) != replaced
    for ours, exact in zip(tree_leaves(result), tree_leaves(module(*args)), strict=True):
        assert error(ours, exact) < (0.025 if bf16 else 1e-5)


@needs_bf16
@torch.no_grad()
def test_amx_convolves_directly(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_has", lambda instructions: True)
    conv, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(1, 128, 30, 30)
    with torch.autocast("cpu"), CpuKernels():
        assert "aten::conv2d" in operators(lambda: conv(x))[1]


@torch.no_grad()
def test_a_large_fused_convolution_takes_winograds_algorithm():
    x, weight, bias = torch.randn(1, 128, 30, 30), torch.randn(128, 128, 3, 3), torch.randn(128)
    with CpuKernels():
        result = conv_relu(x, weight, bias, Geometry(padding=(1, 1)))
    assert torch.equal(result, winograd_conv(x, weight, bias).relu())


def test_gradients_pass_the_kernels_by():
    conv = nn.Conv2d(128, 128, 3, padding=1)
    with CpuKernels():
        conv(torch.ones(1, 128, 30, 30)).sum().backward()
    assert conv.weight.grad[0, 0, 1, 1] == 900


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], 1.0, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[3, 5].add_(1),
        lambda weight: weight.data[37].zero_(),
        lambda weight: setattr(weight, "data", weight.data * 2),
        fused_step,
    ],
)
@torch.no_grad()
def test_copies_follow_their_weights(change):
    copies, weight = WeightCopies(torch.clone), nn.Parameter(torch.randn(100, 80))
    assert copies(weight) is copies(weight) and copies(weight[:50]) is copies(weight[:50])
    change(weight)
    for part in weight, weight[:50], weight[50:], weight[:, 3:9], weight.T:
        assert torch.equal(copies(part), part)


@torch.no_grad()
def test_a_change_between_batches_is_seen():
    layer, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(1, 128, 30, 30)
    for _ in range(2):
        with CpuKernels():
            result = layer(x)
        assert error(result, layer(x)) < 1e-5
        layer.weight.data[77].neg_()


def test_a_copy_is_freed_with_its_weight():
    copies, weight = WeightCopies(torch.clone), torch.randn(4, 4)
    copy = weakref.ref(copies(weight[:2]))
    assert copy() is not None
    del weight
    gc.collect()
    assert copy() is None


def test_tanh_and_gelu_as_sigmoids_equal_pytorchs():
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, 0, 1e4])])
    torch.testing.assert_close(cpu_kernels.gelu_tanh(x), nn.GELU("tanh")(x))
    torch.testing.assert_close(cpu_kernels.tanh_(x.clone()), x.tanh(), atol=1e-6, rtol=0)
