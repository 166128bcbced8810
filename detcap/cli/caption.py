"""`detcap caption`"""

import argparse
import contextlib
import hashlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..data.folders import find_photos
from ..data.photos import UnreadablePhoto, read_photo
from ..data.readers.results import category_names, detections_for
from ..engine.setup import keep_freed_memory
from ..predict.captioner import Captioner
from ..predict.draw import preview
from ..predict.pretrained import load_detector
from ..predict.result import Result, read_caption
from ..text.names import Names, read_names
from ..utils.files import refuse_existing, suffixed, writing
from ..utils.outputs import (
    DRAWING,
    GALLERY,
    RECORDS,
    SIGNED_DRAWING,
    Output,
    check_outputs,
)
from ..utils.reading import local_path
from ..utils.stored import weights_file
from ..visualization.drawings import save_drawing
from ..visualization.gallery import open_gallery
from . import formats
from .journal import Journal
from .workers import count_workers, in_workers

logger = logging.getLogger(__name__)

_OPTIONS: tuple[str, ...] = (
    "head",
    "guide",
    "like",
    "require",
    "each_object",
    "beam",
    "neutral",
    "threshold",
)
_OPTIONS += "n_best", "samples", "seed", "temperature", "top_p", "details"


def run(args: argparse.Namespace) -> int:
    """Caption the photos, and return the exit status."""
    photos = _without_drawings(find_photos(args.paths, leave_out=args.draw), args.paths)
    if not photos:
        raise ValueError(f"there are no photos in {', '.join(args.paths)}")
    drawings = _drawing_paths(args.draw, photos) if args.draw else {}
    _check_outputs(args, photos, drawings)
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
    keep_freed_memory()
    options = {name: getattr(args, name) for name in (*_OPTIONS, "batch_size")}
    options["objects"] = objects
    captioner.stream([], **options)  # a bad option fails before any file is touched
    workers = count_workers(args.workers, len(photos), captioner.model.device)
    boxes = None
    if args.detections:
        language = captioner.model.language
        names = category_names(language.class_names, language.category_ids)
        boxes = detections_for(args.detections, photos, names)
        usual = captioner.model.region_pooler.test_score_thresh
        _count_unsure(args.detections, boxes, usual if args.threshold is None else args.threshold)
    else:
        load_detector(captioner.model)  # so that a failed download touches no file either

    def caption(indices: Sequence[int]) -> Iterator[Result]:
        given = boxes and (boxes[i] for i in indices)
        return captioner.stream([photos[i] for i in indices], detections=given, **options)

    rows: list[tuple[str, list[str]]] = []
    tabled = bool(args.coco or args.csv)
    with contextlib.ExitStack() as stack:
        # Also after an interruption, so that what was captioned is kept.
        for path, write in (args.coco, formats.write_coco), (args.csv, formats.write_csv):
            if path:
                stack.callback(_write_rows, write, path, rows)
        add_figure = stack.enter_context(open_gallery(args.html)) if args.html else None
        journal, kept, failed, guessed = None, 0, 0, 0
        if args.jsonl:
            shaping = _shaping(args, captioner.weights, objects)
            journal = stack.enter_context(Journal(args.jsonl, photos, shaping, args.resume))
            for record in journal.earlier():
                kept += 1
                failed += "error" in record
                guessed += record.get("supported") is False
                if tabled and "error" not in record:
                    rows.append((record["file"], [x["text"] for x in record["captions"]]))
                if add_figure:
                    add_figure(_restored(record).to_html())
        rest = [i for i, photo in enumerate(photos) if not (journal and journal.has(photo))]

        results = in_workers(caption, rest, workers, args.batch_size or 1)
        stack.callback(results.close)
        total = kept + len(rest)
        for result in tqdm(
            results, total=total, initial=kept, unit="photo", leave=False, disable=None
        ):
            if result.error is not None:
                failed += 1
                tqdm.write(f"detcap: {_printable(result.error)}", sys.stderr)
            else:
                if result.file in drawings:  # before its record, so that a resumed run misses none
                    save_drawing(result.draw(), drawings[result.file])
                file, texts = result.file or "", [caption.text for caption in result.captions]
                if args.txt:
                    formats.write_text(file, texts)
                if tabled:
                    rows.append((file, texts))
                guessed += not result.supported
                _show(result, quiet=journal is not None)
            if add_figure:
                add_figure(result.to_html())
            if journal:
                journal.add(result.to_dict())
    if guessed:
        advice = "other names in --objects" if objects else "--objects lvis, or names of your own"
        message = "%d of %d photos lack a caption that a detection supports; try %s"
        logger.warning(message, guessed, total, advice)
    if failed:
        logger.warning("%d of %d photos failed", failed, total)
    return int(failed > 0)


