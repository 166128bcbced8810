import json
import shutil
import sys
import zipfile

import pytest
from detectron2.config import get_cfg

import detcap
from tests.helpers import ROOT, config, run
from tests.toy_checker import SENTENCE


def test_the_config_helper_can_be_called_twice():
    cfg = get_cfg()
    detcap.add_detcap_config(cfg)
    cfg.MODEL.CAPTION.BEAM_SIZE = 7
    detcap.add_detcap_config(cfg)
    assert cfg.MODEL.CAPTION.BEAM_SIZE == 7


def test_the_r101_configs_have_the_papers_sizes():
    for name, heads in ("nbt", ["NBT"]), ("cgo", ["CGO"]), ("nbt_cgo", ["NBT", "CGO"]):
        model = config(f"{name}_R101.yaml").MODEL
        assert (heads, 101) == (model.CAPTION.HEADS, model.RESNETS.DEPTH)
        assert list(model.CAPTION.DECODER.values()) == [512, 1024, 512, 300, 0.5]


def test_without_detectron2_the_import_says_how_to_get_it():
    output = run([sys.executable, "-S", "-c", "import detcap"], succeeds=False, PYTHONPATH="")
    assert "conda install -c conda-forge detectron2" in output


@pytest.mark.slow
def test_the_readmes_example(nbt_cfg, toy_root):
    code = (ROOT / "README.md").read_text().split("```python")[1].split("```")[0]
    code = code.replace("output/toy_nbt/model_best.pth", nbt_cfg().MODEL.WEIGHTS)
    output = run([sys.executable, "-c", code.replace("datasets/toy", str(toy_root))])
    (line,) = output.splitlines()
    assert SENTENCE.fullmatch(line.split(" [(")[0])


@pytest.mark.slow
def test_the_wheel_is_whole_and_leaves_torch_alone(tmp_path):
    ignored = shutil.ignore_patterns(
        ".*", "build", "datasets", "output", "*.egg-info", "__pycache__"
    )
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    run(
        [
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "--no-deps",
            "--no-build-isolation",
            "-w",
            tmp_path,
            source,
        ]
    )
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
