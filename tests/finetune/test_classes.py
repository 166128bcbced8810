"""`detcap fit` from trained heads, on classes that they do not have."""

import pytest
import torch
from detectron2.modeling import GeneralizedRCNN, build_model

from detcap import CaptionBranch, CaptionCheckpointer, Captioner
from detcap.checkpoint.export import export
from detcap.utils.stored import read_stored
from tests.helpers import photo, read_json, tiny_config
from tests.open_models import save_siglip, seeing_config

QUICK = "MODEL.CAPTION.PRECISION", "fp32", "MODEL.DEVICE", "cpu", "SOLVER.IMS_PER_BATCH", 2
QUICK += "SOLVER.MAX_ITER", 1, "SOLVER.WARMUP_ITERS", 0


@pytest.fixture
def fit(cli, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("detcap.finetune.trainer._REPLAYS", 2)
    monkeypatch.setattr("detcap.finetune.trainer._STYLE_PHOTOS", 2)
    files = "--images", scenes / "images", "--captions", scenes / "captions_val.json"
    files += "--output", tmp_path / "out"
    return lambda *flags, keys=(), **rest: cli("fit", *files, *flags, *QUICK, *keys, **rest)


def test_layout_takes_the_classes_of_ones_own_detector(fit, scenes, tmp_path):
    cfg = tiny_config("MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "DATASETS.TRAIN", ())
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 5
    torch.save(GeneralizedRCNN(cfg).state_dict(), tmp_path / "d.pth")
    (tmp_path / "d.yaml").write_text(cfg.dump())
    own = "--weights", "layout", "--detector-config", tmp_path / "d.yaml"
    own += "--detector-weights", tmp_path / "d.pth"
    assert "pass --instances or --classes" in fit(*own, status=2).err
    like = "MODEL.CAPTION.SUBSTITUTES", [["circle", "frisbee"]]
    instances = scenes / "instances_val.json"
    output = fit(*own, "--instances", instances, "--synonyms", scenes / "lexicon.txt", keys=like)
    assert "circle from frisbee" in output.err and "BOXES" not in output.out
    captioner = Captioner.from_pretrained(tmp_path / "out/model_best.pth", "cpu")
    language = captioner.model.language
    assert language.class_names == [x["name"] for x in read_json(instances)["categories"]]
    assert language.lexicon.lookup("ring").category == language.class_names.index("circle")
    assert "half moon" in captioner(photo(), guide="half moon").captions[-1].text.lower()


def test_a_tagger_survives_other_classes_more_words_and_every_file(fit, scenes, tmp_path):
    siglip = save_siglip(tmp_path / "siglip")
    alone = "MODEL.META_ARCHITECTURE", "CaptionedDetector", "MODEL.CAPTION.DETECTOR", "GivenBoxes"
    model = build_model(cfg := seeing_config(siglip, *alone))
    model.caption_tagger.prior.fill_(-3)
    CaptionCheckpointer(model, str(tmp_path), cfg=cfg).save("start")
    # But for its rows of words, of which those of a style are cleared.
    tagger = {k: x for k, x in model.caption_tagger.state_dict().items() if "words" not in k}

    (tmp_path / "classes.txt").write_text("forklift")
    start = "--weights", tmp_path / "start.pth"
    assert "nothing gives boxes" in fit(*start, "--classes", tmp_path / "classes.txt", status=2).err
    start += "--instances", scenes / "instances_val.json"
    assert "--detections BOXES" in fit(*start).out
    fit(*start, "--resume", keys=["SOLVER.MAX_ITER", 2])
    tuned, exported = tmp_path / "out/model_latest.pth", tmp_path / "a.safetensors"
    export(str(tuned), exported, False, ["MODEL.CAPTION.FEATURES", str(siglip)])
    assert read_stored(str(tuned))["iteration"] == 1
    no_tagger = "MODEL.CAPTION.TAGGER.WORDS", 0, "MODEL.CAPTION.WEIGHTS", exported
    other = build_model(seeing_config(siglip, *no_tagger))
    other.branch.save_pretrained(tmp_path / "folder")
    assert str(tmp_path).encode() not in (tmp_path / "folder/model.safetensors").read_bytes()
    again = CaptionBranch.from_pretrained(tmp_path / "folder", {"siglip": other.encoder.shape})
    for branch in other.branch, again:
        assert "circle" in branch.language.class_names and "of" in branch.language.vocabulary
        assert all(x.equal(branch.caption_tagger.state_dict()[k]) for k, x in tagger.items())
        assert branch.notes.seen()["seen"] == read_stored(str(tuned))["detcap"]["seen"]
