"""Time caption.py on a local Ray against `detcap caption`, on the same photos and CPU cores."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

CORES = len(os.sched_getaffinity(0))
ENV = os.environ | {"CUDA_VISIBLE_DEVICES": "", "RAY_ADDRESS": "local"}
Arrivals = dict[str, tuple[float, str]]
"""For each photo, when its result was written, and its caption."""


def command(photos: Path, options: list[str]) -> Arrivals:
    """`detcap caption`, with a worker for each core."""
    arguments = "caption", photos, "--jsonl", "-", "--workers", str(CORES), *options
    line = [sys.executable, "-m", "detcap_cli", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, env=ENV) as process:
        records = map(json.loads, process.stdout or ())
        found = {x["file"]: (time.time(), x["captions"][0]["text"]) for x in records}
    if process.returncode:
        raise SystemExit("detcap caption failed")
    return found


def on_ray(photos: Path, options: list[str]) -> Arrivals:
    """caption.py, with an actor for each core. It saves each batch at once, to date it."""
    script, out = Path(__file__).with_name("caption.py"), photos.with_name("out")
    arguments = script, photos, out, "--actors", CORES, "--save-every", 0, *options
    done = subprocess.run([sys.executable, *map(str, arguments)], env=ENV, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode()[-4000:])
    parts = [(x.stat().st_mtime, pq.read_table(x).to_pylist()) for x in out.glob("*.parquet")]
    return {row["file"]: (at, row["caption"]) for at, rows in parts for row in rows}


def steady_rate(arrivals: Arrivals) -> float:
    """Photos a second: the slope of the count, without the first fifth and the last tenth."""
    times = np.sort([at for at, _ in arrivals.values()])
    middle = times[len(times) // 5 : len(times) * 9 // 10] - times[0]
    return 1 / np.polyfit(np.arange(len(middle)), middle, 1)[0]


def main(args: argparse.Namespace) -> None:
    """Print each one's start-up and steady rate, and what follows for large jobs."""
    options, rates, captions = ["--weights", args.weights, "--precision", args.precision], [], []
    with tempfile.TemporaryDirectory() as root:
        (photos := Path(root).resolve() / "photos").mkdir()
        for path in sorted(args.photos.glob("*.jpg"))[: args.count]:
            shutil.copy(path, photos)
        command(min(photos.iterdir()), options)  # fills the caches
        for name, run in ("detcap caption", command), ("Ray", on_ray):
            start, found = time.time(), run(photos, options)
            seconds, rate = time.time() - start, steady_rate(found)
            print(f"{name}: {len(found)} photos on {CORES} cores in {seconds:.1f} s;", end=" ")
            print(f"{rate:.2f} a second, and {seconds - len(found) / rate:.1f} s to start and end")
            rates.append(rate)
            captions.append({(file, text) for file, (_, text) in found.items()})
    print(f"Equal captions: {len(captions[0] & captions[1])} of {len(captions[0])}")
    print(f"Ray's overhead at the steady rate: {rates[0] / rates[1] - 1:.1%}")
    for count, machines in (10**6, 1), (10**8, 20):
        hours = count / rates[1] * CORES / 3600
        print(f"{count:,} photos: {hours:,.0f} core-hours, or", end=" ")
        print(f"{hours / machines / 32:.1f} hours on {machines} x 32 such cores (extrapolated)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of .jpg files")
    parser.add_argument("--count", type=int, default=240, help="of them (default: 240)")
    parser.add_argument("--weights", default="starter")
    parser.add_argument("--precision", default="auto")
    main(parser.parse_args())
