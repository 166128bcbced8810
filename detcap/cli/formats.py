"""The files that `detcap caption` writes: tables, a gallery, and texts and drawings for photos."""

import argparse
import codecs
import contextlib
import csv
import itertools
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.photos import UnreadablePhoto, read_photo
from ..predict.result import Result, read_caption
from ..structures import Caption
from ..utils.disk import DiskDict
from ..utils.files import common_folder, has_content, suffixed, write_json, write_whole
from ..visualization.drawings import preview, save_drawing
from ..visualization.gallery import Gallery, open_gallery
from .journal import Journal
from .outputs import beside, check_outputs, finish_replacement, inputs_of, start_replacement
from .photo_list import PhotoList

logger = logging.getLogger(__name__)

_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{1,18})")
# A spreadsheet runs a cell that starts so, spaces before it or not.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


class Writers:
    """Sends each result to all the files that the command's arguments ask for.

    Creating it checks the outputs. Existing files are replaced only when the run has ended well.

    Attributes:
        total, failed: counts of photos, with those of earlier runs.
        doubtful: likewise, of those with a caption of low confidence.
        unsupported: of those that, by a model without confidence, have a guess or no caption.
    """

    def __init__(self, args: argparse.Namespace, photos: PhotoList) -> None:
        self._args, self._photos = args, photos
        self._jsonl = None if args.jsonl == "-" else args.jsonl
        self._paths = {
            "--txt": _text_paths(photos) if args.txt else {},
            "--draw": _drawing_paths(args.draw, photos) if args.draw else {},
        }
        self._rows = DiskDict[int, Result]()  # for the tables
        # The files whose replacement is written, and whether --resume can take it up.
        self._waiting = DiskDict[str, bool]()
        self._journal: Journal | None = None
        self._gallery: Gallery | None = None
        self.total = self.failed = self.doubtful = self.unsupported = 0
        self._check()

    def _check(self) -> None:
        args, photos = self._args, self._photos.so_far()  # all of them, if they get own files
        if args.resume and not self._jsonl:
            raise ValueError("--resume needs --jsonl with the file to continue")
        records = [("--jsonl", self._jsonl)]
        shared = [("--html", args.html), ("--coco", args.coco), ("--csv", args.csv)]
        inputs = itertools.chain(photos, inputs_of(args, "jsonl", "html", "coco", "csv"))
        outputs = itertools.chain(records, shared, self._own_files(photos))
        check_outputs(outputs, inputs, overwrite=True)
        if not args.resume:
            check_outputs(records, [], args.overwrite, "--resume or --overwrite")
        own = self._own_files(() if args.resume else photos)
        check_outputs(itertools.chain(shared, own), [], args.overwrite)

    @contextlib.contextmanager
    def open(self, journal: Journal | None) -> Iterator[None]:
        """Open the files, and give them what the journal's earlier runs captioned."""
        args, self._journal = self._args, journal
        if journal and args.resume:  # only now is it known which photos get new files
            rest = (photo for photo in self._photos if photo not in journal.done)
            check_outputs(self._own_files(rest), [], args.overwrite)
        with self._replacing(), contextlib.ExitStack() as stack:
            if args.html:
                shown = itertools.chain(self._photos, journal.earlier_files() if journal else ())
                self._gallery = stack.enter_context(open_gallery(self._place(args.html), shown))
            if journal:
                journal.start()
                for record in journal.earlier():
                    self._add_earlier(record)
            try:
                yield
            except BaseException:
                if not self._jsonl:  # or its records keep what was captioned
                    self._write_tables()
                raise
            self._write_tables()

    def add(self, result: Result) -> None:
        """Write a new result."""
        self._collect(result)
        files = [] if result.error is not None else list(self._own_files([result.file or ""]))
        # In this order, --resume can finish after any step: it writes the files that a record
        # lacks, and takes up the replacements that wait.
        missing = [(flag, path) for flag, path in files if not has_content(path)]
        for flag, path in (x for x in files if x not in missing):
            if result.captions:
                _WRITE[flag](self._place(path, bool(self._jsonl)), result)
            else:
                logger.warning("%s has no caption, so %s is left as it was", result.file, path)
        if self._journal:
            self._journal.add(result.to_dict())
        for flag, path in missing:
            _WRITE[flag](path, result)

    def _add_earlier(self, record: dict[str, Any]) -> None:
        """Its text and its drawing are not written again, since users correct them."""
        photo = record["file"]
        if "error" in record:
            return self._collect(Result(photo, error=record["error"]))
        captions = list(map(read_caption, record["captions"]))
        size, keywords = (record["width"], record["height"]), record.get("keywords", [])
        self._collect(result := Result(photo, *size, captions, keywords=keywords))
        for flag, path in self._own_files([photo]):
            if self._args.overwrite and has_content(beside(path, ".new")):
                self._waiting[path] = True
                continue
            Path(beside(path, ".new")).unlink(missing_ok=True)
            if not os.path.exists(path):
                _WRITE[flag](path, result)

    def _collect(self, result: Result) -> None:
        """Count a result, and add it to the tables and the gallery."""
        photo = result.file or ""
        self.total += 1
        if result.error is not None:
            self.failed += 1
            if self._gallery:
                self._gallery.add_failure(photo, result.error)
            return
        if any(caption.confidence is not None for caption in result.captions):
            self.doubtful += not result.supported
        else:
            self.unsupported += not result.supported
        if self._args.coco or self._args.csv:
            brief = [replace(x, groundings=[], words=[]) for x in result.captions]
            self._rows[self.total] = Result(photo, captions=brief, keywords=result.keywords)
        if self._gallery:
            shown = (result.preview, (result.width, result.height)) if result.preview else None
            self._gallery.add(photo, result.captions, shown=shown)

    def _own_files(self, photos: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The flag and the path of each text and drawing of these photos."""
        if kinds := [(flag, paths) for flag, paths in self._paths.items() if paths]:
            yield from ((flag, paths[x]) for x in photos for flag, paths in kinds if x in paths)

    def _write_tables(self) -> None:
        for path, write in (self._args.coco, write_coco), (self._args.csv, write_csv):
            if path and has_content(path) and not any(x.captions for x in self._rows.values()):
                logger.warning("No caption was written, so %s is left as it was", path)
            elif path and self._rows:
                write(self._place(path), self._rows.values())

    def _place(self, path: str, resumable: bool = False) -> str:
        """Where to write an output: at its path if that loses nothing, and else beside it."""
        if not has_content(path):
            return path
        self._waiting[path] = resumable
        return start_replacement(path)

    @contextlib.contextmanager
    def _replacing(self) -> Iterator[None]:
        """Put the waiting replacements in place if the block ends well, and else drop them."""
        args = self._args
        try:
            yield
        except BaseException:
            self._drop(path for path, resumable in self._waiting.items() if not resumable)
            raise
        if self._gallery and not self._gallery.has_captions and args.html in self._waiting:
            del self._waiting[args.html]
            self._drop([args.html])
        for path in self._waiting:
            if not args.overwrite:
                raise FileExistsError(
                    f"{path} appeared during the run, and is left as it was; the new one is "
                    f"{beside(path, '.new')}"
                )
            finish_replacement(path)

    def _drop(self, paths: Iterable[str]) -> None:
        first, count = None, 0
        for path in paths:
            Path(beside(path, ".new")).unlink(missing_ok=True)
            first, count = first or path, count + 1
        if first:
            others = f", like {count - 1} other files" if count > 1 else ""
            logger.warning("%s is left as it was%s", first, others)


def write_coco(path: str, photos: Iterable[Result]) -> None:
    """Each photo's first caption. Its id is the number that is its name, or else its path."""
    rows = [(x.file or "", [caption.text for caption in x.captions[:1]]) for x in photos]
    matches = [_COCO_NAME.fullmatch(os.path.splitext(os.path.basename(x))[0]) for x, _ in rows]
    ids: list[int | str] = [int(match[1]) for match in matches if match]
    if len(set(ids)) < len(rows):
        ids = [file for file, _ in rows]
    results = [
        {"image_id": image_id, "file_name": file, "caption": texts[0]}
        for image_id, (file, texts) in zip(ids, rows, strict=True)
        if texts
    ]
    write_json(path, results)


def write_csv(path: str, photos: Collection[Result]) -> None:
    """A row for each caption, marked as UTF-8 for Excel. No cell is a formula."""
    has_regions = any(caption.region for photo in photos for caption in photo.captions)
    columns = ["file", "caption", "confidence", "keywords", *["region"] * has_regions]
    with write_whole(path) as out:
        writer = csv.writer(codecs.getwriter("utf-8-sig")(out, "backslashreplace"))
        writer.writerow(columns)
        for photo in photos:
            file = photo.file or ""
            name = os.path.join(os.curdir, file) if _FORMULA.match(file) else file
            for x in photo.captions:
                confidence = "" if x.confidence is None else f"{x.confidence:.4f}"
                cells = name, x.text, confidence, ", ".join(photo.keywords), region_text(x)
                writer.writerow(f"'{y}" if _FORMULA.match(y) else y for y in cells[: len(columns)])


def region_text(caption: Caption) -> str:
    """A caption's region as `--box` takes it, or "" if it is of the whole photo."""
    return ",".join(f"{side:.0f}" for side in caption.region or ())


def _text_paths(photos: Iterable[str]) -> Mapping[str, str]:
    """The text file beside each photo that exists. No two photos may share one."""
    owners, existing = DiskDict[str, str](), filter(os.path.isfile, photos)
    paths = DiskDict[str, str]((x, f"{os.path.splitext(x)[0]}.txt") for x in existing)
    for photo, path in paths.items():
        if (owner := owners.setdefault(os.path.realpath(path), photo)) != photo:
            raise ValueError(
                f"--txt would write {path} for both {owner} and {photo}; rename one, or pass "
                "only one of them, as with '*.jpg'"
            )
    return paths


def _drawing_paths(folder: str, photos: PhotoList) -> Mapping[str, str]:
    """Drawings keep their photos' folders and suffixes, so no two get the same name."""
    existing = DiskDict[str, None]((x, None) for x in photos if os.path.isfile(x))
    root, paths = common_folder(existing), DiskDict[str, str]()
    for photo in existing:
        sub, name = os.path.split(os.path.relpath(photo, root))
        paths[photo] = os.path.join(folder, sub, suffixed(name, ".png"))
    return paths


def _write_text(path: str, result: Result) -> None:
    with write_whole(path) as file:
        file.write("".join(f"{caption.text}\n" for caption in result.captions).encode())


def _write_drawing(path: str, result: Result) -> None:
    try:  # a result from an earlier record has no preview
        result.preview = result.preview or preview(read_photo(result.file or ""))
    except UnreadablePhoto as error:
        return logger.warning("No drawing: %s", error)
    save_drawing(result.draw(), path)


_WRITE = {"--txt": _write_text, "--draw": _write_drawing}
