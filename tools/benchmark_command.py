#!/usr/bin/env python
"""Time the whole `detcap caption` command against that of a git revision, on the same photos."""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Side(NamedTuple):
    """A source tree, with its own store and options."""

    tree: Path
    cache: Path
    options: Sequence[str]

    def run(self, photos: Sequence[str]) -> tuple[float, float]:
        """The seconds on the clock and on the processors, from the interpreter's start."""
        env = os.environ | {"PYTHONPATH": str(self.tree), "DETCAP_CACHE": str(self.cache)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        command = [sys.executable, str(self.tree / "detcap_cli.py"), "caption", *photos]
        started, used = time.perf_counter(), sum(os.times()[2:4])
        done = subprocess.run([*command, *self.options], env=env, capture_output=True, text=True)
        seconds = time.perf_counter() - started, sum(os.times()[2:4]) - used
        if done.returncode or len(done.stdout.splitlines()) < len(photos):
            sys.exit(f"The command of {self.tree} did not caption every photo:\n{done.stderr}")
        return seconds


def compare(old: Side, new: Side, jobs: Sequence[Sequence[str]], repeats: int) -> Iterator[dict]:
    """A row of medians for each list of photos. The sides take turns, as machines drift."""
    for side in old, new:
        side.run(jobs[0][:1])  # downloads, bytecode and the store
    for photos in jobs:
        turns = [(old.run(photos), new.run(photos)) for _ in range(repeats)]
        row: dict[str, Any] = {"photos": len(photos)}
        for name, runs in zip(("old", "new"), zip(*turns, strict=True), strict=True):
            clock, cpu = zip(*runs, strict=True)
            row[f"{name}_s"], row[f"{name}_cpu_s"] = map(statistics.median, (clock, cpu))
            row[f"{name}_range_s"] = [min(clock), max(clock)]
        yield row | {"speedup": row["old_s"] / row["new_s"]}


def main(args: argparse.Namespace) -> None:
    """Print each row as it comes, and save those so far."""
    photos = sorted(str(x) for x in args.photos.iterdir() if x.suffix.lower() in (".jpg", ".png"))
    counts = args.count or [1, 400]
    if min(counts) < 1 or max(counts) > len(photos) or args.repeats < 1:
        sys.exit(f"{args.photos} has {len(photos)} photos; check --count and --repeats")
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        (folder / "old").mkdir()
        archive = subprocess.check_output(["git", "archive", args.against], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder / "old", check=True)
        old = Side(folder / "old", folder / "old_cache", shlex.split(args.old_options))
        new = Side(ROOT, folder / "new_cache", shlex.split(args.options))
        for row in compare(old, new, [photos[:count] for count in counts], args.repeats):
            print(f"{row['photos']} photos: {row['speedup']:.2f} times as fast")
            for key, label in ("old", args.against), ("new", "this tree"):
                low, high = row[f"{key}_range_s"]
                clock = f"{row[f'{key}_s']:.2f} s ({low:.2f} to {high:.2f})"
                print(f"  {label:12} {clock}, {row[f'{key}_cpu_s']:.2f} s of CPU", flush=True)
            rows.append(row)
            if args.json:
                args.json.write_text(json.dumps({"against": args.against, "rows": rows}, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photos", type=Path, help="a folder, whose first JPEG and PNG files are used")
    add("--against", default="HEAD", metavar="REVISION")
    add("--count", type=int, action="append", help="photos; may be repeated (default: 1 and 400)")
    add("--repeats", type=int, default=3)
    add("--options", default="", help='for this tree\'s command, as in --options="--beam 1"')
    add("--old-options", default="", help="for the revision's")
    add("--json", type=Path, metavar="FILE", help="also write the rows here")
    main(parser.parse_args())
