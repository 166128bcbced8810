"""The files that `detcap caption` writes: tables, a gallery, and texts and drawings for photos."""

import argparse
import contextlib
import csv
import io
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..data.photos import UnreadablePhoto, read_photo
from ..predict.result import Result, read_caption
from ..utils.files import has_content, short_names, suffixed, write_json, write_whole
from ..visualization.drawings import preview, save_drawing
from ..visualization.gallery import Gallery, open_gallery
from .journal import Journal
from .outputs import beside, check_outputs, finish_replacement, inputs_of, start_replacement

logger = logging.getLogger(__name__)

Rows = Sequence[tuple[str, Sequence[str]]]
"""Each photo's path and captions."""

_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{1,18})")
# A spreadsheet runs a cell that starts so, spaces before it or not.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


class Writers:
    """Sends each result to all the files that the command's arguments ask for.

    Creating it checks the outputs. Existing files are replaced only when the run has ended well.

    Attributes:
        total, failed, unsupported: counts of photos, with those of earlier runs.
    """

    def __init__(self, args: argparse.Namespace, photos: Sequence[str]) -> None:
        self._args, self._photos = args, photos
        self._jsonl = None if args.jsonl == "-" else args.jsonl
        self._paths = {
            "--txt": _text_paths(photos) if args.txt else {},
            "--draw": _drawing_paths(args.draw, photos) if args.draw else {},
        }
        self._rows: list[tuple[str, list[str]]] = []
        self._waiting: list[str] = []  # the files whose replacement is written
        self._journal: Journal | None = None
        self._gallery: Gallery | None = None
        self.total = self.failed = self.unsupported = 0
        self._check()

    def _check(self) -> None:
        args, own = self._args, self._own_files(*self._photos)
        if args.resume and not self._jsonl:
            raise ValueError("--resume needs --jsonl with the file to continue")
        records = [("--jsonl", self._jsonl)]
        shared = [("--html", args.html), ("--coco", args.coco), ("--csv", args.csv)]
        inputs = [*self._photos, *inputs_of(args, "jsonl", "html", "coco", "csv")]
        check_outputs([*records, *shared, *own], inputs, overwrite=True)
        if not args.resume:
            check_outputs(records, [], args.overwrite, "--resume or --overwrite")
        check_outputs(shared if args.resume else [*shared, *own], [], args.overwrite)

    @contextlib.contextmanager
    def open(self, journal: Journal | None) -> Iterator[None]:
        """Open the files, and give them what the journal's earlier runs captioned."""
        args, self._journal = self._args, journal
        if journal and args.resume:  # only now is it known which photos get new files
            rest = [photo for photo in self._photos if photo not in journal.done]
            check_outputs(self._own_files(*rest), [], args.overwrite)
        with self._replacing(), contextlib.ExitStack() as stack:
            if args.html:
                shown = [*self._photos, *(journal.earlier_files() if journal else ())]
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
        files = [] if result.error is not None else self._own_files(result.file or "")
        # In this order, --resume can finish after any step: it writes the files that a record
        # lacks, and takes up the replacements that wait.
        missing = [(flag, path) for flag, path in files if not has_content(path)]
        for flag, path in (x for x in files if x not in missing):
            if result.captions:
                _WRITE[flag](self._place(path), result)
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
        self._collect(result := Result(photo, record["width"], record["height"], captions))
        for flag, path in self._own_files(photo):
            if self._args.overwrite and has_content(beside(path, ".new")):
                self._waiting.append(path)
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
        self.unsupported += not result.supported
        if self._args.coco or self._args.csv:
            self._rows.append((photo, [caption.text for caption in result.captions]))
        if self._gallery:
            shown = (result.preview, (result.width, result.height)) if result.preview else None
            self._gallery.add(photo, result.captions, shown=shown)

    def _own_files(self, *photos: str) -> list[tuple[str, str]]:
        """The flag and the path of each text and drawing of these photos."""
        kinds = self._paths.items()
        return [(flag, paths[x]) for flag, paths in kinds for x in photos if x in paths]

    def _write_tables(self) -> None:
        for path, write in (self._args.coco, write_coco), (self._args.csv, write_csv):
            if path and has_content(path) and not any(texts for _, texts in self._rows):
                logger.warning("No caption was written, so %s is left as it was", path)
            elif path and self._rows:
                write(self._place(path), self._rows)

    def _place(self, path: str) -> str:
        """Where to write an output: at its path if that loses nothing, and else beside it."""
        if not has_content(path):
            return path
        self._waiting.append(path)
        return start_replacement(path)

    @contextlib.contextmanager
    def _replacing(self) -> Iterator[None]:
        """Put the waiting replacements in place if the block ends well, and else drop them."""
        args = self._args
        try:
            yield
        except BaseException:
            resumable = {x for _, x in self._own_files(*self._photos)} if self._jsonl else set()
            self._drop([path for path in self._waiting if path not in resumable])
            raise
        if self._gallery and not self._gallery.has_captions and args.html in self._waiting:
            self._waiting.remove(args.html)
            self._drop([args.html])
        if self._waiting and not args.overwrite:
            raise FileExistsError(
                f"{self._waiting[0]} appeared during the run, and is left as it was; the new one "
                f"is {beside(self._waiting[0], '.new')}"
            )
        for path in self._waiting:
            finish_replacement(path)

    def _drop(self, paths: Sequence[str]) -> None:
        for path in paths:
            Path(beside(path, ".new")).unlink(missing_ok=True)
        if paths:
            others = f", like {len(paths) - 1} other files" if paths[1:] else ""
            logger.warning("%s is left as it was%s", paths[0], others)


def write_coco(path: str, rows: Rows) -> None:
    """Each photo's first caption. Its id is the number that is its name, or else its path."""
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


def write_csv(path: str, rows: Rows) -> None:
    """A row for each caption, marked as UTF-8 for Excel. No cell is a formula."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["file", "caption"])
    for file, texts in rows:
        name = os.path.join(os.curdir, file) if _FORMULA.match(file) else file
        writer.writerows((name, f"'{x}" if _FORMULA.match(x) else x) for x in texts)
    with write_whole(path) as out:
        out.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))


def _text_paths(photos: Sequence[str]) -> dict[str, str]:
    """The text file beside each photo that exists. No two photos may share one."""
    paths = {x: f"{os.path.splitext(x)[0]}.txt" for x in photos if os.path.isfile(x)}
    owners: dict[str, str] = {}
    for photo, path in paths.items():
        if (owner := owners.setdefault(os.path.realpath(path), photo)) != photo:
            raise ValueError(
                f"--txt would write {path} for both {owner} and {photo}; rename one, or pass "
                "only one of them, as with '*.jpg'"
            )
    return paths


def _drawing_paths(folder: str, photos: Sequence[str]) -> dict[str, str]:
    """Drawings keep their photos' folders and suffixes, so no two get the same name."""
    parts = {photo: os.path.split(name) for photo, name in short_names(photos).items()}
    return {
        x: os.path.join(folder, sub, suffixed(name, ".png")) for x, (sub, name) in parts.items()
    }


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
