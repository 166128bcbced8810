"""Timing both sides on the same weights and inputs."""

import statistics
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
    """One row for each ("inference" or "training", batch size). It may hold only an "error"."""
    cfg = workload.configure(cfg)
    weights = workload.make_weights(cfg, size)
    with EventStorage():
        for work, batch in jobs:
            try:
                row = _Job(cfg, weights, work, batch, size, repeats, all_shapes).run()
            except torch.OutOfMemoryError:
                row = {"work": work, "batch": batch, "size": list(size), "error": "out of memory"}
            reset_peak(torch.device(cfg.MODEL.DEVICE))
            yield row


def describe(row: Row) -> str:
    """A row as lines of text."""
    if "error" in row:
        return f"{row['work']}, batch {row['batch']}: {row['error']}; try a smaller --batch"
    lines = [f"{row['work']}, batch {row['batch']}: {row['speedup']:.2f} times as fast"]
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

    def run(self) -> Row:
        self.device = torch.device(self.cfg.MODEL.DEVICE)
        self.shapes: list[Size] = []
        self.waiting: list[tuple[Callable[[], Any], list[float]]] = []
        row: Row = {"work": self.work, "batch": self.batch, "size": list(self.size)}
        half = Execution().dtype(self.device, self.work == "training")
        tuned = self._tuned(row)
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
        for name, side in ("baseline", baseline), ("tuned", tuned):
            times = side.pop("times")
            side |= {"ms": statistics.median(times), "range_ms": [min(times), max(times)]}
            row |= {f"{name}_{key}": value for key, value in side.items()}
        return row | {"speedup": row["baseline_ms"] / row["tuned_ms"]}

    def _tuned(self, row: Row) -> Row:
        side = Tuned(self.cfg, self.weights)
        model, inputs = side.model, workload.make_inputs(self.batch, self.size, self.device)
        row["checked"] = workload.check_work(model, inputs)
        self.shapes = _shapes(self.cfg, model.padding, self.work) if self.all_shapes else []
        result = self._measure(side, model.execution.dtype(self.device, self.work == "training"))
        if side.graphs.failure:
            raise RuntimeError(f"no CUDA graph, because {side.graphs.failure}")
        if model.execution.uses_graphs(self.device) and not side.graphs:
            raise torch.OutOfMemoryError  # it ran eagerly, which is not what is to be timed
        row |= {"graphs": len(side.graphs), "capture_s": side.graphs.capture_seconds}
        side.graphs.clear()
        row["stages_ms"] = getattr(side, f"{self.work}_stages")(inputs, max(1, self.repeats // 3))
        if self.work == "inference":
            row["photos_per_s"] = side.photos_per_second(self.batch, self.repeats)
        return result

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


def _shapes(cfg: CfgNode, padding: Padding, work: str) -> list[Size]:
    """The padded shapes of photos up to the widest that keeps its shorter side, largest first."""
    training = work == "training"
    shorter = cfg.INPUT.MIN_SIZE_TRAIN if training else [cfg.INPUT.MIN_SIZE_TEST]
    longest = cfg.INPUT.MAX_SIZE_TRAIN if training else cfg.INPUT.MAX_SIZE_TEST
    wide = {padding.shape((a, b)) for a in shorter for b in range(a, longest + 1)}
    return sorted(wide | {(b, a) for a, b in wide}, key=lambda shape: -shape[0] * shape[1])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
