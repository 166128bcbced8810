"""The `detcap` command's arguments.

This is outside the package because importing that loads PyTorch, which `--help` must not wait for.
"""

import argparse
import contextlib
import gc
import importlib
import io
import logging
import os
import re
import sys
import types
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_CAPTION_FORMATS = (
    "COCO or Karpathy JSON, CSV, TSV, xlsx, JSON Lines or Flickr's token file, gzipped or not; or "
    "a folder with a.txt beside a.jpg"
)
_MODELS = "a checkpoint, an export, a saved folder, hf://owner/name, starter or layout"
_SYNONYMS = "the words for each class, one class a line"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = build_parser().parse_args(argv)
    if not args.verbose:
        warnings.simplefilter("ignore")
    if args.command not in ("train", "fit"):  # these set up Detectron2's logs
        handler = logging.StreamHandler()
        handler.setFormatter(_PlainFormatter("detcap: %(message)s"))
        handler.addFilter(logging.Filter("" if args.verbose else "detcap"))
        logging.basicConfig(level="INFO" if args.verbose else "WARNING", handlers=[handler])
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a file's name need not fit its encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        return _import_quickly(f"detcap.cli.{args.command}").run(args) or 0
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ImportError, OSError, ValueError, RuntimeError) as error:
        is_bug = isinstance(error, RuntimeError) and type(error).__name__ != "OutOfMemoryError"
        if args.verbose or is_bug:
            raise
        print(_without_codes(f"detcap: error: {error}"), file=sys.stderr)
        return 2


def _import_quickly(name: str) -> Any:
    """Import a command. In a new process, this leaves out work that takes a second."""
    if "torch" in sys.modules:
        return importlib.import_module(name)
    gc.disable()  # imports make a million objects, and hardly any garbage
    try:
        with contextlib.suppress(ImportError):  # the package says what to install
            _import_torchvision()
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _import_torchvision() -> None:
    """It imports all of PyTorch's compiler for one function. That can wait until it is called."""
    importlib.import_module("torch")
    name = "torch._dynamo.utils"
    stand_in = types.ModuleType(name)

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def real(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        withdraw()
        return getattr(importlib.import_module(name), attribute)

    vars(stand_in)["__getattr__"] = real
    vars(stand_in)["is_compile_supported"] = lambda *args: real("is_compile_supported")(*args)
    sys.modules.setdefault(name, stand_in)
    try:
        importlib.import_module("torchvision")
    finally:
        withdraw()


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _without_codes(super().format(record))


def _without_codes(text: str) -> str:
    """Escape the control characters by which a name in a message could steer the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda code: ascii(code[0])[1:-1], text)


def build_parser() -> argparse.ArgumentParser:
    """The parser of all commands."""
    parser = argparse.ArgumentParser("detcap", description="Grounded image captioning.")
    parser.add_argument("--version", action="version", version=f"detcap {_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in _caption, _fit, _train, _check, _evaluate, _export, _split, _doctor:
        command = commands.add_parser(add.__name__[1:], help=add.__doc__, description=add.__doc__)
        add(command)
        command.add_argument(
            "-v", "--verbose", action="store_true", help="show all logs and errors"
        )
    return parser


def _version() -> str:
    """The package's `__version__`, read without importing it."""
    source = Path(__file__).with_name("detcap").joinpath("__init__.py").read_text("utf-8")
    return re.findall(r'^__version__ = "(.+)"', source, re.M)[0]


def _caption(parser: argparse.ArgumentParser) -> None:
    """Caption photos."""
    parser.epilog = (
        "Exit status: 0 if all went well, 1 if some photos failed, 2 on any other error."
    )
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="photos, folders or globs")
    add("--files-from", metavar="FILE", help="more photos, a path a line; - is standard input")
    add = parser.add_argument_group("what to write").add_argument
    region = "caption this region, in pixels; may be repeated"
    add("--box", action="append", type=_box, metavar="X0,Y0,X1,Y1", help=region)
    add("--head", help="nbt or cgo (default: what the other options need, or else nbt)")
    add("--objects", metavar="NAMES", help='more things to name: lvis, "a, b" or a text file')
    add("--threshold", type=float, metavar="P", help="the score that a detection needs, 0 to 1")
    add("--guide", action="append", metavar="WORD", help="a caption around it; may be repeated")
    add("--require", action="append", metavar="WORD", help="must be in the caption; up to 3")
    add("--like", metavar="WORD", help="a known word to read for an unknown --guide or --require")
    add("--each-object", type=int, metavar="K", help="a caption for each of K detected classes")
    add("--beam", type=int, metavar="N", help="width of the search (default: the model's)")
    add("--detections", metavar="FILE", help="boxes: COCO's or Ultralytics' results, or --jsonl's")
    _detection_classes(add)
    add("--neutral", action="store_true", help='say "person"; guess no gender or age')
    add("--n-best", type=int, metavar="K", help="the K best captions of the search")
    add("--sample", dest="samples", type=int, metavar="K", help="K captions drawn at random")
    add("--seed", type=int, metavar="N", help="for --sample: the same captions on every run")
    add("--temperature", type=float, metavar="T", help="for --sample: higher is more varied")
    add("--top-p", type=float, metavar="P", help="for --sample: only the likeliest words")
    add("--details", action="store_true", help="in --jsonl, each word's probability and attention")
    add = parser.add_argument_group("where to write it").add_argument
    add("--jsonl", metavar="OUT", help="one JSON record per photo; - is standard output")
    add("--resume", action="store_true", help="add the photos that are new to OUT, or changed")
    add("--coco", metavar="FILE", help="COCO results: each photo's first caption")
    add("--csv", metavar="FILE", help="a table with a row for each caption")
    add("--txt", action="store_true", help="a text file beside each photo")
    add("--draw", metavar="DIR", help="each photo with its words coloured like their boxes")
    add("--html", metavar="FILE", help="a gallery in one file")
    add("--overwrite", action="store_true", help="replace existing files; with --resume, not OUT")
    add = parser.add_argument_group("model").add_argument
    add("--weights", metavar="MODEL", help=f"{_MODELS} (default: starter)")
    _detector(add)
    add("--object-detector", metavar="MODEL", help="for --objects: another OWL-ViT or OWLv2")
    add("--object-classifier", metavar="MODEL", help="for --objects: another SigLIP, or none")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--precision", choices=["auto", "fp32", "bf16", "fp16", "int8"], default="auto")
    add("--calibration", metavar="PHOTOS", help="for int8 (default: the first 16 photos)")
    add("--batch-size", type=int, metavar="N", help="default: 8 on a GPU, 1 on a CPU")
    add("--workers", type=int, metavar="N", help="on a CPU (default: one a core, up to 8)")


