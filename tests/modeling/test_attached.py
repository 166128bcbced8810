"""Heads on detectors that run their own code."""

import pytest
import torch
import transformers
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import META_ARCH_REGISTRY, build_model
from detectron2.utils.events import EventStorage

from detcap import CaptionCheckpointer, CaptionMapper, attach_caption_heads
from tests.helpers import NARROW, assert_same_captions, config, photo, picture, tiny_config

RESNET = (
    *NARROW,
    "MODEL.CAPTION.REGIONS.SCORE_THRESH",
    0.0,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    0.0,
)
DETECTORS = {
    "RetinaNet": (
        *("MODEL.META_ARCHITECTURE", "CaptionedDetector", "MODEL.CAPTION.DETECTOR", "RetinaNet"),
        *("MODEL.RETINANET.NUM_CLASSES", 5, "MODEL.RETINANET.IN_FEATURES", ["p3"]),
        *("MODEL.RETINANET.SCORE_THRESH_TEST", 0.0, "MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.0),
    ),
    "Cascade": (
        *("MODEL.ROI_HEADS.NAME", "CascadeROIHeads", "MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.0),
    ),
    "C4": (
        *(*RESNET, "MODEL.BACKBONE.NAME", "build_resnet_backbone"),
        *("MODEL.RESNETS.OUT_FEATURES", ["res4"], "MODEL.CAPTION.REGIONS.IN_FEATURE", "res4"),
        *("MODEL.RPN.IN_FEATURES", ["res4"], "MODEL.ROI_HEADS.IN_FEATURES", ["res4"]),
        *("MODEL.ROI_HEADS.NAME", "Res5ROIHeads", "INPUT.PAD_STEP", 1),
    ),
}


def build(kind, *options):
    cfg = tiny_config(*DETECTORS[kind], *options)
    stock = META_ARCH_REGISTRY.get(cfg.MODEL.CAPTION.DETECTOR or "GeneralizedRCNN")(cfg)
    return build_model(cfg).eval(), stock.to(cfg.MODEL.DEVICE).eval()


@pytest.mark.parametrize("kind", DETECTORS)
def test_detections_are_stocks_and_the_heads_are_one_graph(kind, graph_device, tmp_path):
    model, stock = build(kind, *graph_device)
    DetectionCheckpointer(stock, str(tmp_path)).save("stock")
    checkpointer = CaptionCheckpointer(model)
    checkpointer.load(str(tmp_path / "stock.pth"))
    assert all(key.startswith("caption") for key in checkpointer.unloaded)
    assert {k for k in model.state_dict() if not k.startswith("caption")} == set(stock.state_dict())

    model.load_state_dict(model.state_dict())  # take the random heads for trained ones
    inputs = [picture(0, height=128, width=192), picture(1, (96, 64))]
    outputs = model(inputs)
    assert len(model.graphs) == 1
    model.execution.cuda_graph = False
    for item, output in zip(inputs, outputs, strict=True):
        with torch.no_grad():
            ours, theirs = output["instances"], stock([item])[0]["instances"]
        assert len(ours) > 0
        torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=0)
        assert_same_captions(output["captions"], model([item])[0]["captions"])


@pytest.mark.parametrize("kind", DETECTORS)
@pytest.mark.parametrize("boxes", [(3, 3), (3, None), (None, None)])
def test_every_weight_gets_a_gradient_with_or_without_box_labels(kind, boxes):
    model = build(kind)[0].train()
    with EventStorage():
        losses = model([picture(i, boxes=count) for i, count in enumerate(boxes)])
    sum(losses.values()).backward()
    assert "loss_cls" in " ".join(losses) and "loss_nbt_template" in losses
    missing = [k for k, p in model.named_parameters() if p.requires_grad and p.grad is None]
    assert not [key for key in missing if "fpn_output4" not in key]


def test_retinanets_losses_are_its_own_from_one_backbone_pass():
    stock = build("RetinaNet")[1].train()
    inputs, passes = [picture(0), picture(1, (96, 64))], []
    with EventStorage():
        expected = stock(inputs)
        options = {"MIN_WORD_COUNT": 1, "REGIONS": {"IN_FEATURE": "res3"}, "PRECISION": "fp32"}
        model = attach_caption_heads(stock, train="tiny", **options)
        model.backbone.bottom_up.register_forward_hook(lambda *_: passes.append(1))
        losses = model(inputs)
    assert len(passes) == 1
    assert (losses["loss_cls"] / losses["loss_box_reg"]).item() == pytest.approx(
        (expected["loss_cls"] / expected["loss_box_reg"]).item()
    )
    with pytest.raises(ValueError, match="'BEAMS'"):
        attach_caption_heads(stock, train="tiny", BEAMS=2)


@torch.no_grad()
def test_detr_detects_as_in_transformers_and_is_stored_as_a_hash(old_starter, shared):
    starter, path = old_starter, min((shared / "coco-sample/images").iterdir())
    item = CaptionMapper(config("sample/Base-DETR.yaml"), False)({"file_name": str(path)})
    ours = starter.model([item])[0]["instances"]
    source = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    detector = starter.model.detector
    output = source(((item["image"] - detector.pixel_mean) / detector.pixel_std)[None])
    theirs = transformers.DetrImageProcessor().post_process_object_detection(
        output, 0.5, [(item["height"], item["width"])]
    )[0]
    order = theirs["scores"].argsort(descending=True)
    ours = ours[ours.scores > 0.5]
    torch.testing.assert_close(ours.scores, theirs["scores"][order], atol=1e-3, rtol=0)
    torch.testing.assert_close(ours.pred_boxes.tensor, theirs["boxes"][order], atol=2, rtol=0)
    assert [starter.model.language.class_names[c] for c in ours.pred_classes] == [
        source.config.id2label[c] for c in theirs["labels"][order].tolist()
    ]

    state = starter.model.state_dict()
    assert [key for key in state if not key.startswith("caption")] == ["_extra_state"]
    with pytest.raises(ValueError, match="SHA-256"):
        starter.model.load_state_dict(state | {"_extra_state": state["_extra_state"].flip(0)})
    assert starter(photo(size=(3, 2000))).text
