#!/usr/bin/env python
"""Generate annotations of COCO's size, and measure the time and memory of two starts."""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.annotations import measure, write_annotations


def report(folder: Path, workers: int, images: int) -> None:
    """Print one start's figures."""
    multiprocessing.set_start_method("fork", force=True)  # for the loader's workers
    for label, value in measure(folder, workers, images).items():
        print(f"  {label}: {value:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1.0, help="of COCO's size (default: 1)")
    parser.add_argument("--workers", type=int, default=4, help="of the loader (default: 4)")
    parser.add_argument("--images", type=int, default=8000, help="to draw (default: 8000)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, so that its memory is not counted.
        writer = multiprocessing.Process(target=write_annotations, args=(folder, args.share))
        writer.start()
        writer.join()
        print(f"MB of JSON: {sum(x.stat().st_size for x in folder.glob('*.json')) / 1e6:.0f}")
        os.environ["DETCAP_CACHE"] = str(folder / "cache")
        for start in "First", "Second":
            print(f"{start} start", flush=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                fresh.submit(report, folder, args.workers, args.images).result()
        print(f"MB kept: {sum(x.stat().st_size for x in folder.glob('cache/*/*')) / 1e6:.0f}")
