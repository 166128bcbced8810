import re
import sys

import pytest
import torch

from detcap.layers.backend import has_triton
from detcap.layers.conv import Geometry, conv_relu, has_fused_kernel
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


def test_a_triton_that_cannot_start_is_reported_once_with_the_remedy(monkeypatch, caplog):
    pytest.importorskip("triton")

    def fail(*args, **options):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "zeros", fail)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    assert not any(has_triton(torch.device("cuda", 99)) for _ in range(2))
    assert caplog.text.count("C compiler). ") == caplog.text.count("cuda-cudart-dev") == 1


def test_a_pascal_card_gets_the_references(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    assert not has_triton(torch.device("cuda", 98))
    assert "capability 7.0 (Volta), and this GPU has 6.1" in caplog.text
