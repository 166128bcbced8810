"""Traced and converted networks against the Detectron2 modules that they come from."""

import numpy as np
import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import FPN, ResNet
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from detectron2.modeling.backbone.resnet import BasicStem, BottleneckBlock
from torch import nn
from torch.nn import functional as F

from detcap.runtime.int8 import linear as int8
from detcap.runtime.int8.attention import attention
from detcap.runtime.int8.calibration import measure
from detcap.runtime.int8.convert import convert
from detcap.runtime.int8.network import Unsupported, trace
from detcap.runtime.int8.sessions import INPUT, start_session


def pyramid(top, **options):
    def block(inputs, stride):
        sizes = {"bottleneck_channels": 8, "norm": "FrozenBN"}
        return BottleneckBlock(inputs, 16 * stride, stride=stride, **sizes, **options)

    stages = [[block(8, 1), block(16, 1)], [block(16, 2)]]
    trunk = ResNet(BasicStem(3, 8, "FrozenBN"), stages, out_features=["res2", "res3"])
    for norm in trunk.modules():
        if isinstance(norm, FrozenBatchNorm2d):
            for tensor in norm.weight, norm.running_var:
                tensor.uniform_(0.5, 2)
            for tensor in norm.bias, norm.running_mean:
                tensor.normal_(std=0.3)
    top.in_feature = top.in_feature.replace("5", "3")
    return FPN(trunk, ["res2", "res3"], 8, top_block=top).eval()


def converted(function, samples):
    network = trace(function, samples[0])
    session = start_session(convert(network, measure(network, samples)), 1)

    def run(images):
        results = session.run(None, {INPUT: images.permute(0, 2, 3, 1).contiguous().numpy()})
        maps = zip(network.outputs, results, strict=True)
        return {name: torch.from_numpy(x).permute(0, 3, 1, 2) for name, x in maps}

    return run


def error(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("usual", [True, False])
@torch.no_grad()
def test_a_pyramid_gives_its_maps_at_any_size(usual):
    if usual:
        backbone = pyramid(LastLevelMaxPool())
    else:  # RetinaNet's top has a ReLU of a map that is a result too
        backbone = pyramid(LastLevelP6P7(32, 8, "res3"), num_groups=2, dilation=2)
    samples, images = list(torch.randn(4, 1, 3, 96, 96)), torch.randn(2, 3, 64, 80)
    network, expected = trace(backbone, images), backbone(images)
    exact, run = list(network.activations(images)), converted(backbone, samples)
    assert list(network.outputs) == list(expected)
    for name, index in network.outputs.items():
        assert error(exact[index], expected[name]) < 1e-5
        assert 0 < error(run(images)[name], expected[name]) < 0.07
        assert torch.equal(run(images)[name][1:], run(images[1:])[name])


@torch.no_grad()
def test_weak_and_dead_channels_keep_their_values():
    first, second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)
    first.weight[0] /= 50
    first.bias[0], first.weight[1], second.weight[2] = 0, 0, 0

    def function(x):
        return {"first": (x := first(x).relu()), "second": second(x)}

    images = torch.randn(1, 3, 32, 32)
    found, expected = converted(function, [images])(images), function(images)
    assert error(found["first"][:, 0], expected["first"][:, 0]) < 0.05
    assert error(found["second"], expected["second"]) < 0.05


@torch.no_grad()
def test_scores_are_not_rounded_to_256_levels():
    hidden, scores, images = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 1, 1), torch.randn(1, 3, 40, 40)

    def function(x):
        return {"scores": scores(hidden(x).relu())}

    found = converted(function, [images])(images)["scores"]
    assert len(found.unique()) > 1000 and error(found, function(images)["scores"]) < 0.05


@pytest.mark.parametrize(
    "step, words",
    [
        (Conv2d(3, 4, 1, norm=nn.GroupNorm(2, 4)), "group_norm"),
        (Conv2d(3, 4, 1, norm=nn.BatchNorm2d(4).train()), "batch_norm"),
        (FrozenBatchNorm2d(3), "does not follow"),
        (nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), "pad"),
        (nn.MaxPool2d(3, 2, ceil_mode=True), "max_pool2d"),
        (nn.Upsample(scale_factor=2, mode="bilinear"), "interpolate"),
        (lambda x: x.relu() if x.shape[2] > 99 else x, "shape"),
        (lambda x: x + 1, "constant"),
    ],
)
def test_what_would_be_misread_is_refused(step, words):
    with pytest.raises(Unsupported, match=words):
        trace(lambda x: {"map": step(x)}, torch.zeros(1, 3, 8, 8))


@pytest.fixture(params=["ONNX Runtime", "oneDNN"])
def linear(request, monkeypatch):
    if request.param == "oneDNN" and not hasattr(torch.ops.onednn, "qlinear_prepack"):
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(int8, "has_onednn", lambda: request.param == "oneDNN")
    monkeypatch.setattr(int8, "_CHUNK", 2000)
    return int8.int8_linear


@torch.no_grad()
def test_a_linear_layer_is_exact_integer_arithmetic_row_by_row(linear):
    layer = nn.Linear(96, 40)
    x = torch.randn(50, 96) * torch.logspace(-3, 3, 50)[:, None]
    # The greatest products, which would overflow 16 bits with weights of 8.
    x[0], x[1], x[2], layer.weight[0] = 1, 0, -1, 1
    found = linear(x.view(5, 10, 96), layer.weight, layer.bias).flatten(0, 1)

    def rounded(values, span, levels):
        step = span[:, None].clip(1e-30) / np.float32(levels)
        return np.rint(values / step) * step.astype(float)

    rows, weight = x.numpy(), layer.weight.numpy()
    span = rows.max(1).clip(0) - rows.min(1).clip(None, 0)
    product = rounded(rows, span, 254) @ rounded(weight, np.abs(weight).max(1), 63).T
    errors = np.abs(found.numpy() - product - layer.bias.numpy()).max(1)
    assert (errors < 1e-5 * span + 1e-6).all()
    assert torch.equal(linear(x[7:10], layer.weight, layer.bias), found[7:10])


@pytest.mark.parametrize("queries", [3, 70])
def test_attention_between_int8_layers_is_pytorchs(queries):
    query, key, value = (torch.randn(2, n, 3, 8).transpose(1, 2) for n in (queries, 9, 9))
    expected = F.scaled_dot_product_attention(query, key, value)
    torch.testing.assert_close(attention(query, key, value), expected)


@torch.no_grad()
def test_a_linear_layer_follows_its_weights(linear):
    layer, x = nn.Linear(64, 64), torch.randn(3, 64)
    for change in lambda: None, lambda: layer.weight[3, 5].add_(2), layer.weight.data.neg_:
        change()
        assert error(linear(x, layer.weight, None), F.linear(x, layer.weight)) < 0.05
