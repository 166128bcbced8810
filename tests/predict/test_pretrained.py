"""Heads that were trained on given boxes, under the detectors that a user can name."""

import json
import pickle
import shutil
import sys

import pytest
import torch
from detectron2.modeling import build_model

from detcap import CaptionCheckpointer, Captioner
from detcap.checkpoint.export import export, stored_config
from detcap.predict import pretrained
from detcap.utils import hub
from detcap.utils.stored import SHIPPED, read_stored, weights_file
from tests.helpers import HEADS, ROOT, config, hub_file, photo, tiny_config, tiny_model

BOXES = [{"label": "dog", "box": (5, 5, 40, 40), "score": 0.9}]
LAYOUT = (
    *("MODEL.META_ARCHITECTURE", "CaptionedDetector", HEADS, ["NBT"]),
    *("MODEL.CAPTION.DETECTOR", "GivenBoxes", "MODEL.CAPTION.FREEZE_DETECTOR", True),
    *("MODEL.CAPTION.REGIONS.IN_FEATURE", "", "MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.3),
    *("MODEL.CAPTION.DECODER.NAME", "TransformerDecoder", "MODEL.CAPTION.DECODER.LAYERS", 1),
    *("INPUT.FORMAT", "BGR", "INPUT.MIN_SIZE_TEST", 256, "INPUT.MAX_SIZE_TEST", 320),
)


@pytest.fixture
def layout(tmp_path, monkeypatch):
    cfg = tiny_config(*LAYOUT)
    CaptionCheckpointer(build_model(cfg), str(tmp_path), cfg=cfg).save("heads")
    export(str(tmp_path / "heads.pth"), path := tmp_path / "heads.safetensors")
    monkeypatch.setitem(SHIPPED, "layout", path)
    monkeypatch.chdir(tmp_path)
    return path


@pytest.fixture
def detector(tiny_weights, tmp_path):
    """A plain Faster R-CNN's files, with its weights as the model zoo stores them."""
    cfg = stored_config(str(tiny_weights))
    cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.ROI_HEADS.NUM_CLASSES = "GeneralizedRCNN", 5
    del cfg.MODEL["CAPTION"]
    (tmp_path / "det.yaml").write_text(cfg.dump())
    state = read_stored(str(tiny_weights))["model"]
    arrays = {key: x.numpy() for key, x in state.items() if not key.startswith("caption")}
    (tmp_path / "det.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "a test"}))
    return {"detector_config": tmp_path / "det.yaml", "detector_weights": tmp_path / "det.pkl"}


def load(*args, **options):
    return Captioner.from_pretrained(*args, device="cpu", precision="fp32", **options)


def unreachable(*args):
    raise OSError("no network")


def test_shipped_names_work_wherever_weights_are_named(layout, cli, tmp_path):
    (tmp_path / "layout").mkdir()
    cli("export", "layout")
    model = build_model(tiny_config(*LAYOUT, "MODEL.WEIGHTS", "layout"))
    (checkpointer := CaptionCheckpointer(model)).load("layout")
    assert not checkpointer.unloaded and (tmp_path / "layout.safetensors").exists()
    assert weights_file("starter") == str(ROOT / "detcap/starter/model.safetensors")
    shutil.copy(layout, "starter")
    assert weights_file("starter") == "starter"


def test_given_boxes_need_no_download(layout, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "download", unreachable)
    assert [x.category for x in load("layout")(photo(), detections=BOXES).detections] == ["dog"]
    photo().save("a.png")
    entry = {"file_name": "a.png", "label": "dog", "bbox": [5, 5, 35, 35], "score": 0.9}
    (tmp_path / "boxes.json").write_text(json.dumps([entry]))
    arguments = "caption", "a.png", "--weights", "layout", "--jsonl", "out", "--overwrite"
    cli(*arguments, "--detections", "boxes.json")
    assert "no network" in cli(*arguments, status=2).err
    assert json.loads((tmp_path / "out").read_text())["detections"][0]["category"] == "dog"


def test_photos_without_boxes_get_detrs(layout, shared):
    hub_file("facebook/detr-resnet-50")
    path = shared / "coco-sample/images/000000000285.jpg"
    captioner = load("layout")
    own, given = captioner([path, path], detections=[None, BOXES], batch_size=2)
    assert [x.category for x in given.detections] == ["dog"]

    cfg = config("sample/Base-DETR.yaml", "INPUT.MIN_SIZE_TEST", 256, "INPUT.MAX_SIZE_TEST", 320)
    cfg.MODEL.CAPTION.LANGUAGE = captioner.model.language.to_json()
    cfg.MODEL.CAPTION.REGIONS.SCORE_THRESH = 0.3
    assert own.detections == Captioner(build_model(cfg), cfg)(path).detections
    assert all(key.startswith("caption") for key in captioner.model.state_dict())


def test_no_other_model_stands_in_for_one_that_cannot_be_downloaded(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: unreachable())
    for name in "config.json", "model.safetensors":
        (tmp_path / name).touch()
    with pytest.raises(OSError, match=r"(siglip|dinov2)\S+ \(.*no network.*--weights layout"):
        load(detector=tmp_path)
    with pytest.raises(OSError, match=r"model\.safetensors from .*detr-resnet-50.*--detector"):
        load("layout")(photo())


def test_heads_caption_through_a_faster_rcnn(layout, detector, tiny_weights, caplog):
    captioner = load("layout", **detector)
    result = captioner(photo())
    assert captioner.model.path_counts == {"fixed": 1} and "not used" not in caplog.text
    assert result.detections and result.detections == load(tiny_weights)(photo()).detections
    boxes = [{"label": x.category, "box": x.box, "score": x.score} for x in result.detections]
    alone = load("layout")(photo(), detections=boxes).captions[0]
    assert alone.text == result.text
    assert alone.score == pytest.approx(result.captions[0].score, abs=1e-3)
    # A checkpoint's own heads are passed over.
    assert load("layout", **detector | {"detector_weights": tiny_weights})(photo()) == result


def test_a_detector_that_does_not_fit_is_refused(layout, detector, tiny_weights, tmp_path):
    model = tiny_model()
    model.language.class_names.reverse()
    CaptionCheckpointer(model, str(tmp_path)).save("reversed")
    (tmp_path / "cut.pkl").write_bytes(detector["detector_weights"].read_bytes()[:999])
    for message, options in {
        "needs --detector-weights": {"detector_weights": None},
        "needs --detector-config": {"detector_config": None},
        "no trained model of": {"detector_config": "faster"},
        "has 80 classes, and the heads know 5": {"detector_config": "nbt_R101.yaml"},
        "class 0 is 'elephant'": {"detector_weights": "reversed.pth"},
        "weights of the detector": {"detector_weights": layout},
        r"cut\.pkl are damaged": {"detector_weights": "cut.pkl"},
    }.items():
        with pytest.raises(ValueError, match=message):
            load("layout", **detector | options)
    with pytest.raises(ValueError, match="pass --weights layout"):
        load(tiny_weights, **detector)


def test_a_zoo_name_brings_the_zoos_weights(monkeypatch):
    for name in "pkg_resources", "detectron2.model_zoo":  # today's setuptools has no pkg_resources
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delattr("detectron2.model_zoo", raising=False)
    cfg, weights = pretrained.find_detector("COCO-Detection/faster_rcnn_R_101_FPN_3x", None)
    assert cfg.MODEL.RESNETS.DEPTH == 101 and weights.endswith("137851257/model_final_f6e8b1.pkl")


def test_matching_heuristics_find_weights_by_the_ends_of_their_names(tmp_path):
    source, model = tiny_model(seed=1).state_dict(), tiny_model()
    short = {key.removeprefix("backbone."): x for key, x in source.items() if "backbone" in key}
    torch.save({"model": short}, path := tmp_path / "trunk.pth")
    for query, loads in ("False", False), ("True", True):
        cfg = tiny_config("MODEL.WEIGHTS", f"{path}?matching_heuristics={query}")
        CaptionCheckpointer(model := build_model(cfg), cfg=cfg).load(cfg.MODEL.WEIGHTS)
        state = model.backbone.state_dict()
        assert all(torch.equal(state[key], short[key]) for key in short) == loads
