"""int8 in whole models: what it finds, what it depends on, and when it converts."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from detectron2.structures import pairwise_iou
from PIL import Image
from torch import nn

from detcap import Captioner
from detcap.modeling.detectors.function import call_detector
from detcap.runtime.execution import Execution
from detcap.runtime.int8 import engine
from detcap.runtime.int8.calibration import MAX_PHOTOS, Calibration
from tests import released
from tests.helpers import (
    FIXED,
    SHORT,
    SMALL,
    STOCK,
    TOY_MODEL,
    config,
    hub_file,
    photo,
    picture,
    start,
    tiny_config,
    tiny_model,
)

INT8 = "MODEL.CAPTION.PRECISION", "int8"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DETCAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "store"


@pytest.fixture
def conversions(monkeypatch):
    made, convert = [], engine.convert
    monkeypatch.setattr(engine, "convert", lambda *args: made.append(1) or convert(*args))
    return made


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in 7, 8:
        photo(seed).save(tmp_path / "photos" / f"{seed}.png")
    fixed = *INT8, *SHORT, "MODEL.CAPTION.CALIBRATION", tmp_path / "photos"
    return lambda *options: tiny_model(*fixed, *options)


def found(model, *seeds):
    return [x["instances"].scores.tolist() for x in model([picture(s) for s in seeds or [0]])]


@pytest.mark.parametrize("own_photos", [True, False])
def test_a_trained_model_says_the_same(scenes, own_photos, cli, conversions):
    photos = [x for x in sorted(scenes.rglob("*")) if x.suffix in (".png", ".jpg")]
    options = ["--calibration", photos[0].parent] if own_photos else []

    def run(*more):
        output = cli("caption", *photos[-7:], "--weights", TOY_MODEL, "--jsonl", "-", *more)
        return [json.loads(line) for line in output.out.splitlines()]

    exact, fast = run("--precision", "fp32"), run("--precision", "int8", *options)
    assert len(conversions) == 1
    pairs = [(a["captions"][0], b["captions"][0]) for a, b in zip(exact, fast, strict=True)]
    assert sum(a["text"] == b["text"] for a, b in pairs) >= 5
    assert all(a["score"] != b["score"] for a, b in pairs)


def test_both_paths_run_the_rpn_in_int8_and_find_the_same(tiny, monkeypatch):
    outputs = []
    for path in FIXED, STOCK:
        model = tiny(*path)
        found(model)
        monkeypatch.setattr(model.proposal_generator.rpn_head, "forward", None)
        outputs.append(model([picture()])[0]["instances"])
    assert len(outputs[0]) == len(outputs[1]) > 0
    assert pairwise_iou(*(x.pred_boxes for x in outputs)).amax(1).min() > 0.99


def test_a_photo_does_not_depend_on_those_before_or_beside_it(tiny, folder):
    alone = found(tiny(), 1)[0]
    shutil.rmtree(folder)
    model = tiny()
    assert found(model, 2, 1)[1] == pytest.approx(alone, abs=1e-4) and found(model, 1)[0] == alone


def test_it_converts_once_and_again_for_other_weights_or_photos(tiny, conversions, tmp_path):
    model = tiny()
    first = found(model)
    for same in model, tiny(), copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert found(same) == first and len(conversions) == 1
    other = tiny()
    other.backbone.bottom_up.stem.conv1.weight.data.mul_(0.5)
    model.load_state_dict(other.state_dict())
    assert found(model) == found(other) != first and len(conversions) == 2
    model.proposal_generator.rpn_head.conv.weight.data.neg_()  # as a fused optimiser would
    assert found(model) != found(other) and len(conversions) == 3
    photo(9).save(tmp_path / "photos" / "8.png")
    assert found(tiny()) != first and len(conversions) == 4


def test_other_precisions_and_training_convert_nothing(scenes, tmp_path, conversions, caplog):
    found(tiny_model(*SHORT, "MODEL.CAPTION.PRECISION", "auto"))
    options = "DATASETS.ROOT", scenes, "OUTPUT_DIR", tmp_path / "run", "DATASETS.TEST", ()
    options += "MODEL.CAPTION.LEXICON", scenes / "lexicon.txt"
    model = start(config("toy/nbt.yaml", *SMALL, *SHORT, *INT8, *options)).model
    found(model.eval())
    assert not conversions and "int8 is for --eval-only" in caplog.text


def test_a_pyramid_that_cannot_convert_runs_as_it_is_over_an_int8_trunk(tiny, caplog, conversions):
    options = "MODEL.FPN.NORM", "GN", "MODEL.FPN.OUT_CHANNELS", 32, "MODEL.ROI_BOX_HEAD.FC_DIM", 16
    model = tiny(*options)
    assert found(model) == found(model) != found(tiny_model(*SHORT, *options))
    assert len(conversions) == 1
    assert caplog.text.count("FPN's convolutions stay in fp32, because of `group_norm`") == 1
    model, calls = tiny(), []
    found(model)
    model.backbone.register_forward_hook(lambda *_: calls.append(1))
    found(model)
    assert calls == [1]


@torch.no_grad()
def test_large_linear_layers_are_in_int8_except_in_a_users_function():
    layer, x, seen = nn.Linear(512, 512), torch.randn(2, 512), []
    with engine.Int8(print, Calibration()).kernels():
        fast = layer(x)
        call_detector(lambda _: seen.append(layer(x)) or ([], [], []), photo())
    assert (seen[0] - layer(x)).abs().max() < 1e-5 < 1e-3 < (fast - layer(x)).abs().max() < 0.1


def test_bad_settings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="int8 runs on a CPU"):
        Execution(precision="int8").uses_int8(torch.device("cuda"))
    for named in tmp_path, tmp_path / "missing":
        with pytest.raises(ValueError, match=f"no photos in {named}"):
            Calibration.from_config(tiny_config("MODEL.CAPTION.CALIBRATION", named))
    with pytest.raises(ValueError, match="needs --precision int8"):
        Captioner.from_pretrained(TOY_MODEL, calibration=tmp_path)
    Image.new("RGB", (64, 64)).save(tmp_path / "black.png")
    with pytest.raises(ValueError, match=r"black\.png and the others are blank"):
        Captioner.from_pretrained(TOY_MODEL, precision="int8", calibration=tmp_path)(photo())
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(OSError, match=r"cannot read .*cut\.jpg"):
        Captioner.from_pretrained(TOY_MODEL, precision="int8", calibration=tmp_path)(photo())


def test_a_model_calibrates_on_its_first_useful_inputs(conversions, caplog):
    model, exact = tiny_model(*INT8, *SHORT), tiny_model(*SHORT)
    calibration = model.execution.calibration
    model([{"image": torch.full((3, 64, 96), 200, dtype=torch.uint8)}])
    assert found(model, 0, 0)[0] == pytest.approx(found(exact)[0], abs=1e-3)
    found(model, *range(MAX_PHOTOS - 1))
    assert not conversions and calibration.digest() == Calibration().digest()
    assert caplog.text.count("runs in fp32 until") == 1
    first = found(model, 50)
    assert len(conversions) == 1 and calibration.digest() != Calibration().digest()
    found(model, 51)
    assert found(model, 50) == first != found(exact, 50) and len(conversions) == 1


def test_offered_photos_that_are_blank_damaged_or_repeated_do_not_count(tmp_path):
    Image.new("RGB", (96, 64), "blue").save(tmp_path / "blank.png")
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    good = [str(tmp_path / f"{seed}.png") for seed in range(MAX_PHOTOS + 2)]
    for seed, path in enumerate(good):
        photo(seed).save(path)
    offered, named = Calibration(limits=(64, 96)), Calibration(good[:MAX_PHOTOS], (64, 96))
    offered.offer([str(tmp_path / x) for x in ("blank.png", "cut.jpg", "gone.png", "0.png")] + good)
    assert torch.stack(offered.images()).equal(torch.stack(named.images()))


def test_a_resumed_run_has_the_calibration_of_the_whole(scenes, cli, tmp_path, conversions):
    photos = [x for x in sorted(scenes.rglob("*")) if x.suffix in (".png", ".jpg")][:3]
    records = tmp_path / "out.jsonl"
    command = "caption", *photos, "--weights", TOY_MODEL, "--precision", "int8", "--jsonl", records
    cli(*command)
    whole = records.read_text()
    records.write_text(whole.splitlines(keepends=True)[0])
    cli(*command, "--resume")
    assert records.read_text() == whole and len(conversions) == 1


def test_detr_needs_no_calibration_and_finds_the_same(monkeypatch):
    hub_file("facebook/detr-resnet-50")
    monkeypatch.setattr(engine, "measure", pytest.fail)
    captioner = Captioner.from_pretrained("layout", precision="int8")
    captioner._limits = 320, 400
    fast = captioner(released.portrait()).detections
    captioner.model.execution.precision = "fp32"
    exact = [x for x in captioner(released.portrait()).detections if x.score > 0.9]
    assert {x.category for x in exact} == {"person", "tie"}
    for a in exact:
        b = next(x for x in fast if x.category == a.category)
        assert a.box != b.box == pytest.approx(a.box, abs=12) and b.score > 0.8
