"""`detcap doctor`"""

import argparse
import json
import re

import torch

from ..doctor import report


def run(args: argparse.Namespace) -> int:
    """Describe the machine and run every check. Returns 1 if one failed."""
    device = _device(args.device)
    versions, name, paths = report.versions(), report.describe_device(device), report.paths(device)
    if not args.json:
        print(", ".join(f"{package} {version or 'none'}" for package, version in versions.items()))
        print(f"device: {name}", *(f"{x}: {path}" for x, path in paths.items()), "", sep="\n")
    results = []
    for check in report.CHECKS:
        results.append(result := report.run_check(check, device))
        if not args.json:
            print(f"{result.status:8}{result.name:22}{result.detail}", flush=True)
    if args.json:
        machine = {"versions": versions, "device": name, "paths": paths}
        print(json.dumps({"checks": [x._asdict() for x in results], **machine}, indent=1))
    return int(any(result.status == "failed" for result in results))


def _device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    known = ["cpu", *(f"cuda:{i}" for i in range(gpus))]
    chosen = re.sub("^cuda$", "cuda:0", name or ("cuda" if gpus else "cpu"))
    if chosen not in known:
        raise ValueError(f"--device is {name!r}, but PyTorch sees only {', '.join(known)}")
    return torch.device(chosen)
