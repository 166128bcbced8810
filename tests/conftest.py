import logging
import random

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog

import detcap_cli
from detcap import CaptionCheckpointer, Captioner
from detcap.checkpoint.export import stored_config
from detcap.data.toy import write_toy_scenes
from detcap.runtime.graphs import GraphCache
from tests.graph_emulator import emulate_graphs
from tests.helpers import (
    SHARED,
    SMALL,
    TOY_MODEL,
    config,
    hub_file,
    shipped_with,
    tiny_config,
    tiny_model,
)


def pytest_configure():
    torch.set_num_threads(1)  # pytest-xdist gives each core a process


def pytest_collection_modifyitems(config, items):
    if "quality" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("quality")])
        items[:] = [x for x in items if not x.get_closest_marker("quality")]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)  # Detectron2's samplers and augmentations draw from it
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_logs():
    """Commands that run in this process set up logs, which would hide later ones from caplog."""
    yield
    for logger in map(logging.getLogger, ("detcap", "detectron2", "fvcore")):
        logger.handlers, logger.propagate, logger.level = [], True, logging.NOTSET


@pytest.fixture(autouse=True)
def own_toy_sets():
    """The toy configs declare the same names for whichever folder a test gives them."""
    before = set(DatasetCatalog)
    yield
    for name in set(DatasetCatalog) - before:
        if name.startswith("toy_"):
            DatasetCatalog.remove(name)
            MetadataCatalog.pop(name, None)


@pytest.fixture(autouse=True)
def no_downloaded_stand_ins(monkeypatch):
    """An unknown word is refused alike, whether or not this machine has downloaded OWL-ViT."""
    monkeypatch.setattr("detcap.utils.hub.is_local", lambda name, _: not name.startswith("hf://"))


@pytest.fixture(autouse=True)
def no_survey(monkeypatch):
    """Detectron2 describes the machine at the start of each run, which takes a while."""
    monkeypatch.setattr("detcap.engine.setup.collect_env_info", lambda: "the machine")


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


@pytest.fixture
def make_cfg(scenes, tmp_path):
    """Each test's data sets have their own names, since the catalog outlives a test."""

    def make(*options, val=None):
        names = [f"{tmp_path.name}_{split}" for split in ("train", "val")]
        declared = [
            {
                "NAME": name,
                "IMAGES": "images",
                "CAPTIONS": f"captions_{split}.json",
                "INSTANCES": f"instances_{split}.json",
            }
            for name, split in zip(names, ("train", "val"), strict=True)
        ]
        declared[1] |= val or {}
        data = "DATASETS.ROOT", scenes, "DATASETS.DECLARE", declared
        data += "DATASETS.TRAIN", names[:1], "DATASETS.TEST", names[1:]
        data += "MODEL.CAPTION.LEXICON", scenes / "lexicon.txt"
        return config("toy/nbt.yaml", *SMALL, *data, "OUTPUT_DIR", tmp_path, *options)

    return make


@pytest.fixture(scope="session")
def starter_files():
    """Skips without the hub models that the starter reads."""
    options = stored_config("starter").MODEL.CAPTION
    return [hub_file(x.removeprefix("hf://")) for x in (options.DETR, options.FEATURES)]


@pytest.fixture(scope="session")
def starter(starter_files):
    return Captioner.from_pretrained(device="cpu", precision="fp32")


@pytest.fixture(scope="session")
def old_starter(tmp_path_factory):
    """The starter that a38ffc1 shipped: LSTM heads over a frozen DETR."""
    return shipped_with("a38ffc1", "model", tmp_path_factory.mktemp("a38ffc1"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"needs real data in {SHARED}; set DETCAP_TEST_DATA")
    return SHARED


@pytest.fixture(scope="session")
def toy_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("toy")
    write_toy_scenes(root, train=500)
    return root


@pytest.fixture(scope="session")
def toy_cfg(toy_root):
    """Makes configs for the stored toy model: a detector, NBT and CGO, with "cross" held out."""
    fixed = "DATASETS.ROOT", toy_root, "DATASETS.TEST", ("toy_test",), "MODEL.WEIGHTS", TOY_MODEL
    fixed += "MODEL.CAPTION.HEADS", ["NBT", "CGO"]
    return lambda *options: config("toy/held_out.yaml", *fixed, *options)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def graph_device(request, monkeypatch):
    """Config options for a device that has graphs: a GPU, or the CPU with emulated ones."""
    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        monkeypatch.setattr(GraphCache, "patience", 0)
        return "MODEL.DEVICE", "cuda"
    emulate_graphs(monkeypatch)
    return "MODEL.DEVICE", "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    pytest.importorskip("triton")
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is used only where there is no GPU")
    return torch.device(request.param)
