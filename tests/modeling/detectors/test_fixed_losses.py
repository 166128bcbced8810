"""The fixed-shape training losses against Detectron2's, given the same samples."""

import pytest
import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.utils.events import EventStorage
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from detcap.layers import matching
from tests.helpers import FIXED, SHORT, picture, tiny_config, tiny_model

PYRAMID = (
    *("MODEL.RPN.IN_FEATURES", ["p3", "p4"], "MODEL.ROI_HEADS.IN_FEATURES", ["p3", "p4"]),
    *("MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", False, "MODEL.RPN.BOUNDARY_THRESH", 4),
    *("MODEL.RPN.SMOOTH_L1_BETA", 0.1, "MODEL.RPN.LOSS_WEIGHT", 2.0),
)


@pytest.fixture(autouse=True)
def same_samples(monkeypatch):
    """Both samplers take the last candidates, which include the appended ground truth."""
    monkeypatch.setattr(torch, "randperm", lambda n, device=None: torch.arange(n).flip(0))
    monkeypatch.setattr(
        matching, "sampling_keys", lambda mask: torch.ones_like(mask).cumsum(1).float()
    )
    with EventStorage():
        yield


def gradients(model, losses):
    sum(losses.values()).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("options", [(), PYRAMID])
@pytest.mark.parametrize("boxes", [(3, 7), (0, 2), (0, 0), (150, 1)])
def test_losses_and_gradients_equal_generalized_rcnn(options, boxes):
    model = tiny_model(*options, *FIXED).train()
    stock = GeneralizedRCNN(tiny_config(*options)).train()
    stock.load_state_dict(model.state_dict(), strict=False)
    inputs = [picture(0, (96, 120), boxes[0]), picture(1, (70, 128), boxes[1])]
    theirs, ours = stock(inputs), model(inputs)
    ours = {name: ours[name] for name in theirs}
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(
        gradients(model, ours), gradients(stock, theirs), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("boxes", [(8, 9), (None, 8), (None, None)])
@pytest.mark.parametrize("frozen", [False, True])
def test_all_losses_are_the_same_on_both_paths(boxes, frozen, monkeypatch):
    inputs = [picture(i, boxes=count) for i, count in enumerate(boxes)]
    monkeypatch.setattr(torch, "rand", lambda shape, device: torch.ones(shape))
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)
    # With the true boxes among the regions, there are slots to learn.
    options = "MODEL.CAPTION.FREEZE_DETECTOR", frozen, "MODEL.CAPTION.GT_TOP_UP_ITERS", 9
    options += "MODEL.CAPTION.REGIONS.MAX_PER_IMAGE", 120, "MODEL.CAPTION.REGIONS.NMS_THRESH", 0.7
    models = [tiny_model(*options, *path).train() for path in (FIXED, ())]
    losses = [model(inputs) for model in models]
    assert all(losses[0][f"loss_nbt_{part}"] > 0 for part in ("template", "plural", "name"))
    torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-4)
    grads = [gradients(*pair) for pair in zip(models, losses, strict=True)]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)
    assert any(name.startswith("backbone") for name in grads[0]) != frozen


@pytest.mark.parametrize("source", ["detector", "ground_truth"])
def test_targets_losses_and_backward_run_on_fake_tensors(source):
    model = tiny_model(
        *SHORT, "MODEL.CAPTION.SOURCE", source, "MODEL.CAPTION.GT_TOP_UP_ITERS", 9
    ).train()
    batch = model.make_batch([picture(0), picture(1, boxes=None)], use_fixed=True)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        losses = model.losses(tree_map_only(torch.Tensor, mode.from_tensor, batch))
        grads = torch.autograd.grad(sum(losses.values()), list(model.caption_heads.parameters()))
    assert len(losses) == 11 and [x.shape for x in grads] == [
        x.shape for x in model.caption_heads.parameters()
    ]


def test_makes_no_tensor_on_the_default_device():
    model = tiny_model(*PYRAMID, "MODEL.CAPTION.GT_TOP_UP_ITERS", 9).train()
    batch = model.make_batch([picture(0)], use_fixed=True)
    with torch.device("meta"):
        losses = model.losses(batch)
    assert all(loss.is_cpu and loss.isfinite() for loss in losses.values())


@pytest.mark.parametrize("path", ["fixed", "stock"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "item",
    [
        picture(boxes=0),
        picture(captions=["a sunny day"]),
        picture(captions=[]),
        picture(captions=["?"]),
    ],
)
def test_empty_cases_give_finite_losses_and_a_sentence(path, precision, item):
    options = "MODEL.CAPTION.DETECTOR_PATH", path, "MODEL.CAPTION.PRECISION", precision
    model = tiny_model(*options, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1.0)
    output = model([item])[0]
    assert (
        len(output["instances"]) == 0 and [bool(c.text) for c in output["captions"]] == [True] * 3
    )
    losses = model.train()([item])
    assert all(x.isfinite().all() for x in (*losses.values(), *gradients(model, losses).values()))


def test_one_backbone_pass_serves_all_heads_and_captions():
    model, calls = tiny_model(), []
    model.backbone.bottom_up.register_forward_hook(lambda _, x, __: calls.append(len(x[0])))
    model([picture(0), picture(1)])
    model.train()([picture(0), picture(1)])
    assert calls == [2, 2]


def test_caption_gradients_enter_the_backbone_scaled():
    grads = []
    for scale in 1.0, 0.25:
        model = tiny_model("MODEL.CAPTION.GRAD_SCALE", scale).train()
        model([picture()])["loss_updown_words"].backward()
        grads.append(model.backbone.bottom_up.stem.conv1.weight.grad)
    assert grads[0].abs().sum() > 0
    torch.testing.assert_close(grads[0] * 0.25, grads[1], atol=1e-6, rtol=1e-3)
