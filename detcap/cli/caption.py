"""`detcap caption`"""

import argparse
import contextlib
import hashlib
import itertools
import logging
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from tqdm import tqdm

from ..config.files import config_files
from ..data.readers import category_names, detections_for
from ..data.readers.large_detections import detections_on_disk
from ..data.readers.ultralytics import name_files
from ..predict.captioner import Captioner
from ..predict.crops import read_boxes
from ..predict.result import Result
from ..runtime.memory import keep_freed_memory
from ..text.names import Names, read_names
from ..utils import hub
from ..utils.files import file_digest, writing
from ..utils.reading import local_path
from ..utils.stored import SHIPPED, weights_file
from .formats import Writers, region_text
from .journal import Journal
from .outputs import printable
from .photo_list import PhotoList
from .workers import count_workers, in_workers

logger = logging.getLogger(__name__)

# The arguments that `Captioner.stream` takes under the same names.
_OPTIONS = (
    *("head", "guide", "like", "require", "each_object", "beam", "neutral", "threshold"),
    *("n_best", "samples", "seed", "temperature", "top_p", "details", "box"),
)
_OFFERED = 256  # the first photos, among which int8 finds some to calibrate on
# Run notes know a shipped model by the hash of the file in which its weights were first released,
# so that its metadata may change. New weights need a new entry.
SHIPPED_DIGESTS = {"starter": "0b14c11cd22cad61", "layout": "f81e58a9034ea9a1"}


def run(args: argparse.Namespace) -> int:
    """Caption the photos, and return the exit status."""
    read_boxes(args.box)  # a mistake in them need not wait for the model
    photos = PhotoList(args.paths, args.files_from, args.draw)
    writers = Writers(args, photos)
    objects = None if args.objects is None else read_names(args.objects)
    captioner = Captioner.from_pretrained(
        args.weights,
        args.device,
        detector=args.detector,
        detector_config=args.detector_config,
        detector_weights=args.detector_weights,
        object_detector=args.object_detector,
        object_classifier=args.object_classifier,
        precision=args.precision,
        calibration=args.calibration,
    )
    if not photos.is_open or args.precision == "int8":  # done ones too, so --resume gets the same
        first = list(itertools.islice(photos.stream(), _OFFERED))
        captioner.model.execution.calibration.offer(first)
    keep_freed_memory()
    # A bad option, bad boxes or a failed download ends the run before any file is touched.
    options = {name: getattr(args, name) for name in (*_OPTIONS, "batch_size")}
    captioner.stream([], objects=objects, **options)
    boxes = _given_boxes(args, photos, captioner)
    total = None if photos.is_open else len(photos)
    workers = count_workers(args.workers, total, captioner.model.device)
    if boxes is None:
        captioner.model.prepare()

    def caption(jobs: list[tuple[str, Any]]) -> Iterator[Result]:
        chosen, given = [x for x, _ in jobs], None if boxes is None else [x for _, x in jobs]
        return captioner.stream(chosen, detections=given, objects=objects, **options)

    with contextlib.ExitStack() as stack:
        journal, done = None, cast(Collection[str], ())
        if args.jsonl:
            noted = _options_that_change_captions(args, captioner.weights, objects)
            journal = Journal(args.jsonl, photos, noted, args.resume, args.overwrite)
            done = stack.enter_context(journal).done
        stack.enter_context(writers.open(journal))
        rest = ((x, None if boxes is None else boxes[x]) for x in photos.stream() if x not in done)
        results = in_workers(caption, rest, workers, args.batch_size or 1, photos.is_ready)
        stack.callback(results.close)
        for result in tqdm(
            results, total=total, initial=len(done), unit="photo", leave=False, disable=None
        ):
            writers.add(result)
            _show(result, quiet=journal is not None)
    if writers.doubtful:
        message = "%d of %d photos have a caption with a confidence under 0.5; check those first"
        logger.warning(message, writers.doubtful, writers.total)
    if writers.unsupported:
        advice = "other names in --objects" if objects else "--objects lvis, or names of your own"
        message = "%d of %d photos lack a caption that a detection supports; try %s"
        logger.warning(message, writers.unsupported, writers.total, advice)
    if writers.failed:
        logger.warning("%d of %d photos failed", writers.failed, writers.total)
    return int(writers.failed > 0)


