"""`detcap export`"""

import argparse
import os

from detectron2.config import CfgNode
from PIL import Image

from ..checkpoint.export import export
from ..data.declarations import declared
from ..export.files import paths_of, write_graph
from ..export.graph import CaptionGraph
from ..modeling.base import CaptionModel
from ..modeling.stored_heads import StoredHeads
from ..predict.captioner import Captioner
from ..predict.pretrained import load_pretrained
from .outputs import check_outputs, inputs_of

_ENDINGS = {"safetensors": ".safetensors", "pt2": ".pt2", "onnx": "_onnx"}
_FOR_GRAPHS = "head", "detector", "detector_config", "detector_weights"


def run(args: argparse.Namespace) -> None:
    """Export a checkpoint."""
    name = os.path.normpath(args.checkpoint)
    name = os.path.basename(name) if "://" in args.checkpoint else name
    out = args.out or os.path.splitext(name)[0] + _ENDINGS[args.format]
    is_graph = args.format != "safetensors"
    for name in () if is_graph else _FOR_GRAPHS:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --format onnx or pt2")
    if args.format != "onnx" and not out.endswith(ending := _ENDINGS[args.format]):
        raise ValueError(f"{out} must end in {ending}; or pass another --format")
    paths = paths_of(args.format, out) if is_graph else [out]
    check_outputs([("export", path) for path in paths], inputs_of(args, "out"), args.overwrite)
    if keys := {"MODEL.WEIGHTS", "MODEL.CAPTION.WEIGHTS"}.intersection(args.set[::2]):
        raise ValueError(f"--set cannot change {keys.pop()}; export those weights instead")
    is_alone = not is_graph and "map" in StoredHeads.read(args.checkpoint).about
    if args.set and not is_alone:  # heads alone have no model to run, and `export` builds them
        _try_overrides(args)
    if is_graph:
        write_graph(CaptionGraph(*_load(args), args.head), args.format, out)
    else:
        export(args.checkpoint, out, half=not args.fp32, overrides=args.set)
    print(
        f"{out}: {sum(map(os.path.getsize, paths)) / 1e6:.1f} MB" + ", the heads alone" * is_alone
    )


def _load(args: argparse.Namespace) -> tuple[CaptionModel, CfgNode]:
    detector = args.detector, args.detector_config, args.detector_weights
    return load_pretrained(args.checkpoint, "cpu", "fp32", *detector, args.set)


def _try_overrides(args: argparse.Namespace) -> None:
    """Raise unless the model loads with --set, and each of its heads writes a caption."""
    try:
        model, cfg = _load(args)
        boxes = [{"box": (8, 8, 40, 40), "label": model.language.class_names[0]}]
        for head in () if declared(cfg).source else model.caption_heads:
            Captioner(model, cfg)(Image.new("RGB", (64, 64)), detections=boxes, head=head)
    except Exception as error:  # Detectron2 and PyTorch raise all kinds on a bad value
        raise ValueError(
            f"{args.checkpoint} does not run with --set {' '.join(args.set)}: {error}"
        ) from error
