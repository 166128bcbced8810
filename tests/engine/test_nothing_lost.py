"""Kills, signals, full disks, bad images, and runs on top of runs."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultTrainer

from detcap import CaptionCheckpointer, CaptionTrainer
from detcap.engine.setup import load_config
from tests.helpers import HEADS, read_json, start, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_background(cfg, before=lambda: None, step=1):
    """Resume a run in a fork, which saves importing PyTorch, and wait until that step begins."""
    context = multiprocessing.get_context("fork")
    begun = context.RawValue("i")

    def train():
        os.setsid()
        trainer = start(cfg, resume=True)
        before_step = trainer.before_step

        def counted():
            before_step()
            begun.value += 1

        trainer.before_step = counted
        before()
        trainer.train()

    (process := context.Process(target=train)).start()
    while process.is_alive() and begun.value < step:
        time.sleep(0.01)
    return process


def steps_of(trainer):
    return {int(x["step"]) for o in trainer.optimizer.optimizers.values() for x in o.state.values()}


@pytest.mark.slow
@pytest.mark.parametrize("kills", [6, pytest.param(24, marks=pytest.mark.quality)])
def test_kills_at_random_moments(make_cfg, tmp_path, monkeypatch, kills):
    def evaluate(cls, cfg, model):  # best at step 3, and worse ever after
        return {"caption": {"CIDEr": -abs(float(model.caption_steps) - 3)}}

    monkeypatch.setattr(CaptionTrainer, "test", classmethod(evaluate))
    cfg = make_cfg("SOLVER.MAX_ITER", 5000, "TEST.EVAL_PERIOD", 1, "SOLVER.CHECKPOINT_PERIOD", 4)
    rng, reached, in_a_save = random.Random(0), 0, 0
    words = start(cfg).model.language.vocabulary.words
    for kill in range(kills):
        # By steps as well as by the clock, so that a slow machine gets somewhere too.
        process = in_background(cfg, step=rng.randint(1, 2) + 12 // kills)
        time.sleep(rng.uniform(0, 0.3))
        while kill % 2 and process.is_alive() and not any(tmp_path.glob(".*.part")):
            pass
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        in_a_save += any(tmp_path.glob(".*.part"))

        trainer = start(cfg, resume=True)
        assert trainer.start_iter >= reached
        if reached := trainer.start_iter:
            assert steps_of(trainer) == {reached} and trainer.scheduler.last_epoch == reached
        assert trainer.model.language.vocabulary.words == words
        for path in tmp_path.glob("model_[bl]*.pth"):
            assert torch.load(path, weights_only=True)["model"]
    print(f"{kills} kills, {in_a_save} of them in a save, {reached} steps")
    assert in_a_save >= kills // 8 and reached > 4
    assert trainer.checkpointer.stored_best("model_best") == (0, 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_sigterm_saves_first(make_cfg, tmp_path, workers):
    cfg = make_cfg("SOLVER.MAX_ITER", 5000, "DATALOADER.NUM_WORKERS", workers)
    process = in_background(cfg)
    os.killpg(process.pid, signal.SIGTERM)  # as a scheduler does: the workers get it too
    process.join()
    assert process.exitcode == 128 + signal.SIGTERM
    trainer = start(cfg, resume=True)
    assert steps_of(trainer) == {trainer.start_iter} and trainer.start_iter > 0


def test_a_full_disk_leaves_the_last_checkpoint_whole(make_cfg, tmp_path, capfd):
    start(make_cfg("SOLVER.MAX_ITER", 2, "DATASETS.TEST", ())).train()
    cfg = make_cfg("DATASETS.TEST", ())
    process = in_background(cfg, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5,) * 2))
    process.join()
    assert process.exitcode == 1 and not any(tmp_path.glob(".*.part"))
    assert "continue with --resume" in capfd.readouterr().err
    trainer = start(cfg, resume=True)
    assert (trainer.start_iter, steps_of(trainer)) == (2, {2})


def test_a_run_killed_in_its_last_evaluation_finishes_on_resume(make_cfg, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CaptionTrainer, "test", lambda *_: 1 / 0)
        start(make_cfg()).train()
    start(make_cfg(), resume=True).train()
    assert torch.load(tmp_path / "model_best.pth")["iteration"] == 3
    assert (tmp_path / "last_checkpoint").read_text() == "model_final.pth"


def test_early_stopping_holds_after_a_resume(make_cfg, monkeypatch):
    scores = [1.0, 5.0, 4.0, 5.0, 5.0, 9.0]
    monkeypatch.setattr(CaptionTrainer, "test", lambda *_: {"caption": {"CIDEr": scores.pop(0)}})
    cfg = make_cfg("TEST.EVAL_PERIOD", 1, "SOLVER.PATIENCE", 2, "SOLVER.MAX_ITER", 50)
    for _ in range(2):
        (trainer := start(cfg, resume=True)).train()
        assert trainer.model.caption_steps == 4
    assert scores == [9]


def test_unreadable_images_are_skipped_up_to_a_limit(make_cfg, scenes, tmp_path, caplog):
    root = shutil.copytree(scenes, tmp_path / "data")
    for number in 1, 2:
        (root / f"images/train_0000{number}.png").write_bytes(b"junk")
    options = "DATASETS.ROOT", root, "SOLVER.MAX_ITER", 12, "DATASETS.TEST", ()
    start(make_cfg(*options)).train()
    assert caplog.text.count("Skipping an image") == 2 and "(2 so far)" in caplog.text
    with pytest.raises(OSError, match=r"more than 1 training images.*train_0000"):
        start(make_cfg(*options, "DATALOADER.MAX_UNREADABLE", 1)).train()


def test_an_unreadable_test_image_is_found_before_the_first_step(make_cfg, scenes, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "data")
    (root / "images/val_00005.png").write_bytes(b"junk")
    with pytest.raises(ValueError, match=r"1 bad images.*val_00005"):
        start(make_cfg("DATASETS.ROOT", root))


def test_starting_afresh_moves_the_earlier_run_aside(make_cfg, tmp_path, caplog):
    start(make_cfg()).train()
    before = {x: (tmp_path / x).read_bytes() for x in ("model_best.pth", "metrics.json")}
    start(make_cfg()).train()
    assert {x: (tmp_path / "previous_1" / x).read_bytes() for x in before} == before
    assert "holds an earlier run" in caplog.text
    assert all(map(json.loads, (tmp_path / "metrics.json").read_text().splitlines()))


def test_fine_tuning_extends_the_vocabulary_and_keeps_the_learned_rows(make_cfg, scenes, tmp_path):
    heads = HEADS, ["NBT", "CGO", "UpDown"]
    (first := start(make_cfg(*heads, "DATASETS.TEST", ()))).train()
    records = DatasetCatalog.get(first.cfg.DATASETS.TRAIN[0])
    DatasetCatalog.register(
        "mauve", lambda: [x | {"captions": ["a mauve ring é"]} for x in records]
    )
    options = "DATASETS.TRAIN", ("mauve",), "MODEL.WEIGHTS", tmp_path / "model_final.pth"
    cfg = make_cfg(*heads, *options, "OUTPUT_DIR", tmp_path / "tuned")
    second = start(cfg)
    old, new = (x.model.language.vocabulary.words for x in (first, second))
    assert new == [*old, "mauve", "é"] and not second.checkpointer.unloaded

    before, after, known = first.model.state_dict(), second.model.state_dict(), len(old)
    grown = [key for key in before if before[key].shape != after[key].shape and "heads" in key]
    assert len(grown) == 4 * 3
    for key in grown:  # NBT's class embeddings follow the words
        assert torch.equal(torch.cat([after[key][:known], after[key][known + 2 :]]), before[key])
    second.train()
    assert CaptionTrainer.load_trained(cfg, resume=True).language.vocabulary.words == new


def test_other_words_or_classes_are_refused_by_name_at_equal_size(tmp_path):
    model = tiny_model()
    CaptionCheckpointer(model, str(tmp_path)).save("model")
    path = str(tmp_path / "model.pth")
    model.language.vocabulary.words[model.language.vocabulary.words.index("red")] = "tan"
    with pytest.raises(ValueError, match="is 'red' in the weights but 'tan' in the model"):
        CaptionCheckpointer(model).load(path)
    model.language.class_names.reverse()
    with pytest.raises(ValueError, match="class 0 is 'dog' in the weights but 'elephant'"):
        model.load_state_dict(torch.load(path)["model"])


def test_training_stops_early_when_nothing_is_groundable(make_cfg):
    cfg = make_cfg("DATASETS.TEST", ())
    records = DatasetCatalog.get(cfg.DATASETS.TRAIN[0])
    DatasetCatalog.register("vague", lambda: [x | {"captions": ["some shapes"]} for x in records])
    MetadataCatalog.get("vague").thing_classes = MetadataCatalog.get(
        cfg.DATASETS.TRAIN[0]
    ).thing_classes
    cfg.DATASETS.TRAIN = ("vague",)
    with pytest.raises(ValueError, match=r"only 0 of 12 captions name a class.*synonyms"):
        start(cfg)


def test_metrics_json_says_how_the_scores_came_about(make_cfg, tmp_path, caplog):
    caplog.set_level("INFO")
    cfg = make_cfg("TEST.GALLERY", 3, "DATASETS.KEEP_TEST_IMAGES", True, HEADS, ["NBT", "CGO"])
    cfg.DATASETS.TRAIN = [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]
    (trainer := start(cfg)).train()
    folder = tmp_path / "inference" / cfg.DATASETS.TEST[0]
    record = read_json(folder / "metrics.json")
    assert record["results"]["caption_CGO"] == trainer._last_eval_results["caption_CGO"]
    assert record["split"]["name"] == cfg.DATASETS.TEST[0] and "PTB" in record["tokenizer"]
    assert record["search"]["BEAM_SIZE"] == 3 and record["weights"]["steps"] == 4
    assert record["leaks"] == {"in the training set": 7} and record["leaked"]
    assert "NBT, leaked" in caplog.text
    assert (folder / "gallery.html").read_text().count("<figure>") == 3


def test_a_dumped_config_trains_under_a_plain_default_trainer(make_cfg, tmp_path):
    class Trainer(DefaultTrainer):
        build_train_loader = CaptionTrainer.build_train_loader
        build_test_loader = CaptionTrainer.build_test_loader
        build_evaluator = CaptionTrainer.build_evaluator

    (tmp_path / "dumped.yaml").write_text(make_cfg("SOLVER.BASE_LR", 1e-4).dump())
    cfg = load_config(str(tmp_path / "dumped.yaml"), [])
    (trainer := Trainer(cfg)).train()
    assert {"bbox", "caption", "hallucination"} <= set(trainer._last_eval_results)
    assert CaptionTrainer.load_trained(cfg, resume=True).caption_steps == 4
