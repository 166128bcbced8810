import functools
import os
import re
import shutil
import sys
import zipfile
from types import SimpleNamespace

import pytest
from detectron2.config import get_cfg
from detectron2.projects.point_rend import add_pointrend_config

import detcap
from detcap.config.defaults import _defaults
from tests.helpers import (
    CAPTIONS,
    CLASSES,
    ROOT,
    SMALL,
    TOY_MODEL,
    config,
    photo,
    picture,
    run,
    tiny_model,
    write_json,
)


def test_the_config_helper_can_be_called_twice():
    cfg = get_cfg()
    detcap.add_detcap_config(cfg)
    cfg.MODEL.CAPTION.BEAM_SIZE = 7
    add_pointrend_config(cfg)
    detcap.add_detcap_config(cfg)
    assert cfg.MODEL.CAPTION.BEAM_SIZE == 7 and "POINT_HEAD" in cfg.MODEL


def test_the_r101_configs_have_the_papers_sizes():
    for name, heads in ("nbt", ["NBT"]), ("cgo", ["CGO"]), ("nbt_cgo", ["NBT", "CGO"]):
        model = config(f"{name}_R101.yaml").MODEL
        assert (heads, 101) == (model.CAPTION.HEADS, model.RESNETS.DEPTH)
        keys = "NAME EMBED_DIM HIDDEN_DIM ATTENTION_DIM LOCATION_DIM DROPOUT FEATURE_DROPOUT"
        sizes = [model.CAPTION.DECODER[key] for key in keys.split()]
        assert sizes == ["UpDownDecoder", 512, 1024, 512, 300, 0.5, 0]


def test_without_detectron2_the_import_says_how_to_get_it():
    output = run([sys.executable, "-S", "-c", "import detcap"], succeeds=False, PYTHONPATH="")
    assert "conda install -c conda-forge detectron2" in output


def test_importing_only_registers_names_and_captioning_loads_no_trainer():
    code = """
import logging, os, signal, sys, warnings, detectron2.modeling, torch, PIL.Image
def state():
    return (
        dict(os.environ), logging.root.handlers[:], signal.getsignal(signal.SIGTERM),
        torch.get_rng_state().tolist(), torch.get_num_threads(), PIL.Image.MAX_IMAGE_PIXELS,
    )
before, opened = state(), []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
import detcap
assert before == state() and not {"transformers", "inflect", "openpyxl"} & set(sys.modules)
assert not [x for x in opened if x.startswith("datasets") or x.endswith(".safetensors")]
captioner = detcap.Captioner.from_pretrained(sys.argv[1], "cpu")
assert captioner(PIL.Image.new("RGB", (96, 96)), guide="ring").text
unwanted = "detcap.engine", "detcap.evaluation", "detectron2.engine", "pycocoevalcap"
assert not [name for name in sys.modules if name.startswith(unwanted)]
"""
    assert not run([sys.executable, "-W", "ignore", "-c", code, TOY_MODEL])


def test_the_docs_name_every_config_key_and_public_name():
    docs = {name: (ROOT / f"docs/{name}.md").read_text() for name in ("api", "config")}
    assert not [name for name in detcap.__all__ if f"`{name}" not in docs["api"]]

    def keys(node):
        return [x for k, v in node.items() for x in (keys(v) if isinstance(v, dict) else [k])]

    assert not [key for key in keys(_defaults()) if not re.search(rf"\b{key}\b", docs["config"])]


