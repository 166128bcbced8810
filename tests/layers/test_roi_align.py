import pytest
import torch
import torchvision
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes

from detcap.layers import roi_align
from tests.helpers import random_boxes

POOLERS = [("ROIAlignV2", 0), ("ROIAlignV2", 2), ("ROIAlign", 0)]


def pyramid(kind, ratio, device="cpu"):
    pooler = ROIPooler(3, (1 / 4, 1 / 8, 1 / 16), ratio, kind, 24, 3)
    maps = [torch.randn(2, 6, 64 // s, 96 // s, device=device) for s in (4, 8, 16)]
    boxes = random_boxes(2, 5) * torch.tensor([96, 64, 96, 64])
    boxes[0, 0], boxes[1, 1] = torch.tensor([0, 0, 96, 64]), torch.tensor([90, 60, 96, 63.5])
    boxes[1, 2] = 0  # padding
    return pooler, [x.requires_grad_() for x in maps], boxes.to(device)


def assert_equals_stock(pooler, maps, boxes):
    ours = roi_align.multilevel_roi_align(pooler, maps, boxes)
    stock = pooler(maps, [Boxes(row) for row in boxes])
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(stock)
    grads = [torch.autograd.grad(x, maps, weights) for x in (ours, stock)]
    assert all(grad.abs().sum() > 0 for grad in grads[1])
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind, ratio", POOLERS)
def test_reference_equals_detectron2(kind, ratio):
    assert_equals_stock(*pyramid(kind, ratio))


@pytest.mark.parametrize("kind, ratio", POOLERS)
def test_triton_equals_detectron2(triton_device, monkeypatch, kind, ratio):
    monkeypatch.setattr(roi_align, "has_triton", lambda device: True)
    monkeypatch.delattr(roi_align, "pyramid_pool_reference")
    assert_equals_stock(*pyramid(kind, ratio, triton_device))


@pytest.mark.parametrize("kind, ratio", POOLERS)
@torch.no_grad()
def test_the_cpu_kernel_equals_detectron2(monkeypatch, kind, ratio):
    monkeypatch.delattr(roi_align, "pyramid_pool_reference")
    pooler, maps, boxes = pyramid(kind, ratio)
    ours = roi_align.multilevel_roi_align(pooler, maps, boxes)
    torch.testing.assert_close(ours, pooler(maps, [Boxes(x) for x in boxes]), atol=1e-4, rtol=1e-4)


def test_half_precision_does_not_round_boxes():
    feature = (torch.arange(1100.0) - 1000).clamp(-99).expand(1, 1, 4, -1).bfloat16()
    pooler = ROIPooler(1, (1.0,), 1, "ROIAlignV2")
    boxes = torch.tensor([[[1001.0, 0, 1003, 2]]])
    with torch.autocast("cpu", torch.bfloat16):
        assert roi_align.multilevel_roi_align(pooler, [feature], boxes).item() == 1.5
        assert roi_align.dense_roi_align(feature, boxes, 1, 1.0).item() == 1.5


@pytest.mark.parametrize("size", [1, 3, 16])
def test_dense_equals_torchvision(size):
    feature = torch.randn(2, 5, 7, 11)
    boxes = random_boxes(2, 20) * torch.tensor([88, 56, 88, 56])
    boxes[0, 0], boxes[1, 0] = torch.tensor([0, 0, 88, 56]), 0
    expected = torchvision.ops.roi_align(feature, list(boxes), size, 1 / 8, 0, True)
    pooled = roi_align.dense_roi_align(feature, boxes, size, 1 / 8)
    torch.testing.assert_close(pooled.flatten(0, 1), expected.flatten(2).transpose(1, 2))
