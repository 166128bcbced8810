"""Training on annotation files alone, and going on from there with photos or with rewards."""

from unittest import mock

import pytest
import torch
import transformers
from PIL import Image

from detcap import Captioner
from detcap.data.build import LAYOUT_FEATURES_REGISTRY
from tests.helpers import (
    HEADS,
    TOY_MODEL,
    TRANSFORMER,
    assert_same_captions,
    photo,
    picture,
    read_json,
    start,
    write_json,
)

LAYOUTS = (
    *("MODEL.META_ARCHITECTURE", "CaptionedDetector", "MODEL.CAPTION.DETECTOR", "GivenBoxes"),
    *("MODEL.CAPTION.REGIONS.IN_FEATURE", "", "MODEL.CAPTION.FREEZE_DETECTOR", True),
    *(
        *TRANSFORMER,
        "MODEL.CAPTION.MAX_LENGTH",
        6,
        HEADS,
        ["NBT", "CGO"],
        "MODEL.CAPTION.GT_TOP_UP_ITERS",
        0,
    ),
)
BOXES = [{"box": [5, 5, 30, 30], "label": "circle"}, {"box": [50, 5, 80, 30], "label": "cross"}]


def without_photos(cfg):
    for entry in cfg.DATASETS.DECLARE:
        entry["NAME"] += "_layouts"
        del entry["IMAGES"]
    for part in "TRAIN", "TEST":
        cfg.DATASETS[part] = tuple(f"{name}_layouts" for name in cfg.DATASETS[part])
    return cfg


@pytest.fixture
def layout_weights(make_cfg, tmp_path):
    start(without_photos(make_cfg(*LAYOUTS, "DATASETS.TEST", ()))).train()
    return tmp_path / "model_final.pth"


def test_heads_train_and_are_scored_with_no_photo(make_cfg, graph_device, tmp_path, monkeypatch):
    monkeypatch.delattr(Image, "open")
    cfg = without_photos(make_cfg(*LAYOUTS, *graph_device, "MODEL.CAPTION.NBT.CONSTRAINTS", 1))
    trainer = start(cfg)
    before = {key: x.clone() for key, x in trainer.model.named_parameters()}
    trainer.train()
    moved = [key for key, x in trainer.model.named_parameters() if not x.equal(before[key])]
    assert len(moved) > 0.9 * len(before) > 0
    assert len(trainer._trainer.step.graphs) == 1
    results = read_json(next(tmp_path.glob("inference/*/metrics.json")))["results"]
    assert {"caption", "caption_CGO"} <= set(results) and "bbox" not in results
    assert results["grounding"]["slots on a true box"] == 100
    with pytest.raises(ValueError, match='brings no "detections"'):
        trainer.model.eval()([picture()])


def test_a_layout_head_captions_any_boxes_whatever_the_pixels(layout_weights):
    captioner = Captioner.from_pretrained(layout_weights, "cpu", precision="fp32")
    first, second = (captioner(photo(i), detections=BOXES, require="cross") for i in range(2))
    assert first.captions == second.captions
    assert (50, 5, 80, 30) in [g.box for g in first.captions[0].groundings]
    fewer = captioner(photo(), detections=BOXES[1:], require="cross")
    assert fewer.captions[0].score != first.captions[0].score


