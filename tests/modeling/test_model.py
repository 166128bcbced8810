"""A model as an ordinary module, and its graphs when that module is changed."""

import copy
import gc
import weakref

import pytest
import torch
from detectron2.modeling import build_model
from torch import nn

from detcap import CaptionedDetector
from tests.helpers import HEADS, SHORT, assert_same_captions, picture, tiny_config, tiny_model

WRAPPED = (
    "MODEL.META_ARCHITECTURE",
    "CaptionedDetector",
    "MODEL.CAPTION.DETECTOR",
    "GeneralizedRCNN",
)


def other_box_head(model):
    model.roi_heads = copy.deepcopy(model.roi_heads)
    model.roi_heads.box_predictor.cls_score.weight.data.neg_()


def other_weight(model):
    layer = model.roi_heads.box_predictor.cls_score
    layer.weight = nn.Parameter(-layer.weight)


def other_pooler(model):
    model.region_pooler = copy.deepcopy(model.region_pooler)
    model.region_pooler.test_score_thresh = 1.1


def other_heads(model):
    model.caption_heads = copy.deepcopy(model.caption_heads)
    model.caption_heads["NBT"].decoder.words.weight.data.neg_()


def setting(path, name, value):
    def change(model):
        setattr(model.get_submodule(path), name, value)

    change.__name__ = name
    return change


CHANGES = [
    setting("roi_heads.box_predictor", "test_score_thresh", 0.6),
    setting("roi_heads.box_predictor", "test_nms_thresh", 0.01),
    setting("roi_heads.box_predictor", "test_topk_per_image", 2),
    setting("proposal_generator", "nms_thresh", 0.01),
    lambda model: model.proposal_generator.post_nms_topk.update({False: 1}),
    lambda model: setattr(model.roi_heads.box_predictor.box2box_transform, "weights", (0.1,) * 4),
    setting("region_pooler", "test_score_thresh", 1.1),
    setting("caption_heads.NBT", "constraints", 2),
    lambda model: model.roi_heads.box_head.register_forward_hook(lambda *call: -call[2]),
    other_box_head,
    other_weight,
    other_pooler,
    other_heads,
]


def summary(output):
    found = output["instances"]
    return found.pred_boxes.tensor.round().tolist(), round(output["captions"][0].score, 2)


@pytest.mark.parametrize("change", CHANGES)
def test_a_graph_follows_a_change_to_the_model(graph_device, change):
    options = HEADS, ["NBT"], *SHORT, "MODEL.CAPTION.NBT.CONSTRAINT_MODE", "all"
    model = tiny_model(*graph_device, *options, "MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.2)
    (before,) = model([picture()])
    change(model)
    (after,) = model([picture()])
    assert model.graphs.replays == 2
    model.execution.cuda_graph = False
    assert summary(after) == summary(model([picture()])[0]) != summary(before)


def test_graphs_outlast_what_changes_nothing(graph_device):
    model = tiny_model(*graph_device, HEADS, ["NBT"], *SHORT)
    model([picture()])
    seconds = model.graphs.capture_seconds
    model.train().eval().roi_heads.box_predictor.test_score_thresh += 0.0
    model.validation_losses([picture()])
    model([picture(1)])
    assert model.graphs.capture_seconds == seconds


@pytest.mark.parametrize("options", [(), WRAPPED])
def test_a_model_is_copied_whole_and_freed_at_once(graph_device, options):
    model = build_model(tiny_config(*graph_device, HEADS, ["NBT"], *SHORT, *options)).eval()
    twin, (expected,) = copy.deepcopy(model), model([picture()])
    gone = weakref.ref(model), weakref.ref(model.graphs)
    gc.disable()
    try:
        del model
        assert [reference() for reference in gone] == [None, None]
    finally:
        gc.enable()
    assert_same_captions(twin([picture()])[0]["captions"], expected["captions"])


@pytest.mark.parametrize("options", [(), WRAPPED])
@pytest.mark.parametrize("name", ["backbone", "roi_heads", "region_pooler", "caption_heads"])
def test_a_part_is_replaced_where_it_is_used(options, name):
    model = build_model(tiny_config(HEADS, ["NBT"], *SHORT, *options))
    keys, old = list(model.state_dict()), getattr(model, name)
    setattr(model, name, new := copy.deepcopy(old))
    parts = list(model.modules())
    assert getattr(model, name) is new and new in parts and old not in parts
    assert list(model.state_dict()) == keys


def test_what_cannot_be_replaced_says_so():
    model = tiny_model(HEADS, ["NBT"])
    with pytest.raises(AttributeError, match="branch"):
        model.branch = copy.deepcopy(model.branch)


def test_requests_follow_the_heads_that_a_model_has_now():
    model, item = tiny_model(HEADS, ["NBT", "CGO"], *SHORT), picture() | {"guides": ["dog"]}
    both = model.caption_heads
    model.caption_heads = nn.ModuleDict({"NBT": both["NBT"]})
    with pytest.raises(ValueError, match="needs the CGO head"):
        model([item])
    model.caption_heads["CGO"] = both["CGO"]
    assert model([item])[0]["captions"][-1].guide == "dog"


def test_a_batch_with_and_without_precomputed_is_refused():
    model = tiny_model(HEADS, ["NBT"], *SHORT)
    stored = picture() | {"precomputed": model.inference.detect_alone(picture())}
    with pytest.raises(ValueError, match="all inputs of a batch"):
        model([picture(), stored])


class WithMore(CaptionedDetector):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.more = nn.Linear(1, 1)


@pytest.mark.parametrize("prefix", ["", "detector."])
def test_stored_names_hold_in_a_subclass_and_inside_another_module(prefix):
    first, second = (WithMore(tiny_config(HEADS, ["NBT"], *WRAPPED)) for _ in range(2))
    if prefix:
        first, second = (nn.ModuleDict({"detector": model}) for model in (first, second))
    state = first.state_dict()
    parts = ["backbone", "proposal_generator", "roi_heads", "more"]
    parts += ["caption_steps", "caption_language", "caption_heads"]
    assert {key.removeprefix(prefix).split(".")[0] for key in state} == set(parts)
    second.load_state_dict(state)
    torch.testing.assert_close(second.state_dict(), state, atol=0, rtol=0)

    absent = [prefix + "roi_heads.box_head.fc1.bias", prefix + "caption_heads.NBT.gate.bias"]
    changed = {key: x for key, x in state.items() if key not in absent}
    report = second.load_state_dict(changed | {prefix + "spare.bias": torch.ones(1)}, strict=False)
    assert tuple(report) == (absent, [prefix + "spare.bias"])
