#!/usr/bin/env python
"""Generate annotations of COCO's size, and measure the time and memory of reading them."""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

from benchmarks.annotations import measure, write_annotations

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
        for label, value in measure(folder, args.workers, args.images).items():
            print(f"{label}: {value:.2f}")
