"""`detcap caption`"""

import argparse
import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from tqdm import tqdm

from ..data.folders import find_photos
from ..data.photos import UnreadablePhoto, read_photo
from ..data.readers.results import detections_for
from ..engine.setup import keep_freed_memory
from ..predict.captioner import Captioner
from ..predict.draw import preview
from ..predict.result import Result, read_caption
from ..utils.files import refuse_existing, refuse_input, write_whole
from ..visualization.gallery import open_gallery
from .journal import Journal

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 10
_OPTIONS = "head", "guide", "like", "require", "each_object", "beam", "neutral", "batch_size"


def run(args: argparse.Namespace) -> int:
    photos = find_photos(args.paths, leave_out=args.draw)
    if not photos:
        raise ValueError(f"there are no photos in {', '.join(args.paths)}")
    _check_outputs(args, photos)
    captioner = Captioner.from_pretrained(
        args.weights, args.device, detector=args.detector, precision=args.precision
    )
    keep_freed_memory()
    options = {name: getattr(args, name) for name in _OPTIONS}
    captioner.stream([], **options)  # a bad option fails before any file is touched
    boxes = None
    if args.detections:
        boxes = detections_for(args.detections, photos, _category_names(captioner))
        _count_unsure(args.detections, boxes, captioner.model.region_pooler.test_score_thresh)

    with contextlib.ExitStack() as stack:
        add_figure = stack.enter_context(open_gallery(args.html)) if args.html else None
        journal = stack.enter_context(Journal(args.jsonl, args.resume)) if args.jsonl else None
        done, failed = set(), 0
        for record in journal.earlier() if journal else ():
            done.add(os.path.abspath(record["file"]))
            failed += "error" in record
            if add_figure:
                add_figure(_restored(record).to_html())
        rest = [i for i, photo in enumerate(photos) if os.path.abspath(photo) not in done]
        draw = _drawer(args.draw, photos) if args.draw else None

        results = captioner.stream(
            (photos[i] for i in rest), detections=boxes and (boxes[i] for i in rest), **options
        )
        for result in _progress(results, len(photos), len(photos) - len(rest)):
            if result.error is not None:
                failed += 1
                tqdm.write(f"detcap: {_printable(result.error)}", sys.stderr)
            else:
                if draw:  # before its record, so that a resumed run misses no drawing
                    draw(result)
                _show(result, quiet=journal is not None)
            if add_figure:
                add_figure(result.to_html())
            if journal:
                journal.add(result.to_dict())
    if failed:
        logger.warning("%d of %d photos failed", failed, len(done) + len(rest))
    return int(failed > 0)


def _check_outputs(args: argparse.Namespace, photos: Sequence[str]) -> None:
    inputs = [*photos, args.weights, args.detections]
    refuse_input(args.html, [*inputs, args.jsonl])
    if args.jsonl not in (None, "-"):
        refuse_input(args.jsonl, inputs)
        refuse_existing(args.jsonl, args.overwrite or args.resume, "--resume or --overwrite")
    elif args.resume:
        raise ValueError("--resume needs --jsonl with the file to continue")


def _category_names(captioner: Captioner) -> dict[int, str]:
    """A model does not store its data set's category ids, but COCO's are well known."""
    coco = {x["id"]: x["name"] for x in COCO_CATEGORIES if x["isthing"]}
    return coco if list(coco.values()) == captioner.model.language.class_names else {}


def _count_unsure(path: str, boxes: list[list[dict[str, Any]]], threshold: float) -> None:
    scores = [box.get("score") for photo in boxes for box in photo]
    if count := sum(isinstance(score, int | float) and score < threshold for score in scores):
        message = "%s: %d of %d boxes score under this model's %g, so they will not become words"
        logger.warning(message, path, count, len(scores), threshold)


def _progress(results: Iterator[Result], total: int, done: int) -> Iterator[Result]:
    """A bar on a terminal, and in a log file a line now and then."""
    if sys.stderr.isatty():
        yield from tqdm(results, total=total, initial=done, unit="photo", leave=False)
        return
    reported = time.monotonic()
    for count, result in enumerate(results, done + 1):
        yield result
        if time.monotonic() - reported > _REPORT_SECONDS or 1 < count == total:
            print(f"detcap: {count} of {total} photos", file=sys.stderr)
            reported = time.monotonic()


def _show(result: Result, quiet: bool) -> None:
    name = _printable(result.file or "")
    for caption in result.captions:
        if not quiet:
            tqdm.write(f"{name}: {_printable(caption.text)}", sys.stdout)
        if caption.unmet:
            tqdm.write(f"detcap: {name}: the caption lacks {caption.unmet}", sys.stderr)


def _printable(text: str) -> str:
    """A file's name could hold a line break or a terminal's escape code."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _drawer(folder: str, photos: Sequence[str]) -> Callable[[Result], None]:
    """Drawings keep their photos' folders and suffixes, so no two get the same name."""
    os.makedirs(folder, exist_ok=True)
    present = [photo for photo in photos if os.path.exists(photo)] or photos
    root = os.path.commonpath([os.path.dirname(os.path.abspath(photo)) for photo in present])

    def draw(result: Result) -> None:
        path = os.path.join(folder, f"{os.path.relpath(result.file or '', root)}.png")
        with write_whole(path) as file:
            result.draw().save(file, "PNG", compress_level=3)

    return draw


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
