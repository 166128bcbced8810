import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils.events import EventStorage

from detcap import CaptionMapper, CaptionTrainer
from detcap.data.build import load_records
from detcap.data.cache import FeatureCache
from detcap.data.mapper import CachedMapper
from detcap.engine import caching
from detcap.modeling.inference import Inference
from tests.helpers import FIXTURES, HEADS, SHORT, assert_same_captions, photo, start


@pytest.fixture
def frozen(make_cfg, tmp_path):
    """A config and a model; all of them have one detector and one cache."""
    start(make_cfg("SOLVER.MAX_ITER", 1, "DATASETS.TEST", ())).train()

    def make(*options):
        cfg = make_cfg(
            *("MODEL.WEIGHTS", tmp_path / "model_final.pth", "OUTPUT_DIR", tmp_path / "heads"),
            *("MODEL.CAPTION.FREEZE_DETECTOR", True, "MODEL.CAPTION.GT_TOP_UP_ITERS", 0),
            *("MODEL.CAPTION.FEATURE_CACHE", tmp_path / "cache", "INPUT.RANDOM_FLIP", "none"),
            *("MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.1, *options),
        )
        return cfg, start(cfg).model

    return make


def filled(cfg, model, names):
    """The cache, and the number of photos that went through the detector for it."""
    with mock.patch.object(
        Inference, "detect_alone", autospec=True, side_effect=Inference.detect_alone
    ) as detect:
        return caching.prepare_cache(cfg, model, names), detect.call_count


@pytest.mark.parametrize("source", ["detector", "ground_truth"])
def test_cached_losses_and_captions_are_the_live_ones(frozen, source):
    cfg, model = frozen(HEADS, ["NBT", "CGO", "UpDown"], "MODEL.CAPTION.SOURCE", source)
    cache, records = (
        filled(cfg, model, cfg.DATASETS.TRAIN)[0],
        load_records(cfg, cfg.DATASETS.TRAIN[0]),
    )
    for parameter in model.caption_heads.parameters():
        parameter.data *= 3  # or sentences tie, and the cache's rounding decides between them
    losses, outputs = [], []
    for mapper in CaptionMapper(cfg), CachedMapper(cfg, True, cache):
        torch.manual_seed(0)
        with EventStorage():
            losses.append(model.train()(list(map(mapper, records))))
        outputs.append(model.eval()(list(map(mapper, records[:3]))))
    torch.testing.assert_close(*losses, atol=1e-3, rtol=1e-3)
    for live, cached in zip(*outputs, strict=True):
        assert_same_captions(live["captions"], cached["captions"], 0.02)  # it holds fp16
        assert len(live["instances"]) == len(cached["instances"]) > 0


def test_heads_and_splits_share_it_and_training_never_runs_the_backbone(frozen, graph_device):
    cfg, model = frozen()
    assert filled(cfg, model, [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST])[1] == 19
    cfg, _ = frozen(HEADS, ["CGO"], "MODEL.CAPTION.REGIONS.GRID_SIZE", 3, *SHORT, *graph_device)
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = cfg.DATASETS.TEST, cfg.DATASETS.TRAIN
    trainer = start(cfg)
    with mock.patch.object(trainer.model, "features", side_effect=AssertionError):
        trainer.train()
    assert len(trainer._trainer.step.graphs) == 1
    assert CaptionTrainer.load_trained(cfg, resume=True).caption_steps == 4


def test_a_users_own_loaders_are_not_replaced(frozen, caplog):
    class Own(CaptionTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return (used.append(x) or x for x in super().build_train_loader(cfg))

        @classmethod
        def build_test_loader(cls, cfg, name):
            return [
                [
                    x | {"image_id": -x["image_id"]}
                    for x in next(iter(super().build_test_loader(cfg, name)))
                ]
            ]

    cfg, used = frozen("DATASETS.TEST", ())[0], []
    trainer = Own(cfg)
    trainer.resume_or_load(False)
    trainer.train()
    assert len(used) >= cfg.SOLVER.MAX_ITER and "FEATURE_CACHE is not used" in caplog.text
    evaluator = mock.Mock(DatasetEvaluator, **{"evaluate.return_value": {}})
    Own.test(frozen()[0], trainer.model, evaluator)
    assert [x["image_id"] for x in evaluator.process.call_args.args[0]] == list(range(-1, -8, -1))
    assert not list(Path(cfg.MODEL.CAPTION.FEATURE_CACHE).glob("*.data"))


def test_it_resumes_after_any_cut_and_notices_an_edited_photo(frozen, tmp_path, scenes):
    shutil.copytree(scenes, tmp_path / "copy")
    cfg, model = frozen()
    names = cfg.DATASETS.TEST
    filled(cfg, model, names)
    (index,), (data,) = ((tmp_path / "cache").glob(x) for x in ("*.index", "*.data"))
    index.write_bytes(index.read_bytes()[:-5])
    assert [filled(cfg, model, names)[1] for _ in range(2)] == [1, 0]
    data.write_bytes(data.read_bytes()[:10])
    cache, count = filled(cfg, model, names)
    moved = tmp_path / "copy/images/val_00001.png"
    assert count == 6 and str(moved) in cache
    photo().save(moved)
    assert str(moved) not in cache


def test_other_weights_or_preprocessing_are_refused(frozen):
    cfg, model = frozen()
    filled(cfg, model, ())
    changes = {
        "INPUT.MIN_SIZE_TEST": 64,
        "MODEL.PIXEL_STD": [9.0] * 3,
        "MODEL.CAPTION.PRECISION": "bf16",
    }
    for key, value in changes.items():
        with pytest.raises(ValueError, match=f"made with other {key};"):
            filled(*frozen(key, value), ())
    model.roi_heads.box_predictor.cls_score.bias[0] += 1e-3
    with pytest.raises(ValueError, match="made with other detector weights"):
        filled(cfg, model, ())
    model.freeze_detector = False
    with pytest.raises(ValueError, match="FREEZE_DETECTOR"):
        filled(cfg, model, ())


def test_the_size_is_checked_first_and_is_right(frozen, tmp_path, monkeypatch):
    cfg, model = frozen()

    def with_free(size):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=size))
        return filled(cfg, model, cfg.DATASETS.TEST)

    with_free(10**9)
    size = sum(path.stat().st_size for path in (tmp_path / "cache").glob("*.data"))
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(OSError, match="Caching 7 photos takes"):
        with_free(size - 1)
    assert not list((tmp_path / "cache").glob("*.data")) and with_free(1.3 * size)[1] == 7


def test_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    """Never regenerate this fixture: it stands for what users have stored."""
    folder = shutil.copytree(FIXTURES / "cache_v1", tmp_path / "cache")
    cache = FeatureCache(str(folder), {"classes": ["dog"], "a later key": 1})
    detected, original = cache.read(str(folder / "photo.png"))
    assert detected.feature.tolist() == torch.arange(12).view(2, 2, 3).tolist()
    found = detected.instances
    assert (original, found.image_size, found.pred_classes.tolist()) == ((4, 6), (64, 96), [0])
    assert (found.pred_boxes.tensor.tolist(), found.scores.tolist()) == ([[1, 2, 30, 40]], [0.75])
    (folder / "cache.json").write_text('{"version": 99, "settings": {}}')
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        FeatureCache(str(folder), {})
