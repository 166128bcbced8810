"""Captions as other tools read them: COCO results, CSV, and a text file for each photo."""

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from typing import IO

from ..utils.files import write_json, write_whole
from ..utils.outputs import Kind

Rows = Sequence[tuple[str, Sequence[str]]]
"""Each photo's path and captions."""

_HEADER = "file", "caption"
_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{1,18})")
# A spreadsheet runs a cell that starts so, spaces before it or not.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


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


def text_path(photo: str) -> str:
    """The text file beside a photo."""
    return f"{os.path.splitext(photo)[0]}.txt"


def write_text(photo: str, texts: Sequence[str]) -> None:
    """A photo's captions, one a line, in the file beside it."""
    with write_whole(text_path(photo)) as file:
        file.write("".join(f"{text}\n" for text in texts).encode())


def _is_coco(file: IO[bytes]) -> bool:
    start = file.read(2**16).decode(errors="replace").lstrip()
    if start.rstrip() == "[]":
        return True
    first, _ = json.JSONDecoder().raw_decode(start[1:].lstrip())
    return start[0] == "[" and list(first) == ["image_id", "file_name", "caption"]


def _is_text(file: IO[bytes]) -> bool:
    # Words, which YOLO's labels beside a photo are not.
    return not re.match(r"\s*\d+(\s+[\d.]+){4}|.*\0", file.read(2**20).decode(), re.S)


COCO = Kind("COCO results of `detcap caption`", _is_coco)
CSV = Kind("a table of `detcap caption`", lambda x: x.read(17) == b"\xef\xbb\xbffile,caption\r\n")
TEXT = Kind("a text file of captions", _is_text)