def _write_rows(write: Callable[[str, formats.Rows], None], path: str, rows: formats.Rows) -> None:
    if rows:  # a run that got nowhere leaves an earlier file alone
        write(path, rows)


def _without_drawings(photos: Sequence[str], named: Sequence[str]) -> list[str]:
    """Earlier drawings that lie among the photos are left out, unless they were named."""

    def is_drawing(path: str) -> bool:
        with contextlib.suppress(OSError):
            return path.endswith(".png") and os.path.isfile(path) and SIGNED_DRAWING.matches(path)
        return False

    if drawn := set(filter(is_drawing, set(photos) - set(named))):
        logger.warning("Passed over %d of detcap's own drawings", len(drawn))
    return [photo for photo in photos if photo not in drawn]


def _check_outputs(
    args: argparse.Namespace, photos: Sequence[str], drawings: dict[str, str]
) -> None:
    to_file = args.jsonl not in (None, "-")
    if args.resume and not to_file:
        raise ValueError("--resume needs --jsonl with the file to continue")
    outputs = [Output("--html", args.html, GALLERY)] if args.html else []
    outputs += [Output("--jsonl", args.jsonl, RECORDS)] if to_file else []
    outputs += [Output("--draw", path, DRAWING) for path in drawings.values()]
    outputs += [Output("--coco", args.coco, formats.COCO)] if args.coco else []
    outputs += [Output("--csv", args.csv, formats.CSV)] if args.csv else []
    texts = [formats.text_path(x) for x in photos if args.txt and os.path.isfile(x)]
    outputs += [Output("--txt", path, formats.TEXT) for path in texts]
    models = args.weights, args.detector_config, args.detector_weights
    check_outputs(outputs, [*photos, *models, args.detections, args.objects])
    if to_file:
        refuse_existing(args.jsonl, args.overwrite or args.resume, "--resume or --overwrite")
    for path in texts:  # nothing tells ours from captions that someone typed
        refuse_existing(path, args.overwrite or (args.resume and os.path.isfile(args.jsonl)))


def _shaping(args: argparse.Namespace, weights: str, objects: Names | None) -> dict[str, Any]:
    """The options that shape the captions, by flag. Files count by content, so they may move."""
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
    if args.detector_config and os.path.isfile(args.detector_config):
        files["detector_config"] = args.detector_config
    else:
        values["detector_config"] = args.detector_config
    values |= {name: _digest(path) for name, path in files.items() if path}
    return {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}


def _digest(path: str) -> str:
    digest, root = hashlib.sha256(), Path(local_path(path))
    for each in sorted(filter(Path.is_file, root.rglob("*"))) if root.is_dir() else [root]:
        digest.update(os.fsencode(each.relative_to(root)) if root.is_dir() else b"")
        with open(each, "rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return f"a file with SHA-256 {digest.hexdigest()[:16]}"


def _count_unsure(path: str, boxes: list[list[dict[str, Any]]], threshold: float) -> None:
    scores = [box.get("score") for photo in boxes for box in photo]
    if count := sum(isinstance(score, int | float) and score < threshold for score in scores):
        message = "%s: %d of %d boxes score under %g (--threshold), so they will not become words"
        logger.warning(message, path, count, len(scores), threshold)


def _show(result: Result, quiet: bool) -> None:
    name = _printable(result.file or "")
    for caption in result.captions:
        if not quiet:
            with writing("standard output"):
                tqdm.write(f"{name}: {_printable(caption.text)}", sys.stdout)
                sys.stdout.flush()
        if caption.unmet:
            tqdm.write(f"detcap: {name}: the caption lacks {caption.unmet}", sys.stderr)


def _printable(text: str) -> str:
    """A file's name could hold a line break or a terminal's escape code."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _drawing_paths(folder: str, photos: Sequence[str]) -> dict[str, str]:
    """Drawings keep their photos' folders and suffixes, so no two get the same name."""
    present = {photo: os.path.abspath(photo) for photo in photos if os.path.exists(photo)}
    root = os.path.commonpath([os.path.dirname(path) for path in present.values()] or [os.sep])
    parts = {photo: os.path.split(os.path.relpath(path, root)) for photo, path in present.items()}
    return {
        x: os.path.join(folder, sub, suffixed(name, ".png")) for x, (sub, name) in parts.items()
    }


def _restored(record: dict[str, Any]) -> Result:
    """Enough of an earlier result for the gallery."""
    if "error" in record:
        return Result(record["file"], error=record["error"])
    try:
        jpeg = preview(read_photo(record["file"]))
    except UnreadablePhoto as error:
        return Result(record["file"], error=str(error))
    captions = list(map(read_caption, record["captions"]))
    return Result(record["file"], record["width"], record["height"], captions, preview=jpeg)
