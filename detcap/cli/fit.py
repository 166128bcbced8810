"""`detcap fit`"""

import argparse
import logging
import os
import shlex
import tempfile
from collections import Counter

import torch

from ..data.catalog import records_of
from ..data.readers import Keys
from ..engine.experiment import run_experiment
from ..engine.folder import check_folder, has_checkpoint, hold_folder
from ..engine.setup import log_file, logging_to, ready, start_process
from ..engine.trainer import with_last_checkpoint
from ..finetune.classes import other_classes, with_true_boxes, write_for_classes
from ..finetune.own_detector import own_data_config
from ..finetune.photos import RecordInputs, read_parts, with_objects
from ..finetune.rounds import BEST
from ..finetune.trainer import FineTuner, tuning_config
from ..modeling.stored_heads import StoredHeads
from ..predict.pretrained import load_pretrained
from ..text.language import Language
from ..text.names import read_names
from ..utils.files import strings_in
from ..utils.stored import read_stored, weights_file


class _OursOnce(logging.Filter):
    """Lets each of detcap's messages through once, since every evaluation repeats its warnings."""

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
    flags = ["--weights", best, *(["--objects", args.objects] if args.objects else [])]
    with logging_to(handler), tempfile.TemporaryDirectory() as scratch:
        if args.detector_config and not args.weights:
            _train_heads(args, resume, best)
        else:
            trainer, has_other_classes = _fine_tune(args, resume, scratch)
            start = (args.weights or "the starter model") + " with your classes" * has_other_classes
            _report(trainer, start)
            if has_other_classes and not args.detector_config:  # its own detector cannot find them
                flags += ["--detections", "BOXES"]
    print(f"Done. Try it: detcap caption {shlex.join(flags)} PHOTO")


def _train_heads(args: argparse.Namespace, resume: bool, best: str) -> None:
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
        keys=Keys(args.caption_key, args.photo_key),
        overrides=args.opts,
    )
    inputs = RecordInputs(*map(records_of, [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]))
    if resume:
        inputs.check(with_last_checkpoint(cfg).MODEL.WEIGHTS)
    run_experiment(ready(cfg), resume=resume, quiet=True, hooks=[inputs])
    if os.path.isfile(best):
        kept = read_stored(best)
        print(f"Held-back photos: CIDEr {kept['score']:.1f}, after {kept['iteration'] + 1} steps.")


def _new_classes(args: argparse.Namespace, heads: StoredHeads) -> list[str]:
    """The classes that replace the heads' own, if any. Options that do not apply are refused."""
    files = "images", "captions", "instances", "classes", "detector_config", "detector_weights"
    keys = Keys(args.caption_key, args.photo_key)
    classes = other_classes(heads, keys=keys, **{name: getattr(args, name) for name in files})
    if args.head or (args.synonyms and not classes):
        raise ValueError(
            f"{'--head' if args.head else '--synonyms'} is for new heads, with --detector-config "
            "and without --weights; this model keeps its heads, and the names of its classes"
        )
    has_boxes = args.detections or args.detector_config
    if classes and not (has_boxes or args.instances):
        raise ValueError(
            "nothing gives boxes of your classes; pass --detector-config, --detections or "
            "--instances"
        )
    if args.classes and not (classes or has_boxes):
        raise ValueError(
            "--classes names the class numbers of --detections, or the classes that replace those "
            "of starter or layout; this model keeps its own"
        )
    return classes


def _fine_tune(args: argparse.Namespace, resume: bool, scratch: str) -> tuple[FineTuner, bool]:
    """The finished trainer, and whether the heads got other classes. `scratch` is a folder."""
    weights, overrides = args.weights or "starter", args.opts
    heads = StoredHeads.read(weights)
    known = len(Language.from_state_dict(heads.state).vocabulary)
    if classes := _new_classes(args, heads):
        weights = os.path.join(scratch, "start.safetensors")
        overrides = write_for_classes(heads, classes, args.synonyms or "", overrides, weights)
    names = None if args.objects is None else read_names(args.objects)
    asked = dict(zip(args.opts[::2], args.opts[1::2], strict=False))
    device = asked.get("MODEL.DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
    detector = args.detector, args.detector_config, args.detector_weights
    precision = asked.get("MODEL.CAPTION.PRECISION", "auto")
    if precision == "int8":
        raise ValueError("int8 cannot train; fit without it, and caption with --precision int8")
    start, cfg = load_pretrained(weights, device, precision, *detector, to_train=True)
    cfg = tuning_config(cfg, os.path.abspath(args.output), overrides)
    train, val = read_parts(
        start.language,
        images=args.images,
        captions=args.captions,
        instances=args.instances,
        detections=args.detections,
        classes=args.classes,
        keys=Keys(args.caption_key, args.photo_key),
    )
    if classes and not (args.detections or args.detector_config):
        train, val = (with_true_boxes(part, classes) for part in (train, val))
    inputs = RecordInputs(train, val)
    if resume:
        inputs.check(with_last_checkpoint(cfg).MODEL.WEIGHTS)
    with hold_folder(cfg, fresh=not resume), logging_to(log_file(cfg.OUTPUT_DIR)):
        start_process(cfg, quiet=True)
        if names:
            train, val = with_objects(cfg, start, names, train, val)
        trainer = FineTuner(cfg, start, train, val, known, resume)
        trainer.register_hooks([inputs])
        trainer.resume_or_load(resume)
        trainer.train()
    return trainer, bool(classes)


def _report(trainer: FineTuner, start: str) -> None:
    rounds, style, words = trainer.rounds, trainer.style, trainer.new_words
    print(f"Trained on {len(trainer.photos)} photos, and held back {len(trainer.val_photos)}.")
    (cider, followed), after = rounds.before.means(), rounds.best.means()
    if not rounds.best_at:
        print(
            f"Held-back photos: CIDEr {cider:.1f} before, {rounds.last.means()[0]:.1f} after.\n"
            f"Nothing was gained, so {BEST}.pth is {start}, with only your captions' "
            "spelling. More photos may help."
        )
        return
    if words:
        print(f"New words ({len(words)}): {', '.join(words[:8])}{', ...' * (len(words) > 8)}")
    print(f"Held-back photos: CIDEr {cider:.1f} before, {after[0]:.1f} after.")
    if style:
        print(f"Captions in your style ({style}): {followed:.0f}% before, {after[1]:.0f}% after.")
    if not rounds.best.beats(rounds.before, errors=2):
        print("The gain is so small that it may be chance. More photos may help.")
