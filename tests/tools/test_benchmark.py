"""The benchmark really runs both sides, under a clock whose readings are known."""

import runpy
import sys

import pytest
from benchmarks import compare

from tests.helpers import ROOT, read_json

SIZES = (
    *("--height", 96, "--width", 128, "--repeats", 1, "--batch", 1, "--all-shapes"),
    *("MODEL.RESNETS.DEPTH", 50, "MODEL.RESNETS.WIDTH_PER_GROUP", 4, "MODEL.FPN.OUT_CHANNELS", 16),
    *("MODEL.RESNETS.RES2_OUT_CHANNELS", 16, "MODEL.ROI_BOX_HEAD.FC_DIM", 64),
    *("MODEL.CAPTION.DECODER.HIDDEN_DIM", 32, "MODEL.CAPTION.DECODER.ATTENTION_DIM", 16),
    *("INPUT.MIN_SIZE_TRAIN", (96,), "INPUT.MAX_SIZE_TRAIN", 96),
    *("INPUT.MIN_SIZE_TEST", 96, "INPUT.MAX_SIZE_TEST", 96),
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_speed_up_is_the_baselines_time_over_ours(tmp_path, device, monkeypatch):
    measure = compare._Job._measure

    def with_known_times(job, side, dtype):
        result, job.waiting = measure(job, side, dtype), []
        ours = [5] if result["dtype"] == "int8" else [10]
        return result | {"times": [60, 30, 20] if isinstance(side, compare.Baseline) else ours}

    monkeypatch.setattr(compare._Job, "_measure", with_known_times)
    arguments = "--json", tmp_path / "b.json", *SIZES, "MODEL.DEVICE", device
    monkeypatch.setattr(sys, "argv", ["benchmark.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "tools/benchmark.py"), run_name="__main__")
    rows = read_json(tmp_path / "b.json")["rows"]
    int8 = [("inference", "int8", 6)] * (device == "cpu")
    expected = [("inference", "auto", 3), *int8, ("training", "auto", 3)]
    assert [(x["work"], x["precision"], x["speedup"]) for x in rows] == expected
    for row in rows:
        assert row["baseline_range_ms"] == [20, 60] and len(row["stages_ms"]) >= 3
        assert row["checked"]["candidates"] >= 1000 and (row["graphs"] > 0) == (device == "cuda")
