"""What a run does with an OUTPUT_DIR that is in use, or that holds other things."""

import multiprocessing
import os

import pytest
import torch

from detcap.engine.folder import hold_folder
from tests.helpers import start

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
QUICK = "DATASETS.TEST", (), "SOLVER.MAX_ITER", 1


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def train(cli, make_cfg, tmp_path):
    (path := tmp_path / "mine.yaml").write_text(make_cfg(*QUICK).dump())
    return lambda *args, config=path, **options: cli(
        "train", "--config-file", config, *args, **options
    )


def test_a_second_run_is_refused_until_the_first_is_killed(train, make_cfg, tmp_path):
    cfg, context = make_cfg(*QUICK), multiprocessing.get_context("fork")
    begun, never = context.Event(), context.Event()

    def first():
        trainer = start(cfg)
        trainer.before_step = lambda: (begun.set(), never.wait())
        trainer.train()

    (process := context.Process(target=first)).start()
    try:
        assert begun.wait(300)
        before = contents(tmp_path)
        for flags in [], ["--resume"], ["--eval-only"]:
            assert "another run is writing" in train(*flags, "SEED", 5, status=2).err
        with pytest.raises(OSError, match="another run is writing"):
            start(cfg)
        assert contents(tmp_path) == before
    finally:
        process.kill()
        process.join()
    (tmp_path / ".detcap-0.part").touch()
    train()
    assert not list(tmp_path.glob(".*"))


def test_numbered_checkpoints_are_bounded_but_none_that_was_to_stay_is_lost(train, tmp_path):
    def numbers(steps, *options):
        train("--resume", "SOLVER.CHECKPOINT_PERIOD", 1, "SOLVER.MAX_ITER", steps, *options)
        return [int(path.stem[6:]) for path in sorted(tmp_path.glob("model_0*.pth"))]

    assert numbers(1, "SOLVER.CHECKPOINTS_KEPT", 0) == [0]
    assert numbers(4) == [0, 2, 3]
    assert numbers(6, "MODEL.WEIGHTS", tmp_path / "model_0000002.pth") == [0, 2, 4, 5]


def test_no_config_is_lost(train, tmp_path):
    config = tmp_path / "config.yaml"
    train("SEED", 1)
    first = config.read_text()
    train("MODEL.WEIGHTS", "missing.pth", status=2)
    train("--eval-only", "--resume", "SEED", 9)
    assert config.read_text() == first and not (tmp_path / "previous_1").exists()
    train("SEED", 2)
    second = config.read_text()
    assert (tmp_path / "previous_1/config.yaml").read_text() == first and "SEED: 2" in second
    train("--resume", "SOLVER.MAX_ITER", 2, config=config)
    assert [x.read_text() for x in tmp_path.glob("config_*")] == [second]
    assert "MAX_ITER: 2\n" in config.read_text()


def test_a_config_that_default_setup_replaced_comes_from_the_checkpoint(make_cfg, tmp_path):
    start(first := make_cfg(*QUICK, "SEED", 1)).train()
    (tmp_path / "config.yaml").write_text((second := make_cfg(*QUICK, "SEED", 2)).dump())
    start(second).train()
    assert (tmp_path / "previous_1/config.yaml").read_text() == first.dump()


def test_a_fresh_run_does_not_take_the_place_of_its_weights(make_cfg, tmp_path):
    start(make_cfg(*QUICK)).train()
    os.link(tmp_path / "model_final.pth", tmp_path / "start.pth")
    cfg = make_cfg(*QUICK, "MODEL.WEIGHTS", tmp_path / "start.pth")
    with pytest.raises(ValueError, match=r"holds the input .*model_final\.pth"):
        start(cfg).train()
    with hold_folder(cfg, fresh=False):
        assert start(cfg, resume=True).start_iter == 1


def test_a_detectors_folder_is_left_alone(cli, train, tmp_path):
    (folder := tmp_path / "det").mkdir()
    config, weights = folder / "config.yaml", folder / "model_final.pth"
    config.write_text("MODEL: {MASK_ON: true}")
    torch.save({"model": {"backbone.weight": torch.zeros(1)}}, weights)
    before = contents(folder)
    options = "--detector-config", config, "--detector-weights", weights, "--output", folder
    assert "is the input" in cli("fit", *options, "--images", "x", "--captions", "y", status=2).err
    assert "without caption heads" in train("OUTPUT_DIR", folder, status=2).err
    assert contents(folder) == before
    config.unlink()
    assert "without caption heads" in train("--resume", "OUTPUT_DIR", folder, status=2).err
    assert contents(folder) == {weights: before[weights]}


@pytest.mark.parametrize("name", ["config.yaml", "metrics.json", "table.json"])
def test_a_users_file_of_a_runs_name_is_left_alone(train, tmp_path, name):
    (folder := tmp_path / "notes").mkdir()
    (folder / name).write_text("mine")
    assert f"holds {name} of no run" in train("OUTPUT_DIR", folder, status=2).err
    assert contents(folder) == {folder / name: b"mine"}
