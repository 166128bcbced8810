"""The files that `detcap caption` writes: tables, a gallery, and texts and drawings for photos."""

import argparse
import contextlib
import csv
import io
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..data.photos import UnreadablePhoto, read_photo
from ..predict.result import Result, read_caption
from ..utils.files import StrPath, short_names, suffixed, write_json, write_whole
from ..visualization.drawings import preview, save_drawing
from ..visualization.gallery import Gallery, open_gallery
from .journal import Journal
from .outputs import check_outputs

logger = logging.getLogger(__name__)

Rows = Sequence[tuple[str, Sequence[str]]]
"""Each photo's path and captions."""

_HEADER = "file", "caption"
_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{1,18})")
# A spreadsheet runs a cell that starts so, spaces before it or not.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


class Writers:
    """Sends each result to all the files that the command's arguments ask for.

    Attributes:
        total, failed, unsupported: counts of photos, with those of earlier runs.
    """

    def __init__(self, args: argparse.Namespace, photos: Sequence[str]) -> None:
        self._args, self._photos = args, photos
        self._jsonl = None if args.jsonl == "-" else args.jsonl
        self._texts = _text_paths(photos) if args.txt else {}
        self._drawings = _drawing_paths(args.draw, photos) if args.draw else {}
        self._rows: list[tuple[str, list[str]]] = []
        self._journal: Journal | None = None
        self._gallery: Gallery | None = None
        self.total = self.failed = self.unsupported = 0

    def check(self, inputs: Iterable[StrPath | None]) -> None:
        """Raise if an output cannot be written without loss."""
        args, jsonl = self._args, self._jsonl
        if args.resume and not jsonl:
            raise ValueError("--resume needs --jsonl with the file to continue")
        whole = [("--html", args.html), ("--coco", args.coco), ("--csv", args.csv)]
        outputs = [("--jsonl", jsonl), *whole, *self._outputs_for(self._photos)]
        check_outputs(outputs, inputs, overwrite=True)
        check_outputs(whole, [], args.overwrite)
        if not args.resume:
            check_outputs([("--jsonl", jsonl)], [], args.overwrite, "--resume or --overwrite")
            check_outputs(self._outputs_for(self._photos), [], args.overwrite)

    @contextlib.contextmanager
    def open(self, journal: Journal | None) -> Iterator[None]:
        """Open the files, and give them what the journal's earlier runs captioned."""
        args, self._journal = self._args, journal
        if journal and args.resume:  # only now is it known which photos get new files
            rest = [photo for photo in self._photos if photo not in journal.done]
            check_outputs(self._outputs_for(rest), [], args.overwrite)
        with contextlib.ExitStack() as stack:
            if args.html:
                shown = [*self._photos, *(journal.earlier_files() if journal else ())]
                self._gallery = stack.enter_context(open_gallery(args.html, shown))
            if journal:
                journal.start()
                for record in journal.earlier():
                    self._add_earlier(record)
            try:
                yield
            except BaseException:
                if not self._jsonl:  # or its records keep what was captioned
                    self._write_tables(replace=False)
                raise
            self._write_tables(replace=any(texts for _, texts in self._rows))

    def add(self, result: Result) -> None:
        """Write a new result."""
        self._collect(result)
        # Before the photo's own files: a resumed run adds those that a record lacks, but it does
        # not replace one that has no record.
        if self._journal:
            self._journal.add(result.to_dict())
        if result.error is None and result.file in self._texts:
            _write_text(self._texts[result.file], result)
        if result.error is None and result.file in self._drawings:
            save_drawing(result.draw(), self._drawings[result.file])

    def _add_earlier(self, record: dict[str, Any]) -> None:
        """The text and the drawing are written only if they are missing: users correct them."""
        photo = record["file"]
        if "error" in record:
            return self._collect(Result(photo, error=record["error"]))
        captions = list(map(read_caption, record["captions"]))
        self._collect(result := Result(photo, record["width"], record["height"], captions))
        if photo in self._texts and not os.path.exists(self._texts[photo]):
            _write_text(self._texts[photo], result)
        if photo in self._drawings and not os.path.exists(self._drawings[photo]):
            try:
                result.preview = preview(read_photo(photo))
            except UnreadablePhoto as error:
                logger.warning("No drawing: %s", error)
            else:
                save_drawing(result.draw(), self._drawings[photo])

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

    def _outputs_for(self, photos: Sequence[str]) -> list[tuple[str, str]]:
        kinds = {"--txt": self._texts, "--draw": self._drawings}
        return [(flag, paths[x]) for flag, paths in kinds.items() for x in photos if x in paths]

    def _write_tables(self, replace: bool) -> None:
        for path, write in (self._args.coco, write_coco), (self._args.csv, write_csv):
            if path and os.path.isfile(path) and os.path.getsize(path) and not replace:
                logger.warning("%s is left as it was", path)
            elif path and self._rows:
                write(path, self._rows)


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
    writer.writerow(_HEADER)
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


def _write_text(path: str, result: Result) -> None:
    if not result.captions and os.path.exists(path):
        return logger.warning("%s has no caption, so %s is left as it was", result.file, path)
    with write_whole(path) as file:
        file.write("".join(f"{caption.text}\n" for caption in result.captions).encode())


def _drawing_paths(folder: str, photos: Sequence[str]) -> dict[str, str]:
    """Drawings keep their photos' folders and suffixes, so no two get the same name."""
    parts = {photo: os.path.split(name) for photo, name in short_names(photos).items()}
    return {
        x: os.path.join(folder, sub, suffixed(name, ".png")) for x, (sub, name) in parts.items()
    }
