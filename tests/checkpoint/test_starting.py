"""Which weights a run may start from, and where its heads come from."""

import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import GeneralizedRCNN, build_model

from detcap import CaptionCheckpointer, CaptionTrainer
from detcap.checkpoint.export import export
from detcap.checkpoint.loading import check_start
from detcap.utils.stored import read_pickle, read_stored
from tests.helpers import HEADS, NARROW, TOY_MODEL, config, picture, start, tiny_config, tiny_model

START = "MODEL.CAPTION.WEIGHTS"
SMALL_HEAD = "MODEL.FPN.OUT_CHANNELS", 8, "MODEL.ROI_BOX_HEAD.FC_DIM", 8
QUICK = "DATASETS.TEST", (), "SOLVER.MAX_ITER", 1


def heads_of(state):
    return {key: x.float() for key, x in state.items() if key.startswith("caption_heads.NBT")}


def saved(path, state):
    torch.save({"model": state}, path)
    return path


@pytest.fixture
def detector(make_cfg, tmp_path):
    return saved(tmp_path / "detector.pth", GeneralizedRCNN(make_cfg()).state_dict())


def test_weights_that_give_the_detector_nothing_are_refused(make_cfg, tmp_path):
    state = GeneralizedRCNN(make_cfg()).state_dict()
    bare = {k.removeprefix("backbone.bottom_up."): x for k, x in state.items() if "bottom_up" in k}
    saved(path := tmp_path / "bare.pth", bare)
    with pytest.raises(ValueError, match=r"bare\.pth gives the detector nothing.*heuristics"):
        start(make_cfg(*QUICK, "MODEL.WEIGHTS", path))
    model = start(make_cfg(*QUICK, "MODEL.WEIGHTS", f"{path}?matching_heuristics=True")).model
    torch.testing.assert_close(model.backbone.bottom_up.state_dict(), bare)


@pytest.mark.parametrize("name", ["starter", "layout"])
def test_shipped_heads_are_refused_as_a_detectors_weights(name):
    cfg = config("nbt_R101.yaml", *NARROW, "MODEL.WEIGHTS", name, "MODEL.ROI_BOX_HEAD.FC_DIM", 8)
    cfg.MODEL.CAPTION.DECODER.HIDDEN_DIM = 8
    with pytest.raises(ValueError, match=rf"MODEL.WEIGHTS {name} holds .* do not fit.*{START}"):
        CaptionCheckpointer(build_model(cfg)).load(name)


def test_a_shallower_resnet_is_refused():
    def keys(depth):
        cfg = config("nbt_R101.yaml", *NARROW, "MODEL.RESNETS.DEPTH", depth, *SMALL_HEAD)
        return set(GeneralizedRCNN(cfg).state_dict())

    deep, shallow = keys(101), keys(50)
    with pytest.raises(ValueError, match=r"17 blocks random.*DEPTH"):
        check_start(deep, deep - shallow, "R-50.pkl")
    check_start(deep, {key for key in deep if "bottom_up" not in key}, "R-101.pkl")


def test_heads_of_other_sizes_are_refused_unless_they_start_anew(make_cfg):
    options = *QUICK, "MODEL.WEIGHTS", TOY_MODEL
    with pytest.raises(ValueError, match=r"do not fit.*caption_heads\.NBT"):
        start(make_cfg(*options))
    state, stored = (
        start(make_cfg(*options, START, "new")).model.state_dict(),
        read_stored(str(TOY_MODEL)),
    )
    key = "roi_heads.box_predictor.cls_score.bias"
    assert torch.equal(state[key], stored["model"][key]) and state["caption_steps"] == 0