def _box(text: str) -> list[float]:
    try:
        x0, y0, x1, y1 = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not four numbers, as in 0,0,64,48") from None
    return [x0, y0, x1, y1]


def _fit(parser: argparse.ArgumentParser) -> None:
    """Fine-tune a model on your photos and captions, or train heads for your own detector."""
    _data(parser, images=True)
    add = parser.add_argument
    add("--output", required=True, metavar="DIR")
    add("--weights", metavar="MODEL", help=f"to start from: {_MODELS} (default: starter)")
    add("--objects", metavar="NAMES", help='your own things: "a, b" or a text file')
    add("--detections", metavar="PATH", help="boxes to use: COCO's or Ultralytics' results")
    add("--resume", action="store_true", help="continue the run in DIR")
    add = parser.add_argument_group("detector; with yours and no --weights, new heads").add_argument
    _detector(add)
    add("--head", action="append", help="NBT (default), CGO or UpDown; may be repeated")
    _overrides(parser)


def _train(parser: argparse.ArgumentParser) -> None:
    """Train or evaluate from a config, as tools/train_net.py does."""
    add = parser.add_argument
    add("--config-file", required=True, metavar="FILE", help="yours, or as in nbt_R101.yaml")
    add("--resume", action="store_true", help="continue the run in OUTPUT_DIR")
    add("--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS")
    add("--num-gpus", type=int, default=1, metavar="N", help="on each machine")
    add("--num-machines", type=int, default=1, metavar="N")
    add("--machine-rank", type=int, default=0, metavar="N")
    add("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT, for several machines")
    _overrides(parser)


