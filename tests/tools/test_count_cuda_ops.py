"""The CUDA branches of the captured functions, run on fake tensors."""

import json
import os
import shutil
import sys

import pytest
import torch

from tests.helpers import ROOT, run

CONFIGS = "nbt_R101", "cgo_R101", "nbt_cgo_R101", "nbt_transformer_R101"


@pytest.mark.skipif(
    torch.backends.cuda.is_built() or not shutil.which("g++"),
    reason="needs g++ and a CPU build of PyTorch",
)
def test_nothing_in_a_graph_waits_for_the_device_and_a_planted_read_is_caught():
    pytest.importorskip("triton")
    path = os.pathsep.join([str(ROOT), str(ROOT / "tools")])
    command = [sys.executable, "tests/tools/count_all.py", *CONFIGS]
    results = json.loads(run(command, TRITON_INTERPRET="0", PYTHONPATH=path).splitlines()[-1])

    status, output = results.pop("planted")
    assert status == 1 and json.loads(output.splitlines()[-1])["problems"] == 1
    assert "PROBLEM: aten._local_scalar_dense.default syncs at" in output
    assert "count_all.py" in output

    assert len(results) == 2 * len(CONFIGS) + 1
    for case, (status, output) in results.items():
        report = json.loads(output.splitlines()[-1])
        assert (status, report["problems"]) == (0, 0), f"{case}\n{output}"
        last = {"backward", "update"} if report["work"] == "training" else {"search"}
        assert {"backbone", "proposals", "box head", "regions", *last} <= set(report["stages"])


@pytest.mark.quality
@pytest.mark.skipif(
    torch.backends.cuda.is_built() or not shutil.which("g++"),
    reason="needs g++ and a CPU build of PyTorch",
)
@pytest.mark.parametrize("weights", ["starter", "layout"])
def test_the_shipped_models_are_one_graph_with_their_detr(weights, starter_files):
    pytest.importorskip("triton")
    command = [sys.executable, "tools/count_cuda_ops.py", "--weights", weights]
    output = run([*command, "--size", "128", "192"], TRITON_INTERPRET="0", PYTHONPATH=str(ROOT))
    report = json.loads(output.splitlines()[-1])
    assert report["problems"] == 0 and {"backbone", "DETR", "search"} <= set(report["stages"])
