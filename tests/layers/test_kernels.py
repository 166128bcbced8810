import re
import sys

import pytest
import torch

from detcap.layers import cpu_kernels
from detcap.layers.backend import has_triton
from detcap.layers.conv import Geometry, conv_relu, has_fused_kernel
from detcap.layers.cpu_kernels import CpuKernels
from detcap.layers.winograd import winograd_conv
from tests.helpers import ROOT, run


def test_triton_kernels_compile_for_a_gpu():
    pytest.importorskip("triton")
    output = run([sys.executable, "tests/layers/compile_kernels.py"], TRITON_INTERPRET="0")
    sources = "".join(x.read_text() for x in (ROOT / "detcap/layers").glob("*_triton.py"))
    assert set(re.findall(r"compiled (\w+)", output)) == set(re.findall(r"(\w+_kernel)\[", sources))


@pytest.mark.gpu
def test_a_gpu_gets_the_fast_kernels():
    device = torch.device("cuda", 0)
    assert has_triton(device) and has_fused_kernel(device, torch.float16)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize(
    "geometry", [Geometry((2, 2), (1, 1)), Geometry((1, 1), (2, 2), (2, 2), 2)]
)
def test_fused_convolution(device, with_residual, geometry):
    x = torch.randn(2, 16, 9, 11, device=device).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(8, 16 // geometry.groups, 3, 3, device=device) / 8
    bias = torch.randn(8, device=device)
    plain = torch.nn.functional.conv2d(x, weight, bias, *geometry)
    residual = torch.randn_like(plain) if with_residual else None
    expected = (plain + residual if with_residual else plain).relu()
    weight = weight.contiguous(memory_format=torch.channels_last)
    result = conv_relu(x, weight, bias, geometry, residual)
    torch.testing.assert_close(result, expected, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("size", [(1, 1), (4, 8), (7, 13), (38, 150)])
@pytest.mark.parametrize("bias", [None, torch.arange(5.0)])
def test_winograd_equals_convolution(size, bias):
    x, weight = torch.randn(2, 3, *size), torch.randn(5, 3, 3, 3) / 5
    expected = torch.nn.functional.conv2d(x, weight, bias, padding=1)
    torch.testing.assert_close(winograd_conv(x, weight, bias), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "module, shape, replaced",
    [
        (torch.nn.Linear(512, 512), (2, 3, 512), True),
        (torch.nn.LSTMCell(256, 256), (3, 256), True),
        (torch.nn.Conv2d(256, 256, 3, padding=1), (1, 256, 99, 102), True),
        (torch.nn.Conv2d(256, 256, 3, 2, 1), (1, 256, 99, 102), False),
        (torch.nn.Linear(4, 4), (3, 4), False),
    ],
)
@torch.no_grad()
def test_cpu_kernels_equal_pytorchs(module, shape, replaced):
    args = [torch.randn(shape)]
    if isinstance(module, torch.nn.LSTMCell):
        args.append((torch.randn(shape), torch.randn(shape)))
    with CpuKernels(), torch.profiler.profile() as profile:
        result = module(*args)
    usual = {"aten::linear", "aten::conv2d"} & {event.name for event in profile.events()}
    assert bool(usual) != replaced
    torch.testing.assert_close(result, module(*args), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_large_fused_convolution_takes_winograds_algorithm(monkeypatch):
    for name in "MIN_CHANNELS", "MIN_PIXELS", "MIN_CHANNELS_AVX2", "MIN_VALUES_AVX2":
        monkeypatch.setattr(cpu_kernels, name, 8)
    x, weight, bias = torch.randn(1, 8, 9, 10), torch.randn(8, 8, 3, 3) / 8, torch.randn(8)
    with CpuKernels():
        result = conv_relu(x, weight, bias, Geometry(padding=(1, 1)))
    assert torch.equal(result, winograd_conv(x, weight, bias).relu())


def test_a_triton_that_cannot_start_is_reported_once_with_the_remedy(monkeypatch, caplog):
    pytest.importorskip("triton")

    def fail(*args, **options):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "zeros", fail)
    assert not any(has_triton(torch.device("cuda", 99)) for _ in range(2))
    assert caplog.text.count("C compiler). ") == caplog.text.count("cuda-cudart-dev") == 1
