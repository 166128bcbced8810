import json
import os
import re
import shutil
import sys
import zipfile

import pytest
from detectron2.config import get_cfg
from detectron2.projects.point_rend import add_pointrend_config

import detcap
from detcap.config.defaults import _defaults
from tests.helpers import ROOT, config, hub_file, photo, run, write_json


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
        assert list(model.CAPTION.DECODER.values()) == [512, 1024, 512, 300, 0.5, 0]


def test_without_detectron2_the_import_says_how_to_get_it():
    output = run([sys.executable, "-S", "-c", "import detcap"], succeeds=False, PYTHONPATH="")
    assert "conda install -c conda-forge detectron2" in output


def test_importing_only_registers_names():
    code = """
import logging, os, signal, sys, warnings, detectron2.engine, torch, PIL.Image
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
"""
    assert not run([sys.executable, "-W", "ignore", "-c", code])


def test_imports_point_one_way():
    order = [
        "text layers",
        "data",
        "modeling",
        "visualization",
        "evaluation",
        "engine",
        "cli benchmark",
    ]
    rank = {name: i for i, names in enumerate(order) for name in names.split()}
    for path in (ROOT / "detcap").glob("*/**/*.py"):
        parts = path.relative_to(ROOT / "detcap").parts
        for name in re.findall(rf"from {re.escape('.' * len(parts))}(\w+)", path.read_text()):
            assert rank.get(name, -1) < rank[parts[0]], (path, name)


def test_the_docs_name_every_config_key_and_public_name():
    docs = {name: (ROOT / f"docs/{name}.md").read_text() for name in ("api", "config")}
    assert not [name for name in detcap.__all__ if f"`{name}" not in docs["api"]]

    def keys(node):
        return [x for k, v in node.items() for x in (keys(v) if isinstance(v, dict) else [k])]

    assert not [key for key in keys(_defaults()) if not re.search(rf"\b{key}\b", docs["config"])]


def test_the_readmes_example(starter, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(detcap.Captioner, "from_pretrained", lambda: starter)
    photo().save("photo.jpg")
    exec((ROOT / "README.md").read_text().split("```python")[1].split("```")[0], {})
    assert starter("photo.jpg").text in capsys.readouterr().out


@pytest.mark.slow
def test_the_wheel_is_whole_and_works_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(
        ".*", "build", "datasets", "output", "*.egg-info", "__pycache__"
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
        metadata = wheel.read(next(x for x in wheel.namelist() if x.endswith("METADATA"))).decode()
    assert "Requires-Dist: pycocoevalcap" in metadata and "Requires-Dist: torch" not in metadata

    site = tmp_path / "site"
    run([*pip, "install", "--no-deps", "--target", site, path])
    before = {x: x.stat().st_mtime_ns for x in site.rglob("*")}
    photo().save(tmp_path / "1.png")
    write_json(tmp_path / "refs.json", [{"file_name": "1.png", "caption": "a view"}])
    hub_file("facebook/detr-resnet-50")
    code = """
import detcap, detcap_cli
print(detcap.__file__)
assert detcap_cli.main("caption 1.png --jsonl out.jsonl".split()) == 0
assert detcap_cli.main("evaluate --captions refs.json --results out.jsonl".split()) == 0
assert detcap_cli.main("train --config-file nbt_R101.yaml MODEL.WEIGHTS 1.pkl".split()) == 2
"""
    search = os.pathsep.join([str(site), os.getenv("PYTHONPATH", "")])
    output = run([sys.executable, "-B", "-c", code], cwd=tmp_path, PYTHONPATH=search, PATH="")
    assert str(site) in output and "BLEU-4" in output
    assert "captions_train2017.json does not exist" in output  # so it found its config
    assert before == {x: x.stat().st_mtime_ns for x in site.rglob("*")}  # read-only would do


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_benchmark_runs(tmp_path, device):
    sizes = "--height", 96, "--width", 128, "--repeats", 1, "--batch", 1, "--all-shapes"
    small = (
        *("MODEL.DEVICE", device, "MODEL.RESNETS.DEPTH", 50, "MODEL.RESNETS.WIDTH_PER_GROUP", 8),
        *("MODEL.RESNETS.RES2_OUT_CHANNELS", 32, "MODEL.FPN.OUT_CHANNELS", 16),
        *("MODEL.ROI_BOX_HEAD.FC_DIM", 64, "MODEL.CAPTION.DECODER.HIDDEN_DIM", 32),
        *("MODEL.CAPTION.DECODER.ATTENTION_DIM", 16, "INPUT.MIN_SIZE_TRAIN", (96,)),
        *("INPUT.MIN_SIZE_TEST", 96, "INPUT.MAX_SIZE_TEST", 128, "INPUT.MAX_SIZE_TRAIN", 96),
    )
    run(
        [
            sys.executable,
            "tools/benchmark.py",
            "--json",
            *map(str, (tmp_path / "b.json", *sizes, *small)),
        ]
    )
    rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert [(row["work"], row["batch"]) for row in rows] == [("inference", 1), ("training", 1)]
    for row in rows:
        assert row["speedup"] == row["baseline_ms"] / row["tuned_ms"] and len(row["stages_ms"]) >= 3
        assert row["checked"]["candidates"] >= 1000 and (row["graphs"] > 0) == (device == "cuda")