def test_heads_come_from_their_own_file_and_then_from_the_runs(make_cfg, detector, tmp_path):
    (source := tmp_path / "heads.safetensors").write_bytes(TOY_MODEL.read_bytes())
    cfg = make_cfg(*QUICK, "MODEL.WEIGHTS", detector, START, source, "OUTPUT_DIR", tmp_path / "run")
    trainer, stored = start(cfg), read_stored(str(source))["model"]
    state, words = trainer.model.state_dict(), trainer.model.language.vocabulary.words
    assert trainer.cfg.MODEL.CAPTION.DECODER.HIDDEN_DIM == 96 and "cross" in words
    same = {key: x for key, x in heads_of(stored).items() if x.shape == state[key].shape}
    assert len(same) == len(heads_of(stored)) - 3  # those with a row for each word have grown
    torch.testing.assert_close({key: state[key] for key in same}, same)
    own = torch.load(detector)["model"]
    torch.testing.assert_close({key: state[key] for key in own}, own)

    trainer.train()
    trained, final = heads_of(trainer.model.state_dict()), tmp_path / "run/model_final.pth"
    export(str(final), tmp_path / "export.safetensors", half=False)
    source.unlink()
    for weights in final, tmp_path / "export.safetensors":
        model = CaptionTrainer.load_trained(make_cfg("MODEL.WEIGHTS", weights, START, source))
        torch.testing.assert_close(heads_of(model.state_dict()), trained)
    torch.testing.assert_close(heads_of(start(cfg, resume=True).model.state_dict()), trained)


def test_named_heads_replace_those_beside_the_detector(make_cfg, tmp_path):
    start(make_cfg(*QUICK)).train()
    cfg = make_cfg("MODEL.WEIGHTS", tmp_path / "model_final.pth", START, TOY_MODEL)
    state = CaptionTrainer.load_trained(cfg).state_dict()
    torch.testing.assert_close(heads_of(state), heads_of(read_stored(str(TOY_MODEL))["model"]))


def test_detectron2s_own_checkpointer_keeps_the_named_heads(make_cfg, detector):
    model = build_model(make_cfg("MODEL.WEIGHTS", detector, START, TOY_MODEL)).eval()
    DetectionCheckpointer(model).load(str(detector))
    assert model([picture()])[0]["captions"][0].text.startswith(("a", "t"))


def test_a_file_of_heads_must_have_those_that_are_asked_for(make_cfg, detector):
    with pytest.raises(ValueError, match=r"detector\.pth is not a model that detcap saved"):
        start(make_cfg(*QUICK, START, detector))
    with pytest.raises(ValueError, match=r"lacks caption_heads\.UpDown"):
        start(make_cfg(*QUICK, START, TOY_MODEL, HEADS, ["UpDown"]))


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_of_arrays_reads_as_pickle_reads_it(tmp_path, protocol):
    rng = np.random.default_rng(protocol)
    arrays = OrderedDict(
        matrix=rng.random((3, 4), np.float32),
        turned=rng.random((3, 4)).T,
        counts=np.arange(5),
        empty=np.zeros(0),
        scalar=np.float32(0.5),
    )
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps({"model": arrays}, protocol))
    np.testing.assert_equal(read_pickle(str(path)), {"model": arrays})


def test_the_zoos_two_layouts_load_as_in_detectron2(tmp_path):
    cfg = config("nbt_R101.yaml", *NARROW, "MODEL.RESNETS.NORM", "FrozenBN", *SMALL_HEAD)
    state = {k: x.numpy() for k, x in GeneralizedRCNN(cfg).state_dict().items()}
    stem = state["backbone.bottom_up.stem.conv1.weight"]
    caffe2 = {"conv1_w": stem, "conv1_w_momentum": stem}
    for content in {"model": state, "__author__": "someone"}, caffe2, {"blobs": caffe2}:
        (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(content, 2))
        models = []
        for kind in DetectionCheckpointer, CaptionCheckpointer:
            torch.manual_seed(1)
            models.append(GeneralizedRCNN(cfg))
            kind(models[-1]).load(str(path))
        torch.testing.assert_close(*(model.state_dict() for model in models))
        assert np.array_equal(models[1].backbone.bottom_up.stem.conv1.weight.detach(), stem)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["a.pkl", "a.pth", "a.pyth"])
@pytest.mark.parametrize("in_array", [False, True])
def test_no_weights_file_runs_code(tmp_path, name, in_array):
    inside = MakesAFolder(tmp_path / "made")
    content = {"model": np.array([inside]) if in_array else inside, "__author__": ""}
    (path := tmp_path / name).write_bytes(pickle.dumps(content, 2))
    with pytest.raises(ValueError, match=r"more than"):
        CaptionCheckpointer(tiny_model(), cfg=tiny_config()).load(str(path))
    assert not (tmp_path / "made").exists()