def _check(parser: argparse.ArgumentParser) -> None:
    """Report on a data set before training on it."""
    parser.epilog = "Exit status: 0 if it is fit to train on, 1 if not, 2 if it cannot be read."
    add = parser.add_argument
    _data(parser, images=False, captions=False)
    add("--config-file", metavar="FILE", help="check its data sets, in place of the files above")
    add("--json", metavar="OUT", help="the report, with every file that is at fault")
    add("--overwrite", action="store_true", help="replace OUT")
    _overrides(parser)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    """Score any system's captions and detections."""
    add = parser.add_argument
    add("--captions", required=True, metavar="REFS", help=f"the references: {_CAPTION_FORMATS}")
    _keys(add)
    several = "each system's captions; further ones are tested against the first"
    add("--results", required=True, nargs="+", metavar="FILE", help=several)
    add("--instances", metavar="FILE", help="true boxes, for CHAIR, grounding and coverage")
    add("--detections", metavar="FILE", help="COCO results, for box AP")
    _detection_classes(add)
    add("--compare", metavar="FILE", help="other results, for a paired test of CIDEr")
    add("--metrics", nargs="+", metavar="NAME", help="of BLEU METEOR ROUGE-L CIDEr, and SPICE")
    add("--held-out", nargs="*", metavar="CLASS", help="novel objects (default: the papers' 8)")
    add("--synonyms", metavar="FILE", help=_SYNONYMS)
    add("--document-frequencies", metavar="REFS", help="other references, to weigh CIDEr's n-grams")
    add("--subset", action="store_true", help="score the images that have a result")
    add("--json", metavar="OUT", help="write the scores here too")
    add("--html", metavar="FILE", help="a gallery of up to 500 images, the worst first")
    add("--images", metavar="DIR", help="the photos, for --html")
    add("--overwrite", action="store_true", help="replace the files of --json and --html")


def _export(parser: argparse.ArgumentParser) -> None:
    """Make a small file for inference from a checkpoint, or a graph that runs without detcap."""
    add = parser.add_argument
    add("checkpoint", help=_MODELS)
    add("out", nargs="?", help="a folder for onnx, else a file (default: after the checkpoint)")
    add("--format", choices=["safetensors", "onnx", "pt2"], default="safetensors")
    add("--fp32", action="store_true", help="do not round the weights to fp16; graphs never do")
    pairs: dict[str, Any] = {"nargs": 2, "action": "extend", "metavar": ("KEY", "VALUE")}
    add("--set", default=[], help="in its config", **pairs)
    add("--overwrite", action="store_true", help="replace OUT")
    add = parser.add_argument_group("for onnx and pt2").add_argument
    add("--head", help="nbt or cgo (default: the model's first)")
    _detector(add)


def _split(parser: argparse.ArgumentParser) -> None:
    """Build a robust or held-out split by the papers' rules."""
    add = parser.add_argument
    add("kind", choices=["robust", "held-out"])
    add("--captions", required=True, metavar="FILE")
    _keys(add)
    add("--instances", required=True, metavar="FILE")
    add("--synonyms", metavar="FILE", help=_SYNONYMS)
    add("--held-out", nargs="+", metavar="CLASS", help="default: the papers' 8")
    add("--share", type=float, default=1 / 3, help="of the images, for held-out val and test")
    add("--seed", type=int, default=123)
    add("--out", required=True, metavar="FILE", help="for SPLIT in DATASETS.DECLARE")
    add("--overwrite", action="store_true", help="replace OUT")


def _doctor(parser: argparse.ArgumentParser) -> None:
    """Check that the fast paths are right on this machine. Needs no data, weights or network."""
    parser.epilog = "Exit status: 0 if no check failed, 1 if one did."
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def _data(parser: argparse.ArgumentParser, images: bool, captions: bool = True) -> None:
    add: Any = parser.add_argument
    add("--images", required=images, metavar="DIR")
    add("--captions", required=captions, metavar="FILE", help=_CAPTION_FORMATS)
    _keys(add)
    add("--instances", metavar="FILE", help="boxes in COCO's format, of some photos or all")
    add("--classes", metavar="FILE", help="the detector's class names in order, one a line")
    add("--synonyms", metavar="FILE", help=_SYNONYMS)


def _detector(add: Any) -> None:
    add("--detector", metavar="DIR", help="the hub detector's files, for use without a network")
    add("--detector-config", metavar="FILE", help="another detector: its YAML or model zoo name")
    add("--detector-weights", metavar="FILE", help="its weights (default: the model zoo's)")


def _keys(add: Any) -> None:
    add("--caption-key", metavar="KEY", help="the key or column that holds the caption")
    add("--photo-key", metavar="KEY", help="the key or column that names the photo")


def _detection_classes(add: Any) -> None:
    add("--classes", metavar="FILE", help="of --detections: a list, data.yaml, or coco")


def _overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("opts", nargs="*", default=[], metavar="KEY VALUE", help="config overrides")


if __name__ == "__main__":
    sys.exit(main())