def test_a_layout_head_starts_one_that_sees(make_cfg, layout_weights, tmp_path, monkeypatch):
    """Through a small DINOv2, with layouts beside the cached photos."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path / "dino")
    cfg = make_cfg(
        *(*LAYOUTS, "MODEL.WEIGHTS", layout_weights, "OUTPUT_DIR", tmp_path / "seeing"),
        *(
            "MODEL.CAPTION.FEATURES",
            tmp_path / "dino",
            "MODEL.CAPTION.REGIONS.IN_FEATURE",
            "dinov2",
        ),
        *("MODEL.CAPTION.FEATURE_CACHE", tmp_path / "cache", "SOLVER.LAYOUTS_PER_BATCH", 1),
        *("MODEL.CAPTION.DETECTOR", "GeneralizedRCNN", "DATASETS.TEST", ()),
    )
    cfg.DATASETS.TRAIN_LAYOUTS = (f"{cfg.DATASETS.TRAIN[0]}_layouts",)
    stored = torch.load(layout_weights)
    toy = Captioner.from_pretrained(TOY_MODEL, "cpu").model.state_dict()
    stored["model"] |= {key: x for key, x in toy.items() if not key.startswith("caption")}
    torch.save(stored, tmp_path / "both.pth")
    cfg.MODEL.WEIGHTS = str(tmp_path / "both.pth")

    inputs = [picture(i, detections=BOXES, guides="cross") for i in range(2)]
    blind = Captioner.from_pretrained(layout_weights, "cpu", precision="fp32").model(inputs)
    with pytest.raises(ValueError, match=r"projects/starter/main\.py"):
        start(cfg)
    features = {"FeatureSimulator": lambda *_: lambda captions: torch.rand(1, 16)}
    monkeypatch.setattr(LAYOUT_FEATURES_REGISTRY, "_obj_map", features)
    trainer = start(cfg)
    for ours, theirs in zip(trainer.model.eval()(inputs), blind, strict=True):
        assert_same_captions(ours["captions"], theirs["captions"])
    with mock.patch.object(trainer.model, "make_batch", wraps=trainer.model.make_batch) as spy:
        trainer.train()
    assert [item["precomputed"].feature is None for item in spy.call_args.args[0]] == [False, True]
    batch = trainer.model.make_batch(*spy.call_args.args)
    regions = trainer.model.pool_regions(*trainer.model.run_detector(batch)[1:], batch)
    simulated = spy.call_args.args[0][1]["precomputed"].image_features
    assert simulated.any() and (regions.grid[1] == simulated).all()
    assert not regions.features[1].any()
    first, second = (x["captions"][0].score for x in trainer.model.eval()(inputs))
    assert abs(first - second) > 1e-4


def test_a_results_file_gives_the_training_boxes(make_cfg, tmp_path):
    found = [
        {"image_id": i, "bbox": [i, 5, 20, 20], "score": 0.9, "category_id": 2}
        for i in range(1, 13)
    ]
    files = (str(write_json(tmp_path / "found.json", found)),)
    trainer = start(make_cfg(*LAYOUTS, "DATASETS.DETECTION_FILES_TRAIN", files))
    model, batch = trainer.model, next(iter(trainer._trainer.data_loader))
    tensors = model.make_batch(batch, use_fixed=False)
    regions = model.pool_regions(*model.run_detector(tensors)[1:], tensors)
    assert regions.labels[regions.mask].tolist() == [1, 1]
    for item, box in zip(batch, (regions.boxes[:, 0] * 96).round().tolist(), strict=True):
        assert box == [item["image_id"], 5, item["image_id"] + 20, 25]


def test_rewards_go_on_from_a_checkpoint(make_cfg, layout_weights, graph_device, tmp_path):
    options = "MODEL.CAPTION.SELF_CRITICAL.HEADS", ["NBT"], "MODEL.WEIGHTS", layout_weights
    cfg = make_cfg(*LAYOUTS, *graph_device, *options, "OUTPUT_DIR", tmp_path / "rewarded")
    cfg.DATASETS.TEST = ()
    (trainer := start(without_photos(cfg))).train()
    logged = set(trainer.storage.histories())
    assert {x for x in logged if x.startswith("loss")} == {"loss_nbt_reward"} and "reward" in logged
    captioner = Captioner.from_pretrained(tmp_path / "rewarded/model_final.pth", "cpu")
    before, after = torch.load(layout_weights)["model"], captioner.model.state_dict()
    moved = [x for x in before if x.startswith("caption_heads") and not before[x].equal(after[x])]
    assert {key.split(".")[1] for key in moved} == {"NBT"}


def test_a_decoder_that_needs_pixels_says_so(make_cfg):
    with pytest.raises(ValueError, match="UpDownDecoder needs the regions' features"):
        start(make_cfg(*LAYOUTS, "MODEL.CAPTION.DECODER.NAME", "UpDownDecoder"))
