"""Inference as one graph: fixed shapes, no host reads, and Detectron2's own detections."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from detectron2.modeling import GeneralizedRCNN
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from detcap import CaptionTrainer, Guide
from detcap.batching.images import Padding, pad_images
from detcap.modeling.heads import UpDown
from detcap.runtime.graphs import GraphCache
from tests.helpers import FIXED, HEADS, SHORT, STOCK, assert_same_captions, picture, tiny_model

WISHES = {"guides": ["dog", Guide(box=[8, 8, 40, 40])], "required": ["car", "sunny"]}


def arguments(model, inputs):
    requests = model.branch.encode([model.branch.request_encoder.read(x) for x in inputs])
    return *pad_images(inputs, (96, 96), "cpu"), requests


def crowded(cfg, count):
    """Nine scenes tiled into each image, at sizes that Detectron2 pads as we do."""
    loader = CaptionTrainer.build_test_loader(cfg, "toy_test")
    scenes = [item["image"] for batch in loader for item in batch][: 9 * count]
    tiles = torch.stack(scenes).view(count, 3, 3, 3, 96, 96).permute(0, 3, 1, 4, 2, 5)
    return [{"image": x.reshape(3, 288, 288)[:, : 288 - 5 * i]} for i, x in enumerate(tiles)]


def assert_same_outputs(first, second):
    for a, b in zip(first, second, strict=True):
        assert_same_captions(a["captions"], b["captions"])
        assert_same_instances(a["instances"], b["instances"])


def assert_same_instances(a, b):
    assert len(a) == len(b)
    torch.testing.assert_close(a.scores, b.scores, atol=1e-4, rtol=0)
    # Near-equal scores may swap places.
    rows = [torch.cat([x.pred_boxes.tensor, x.pred_classes[:, None]], 1) for x in (a, b)]
    distance = (rows[0][:, None] - rows[1]).abs().amax(-1)
    assert len(a) == 0 or max(distance.amin(0).max(), distance.amin(1).max()) < 1e-2


@pytest.mark.parametrize("wishes", [{}, WISHES])
def test_runs_on_fake_tensors(wishes):
    model = tiny_model(*FIXED, *SHORT, "MODEL.CAPTION.CGO.VARIANTS", 2)
    args = arguments(model, [picture(0, **wishes), picture(1)])
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
        found, ids, _ = model.predict(*tree_map_only(torch.Tensor, mode.from_tensor, args))
    assert found.boxes.shape == (2, 100, 4) and ids.heads["NBT"].actions.shape == (2, 1, 5)


@torch.no_grad()
def test_makes_no_tensor_on_the_default_device():
    """On a GPU that would be the host."""
    model = tiny_model(*FIXED)
    args = arguments(model, [picture(0, **WISHES)])
    expected = model.predict(*args)
    with torch.device("meta"):
        result = model.predict(*args)
    torch.testing.assert_close(result, expected)


@torch.no_grad()
def test_a_trace_of_a_blank_image_serves_a_busy_one_and_the_reverse(toy_cfg):
    cfg = toy_cfg(*FIXED, HEADS, ["NBT"], "MODEL.CAPTION.MAX_LENGTH", 1)
    model = CaptionTrainer.load_trained(cfg)
    scene = next(iter(CaptionTrainer.build_test_loader(cfg, "toy_test")))[0]
    busy = arguments(model, [scene])
    blank = arguments(model, [{"image": torch.full((3, 80, 96), 30, dtype=torch.uint8)}])
    regions = [(model.predict(*args)[1].regions >= 0).sum() for args in (blank, busy)]
    assert regions[0] == 0 and regions[1] >= 2
    for traced, other in (blank, busy), (busy, blank):
        expected = model.predict(*other)
        torch.testing.assert_close(make_fx(lambda *a: model.predict(*a))(*traced)(*other), expected)
        assert not expected[2].any()


@pytest.mark.parametrize("threshold, limit", [(0.05, 100), (0.001, 100), (0.001, 20)])
def test_detections_equal_generalized_rcnn(toy_cfg, threshold, limit):
    cfg = toy_cfg(
        *(*FIXED, "MODEL.RPN.PRE_NMS_TOPK_TEST", 600, "MODEL.RPN.POST_NMS_TOPK_TEST", 200),
        *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", threshold, "TEST.DETECTIONS_PER_IMAGE", limit),
    )
    model, stock = CaptionTrainer.load_trained(cfg), GeneralizedRCNN(cfg).eval()
    assert not stock.load_state_dict(load_file(cfg.MODEL.WEIGHTS), strict=False).missing_keys
    for item in crowded(cfg, 4):
        ours, theirs = model([item])[0]["instances"], stock([item])[0]["instances"]
        assert len(theirs) >= 20
        assert_same_instances(ours, theirs)
    assert model.path_counts == {"fixed": 4}


@pytest.mark.parametrize("agnostic", [True, False])
def test_both_paths_agree_on_a_pyramid(agnostic):
    levels = ["p3", "p4"]
    options = (
        *("MODEL.RPN.IN_FEATURES", levels, "MODEL.ROI_HEADS.IN_FEATURES", levels),
        *("MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", agnostic),
        *("MODEL.ANCHOR_GENERATOR.SIZES", [[24], [250]], "MODEL.ANCHOR_GENERATOR.OFFSET", 0.5),
    )
    inputs = [picture(0, (250, 260), **WISHES), picture(1, (40, 50), height=80, width=100)]
    fixed, stock = tiny_model(*options, *FIXED), tiny_model(*options, *STOCK)
    assert_same_outputs(fixed(inputs[1:]), tiny_model(*options)(inputs[1:]))
    fixed.path_counts.clear()
    assert_same_outputs(fixed(inputs), stock(inputs))
    assert (fixed.path_counts, stock.path_counts) == ({"fixed": 2}, {"stock": 2})


def test_too_many_candidates_fall_back_to_stock():
    model = tiny_model(*FIXED, "MODEL.CAPTION.NMS_CANDIDATES", 4)
    assert_same_outputs(model([picture()]), tiny_model(*STOCK)([picture()]))
    assert model.path_counts == {"fallback": 1}


def test_other_roi_heads_take_the_stock_path():
    mask = "MODEL.MASK_ON", True, "MODEL.ROI_MASK_HEAD.CONV_DIM", 8
    assert tiny_model(*mask)([picture()])[0]["instances"].has("pred_masks")
    with pytest.raises(ValueError, match=r"DETECTOR_PATH.*masks"):
        tiny_model(*mask, *FIXED)


def test_padded_shapes_are_few():
    shapes = {Padding(800, 64).shape((800, width)) for width in range(800, 1334)}
    assert len(shapes) == 10 and min(shapes) == (800, 800) and max(shapes) == (800, 1344)


def test_graph_equals_eager_and_requests_share_it(graph_device):
    model = tiny_model(*SHORT, *graph_device)
    eager = tiny_model(*SHORT, *graph_device, "MODEL.CAPTION.CUDA_GRAPH", False, *FIXED)
    guides = [None, "dog", "hot dog", Guide("bus", before=["dog"]), Guide(box=[8, 8, 40, 40])]
    batches = [[picture(i, (60 + i, 90), guides=guide)] for i, guide in enumerate(guides)]
    outputs = [model(batch) for batch in batches]  # a later replay must not change earlier ones
    for batch, output in zip(batches, outputs, strict=True):
        assert_same_outputs(output, eager(batch))
    assert len(model.graphs) == 1 and model.path_counts == {"fixed": 5}

    others = [picture(i, (90, 120), **WISHES) for i in range(3)]
    assert_same_outputs(model(others), eager(others))
    assert_same_outputs(model(batches[0]), outputs[0])
    assert len(model.graphs) == 2 and len(copy.deepcopy(model).graphs) == 0


def test_graphs_follow_the_weights(graph_device):
    model, other = tiny_model(*SHORT, *graph_device), tiny_model(*SHORT, *graph_device, seed=1)
    model([picture()])
    with torch.no_grad():
        torch._foreach_copy_(list(model.parameters()), list(other.parameters()))
    assert_same_outputs(model([picture()]), other([picture()]))


def test_threads_share_a_graph(graph_device):
    model = tiny_model(*SHORT, *graph_device, HEADS, ["NBT"])
    batches = [[picture(i)] for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for batch, output in zip(batches, list(pool.map(model, batches)), strict=True):
            assert_same_outputs(output, model(batch))


def test_a_head_that_reads_the_device_runs_eagerly(graph_device, monkeypatch, caplog):
    expected, search = tiny_model(*SHORT, *graph_device)([picture()]), UpDown.search
    monkeypatch.setattr(
        UpDown, "search", lambda self, r, *args: (r.mask.sum().item(), search(self, r, *args))[1]
    )
    model = tiny_model(*SHORT, *graph_device)
    assert_same_outputs(model([picture()]), expected)
    assert len(model.graphs) == 0 and "test_fixed_inference.py" in caplog.text


@pytest.mark.parametrize("path", ["fixed", "stock"])
def test_half_precision_keeps_boxes_and_scores_in_fp32(graph_device, path):
    options = *SHORT, *graph_device, "MODEL.CAPTION.DETECTOR_PATH", path
    output = tiny_model(*options, "MODEL.CAPTION.PRECISION", "bf16")([picture(**WISHES)])[0]
    found, exact = output["instances"], tiny_model(*options)([picture()])[0]["instances"]
    for values in found.scores, found.pred_boxes.tensor:
        assert values.dtype == torch.float32 and not torch.equal(values, values.bfloat16().float())
    assert 0 < abs(found.scores[0] - exact.scores[0]) < 0.05 and len(output["captions"]) == 4


@pytest.mark.gpu
def test_one_graph_launch_per_batch(monkeypatch):
    monkeypatch.setattr(GraphCache, "patience", 0)
    model = tiny_model("MODEL.DEVICE", "cuda", "MODEL.CAPTION.PRECISION", "auto")
    model([picture()])
    with torch.profiler.profile() as profile:
        model([picture(1)])
    names = [event.name for event in profile.events()]
    assert sum("cudaGraphLaunch" in name for name in names) == 1
    assert not any("convolution" in name or "lstm" in name for name in names if "aten::" in name)
