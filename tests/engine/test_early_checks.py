"""Config keys that are checked, scaled or reported before the first step."""

import pytest

from detcap.engine.experiment import run_experiment
from tests.helpers import start

QUICK = "DATASETS.TEST", (), "SOLVER.MAX_ITER", 1


@pytest.mark.parametrize("key", ["TEST.LEXICON", "TEST.DOCUMENT_FREQUENCIES"])
def test_files_for_evaluation_are_opened_before_the_first_step(make_cfg, tmp_path, key):
    rows = [{"NAME": "a"}, {"NAME": "b", "SET": [key, "gone.txt"]}]
    for options in (key, "gone.txt"), ("TEST.ROWS", rows):
        with pytest.raises(ValueError, match=rf"{key}: .*gone\.txt"):
            run_experiment(make_cfg(*options), resume=False)
    assert not list(tmp_path.glob("*.pth"))


def test_keys_without_effect_are_named(make_cfg, caplog):
    keys = "TEST.PRECISE_BN.ENABLED", "TEST.AUG.ENABLED", "MODEL.LOAD_PROPOSALS"
    start(make_cfg(*QUICK))
    assert "no effect" not in caplog.text
    start(make_cfg(*QUICK, *(x for key in keys for x in (key, True))))
    assert all(f"{key} has no effect" in caplog.text for key in keys)


def test_half_the_processes_take_twice_the_steps_at_half_the_rate(make_cfg):
    part = {"NAME": "NBT.decoder", "BASE_LR": 0.01, "DECAY_PERIOD": 3, "STOP_ITER": 8}
    options = *QUICK, "SOLVER.MAX_ITER", 12, "SOLVER.WARMUP_ITERS", 0
    options += "SOLVER.CAPTION.DECAY_PERIOD", 5, "SOLVER.CAPTION.PARTS", [part]

    def rates(reference, steps):
        scheduler = start(make_cfg(*options, "SOLVER.REFERENCE_WORLD_SIZE", reference)).scheduler
        pairs = list(zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True))[-2:]
        return [rate * factor(step) for rate, factor in pairs for step in steps]

    usual = rates(0, range(12))
    assert len(set(usual)) == 7 and 0 in usual
    assert rates(2, range(0, 24, 2)) == pytest.approx([rate / 2 for rate in usual])
