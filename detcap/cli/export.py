"""`detcap export`"""

import argparse
import os

from ..checkpoint.export import export
from ..utils.files import refuse_existing


def run(args: argparse.Namespace) -> None:
    out = args.out or f"{os.path.splitext(args.checkpoint)[0]}.safetensors"
    refuse_existing(out, args.overwrite)
    export(args.checkpoint, out, half=not args.fp32)
    print(f"{out}: {os.path.getsize(out) / 1e6:.1f} MB")
