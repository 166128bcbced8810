"""Timing both sides on the same weights and inputs."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage
from torch import Tensor

from ..modeling.execution import Execution
from ..modeling.images import Padding, Size
from . import workload
from .baseline import Baseline
from .timing import peak_mb, reset_peak, times_ms
from .tuned import Tuned

Row = dict[str, Any]


def compare(
    cfg: CfgNode, jobs: Sequence[tuple[str, int]], size: Size, repeats: int, all_shapes: bool
) -> Iterator[Row]:
    """One row for each ("inference" or "training", batch size)."""
    cfg = workload.configure(cfg)
    weights = workload.make_weights(cfg, size)
    with EventStorage():
        for work, batch in jobs:
            row: Row = {"work": work, "batch": batch, "size": list(size)}
            row |= _tuned(cfg, weights, work, batch, size, repeats, all_shapes)
            half = Execution().dtype(torch.device(cfg.MODEL.DEVICE), work == "training")
            baselines = [
                _baseline(cfg, weights, dtype, work, batch, size, repeats, row["shapes"])
                for dtype in dict.fromkeys([torch.float32, half])
            ]
            row |= min(baselines, key=lambda baseline: baseline["baseline_ms"])
            yield row | {"speedup": row["baseline_ms"] / row["tuned_ms"]}


def describe(row: Row) -> str:
    lines = [f"{row['work']}, batch {row['batch']}: {row['speedup']:.2f} times as fast"]
    for side in "baseline", "tuned":
        low, high = row[f"{side}_range_ms"]
        lines.append(
            f"  {side:8} {row[f'{side}_ms']:9.1f} ms ({low:.1f} to {high:.1f}) in "
            f"{row[f'{side}_dtype']}, peak memory {row[f'{side}_peak_mb'] or 0:.0f} MB"
        )
    lines.append("  stages: " + ", ".join(f"{k} {ms:.1f} ms" for k, ms in row["stages_ms"].items()))
    lines.append(f"  {row['graphs']} graphs, captured in {row['capture_s']:.1f} s")
    lines.append("  per image: " + ", ".join(f"{n} {k}" for k, n in row["checked"].items()))
    if "photos_per_s" in row:
        lines.append(f"  JPEG files to captions: {row['photos_per_s']:.2f} photos a second")
    return "\n".join(lines)


def _tuned(
    cfg: CfgNode,
    weights: dict[str, Tensor],
    work: str,
    batch: int,
    size: Size,
    repeats: int,
    all_shapes: bool,
) -> Row:
    side = Tuned(cfg, weights)
    model, device = side.model, side.model.device
    inputs = workload.make_inputs(batch, size, device)
    row: Row = {"checked": workload.check_work(model, inputs)}
    row["shapes"] = _shapes(cfg, model.padding, work) if all_shapes else []
    row |= _measure("tuned", side, device, work, batch, size, repeats, row["shapes"])
    if side.graphs.failure:
        raise RuntimeError(f"no CUDA graph, because {side.graphs.failure}")
    row |= {
        "tuned_dtype": _name(model.execution.dtype(device, work == "training")),
        "graphs": len(side.graphs),
        "capture_s": side.graphs.capture_seconds,
    }
    side.graphs.clear()
    few = max(1, repeats // 3)
    row["stages_ms"] = getattr(side, f"{work}_stages")(inputs, few)
    if work == "inference":
        row["photos_per_s"] = side.photos_per_second(batch, repeats)
    return row


def _baseline(cfg: CfgNode, weights: dict[str, Tensor], dtype: torch.dtype, *job: Any) -> Row:
    side = Baseline(cfg, weights, dtype)
    return _measure("baseline", side, side.device, *job) | {"baseline_dtype": _name(dtype)}


def _measure(
    name: str,
    side: Tuned | Baseline,
    device: torch.device,
    work: str,
    batch: int,
    size: Size,
    repeats: int,
    shapes: list[Size],
) -> Row:
    reset_peak(device)
    for shape in shapes:
        getattr(side, work)(workload.make_inputs(batch, shape, device))()
    times = times_ms(
        getattr(side, work)(workload.make_inputs(batch, size, device)), device, repeats
    )
    return {
        f"{name}_ms": statistics.median(times),
        f"{name}_range_ms": [min(times), max(times)],
        f"{name}_peak_mb": peak_mb(device),
    }


def _shapes(cfg: CfgNode, padding: Padding, work: str) -> list[Size]:
    """The padded shapes of photos up to the widest that keeps its shorter side, largest first."""
    training = work == "training"
    shorter = cfg.INPUT.MIN_SIZE_TRAIN if training else [cfg.INPUT.MIN_SIZE_TEST]
    longest = cfg.INPUT.MAX_SIZE_TRAIN if training else cfg.INPUT.MAX_SIZE_TEST
    wide = {padding.shape((a, b)) for a in shorter for b in range(a, longest + 1)}
    return sorted(wide | {(b, a) for a, b in wide}, key=lambda shape: -shape[0] * shape[1])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
