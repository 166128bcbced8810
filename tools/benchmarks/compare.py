"""Timing both sides on the same weights and inputs."""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage
from torch import Tensor

from detcap.batching.images import Padding, Size
from detcap.runtime.execution import Execution

from . import workload
from .baseline import Baseline
from .timing import peak_mb, reset_peak, times_ms
from .tuned import Tuned

Row = dict[str, Any]


def compare(
    cfg: CfgNode, jobs: Sequence[tuple[str, int]], size: Size, repeats: int, all_shapes: bool
) -> Iterator[Row]:
    """A row for each ("inference" or "training", batch size). It may hold only an "error".

    On a CPU, each row of inference is followed by one in int8, against the same baseline.
    """
    cfg = workload.configure(cfg)
    weights = workload.make_weights(cfg, size)
    with EventStorage():
        for work, batch in jobs:
            try:
                rows = _Job(cfg, weights, work, batch, size, repeats, all_shapes).run()
            except torch.OutOfMemoryError:
                rows = [
                    {"work": work, "batch": batch, "size": list(size), "error": "out of memory"}
                ]
            reset_peak(torch.device(cfg.MODEL.DEVICE))
            yield from rows


def describe(row: Row) -> str:
    """A row as lines of text."""
    if "error" in row:
        return f"{row['work']}, batch {row['batch']}: {row['error']}; try a smaller --batch"
    work = row["work"] + " in int8" * (row["precision"] == "int8")
    lines = [f"{work}, batch {row['batch']}: {row['speedup']:.2f} times as fast"]
    for side in "baseline", "tuned":
        low, high = row[f"{side}_range_ms"]
        lines.append(
            f"  {side:8} {row[f'{side}_ms']:9.1f} ms ({low:.1f} to {high:.1f}) in "
            f"{row[f'{side}_dtype']}, peak memory {row[f'{side}_peak_mb']:.0f} MB"
        )
    lines.append("  stages: " + ", ".join(f"{k} {ms:.1f} ms" for k, ms in row["stages_ms"].items()))
    lines.append(f"  {row['graphs']} graphs, captured in {row['capture_s']:.1f} s")
    lines.append("  per image: " + ", ".join(f"{n} {k}" for k, n in row["checked"].items()))
    if "photos_per_s" in row:
        lines.append(f"  JPEG files to captions: {row['photos_per_s']:.2f} photos a second")
    return "\n".join(lines)


@dataclass
class _Job:
    cfg: CfgNode
    weights: dict[str, Tensor]
    work: str
    batch: int
    size: Size
    repeats: int
    all_shapes: bool

    def run(self) -> list[Row]:
        self.device = torch.device(self.cfg.MODEL.DEVICE)
        self.shapes: list[Size] = []
        self.waiting: list[tuple[Callable[[], Any], list[float]]] = []
        half = Execution().dtype(self.device, self.work == "training")
        ours = [self._tuned(self.cfg)]
        asked = self.cfg.MODEL.CAPTION.PRECISION
        if self.work == "inference" and self.device.type == "cpu" and asked != "int8":
            with tempfile.TemporaryDirectory() as folder:
                ours.append(self._tuned(workload.in_int8(self.cfg, self.size, folder)))
        baselines = []
        for dtype in dict.fromkeys([torch.float32, half]):
            with suppress(torch.OutOfMemoryError):  # half precision may still fit
                baselines.append(self._measure(Baseline(self.cfg, self.weights, dtype), dtype))
        if not baselines:
            raise torch.OutOfMemoryError
        for _ in range(self.repeats):
            for function, times in self.waiting:
                times += times_ms(function, self.device, 1, warm_ups=0)

        baseline = min(baselines, key=lambda side: statistics.median(side["times"]))
        for row, tuned in ours:
            row |= _columns("baseline", **baseline) | _columns("tuned", **tuned)
            row["speedup"] = row["baseline_ms"] / row["tuned_ms"]
        return [row for row, _ in ours]

    def _tuned(self, cfg: CfgNode) -> tuple[Row, Row]:
        """The start of a row, and detcap's side of it."""
        row: Row = {"work": self.work, "batch": self.batch, "size": list(self.size)}
        row["precision"], side = cfg.MODEL.CAPTION.PRECISION, Tuned(cfg, self.weights)
        model, inputs = side.model, workload.make_inputs(self.batch, self.size, self.device)
        row["checked"] = workload.check_work(model, inputs)
        self.shapes = _shapes(self.cfg, model.padding, self.work) if self.all_shapes else []
        dtype = model.execution.dtype(self.device, self.work == "training")
        int8 = self.work == "inference" and model.execution.uses_int8(self.device)
        result = self._measure(side, torch.int8 if int8 else dtype)
        if side.graphs.failure:
            raise RuntimeError(f"no CUDA graph, because {side.graphs.failure}")
        if model.execution.uses_graphs(self.device) and not side.graphs:
            raise torch.OutOfMemoryError  # it ran eagerly, which is not what is to be timed
        row |= {"graphs": len(side.graphs), "capture_s": side.graphs.capture_seconds}
        side.graphs.clear()
        row["stages_ms"] = getattr(side, f"{self.work}_stages")(inputs, max(1, self.repeats // 3))
        if self.work == "inference":
            row["photos_per_s"] = side.photos_per_second(self.batch, self.repeats)
        return row, result

    def _measure(self, side: Tuned | Baseline, dtype: torch.dtype) -> Row:
        """A GPU has room for one side at a time. A CPU's speed drifts, so there they take turns."""
        reset_peak(self.device)
        before = peak_mb(self.device)
        for shape in *self.shapes, self.size:
            function = getattr(side, self.work)(
                workload.make_inputs(self.batch, shape, self.device)
            )
            function()
        times: list[float] = []
        if self.device.type == "cuda":
            times, before = times_ms(function, self.device, self.repeats), 0
        else:
            self.waiting.append((function, times))
        return {"times": times, "dtype": _name(dtype), "peak_mb": peak_mb(self.device) - before}


def _columns(name: str, times: list[float], **others: Any) -> Row:
    others |= {"ms": statistics.median(times), "range_ms": [min(times), max(times)]}
    return {f"{name}_{key}": value for key, value in others.items()}


def _shapes(cfg: CfgNode, padding: Padding, work: str) -> list[Size]:
    """The padded shapes of photos up to the widest that keeps its shorter side, largest first."""
    training = work == "training"
    shorter = cfg.INPUT.MIN_SIZE_TRAIN if training else [cfg.INPUT.MIN_SIZE_TEST]
    longest = cfg.INPUT.MAX_SIZE_TRAIN if training else cfg.INPUT.MAX_SIZE_TEST
    wide = {padding.shape((a, b)) for a in shorter for b in range(a, longest + 1)}
    return sorted(wide | {(b, a) for a, b in wide}, key=lambda shape: -shape[0] * shape[1])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
