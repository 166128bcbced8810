"""`detcap fit`"""

import argparse
import logging
import os
import shlex
from collections import Counter

import torch

from ..engine.experiment import run_experiment
from ..engine.folder import check_folder, has_checkpoint, hold_folder
from ..engine.setup import log_file, logging_to, ready, start_process
from ..finetune.own_detector import own_data_config
from ..finetune.photos import read_parts
from ..finetune.run import BEST, Outcome, fine_tune
from ..finetune.start import tuning_config
from ..finetune.things import with_objects
from ..predict.pretrained import load_pretrained
from ..text.language import STATE_KEY
from ..text.names import read_names
from ..utils.files import strings_in
from ..utils.stored import read_stored, weights_file

logger = logging.getLogger(__name__)


class _OursOnce(logging.Filter):
    """Each evaluation would repeat its warnings."""

    def __init__(self) -> None:
        super().__init__("detcap")
        self._counts: Counter[str] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        self._counts[record.getMessage()] += 1
        return bool(super().filter(record)) and self._counts[record.getMessage()] == 1


def run(args: argparse.Namespace) -> None:
    """Fine-tune a trained model, or train new heads on the user's detector."""
    inputs = [weights_file(x) for x in (args.weights, args.detector_weights) if x]
    resume = args.resume and has_checkpoint(args.output)
    check_folder(
        args.output, [*inputs, *strings_in(vars(args))], fresh=not resume, option="--output"
    )
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("detcap: %(message)s"))
    if not args.verbose:
        handler.setLevel(logging.WARNING)
        handler.addFilter(_OursOnce())
    best = os.path.join(args.output, f"{BEST}.pth")
    with logging_to(handler):
        if args.detector_config and not args.weights:
            _train_heads(args, best)
        else:
            _report(_fine_tune(args, resume), args.weights or "the starter model")
    flags = ["--weights", best, *(["--objects", args.objects] if args.objects else [])]
    print(f"Done. Try it: detcap caption {shlex.join(flags)} PHOTO")


def _train_heads(args: argparse.Namespace, best: str) -> None:
    if args.detector:
        raise ValueError("--detector and --detector-config each name a detector; pass one")
    if args.objects:
        raise ValueError("--objects is for fine-tuning; add --weights, or leave it out")
    cfg = own_data_config(
        args.detector_config,
        args.detector_weights,
        images=args.images,
        captions=args.captions,
        instances=args.instances,
        classes=args.classes,
        synonyms=args.synonyms,
        heads=args.head,
        output=args.output,
        detections=args.detections,
        overrides=args.opts,
    )
    if STATE_KEY in read_stored(cfg.MODEL.WEIGHTS).get("model", {}):
        logger.warning(
            "%s has caption heads, which this recipe would wear down. To keep what they know, "
            "pass it as --weights, without --detector-config.",
            args.detector_weights,
        )
    run_experiment(ready(cfg), resume=args.resume, quiet=True)
    if os.path.isfile(best):
        kept = read_stored(best)
        print(f"Held-back photos: CIDEr {kept['score']:.1f}, after {kept['iteration'] + 1} steps.")


def _fine_tune(args: argparse.Namespace, resume: bool) -> Outcome:
    for name in "head", "classes", "synonyms":
        if getattr(args, name):
            raise ValueError(
                f"--{name} is for new heads, with --detector-config and without --weights; a "
                "trained model keeps its heads and classes"
            )
    names = None if args.objects is None else read_names(args.objects)
    asked = dict(zip(args.opts[::2], args.opts[1::2], strict=False))
    device = asked.get("MODEL.DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
    detector = args.detector, args.detector_config, args.detector_weights
    precision = asked.get("MODEL.CAPTION.PRECISION", "auto")
    if precision == "int8":
        raise ValueError("int8 cannot train; fit without it, and caption with --precision int8")
    start, cfg = load_pretrained(args.weights or "starter", device, precision, *detector)
    cfg = tuning_config(cfg, os.path.abspath(args.output), args.opts)
    files = args.images, args.captions, args.instances, args.detections
    train, held_back = read_parts(start.language, *files)
    with hold_folder(cfg, fresh=not resume), logging_to(log_file(cfg.OUTPUT_DIR)):
        start_process(cfg, quiet=True)
        if names:
            train, held_back = with_objects(cfg, start, names, train, held_back)
        return fine_tune(cfg, start, train, held_back, resume)


def _report(outcome: Outcome, start: str) -> None:
    style, words = outcome.style, outcome.new_words
    print(f"Trained on {outcome.trained} photos, and held back {len(outcome.before.cider)}.")
    (cider, followed), after = outcome.before.means(), outcome.after.means()
    if not outcome.steps:
        print(
            f"Held-back photos: CIDEr {cider:.1f} before, {outcome.last.means()[0]:.1f} after.\n"
            f"Nothing was gained, so {BEST}.pth is {start}, unchanged. More photos may help."
        )
        return
    if words:
        print(f"New words ({len(words)}): {', '.join(words[:8])}{', ...' * (len(words) > 8)}")
    print(f"Held-back photos: CIDEr {cider:.1f} before, {after[0]:.1f} after.")
    if style:
        print(f"Captions in your style ({style}): {followed:.0f}% before, {after[1]:.0f}% after.")
    if not outcome.after.beats(outcome.before, errors=2):
        print("The gain is so small that it may be chance. More photos may help.")
