"""Whole models when fp16 overflows, memory runs out, or a job is too short for graphs."""

import itertools

import pytest
import torch

from detcap.layers import conv
from detcap.runtime.graphs import GraphCache
from tests.helpers import FIXED, HEADS, STOCK, assert_same_captions, picture, tiny_model

FP16, NBT = ("MODEL.CAPTION.PRECISION", "fp16"), (HEADS, ["NBT"])
PATIENCE = GraphCache.patience


@torch.no_grad()
def enlarge(model, place):
    """Make some activations too large for fp16, and leave fp32 something to find."""
    head, predictor = model.roi_heads.box_head, model.roi_heads.box_predictor
    if place == "box head":
        head.fc1.weight.mul_(1e6)
        predictor.cls_score.weight.div_(1e6)
        predictor.bbox_pred.weight.div_(1e6)
    elif place == "proposals":
        model.proposal_generator.rpn_head.objectness_logits.bias.fill_(1e5)
    else:
        model.caption_heads["NBT"].decoder.words.bias[3] = 1e5
    return model


# On a CPU the stock box head is in fp32 anyway.
@pytest.mark.parametrize(
    "path, place",
    [*itertools.product([FIXED, STOCK], ["proposals", "decoder"]), (FIXED, "box head")],
)
def test_an_overflow_is_redone_in_fp32(graph_device, path, place, caplog):
    half, full = (enlarge(tiny_model(*graph_device, *NBT, *path, *x), place) for x in (FP16, ()))
    full.graphs.patience = PATIENCE
    for seed in range(2):
        ours, expected = (model([picture(seed)])[0] for model in (half, full))
        assert len(ours["instances"]) == len(expected["instances"]) > 0
        assert_same_captions(ours["captions"], expected["captions"])
    assert caplog.text.count("overflowed fp16") == 1 and half.inference.overflows == 2
    assert half.path_counts == {path[1]: 2} and half.graphs.failure is None


@pytest.fixture
def cudnn(monkeypatch):
    """cuDNN's fused operators on the CPU, with its ReLU that turns NaN into 0."""

    def add_relu(x, weight, residual, alpha, bias, *geometry):
        result = torch.conv2d(x, weight, bias, *geometry) + residual
        return torch.where(result > 0, result, 0)

    def fused(x, weight, bias, geometry, residual):
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)

    monkeypatch.setattr(conv, "_fused", fused)
    monkeypatch.setattr(conv, "has_fused_kernel", lambda *_: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_convolution_add_relu", add_relu, "CPU")
        library.impl("cudnn_convolution_relu", lambda x, w, *r: add_relu(x, w, 0, 1, *r), "CPU")
        yield


@pytest.mark.parametrize("path", [FIXED, STOCK])
@pytest.mark.parametrize("stage", ["res2", "res4"])
@torch.no_grad()
def test_an_overflow_that_a_fused_relu_hides_is_noticed(cudnn, path, stage):
    half, full = (tiny_model(*NBT, *path, *x) for x in (FP16, ()))
    half([picture()])
    assert half.inference.overflows == 0
    for model in half, full:
        block = getattr(model.backbone.bottom_up, stage)[-1]
        block.conv1.norm.bias[0] = 70000
        block.conv2.weight[:, 0] = 0  # and 0 times infinity is NaN
    ours, expected = (model([picture()])[0]["instances"] for model in (half, full))
    assert half.inference.overflows == 1
    torch.testing.assert_close(ours.scores, expected.scores)


def test_the_feature_cache_gets_no_overflow():
    half, full = (enlarge(tiny_model(*NBT, *x), "proposals") for x in (FP16, ()))
    ours, expected = (x.inference.detect_alone(picture()) for x in (half, full))
    assert len(expected.instances) > 0
    torch.testing.assert_close(ours.instances.scores, expected.instances.scores)


@pytest.mark.parametrize("path", [FIXED, STOCK])
def test_fp16_that_fits_is_left_alone(path):
    model = tiny_model(*path, *FP16)
    assert len(model([picture()])[0]["instances"]) > 0 and model.inference.overflows == 0


def test_too_little_memory_for_inference_names_the_keys(monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError

    model = tiny_model(*NBT)
    monkeypatch.setattr(model, "features", fail)
    with pytest.raises(torch.OutOfMemoryError, match=r"batch of 2 at 64x96.*TEST.IMS_PER_BATCH"):
        model([picture(0), picture(1)])


def test_a_short_job_does_the_work_of_eager_code_and_no_more(graph_device):
    model, sizes = tiny_model(*graph_device, *NBT), []
    model.graphs.patience = PATIENCE
    model.proposal_generator.rpn_head.register_forward_hook(
        lambda _, maps, __: sizes.append(len(maps[0][0]))
    )
    batch = [picture(i) for i in range(3)]
    waiting = model(batch)
    assert sizes == [3] and len(model.graphs) == 0
    model.graphs.expect(5000)
    model(batch)
    for a, b in zip(waiting, model(batch), strict=True):
        assert_same_captions(a["captions"], b["captions"])
    assert len(model.graphs) == 1
