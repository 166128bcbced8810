"""Training, resuming and evaluating, as tools/train_net.py does them."""

import json
import runpy
import sys

import numpy as np
import pytest
import torch
from detectron2.engine import CallbackHook
from detectron2.utils.env import seed_all_rng
from PIL import Image

from detcap import CaptionTrainer
from detcap.modeling.heads.cgo.classifier import best_thresholds
from tests.helpers import HEADS, ROOT, SMALL, TOY_MODEL, run, start, train_net


def test_resuming_restores_optimiser_schedule_and_vocabulary(make_cfg, tmp_path):
    first = start(make_cfg("SOLVER.CHECKPOINT_PERIOD", 2))
    first.train()
    (tmp_path / "last_checkpoint").write_text("model_0000001.pth")
    second = start(make_cfg("MODEL.CAPTION.MIN_WORD_COUNT", 5), resume=True)
    assert second.start_iter == 2
    assert second.model.language.vocabulary.words == first.model.language.vocabulary.words
    assert second.optimizer.param_groups[-1]["lr"] == pytest.approx(
        first.storage.history("lr").values()[2][0]
    )
    steps = {
        x["step"].item() for o in second.optimizer.optimizers.values() for x in o.state.values()
    }
    assert steps == {2}


def test_a_resumed_run_with_a_seed_goes_on_to_other_batches(make_cfg, tmp_path, monkeypatch):
    def photos(steps):
        seen = []
        seed_all_rng(1)
        trainer = start(make_cfg("SEED", 1, "SOLVER.MAX_ITER", steps, "TEST.EVAL_PERIOD", 0), True)
        note = CallbackHook(after_step=lambda x: seen.extend(i["image_id"] for i in x.last_inputs))
        trainer.register_hooks([note])
        trainer.train()
        return seen

    monkeypatch.setattr(CaptionTrainer, "test", lambda *_: {"caption": {"CIDEr": 1.0}})
    first, second, third = photos(2), photos(4), photos(6)
    assert len(first) == len(second) and first != second != third


def test_the_best_checkpoint_survives_worse_scores_and_a_resume(make_cfg, tmp_path, monkeypatch):
    scores = iter([10.0, 30.0, 20.0, 25.0])
    monkeypatch.setattr(CaptionTrainer, "test", lambda *_: {"caption": {"CIDEr": next(scores)}})
    for steps in 3, 4:
        start(make_cfg("TEST.EVAL_PERIOD", 1, "SOLVER.MAX_ITER", steps), resume=True).train()
    best = torch.load(tmp_path / "model_best.pth", weights_only=True)
    assert (best["score"], best["iteration"], next(scores, None)) == (30, 1, None)


