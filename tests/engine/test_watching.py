"""What a run shows of its learning, and how it keeps its detector."""

import json
import logging

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from detcap import CaptionTrainer
from tests.helpers import TOY_MODEL, read_json, start

TRAINED = "MODEL.WEIGHTS", TOY_MODEL, "MODEL.CAPTION.DECODER.HIDDEN_DIM", 96


def detector_of(trainer):
    state = trainer.model.state_dict()
    return {key: x.clone() for key, x in state.items() if not key.startswith("caption")}


def test_a_run_shows_its_captions_rates_and_losses(cli, make_cfg, tmp_path):
    part = {"NAME": "NBT.decoder", "BASE_LR": 1e-5}
    options = (
        "SOLVER.MAX_ITER",
        2,
        "SOLVER.WARMUP_ITERS",
        0,
        "SOLVER.BASE_LR",
        1e-6,
        "VIS_PERIOD",
        2,
    )
    options += "SOLVER.CAPTION.BASE_LR", 1e-4, "SOLVER.CAPTION.PARTS", [part]
    cfg = make_cfg(*TRAINED, *options, "SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR")
    (tmp_path / "mine.yaml").write_text(cfg.dump())
    shown = cli("train", "--config-file", tmp_path / "mine.yaml").out
    log = (tmp_path / "log.txt").read_text()
    assert all(x in log and x not in shown for x in ("PIXEL_MEAN", "the machine"))

    written = read_json(tmp_path / "inference" / cfg.DATASETS.TEST[0] / "caption_results.json")
    examples = shown.split("Captions of validation images")[1]
    assert all(f"NBT: {x['caption']}\n  reference: " in examples for x in written[:4])
    assert "Captions of train images" in shown
    events = EventAccumulator(str(tmp_path)).Reload()
    names = [*(f"validation/{i}" for i in range(4)), "train/0", "train/1"]
    assert sorted(events.Tags()["images"]) == sorted(names)

    scalars = {}
    for line in (tmp_path / "metrics.json").read_text().splitlines():
        scalars |= json.loads(line)
    rates = [scalars[f"lr/{name}"] for name in ("detector", "NBT.decoder", "NBT")]
    assert rates == pytest.approx([1e-6, 1e-5, 1e-4])
    assert scalars["grad_norm"] > 0 and 0 < scalars["slots_with_region"] <= 1
    parts = [scalars[f"validation/nbt_{x}"] for x in ("template", "plural", "name")]
    assert 0 < scalars["validation/total"] == pytest.approx(sum(parts))


def test_the_ap_before_training_is_that_of_an_evaluation(make_cfg, caplog):
    caplog.set_level(logging.INFO)
    cfg = make_cfg(*TRAINED, "SOLVER.MAX_ITER", 1)
    expected = CaptionTrainer.test(cfg, CaptionTrainer.load_trained(cfg))["bbox"]["AP"]
    (trainer := start(cfg)).train()
    assert trainer.start_ap == start(cfg, resume=True).start_ap == expected > 50
    assert f"from the {expected:.2f} before training" in caplog.text


@pytest.mark.parametrize(
    "losses, best",
    [([0.4, 0.6, 0.0, 5.0], 2), ([0.6, 0.1, float("nan"), 0.6], 1), ([0.6] * 4, None)],
)
def test_a_checkpoint_that_lost_ap_is_never_the_best(make_cfg, tmp_path, caplog, losses, best):
    """CIDEr rises at every step, and the run is resumed halfway."""

    class Trainer(CaptionTrainer):
        def test(self, cfg, model):
            (folder := tmp_path / "inference" / cfg.DATASETS.TEST[0]).mkdir(0o777, True, True)
            (folder / "caption_results.json").write_text(str(self.iter))
            ap = self.start_ap - losses[self.iter]
            return {"bbox": {"AP": ap}, "caption": {"CIDEr": self.iter}}

    for steps in 2, 4:
        cfg = make_cfg(*TRAINED, "TEST.EVAL_PERIOD", 1, "SOLVER.MAX_ITER", steps)
        (trainer := Trainer(cfg, resume=True)).resume_or_load()
        trainer.train()
    kept = tmp_path / "inference_best" / cfg.DATASETS.TEST[0] / "caption_results.json"
    if best is None:
        assert not (tmp_path / "model_best.pth").exists() and not kept.exists()
        assert caplog.text.count("No checkpoint qualifies") == 4
    else:
        assert torch.load(tmp_path / "model_best.pth")["iteration"] == read_json(kept) == best


def test_a_trained_detector_stops_learning_and_the_heads_go_on(make_cfg):
    def after(steps):
        options = "DATASETS.TEST", (), "SOLVER.DETECTOR_STOP_ITER", 2, "SOLVER.MAX_ITER", steps
        trainer = start(make_cfg(*TRAINED, *options, "SOLVER.WARMUP_ITERS", 0), resume=True)
        before, head = detector_of(trainer), trainer.model.caption_heads.NBT.gate.weight.clone()
        trainer.train()
        assert not torch.equal(head, trainer.model.caption_heads.NBT.gate.weight)
        return [not torch.equal(x, before[key]) for key, x in detector_of(trainer).items()]

    assert any(after(1)) and any(after(3))
    assert not any(after(5)) and not any(after(7))


def test_a_detector_that_starts_at_random_trains_to_the_end(make_cfg, caplog):
    for steps in 2, 4:
        options = "DATASETS.TEST", (), "SOLVER.DETECTOR_STOP_ITER", 1, "SOLVER.MAX_ITER", steps
        (trainer := start(make_cfg(*options), resume=True)).train()
        assert not trainer.model.freeze_detector and trainer.start_ap is None
    assert "trains to the end" in caplog.text
