#!/usr/bin/env python
"""Run the doctor, the GPU tests and the benchmark, and keep their results in one JSON report.

It goes on past a failure, and saves the report every few seconds. Without a GPU it rehearses: the
graph tests run emulated, and the benchmark is small. Exits with 1 if a stage failed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
SAVE_SECONDS = 5
SMALL_BENCHMARK = "--height 320 --width 448 --repeats 1 MODEL.RESNETS.DEPTH 50"


class Stage(NamedTuple):
    """One command of the check."""

    name: str
    arguments: list[str]  # Python's
    share: float  # of the time limit; what a stage leaves goes to the next
    read: Callable[[str], Any]  # its results so far, given its standard output


def stages(gpu: bool, folder: Path) -> list[Stage]:
    """The three stages. `folder` takes their working files."""
    rows = folder / "benchmark.json"
    benchmark = ["tools/benchmark.py", "--json", str(rows)]
    tests = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    tests += ["-m", "gpu and not quality"] if gpu else ["-k", "emulated", "tests/runtime"]
    return [
        Stage("doctor", ["-m", "detcap", "doctor", "--json"], 0.2, json.loads),
        Stage("tests", tests, 0.4, count_tests),
        Stage(
            "benchmark",
            benchmark if gpu else benchmark + SMALL_BENCHMARK.split(),
            0.4,
            lambda _: json.loads(rows.read_text()),
        ),
    ]


def count_tests(output: str) -> dict[str, Any]:
    """The outcomes in what `pytest -v` has printed so far."""
    lines = [line for line in output.splitlines() if line.startswith("tests/")]
    failed = [line for line in lines if " FAILED" in line or " ERROR" in line]
    counts = {x: sum(f" {x.upper()}" in line for line in lines) for x in ("passed", "skipped")}
    return counts | {"failed": failed}


def check(planned: Sequence[Stage], report: dict[str, Any], path: Path, seconds: float) -> bool:
    """Run the stages, and say whether all passed.

    Args:
        planned: the stages, in order.
        report: gains their results, and is saved to `path` as they come.
        seconds: the time limit for all of them.
    """
    report["stages"] = {stage.name: {"status": "not run"} for stage in planned}

    def save() -> None:
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(report, indent=1))
        partial.replace(path)

    deadline = time.monotonic()
    for stage in planned:
        deadline += stage.share * seconds
        entry = report["stages"][stage.name]
        run(stage, entry, deadline, save)
        print(f"{stage.name}: {entry['status']}, in {entry['seconds']:.0f} s", flush=True)
    return all(entry["status"] == "ok" for entry in report["stages"].values())


def run(stage: Stage, entry: dict[str, Any], deadline: float, save: Callable[[], None]) -> None:
    """Run one stage, and keep its entry of the report up to date."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")

        def note(status: str) -> None:
            output, errors = (x.read_text(errors="replace") for x in (out, err))
            entry.update(status=status, seconds=round(time.monotonic() - started, 1))
            with suppress(OSError, ValueError):  # no results yet
                entry["results"] = stage.read(output)
            entry["log"] = "" if status == "ok" else output[-20_000:] + errors[-5_000:]
            save()

        with out.open("w") as stdout, err.open("w") as stderr:
            command = [sys.executable, "-u", *stage.arguments]
            process = subprocess.Popen(
                command, cwd=ROOT, stdout=stdout, stderr=stderr, start_new_session=True
            )
        try:
            while process.poll() is None and (left := deadline - time.monotonic()) > 0:
                note("running")
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(SAVE_SECONDS, left))
        finally:
            if (code := process.poll()) is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its loader workers
                process.wait()
            note("stopped" if code is None else "failed" if code else "ok")


def main(args: argparse.Namespace) -> int:
    """Check this machine, and return the exit status."""
    gpu = torch.cuda.is_available()
    if not gpu:
        print("No GPU was found, so this is only a rehearsal on the CPU.", flush=True)
    args.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        passed = check(stages(gpu, Path(folder)), {"gpu": gpu}, args.json, args.seconds)
    print(f"The report is {args.json}")
    return int(not passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("output/gpu-check.json"), metavar="FILE")
    parser.add_argument("--seconds", type=float, default=465, help="time limit for all stages")
    sys.exit(main(parser.parse_args()))
