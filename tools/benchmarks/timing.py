"""Clocks and memory gauges for either kind of device."""

import contextlib
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from detcap.runtime.memory import return_freed_memory


def times_ms(
    function: Callable[[], Any], device: torch.device, repeats: int, warm_ups: int = 2
) -> list[float]:
    """Wall time of each call, after warming up."""
    times = []
    for _ in range(warm_ups + repeats):
        started = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(1000 * (time.perf_counter() - started))
    return times[warm_ups:]


def median_ms(function: Callable[[], Any], device: torch.device, repeats: int) -> float:
    """The median wall time of a call."""
    return statistics.median(times_ms(function, device, repeats, 2 * (device.type == "cuda")))


def reset_peak(device: torch.device) -> None:
    """Free what can be freed, and start a new measurement of `peak_mb`."""
    return_freed_memory()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        return
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_mb(device: torch.device) -> float:
    """Reserved GPU memory, which includes graph pools; or resident memory (Linux; else 0)."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**20
    status = Path("/proc/self/status")
    found = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return int(found[1]) / 2**10 if found else 0
