import logging
import os
import subprocess

import pytest
import torch

import detcap_cli
from detcap import CaptionCheckpointer, Captioner
from detcap.data.toy import write_toy_scenes
from tests.graph_emulator import emulate_graphs
from tests.helpers import ROOT, SHARED, config, hub_file, tiny_config, tiny_model, train_net


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "toy_runs" in item.fixturenames)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_logs():
    """Commands that run in this process set up logs, which would hide later ones from caplog."""
    yield
    for logger in map(logging.getLogger, ("detcap", "detectron2", "fvcore")):
        logger.handlers, logger.propagate, logger.level = [], True, logging.NOTSET


@pytest.fixture
def cli(capfd):
    """Runs `detcap` in this process, which saves importing PyTorch, and returns its output."""

    def call(*arguments, status=0):
        capfd.readouterr()
        found = detcap_cli.main(list(map(str, arguments)))
        output = capfd.readouterr()
        assert found == status, output
        return output

    return call


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """A checkpoint with all three heads, whose random captions depend on the pixels."""
    folder = tmp_path_factory.mktemp("tiny")
    options = "INPUT.MAX_SIZE_TEST", 160, "MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.3
    CaptionCheckpointer(tiny_model(*options), str(folder), cfg=tiny_config(*options)).save("tiny")
    return folder / "tiny.pth"


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    write_toy_scenes(root, train=12, val=7, test=1)
    return root


@pytest.fixture(scope="session")
def starter():
    hub_file("facebook/detr-resnet-50")
    return Captioner.from_pretrained(device="cpu", precision="fp32")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"needs real data in {SHARED}; set DETCAP_TEST_DATA")
    return SHARED


@pytest.fixture(scope="session")
def toy_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("toy")
    write_toy_scenes(root)
    return root


class ToyRuns:
    """Trains the toy configs through tools/train_net.py, in the background."""

    def __init__(self, data, folder):
        self.data, self.folder, self.jobs = data, folder, {}

    def start(self, name):
        if name not in self.jobs:
            options = ["DATASETS.ROOT", self.data, "OUTPUT_DIR", self.folder / name]
            options += ["MODEL.CAPTION.LEXICON", self.data / "lexicon.txt"]
            with open(self.folder / f"{name}.log", "w") as log:
                self.jobs[name] = subprocess.Popen(
                    # With low priority, so that the other tests keep a whole core.
                    ["nice", *train_net(f"toy/{name}.yaml", "--resume", *options)],
                    cwd=ROOT,
                    env=os.environ | {"OMP_NUM_THREADS": "1"},
                    stdout=log,
                    stderr=log,
                )

    def weights(self, name):
        self.start(name)
        assert self.jobs[name].wait() == 0, (self.folder / f"{name}.log").read_text()[-3000:]
        return self.folder / name / "model_final.pth"


@pytest.fixture(scope="session")
def toy_runs(toy_root, tmp_path_factory):
    # DETCAP_TEST_RUNS keeps the trained models from one pytest run to the next.
    kept = os.getenv("DETCAP_TEST_RUNS")
    folder = ROOT / kept if kept else tmp_path_factory.mktemp("runs")
    folder.mkdir(parents=True, exist_ok=True)
    runs = ToyRuns(toy_root, folder)
    yield runs
    for job in runs.jobs.values():
        job.kill()
        job.wait()


@pytest.fixture(scope="session", autouse=True)
def head_start(request):
    """The toy models train while the other tests run."""
    items = [item for item in request.session.items if not item.get_closest_marker("skip")]
    for name in "cgo", "held_out", "nbt":
        if any(f"{name}_cfg" in item.fixturenames for item in items):
            request.getfixturevalue("toy_runs").start(name)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def nbt_cfg(toy_runs):
    return _trained_cfg(toy_runs, "nbt")


@pytest.fixture(scope="session")
def cgo_cfg(toy_runs):
    return _trained_cfg(toy_runs, "cgo")


@pytest.fixture(scope="session")
def held_out_cfg(toy_runs):
    return _trained_cfg(toy_runs, "held_out")


def _trained_cfg(runs, name):
    weights = runs.weights(name)
    fixed = "DATASETS.ROOT", runs.data, "MODEL.WEIGHTS", weights, "DATASETS.TEST", ("toy_test",)
    return lambda *options: config(f"toy/{name}.yaml", *fixed, *options)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def graph_device(request, monkeypatch):
    """Config options for a device that has graphs: a GPU, or the CPU with emulated ones."""
    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return "MODEL.DEVICE", "cuda"
    emulate_graphs(monkeypatch)
    return "MODEL.DEVICE", "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    pytest.importorskip("triton")
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is used only where there is no GPU")
    return torch.device(request.param)