@pytest.mark.parametrize("page", ["api", "architecture"])
def test_a_pages_examples_print_what_it_shows(page, scenes, tmp_path, monkeypatch, capsys):
    """Its Python blocks run in order. A comment that starts with # -> is a line of the output."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    exec(code := "".join(blocks), names := {"__name__": page})
    shown = re.findall(r"# -> (.*)", code)
    assert shown and [x for x in capsys.readouterr().out.splitlines() if x in shown] == shown
    if page == "api":
        no_data = "DATASETS.DECLARE", [], "DATASETS.TRAIN", (), "DATASETS.TEST", ()
        cfg = config("toy/nbt.yaml", *SMALL, *no_data, "MODEL.WEIGHTS", TOY_MODEL)
        cfg.MODEL.CAPTION.DECODER.HIDDEN_DIM = 96
        files = "captions_train.json", "images", "instances_train.json"
        model = names["train_heads"](cfg, *(scenes / name for name in files))
        assert model.caption_steps == cfg.SOLVER.MAX_ITER and not model.training


def test_the_readmes_example(starter, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(detcap.Captioner, "from_pretrained", lambda: starter)
    photo().save("photo.jpg")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    exec(next(x for x in blocks if "Captioner.from_pretrained" in x), {})
    assert starter("photo.jpg").text in capsys.readouterr().out


def test_the_readmes_heads_in_an_own_model():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    backbone, item = tiny_model().backbone, picture()
    names = {"self": SimpleNamespace(), "backbone": backbone, "batched_inputs": [item]}
    names |= {"features": backbone(item["image"][None] / 255), "instances": None}
    names |= {"class_names": CLASSES, "sentences": CAPTIONS}
    exec(next(x for x in blocks if "CaptionBranch" in x), names)
    assert names["output"]["loss_nbt_template"] > 0


@pytest.mark.parametrize("page", ["captioning", "layouts"])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    """The toy model stands in for the starter, and its "ring" for the dog."""
    monkeypatch.chdir(tmp_path)
    toy = functools.partial(detcap.Captioner.from_pretrained, TOY_MODEL, "cpu")
    monkeypatch.setattr(detcap.Captioner, "from_pretrained", toy)
    monkeypatch.setattr(detcap.REWARD_REGISTRY, "_obj_map", {})
    photo().save("photo.jpg")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    exec("".join(blocks).replace('"dog"', '"ring"'), names := {"paths": ["photo.jpg"]})
    if page == "captioning":
        assert names["result"].captions and names["good"].score < 0
    else:
        assert "brief" in detcap.REWARD_REGISTRY


@pytest.mark.slow
def test_the_wheel_is_whole_and_works_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(
        ".*", "build", "datasets", "output", "*.egg-info", "__pycache__", "tests"
    )
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    pip = sys.executable, "-m", "pip"
    run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source])
    (path,) = tmp_path.glob("*-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        files = [x.relative_to(source).as_posix() for x in (source / "detcap").rglob("*.*")]
        files += [
            f"detcap/{x.relative_to(source).as_posix()}"
            for x in (source / "configs").rglob("*.yaml")
        ]
        assert set(files) <= set(wheel.namelist())
        assert not [name for name in wheel.namelist() if "benchmark" in name]
        metadata = wheel.read(next(x for x in wheel.namelist() if x.endswith("METADATA"))).decode()
    assert "Requires-Dist: pycocoevalcap" in metadata and "Requires-Dist: torch" not in metadata

    site = tmp_path / "site"
    run([*pip, "install", "--no-deps", "--no-compile", "--target", site, path])
    before = {x: x.stat().st_mtime_ns for x in site.rglob("*")}
    photo().save(tmp_path / "1.png")
    write_json(tmp_path / "refs.json", [{"file_name": "1.png", "caption": "a view"}])
    code = """
import sys, detcap, detcap_cli
print(detcap.__file__)
assert all(x.is_file() for x in detcap.utils.stored.SHIPPED.values())
assert detcap_cli.main([*"caption 1.png --jsonl out.jsonl --weights".split(), sys.argv[1]]) == 0
assert detcap_cli.main("evaluate --captions refs.json --results out.jsonl".split()) == 0
assert detcap_cli.main("train --config-file nbt_R101.yaml MODEL.WEIGHTS 1.pkl".split()) == 2
"""
    search = os.pathsep.join([str(site), os.getenv("PYTHONPATH", "")])
    output = run(
        [sys.executable, "-B", "-c", code, TOY_MODEL], cwd=tmp_path, PYTHONPATH=search, PATH=""
    )
    assert str(site) in output and "BLEU-4" in output
    assert "captions_train2017.json does not exist" in output  # so it found its config
    assert before == {x: x.stat().st_mtime_ns for x in site.rglob("*")}  # read-only would do
