#!/usr/bin/env python
"""Time detcap against stock Detectron2 followed by the same head. Needs no data or weights."""

import argparse
import json
import platform
from pathlib import Path

import torch
from benchmarks.compare import compare, describe

from detcap.engine.setup import load_config, silence_known_noise
from detcap.runtime.memory import keep_freed_memory

CONFIG = Path(__file__).resolve().parents[1] / "configs" / "nbt_R101.yaml"


def main(args: argparse.Namespace) -> None:
    """Print each row as it comes, and save those so far."""
    silence_known_noise()
    keep_freed_memory()
    cfg = load_config(args.config_file, args.opts)
    gpu = cfg.MODEL.DEVICE.startswith("cuda")
    usual = {"inference": [1, 16] if gpu else [1], "training": [2, 16] if gpu else [1]}
    jobs = [(w, b) for w in usual if args.work in (w, None) for b in args.batch or usual[w]]
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    report = {"device": torch.cuda.get_device_name() if gpu else cpu, "torch": torch.__version__}
    print(", ".join(f"{key}: {value}" for key, value in report.items()))
    rows, repeats = [], args.repeats or (20 if gpu else 5)
    for row in compare(cfg, jobs, (args.height, args.width), repeats, args.all_shapes):
        print(describe(row), flush=True)
        rows.append(row)
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            args.json.write_text(json.dumps({**report, "rows": rows}, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", default=str(CONFIG), metavar="FILE")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument("--work", choices=["inference", "training"], help="default: both")
    parser.add_argument("--batch", type=int, action="append", help="batch size; may be repeated")
    parser.add_argument("--height", type=int, default=800)
    parser.add_argument("--width", type=int, default=1216)
    parser.add_argument("--repeats", type=int, help="default: 20 on a GPU, 5 on a CPU")
    parser.add_argument(
        "--all-shapes", action="store_true", help="run every padded shape first, for peak memory"
    )
    parser.add_argument("opts", nargs=argparse.REMAINDER, help="overrides: KEY VALUE ...")
    main(parser.parse_args())
