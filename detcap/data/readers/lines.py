"""Rows in plain text: a name and a caption on each line, or a text file for each photo."""

import logging
import os
import re

from ...utils.reading import numbered_lines, read_text
from ..folders import is_photo
from .rows import PHOTO, TOKEN, Row, find_columns, make_row

logger = logging.getLogger(__name__)

_TOKEN_LINE = re.compile(rf"({PHOTO}(?:\.\d+)?|[^\s,;|#]+){TOKEN}(?:[\s,]\s*(\S[^\t]*)?)?")
_NAMED_LINE = re.compile(rf"({PHOTO}(?:{TOKEN})?)(?:\s+(\S[^\t]*))?")
_STEM_LINE = re.compile(r"(?!(?:A|An|The)\s)([\w.][^\s,;|]*)(?:\s+(\S[^\t]*))?")
_YOLO_LABEL = re.compile(r"\d+(?: +[01](?:\.\d+)?){4,}")


def from_tokens(text: str, path: str) -> list[Row] | None:
    """Flickr's token file, or None if the first line is not like `name.jpg#0<TAB>caption`."""
    first = re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0]
    if not _TOKEN_LINE.fullmatch("\t".join(first.strip().split("\t")[:2])):
        return None
    rows = []
    for where, line in numbered_lines(text, path):
        if not (match := _TOKEN_LINE.fullmatch(line)):
            raise ValueError(f"{where} is not `name.jpg#0<TAB>caption`")
        quoted = re.fullmatch(r'"((?:[^"]|"")*)"', match[2] or "")  # as a spreadsheet saves it
        rows.append(
            make_row(where, [match[1], quoted[1].replace('""', '"') if quoted else match[2]])
        )
    return rows


def from_lines(text: str, path: str) -> list[Row] | None:
    """Lines of a name, a space and a caption, or None if some line is not one."""
    lines = list(numbered_lines(text, path))
    header = lines[0][1].split(maxsplit=2) if lines else []
    columns = find_columns(header, [])
    if len(header) == 2 and (columns.photo, columns.captions) == (0, [1]):
        del lines[0]
    elif len(header) == 2 and (columns.photo == 0 or columns.captions or header[0].lower() == "id"):
        return None  # a header with an unknown name
    # Names have their suffix or not, all alike, so that an unknown header is not taken for one.
    named = any(_NAMED_LINE.fullmatch(line) for _, line in lines)
    matches = [(at, (_NAMED_LINE if named else _STEM_LINE).fullmatch(x)) for at, x in lines]
    rows = [make_row(where, match.groups()) for where, match in matches if match]
    return rows if len(rows) == len(lines) and any(row.captions for row in rows) else None


def from_sidecars(folder: str, files: list[str]) -> list[Row]:
    """Each line of `a.caption`, or else of `a.txt`, is a caption of `a.jpg`.

    `files` are those in the folder, which may hold the texts alone.
    """
    captions, texts = (
        {os.path.splitext(x)[0]: x for x in files if x.lower().endswith(suffix)}
        for suffix in (".caption", ".txt")
    )
    photos = list(filter(is_photo, files)) or list(texts | captions)
    rows, passed_over = [], 0
    for photo in photos:
        stems = photo, os.path.splitext(photo)[0]
        if names := [kind[x] for kind in (captions, texts) for x in stems if x in kind]:
            path = os.path.join(folder, names[0])
            lines = [line for _, line in numbered_lines(read_text(path), path)]
            if lines and all(map(_YOLO_LABEL.fullmatch, lines)):
                raise ValueError(f"{path} holds YOLO's boxes, not captions")
            rows.append(make_row(path, [photo, *lines]))
            passed_over += names[0].lower().endswith(".caption") and any(x in texts for x in stems)
    if passed_over:
        message = "%s: passed over %d .txt files, whose photos have a .caption file"
        logger.warning(message, folder, passed_over)
    if 0 < len(rows) < len(photos):
        logger.warning("%s: %d photos have no caption file", folder, len(photos) - len(rows))
    return rows
