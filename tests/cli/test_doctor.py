"""`detcap doctor` passes here, and each of its checks can fail."""

import json
import shutil

import pytest
import torch

from detcap.doctor import report
from detcap.engine.solver import JointOptimizer
from detcap.layers import cpu_kernels, roi_align
from detcap.modeling.detectors.rcnn import fixed
from detcap.runtime import graphs
from detcap_cli import main
from tests.graph_emulator import emulate_graphs
from tests.helpers import needs_java

CPU = torch.device("cpu")


def test_what_cannot_run_is_skipped(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert main(["doctor", "--json", "--device", "cpu"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert {check["name"]: check["status"] for check in output["checks"]} == {
        "fixed_shape_detector": "ok",
        "kernels": "ok",
        **dict.fromkeys(["inference_graph", "training_graph", "java"], "skipped"),
    }
    assert output["versions"]["torch"] == torch.__version__
    assert output["paths"]["inference"].startswith("fixed-shape")


def test_a_failure_sets_the_status_and_stops_no_other_check(monkeypatch, capsys):
    monkeypatch.setattr(report, "CHECKS", {"first": lambda _: 1 / 0, "second": lambda _: "fine"})
    assert main(["doctor", "--device", "cpu"]) == 1
    first, second = capsys.readouterr().out.splitlines()[-2:]
    assert first.split()[:3] == ["failed", "first", "ZeroDivisionError:"]
    assert second.split() == ["ok", "second", "fine"]


def test_an_unknown_device_is_named(capsys):
    assert main(["doctor", "--device", "cuda:99"]) == 2
    assert "'cuda:99', but PyTorch sees only cpu" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["inference_graph", "training_graph"])
def test_emulated_graphs_pass_but_are_not_called_ok(monkeypatch, name):
    emulate_graphs(monkeypatch)
    _, status, detail = report.run_check(name, CPU)
    assert (status, detail.split(":")[0]) == ("skipped", "only emulated"), detail


def assert_fails(name, words):
    _, status, detail = report.run_check(name, CPU)
    assert status == "failed" and words in detail, detail


def test_shifted_boxes_fail(monkeypatch):
    decode = fixed.decode_boxes
    monkeypatch.setattr(fixed, "decode_boxes", lambda x, boxes, *y: decode(x, boxes + 0.25, *y))
    assert_fails("fixed_shape_detector", "Detectron2")


@pytest.mark.parametrize(
    "module, function, wrong, words",
    [
        (roi_align, "_pool_on_cpu", lambda maps, pooled, *_: pooled.zero_(), "RoIAlign"),
        (cpu_kernels, "winograd_conv", lambda x, *_: x, "Winograd"),
    ],
)
def test_a_wrong_kernel_fails(monkeypatch, module, function, wrong, words):
    monkeypatch.setattr(module, function, wrong)
    assert_fails("kernels", words)


@pytest.mark.parametrize("name", ["inference_graph", "training_graph"])
def test_a_replay_of_stale_inputs_fails(monkeypatch, name):
    emulate_graphs(monkeypatch)
    play = graphs._play
    monkeypatch.setattr(graphs, "_play", lambda recording, _: play(recording, recording.inputs))
    assert_fails(name, "differ")


def test_a_learning_rate_that_is_frozen_into_the_graph_fails(monkeypatch):
    emulate_graphs(monkeypatch)
    upload, first = JointOptimizer.upload_rates, []

    def once_for_the_first(self):
        if not first:
            first.append(self)
        elif self is first[0]:
            return
        upload(self)

    monkeypatch.setattr(JointOptimizer, "upload_rates", once_for_the_first)
    assert_fails("training_graph", "step 2 moves the")


def test_a_broken_java_fails(monkeypatch, tmp_path):
    (java := tmp_path / "java").write_text("#!/bin/sh\necho no heap >&2\nexit 1\n")
    java.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_fails("java", "no heap")


@needs_java
@pytest.mark.slow
def test_a_working_java_passes():
    assert report.run_check("java", CPU).status == "ok"