@pytest.mark.parametrize(
    "options, val, message",
    [
        ((), {"CAPTIONS": "nowhere.json"}, "nowhere.json does not exist"),
        ((), {"IMAGES": "elsewhere"}, "7 of 7 images are missing"),
        (("DATASETS.DETECTION_FILES_TEST", ("none.json",)), None, "none.json does not exist"),
        (("TEST.CAPTION_METRICS", ["WMD"]), None, "CAPTION_METRICS"),
        (("MODEL.WEIGHTS", "lost.pth"), None, "lost.pth"),
        (("MODEL.CAPTION.WORD_VECTORS", "lost.txt"), None, "lost.txt"),
        (("MODEL.ROI_HEADS.NUM_CLASSES", 80), None, "has 5 classes"),
        ((HEADS, ["nbt"]), None, "HEADS is 'nbt'"),
        (("MODEL.CAPTION.FREEZE_DETECTOR", True), None, "weights of the detector"),
        (("SOLVER.ACCUMULATION_STEPS", 3), None, "IMS_PER_BATCH is 2"),
        ((HEADS, ["CGO"], "MODEL.CAPTION.CGO.THRESHOLD_DATASET", "nameless"), None, "nameless"),
    ],
)
def test_bad_inputs_fail_before_the_first_step(make_cfg, options, val, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        start(make_cfg(*options, val=val))


def test_a_frozen_detector_stays_as_it_was_and_thresholds_are_stored(make_cfg, tmp_path):
    start(make_cfg("SOLVER.MAX_ITER", 1, "DATASETS.TEST", ())).train()
    before = torch.load(tmp_path / "model_final.pth", weights_only=True)["model"]
    cfg = make_cfg(HEADS, ["CGO"], "MODEL.CAPTION.FREEZE_DETECTOR", True)
    cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR = str(tmp_path / "model_final.pth"), str(tmp_path / "cgo")
    cfg.MODEL.CAPTION.CGO.THRESHOLD_DATASET = cfg.DATASETS.TEST[0]
    start(cfg).train()
    after = CaptionTrainer.load_trained(cfg, resume=True).state_dict()
    assert all(torch.equal(after[k], v) for k, v in before.items() if not k.startswith("caption"))
    assert (after["caption_heads.CGO.classifier.thresholds"] != 0.5).all()


@pytest.mark.parametrize("seed", range(3))
def test_thresholds_maximise_f1(seed):
    torch.manual_seed(seed)
    scores = torch.rand(80, 3).round(decimals=1) + 0.01
    truth = torch.rand(80, 3) < scores * torch.tensor([1, 0.08, 0.08])

    def f1(columns, threshold):
        said, right = scores[:, columns] > threshold, truth[:, columns]
        return 2 * (said & right).sum() / (said.sum() + right.sum())

    found = best_thresholds(scores.numpy(), truth.numpy())
    assert found[1] == found[2]  # too few mentions for their own
    for columns in [0], [1, 2]:
        assert f1(columns, found[columns[0]]) == max(f1(columns, t / 10 - 0.05) for t in range(12))


def test_a_results_file_replaces_the_detector(make_cfg, tmp_path):
    entry = {
        "image_id": 2,
        "bbox": [5, 5, 20, 20],
        "score": 0.9,
        "label": "Mr. Ted",
        "like": "ring",
    }
    (tmp_path / "found.json").write_text(json.dumps([entry]))
    files = "DATASETS.DETECTION_FILES_TEST", (str(tmp_path / "found.json"),)
    cfg = make_cfg(*files, "MODEL.CAPTION.NBT.CONSTRAINTS", 1)
    results = CaptionTrainer.test(cfg, CaptionTrainer.build_model(cfg))
    written = json.loads(next(tmp_path.rglob("caption_results.json")).read_text())
    assert [x["image_id"] for x in written if "Mr. Ted" in x["caption"]] == [2]
    assert "caption" in results and "bbox" not in results


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher, path",
    [pytest.param("flags", "stock", marks=pytest.mark.quality), ("torchrun", "fixed")],
)
def test_two_processes(cli, scenes, tmp_path, launcher, path):
    options = (
        *(*SMALL, "DATASETS.ROOT", scenes, "OUTPUT_DIR", tmp_path, "MODEL.DEVICE", "cpu"),
        *(
            "MODEL.CAPTION.DETECTOR_PATH",
            path,
            "MODEL.CAPTION.PRECISION",
            "fp32",
            "SOLVER.MAX_ITER",
            6,
        ),
        *(
            "MODEL.CAPTION.LEXICON",
            scenes / "lexicon.txt",
            "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
            0.01,
        ),
    )
    python, _, *arguments = train_net(
        "toy/nbt.yaml", *(["--num-gpus", 2] * (launcher == "flags")), *options
    )
    prefix = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] * (
        launcher == "torchrun"
    )
    log = run(
        [python, *prefix, "tests/engine/uneven_ranks.py", *arguments], CUDA_VISIBLE_DEVICES=""
    )
    first, second = (torch.load(tmp_path / f"rank{rank}.pth") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first["skipped"] == 1 and "Skipped iteration 2" in log

    def predictions():
        names = "grounded_captions.json", "coco_instances_results.json"
        captions, boxes = (
            json.loads((tmp_path / "inference/toy_val" / n).read_text()) for n in names
        )
        return [(x["image_id"], x["captions"][0]["text"]) for x in captions], [
            x["score"] for x in boxes
        ]

    sharded = predictions()
    cli("train", "--config-file", "toy/nbt.yaml", "--eval-only", "--resume", *options)
    assert len(sharded[0]) == 7 and sharded[0] == predictions()[0]
    assert sharded[1] and sharded[1] == pytest.approx(predictions()[1], abs=1e-5)


@pytest.mark.slow
def test_drawing(toy_root, tmp_path, monkeypatch):
    options = "DATASETS.ROOT", toy_root, "OUTPUT_DIR", tmp_path, "MODEL.WEIGHTS", TOY_MODEL
    _, _, *arguments = train_net("toy/nbt.yaml", "--count", 2, *options)
    monkeypatch.setattr(sys, "argv", ["draw_captions.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "tools/draw_captions.py"), run_name="__main__")
    pages = [np.asarray(Image.open(path)) for path in (tmp_path / "drawn").iterdir()]
    assert len(pages) == 2
    for page in pages:  # the first box's colour, in the picture and in the text below it
        inked = (page == (0xD8, 0x1B, 0x60)).all(-1)
        assert inked[:512].any() and inked[512:].any()
