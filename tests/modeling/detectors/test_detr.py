"""DETR and DINOv2 on the fixed-shape path."""

import os

import pytest
import torch
import transformers
from detectron2.modeling import build_model
from torchvision.ops import box_convert, roi_align

from detcap.batching.images import pad_images
from detcap.modeling.detectors.detr_transformer import Transformer, unsupported, weight_name
from tests.helpers import (
    HEADS,
    SHORT,
    TRANSFORMER,
    assert_same_captions,
    hub_file,
    picture,
    tiny_config,
)


def seeing_config(folder, *options):
    """The starter's kind of model, with tiny heads and a tiny DINOv2."""
    hub_file("facebook/detr-resnet-50")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
    return tiny_config(
        *("MODEL.META_ARCHITECTURE", "CaptionedDetector", HEADS, ["NBT"], *SHORT, *TRANSFORMER),
        *("MODEL.CAPTION.DETECTOR", "DetrOnDemand", "MODEL.CAPTION.FREEZE_DETECTOR", True),
        *("MODEL.CAPTION.FEATURES", folder, "MODEL.CAPTION.REGIONS.IN_FEATURE", "dinov2"),
        *("MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.0, "INPUT.FORMAT", "BGR", *options),
    )


def test_detr_and_dinov2_share_the_heads_graph(graph_device, tmp_path):
    model = build_model(seeing_config(tmp_path, *graph_device)).eval()
    for weight in model.caption_heads["NBT"].decoder.features.parameters():
        torch.nn.init.normal_(weight)
    detector = model.detector
    given = picture(detections=[{"label": "dog", "box": (5, 5, 40, 40)}])
    model([given])
    assert model.path_counts == {"stock": 1} and not detector.loaded

    detr = detector.load()
    detr.score_thresh = 0.0  # or it would find nothing among random pixels
    inputs = [picture(seed, (45, 70)) for seed in range(2)]
    replays = model.graphs.replays
    ours = [model([item])[0] for item in inputs]
    assert model.path_counts["fixed"] == 2 == model.graphs.replays - replays
    model.execution.detector_path, model.execution.cuda_graph = "stock", False
    for a, b in zip(ours, model(inputs), strict=True):
        assert len(a["instances"]) == len(b["instances"]) > 0
        assert_same_captions(a["captions"], b["captions"])

    folder = os.path.dirname(hub_file("facebook/detr-resnet-50"))
    theirs = transformers.DetrForObjectDetection.from_pretrained(folder).to(model.device)
    pixels = detr.normalise(pad_images(inputs[1:], (45, 70), model.device)[0].flip(1))
    with torch.no_grad():
        output = theirs(pixel_values=pixels)
    scores, query = output.logits[0].softmax(-1)[:, detr.columns].amax(-1).max(0)
    box = box_convert(output.pred_boxes[0, query], "cxcywh", "xyxy").clamp(0, 1).cpu()
    found = ours[1]["instances"].to("cpu")
    assert float(found.scores[0]) == pytest.approx(float(scores), rel=1e-2)
    expected = box * torch.tensor([70, 45, 70, 45])
    torch.testing.assert_close(found.pred_boxes.tensor[0], expected, atol=0.05, rtol=0)


def test_heads_train_on_dinov2s_map_of_each_image_alone(tmp_path):
    options = "MODEL.CAPTION.DETECTOR", "GivenBoxes"
    model = build_model(seeing_config(tmp_path, *options)).train()
    boxes = [{"label": "dog", "box": (5, 5, 40, 40)}]
    inputs = [picture(i, size, detections=boxes) for i, size in enumerate([(45, 70), (96, 50)])]
    losses, *found = model.run_detector(batch := model.make_batch(inputs, use_fixed=False))
    regions = model.pool_regions(*found, batch)
    for item, features in zip(inputs, regions.features, strict=True):
        seen = model.inference.detect_alone(item).feature[None]
        box = torch.tensor([[0, 5.0, 5, 40, 40]])
        expected = roi_align(seen, box, 1, 1 / 32, aligned=True)
        torch.testing.assert_close(features[0], expected.flatten(), atol=1e-4, rtol=0)
    assert not losses and not model.encoder.training


def test_the_transformer_is_that_of_transformers():
    sizes = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "num_queries": 5}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 8}
    trunk = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 6], depths=[1, 1])
    config = transformers.DetrConfig(backbone_config=trunk, init_std=0.3, **sizes)
    theirs, maps = transformers.DetrForObjectDetection(config).eval(), []
    theirs.model.input_projection.register_forward_pre_hook(lambda _, args: maps.extend(args))
    output = theirs(torch.randn(2, 3, 40, 56))
    ours, state = Transformer(config.to_dict(), 6), theirs.state_dict()
    ours.load_state_dict({weight_name(k): x for k, x in state.items() if "backbone" not in k})
    torch.testing.assert_close(ours(maps[0]), (output.logits, output.pred_boxes))
    assert unsupported(config.to_dict()) is None and "dilation" in unsupported({"dilation": True})
