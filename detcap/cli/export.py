"""`detcap export`"""

import argparse
import os

from ..checkpoint.export import export
from ..export.files import outputs_of, write_graph
from ..export.graph import CaptionGraph
from ..predict.pretrained import load_pretrained
from ..utils.files import refuse_existing
from ..utils.outputs import EXPORT, Output, check_outputs
from ..utils.stored import weights_file

_ENDINGS = {"safetensors": ".safetensors", "pt2": ".pt2", "onnx": "_onnx"}
_FOR_GRAPHS = "head", "detector", "detector_config", "detector_weights"


def run(args: argparse.Namespace) -> None:
    """Export a checkpoint."""
    out = args.out or os.path.splitext(args.checkpoint)[0] + _ENDINGS[args.format]
    is_graph = args.format != "safetensors"
    for name in () if is_graph else _FOR_GRAPHS:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --format onnx or pt2")
    outputs = outputs_of(args.format, out) if is_graph else [Output("export", out, EXPORT)]
    detector = args.detector, args.detector_config, args.detector_weights
    check_outputs(outputs, [weights_file(args.checkpoint), *detector])
    for output in outputs:
        refuse_existing(os.fspath(output.path), args.overwrite)
    if is_graph:
        model, cfg = load_pretrained(args.checkpoint, "cpu", "fp32", *detector, args.set)
        write_graph(CaptionGraph(model, cfg, args.head), args.format, out)
    else:
        export(args.checkpoint, out, half=not args.fp32, overrides=args.set)
    print(f"{out}: {sum(os.path.getsize(output.path) for output in outputs) / 1e6:.1f} MB")
