import json

import gpu_check
import torch
from benchmarks import compare, workload

from tests.helpers import tiny_config


def test_the_check_goes_on_past_a_failure_and_saves_as_it_goes(tmp_path):
    path = tmp_path / "report.json"
    programs = {
        "fails": "print('[1]'); raise SystemExit('no card')",
        "hangs": "import time; time.sleep(600)",
        "looks": f"print(open({str(path)!r}).read())",
    }
    shares = 0.01, 0.001, 1
    stages = [
        gpu_check.Stage(name, ["-c", program], share, json.loads)
        for (name, program), share in zip(programs.items(), shares, strict=True)
    ]
    assert not gpu_check.check(stages, {}, path, 300)
    fails, hangs, looks = json.loads(path.read_text())["stages"].values()
    assert (fails["status"], hangs["status"], looks["status"]) == ("failed", "stopped", "ok")
    assert fails["results"] == [1] and "no card" in fails["log"]
    assert looks["results"]["stages"]["fails"] == fails


def test_unfinished_tests_are_counted():
    output = "tests/a.py::x PASSED [ 1%]\ntests/a.py::y[cuda] FAILED [ 2%]\ntests/a.py::z "
    failed = ["tests/a.py::y[cuda] FAILED [ 2%]"]
    assert gpu_check.count_tests(output) == {"passed": 1, "skipped": 0, "failed": failed}


def test_the_benchmark_keeps_the_rows_that_fit(monkeypatch):
    def run(job):
        if job.batch > 2:
            raise torch.OutOfMemoryError
        return [{"work": job.work}]

    monkeypatch.setattr(workload, "make_weights", lambda *_: {})
    monkeypatch.setattr(compare._Job, "run", run)
    jobs = [("inference", 1), ("inference", 16), ("training", 2)]
    first, second, third = compare.compare(tiny_config(), jobs, (64, 64), 1, False)
    assert (first, third) == ({"work": "inference"}, {"work": "training"})
    assert compare.describe(second).startswith("inference, batch 16: out of memory")