def _given_boxes(
    args: argparse.Namespace, photos: PhotoList, captioner: Captioner
) -> Mapping[str, list[dict[str, Any]]] | None:
    """Each photo's boxes from --detections, if that is given."""
    if not args.detections:
        if args.classes:
            raise ValueError("--classes names the classes of --detections; for more, use --objects")
        return None
    language = captioner.model.language
    names = category_names(language.class_names, language.category_ids)
    if args.files_from:
        boxes = detections_on_disk(args.detections, photos, names, args.classes)
    else:
        found = detections_for(args.detections, list(photos), names, args.classes)
        boxes = dict(zip(photos, found, strict=True))
    usual = captioner.model.region_pooler.test_score_thresh
    threshold = usual if args.threshold is None else args.threshold
    scores = (box.get("score") for photo in boxes.values() for box in photo)
    is_low = Counter(isinstance(score, int | float) and score < threshold for score in scores)
    if is_low[True]:
        message = "%s: %d of %d boxes score under %g (--threshold), so they will not become words"
        logger.warning(message, args.detections, is_low[True], is_low.total(), threshold)
    return boxes


def _options_that_change_captions(
    args: argparse.Namespace, weights: str, objects: Names | None
) -> dict[str, Any]:
    """The run note's "options", by flag. Files count by their content, so they may move."""
    values = {name: getattr(args, name) for name in _OPTIONS}
    values["head"] = args.head and args.head.lower()
    for name in "threshold", "seed":  # 0 counts
        values[name] = None if values[name] is None else str(values[name])
    if objects:
        digest = hashlib.sha256(repr(objects).encode()).hexdigest()
        values["objects"] = f"a list with SHA-256 {digest[:16]}"
        values |= {name: getattr(args, name) for name in ("object_detector", "object_classifier")}
    files = {"weights": weights, "detections": args.detections}
    files["detector_weights"] = args.detector_weights and weights_file(args.detector_weights)
    for name in "detector_config", "classes":  # each a file or a name
        value = getattr(args, name)
        (files if value and os.path.isfile(value) else values)[name] = value
    values |= {name: _hashed(path) for name, path in files.items() if path}
    options = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}
    bases = config_files(args.detector_config)[1:] if args.detector_config else []
    lists = name_files(args.detections) if args.detections and not args.classes else []
    detr = args.detector and file_digest(weights_file(args.detector))
    return options | {
        "the _BASE_ of --detector-config": ", ".join(map(_hashed, bases)),
        "the class list beside --detections": ", ".join(map(_hashed, lists)),
        "the SHA-256 of --detector": None if detr == hub.USUAL_DETR[1] else detr,
    }


def _hashed(path: str) -> str:
    """How a run note describes a file, or the names and contents of a folder's files."""
    shipped = {str(SHIPPED[name]): digest for name, digest in SHIPPED_DIGESTS.items()}
    if os.path.isdir(path):
        hashed = hashlib.sha256()
        for file in sorted(filter(Path.is_file, Path(path).rglob("*"))):
            hashed.update(os.fsencode(file.relative_to(path)) + file.read_bytes())
        digest = hashed.hexdigest()
    else:
        digest = shipped.get(path) or file_digest(local_path(path)) or ""
    return f"a file with SHA-256 {digest[:16]}"


def _show(result: Result, quiet: bool) -> None:
    name = printable(result.file or "")
    if result.error is not None:
        tqdm.write(f"detcap: {printable(result.error)}", sys.stderr)
    for caption in result.captions:
        if not quiet:
            with writing("standard output"):
                region = f" [{region_text(caption)}]" if caption.region else ""
                tqdm.write(f"{name}{region}: {printable(caption.text)}", sys.stdout)
                sys.stdout.flush()
        if caption.unmet:
            tqdm.write(f"detcap: {name}: the caption lacks {caption.unmet}", sys.stderr)
