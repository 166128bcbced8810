"""`detcap export`"""

import argparse
import os

from ..checkpoint.export import export
from ..utils.files import refuse_existing
from ..utils.outputs import EXPORT, Output, check_outputs
from ..utils.stored import weights_file


def run(args: argparse.Namespace) -> None:
    """Export a checkpoint."""
    out = args.out or f"{os.path.splitext(args.checkpoint)[0]}.safetensors"
    check_outputs([Output("export", out, EXPORT)], [weights_file(args.checkpoint)])
    refuse_existing(out, args.overwrite)
    export(args.checkpoint, out, half=not args.fp32, overrides=args.set)
    print(f"{out}: {os.path.getsize(out) / 1e6:.1f} MB")
