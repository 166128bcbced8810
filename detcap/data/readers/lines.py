"""Captions in plain text: a name and a caption on each line, or a text file for each photo."""

import logging
import os
import re

from ...utils.reading import numbered_lines, read_text
from ..folders import is_photo, walk
from .rows import PHOTO, TOKEN, Row, columns_of, make_row

logger = logging.getLogger(__name__)

_TOKEN_LINE = re.compile(rf"({PHOTO}(?:\.\d+)?|[^\s,;|#]+){TOKEN}(?:[\s,](.*))?")
_NAMED_LINE = re.compile(rf"({PHOTO})(?:\s+([^\t]*))?")
_STEM_LINE = re.compile(r"(?!(?:A|An|The)\s)([\w.][^\s,;|]*)(?:\s+([^\t]*))?")
_SIDECARS = ".txt", ".caption"
_YOLO_LABEL = re.compile(r"\d+(?: +[01](?:\.\d+)?){4,}")


def from_tokens(text: str, path: str) -> list[Row] | None:
    """Flickr's token file, or None if the first line is not like `name.jpg#0<TAB>caption`."""
    first = re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0]
    if not _TOKEN_LINE.fullmatch(first.strip()):
        return None
    rows = []
    for where, line in numbered_lines(text, path):
        if not (match := _TOKEN_LINE.fullmatch(line)):
            raise ValueError(f"{where} is not `name.jpg#0<TAB>caption`")
        rows.append(make_row(where, match[1], [match[2]]))
    return rows


def from_lines(text: str, path: str) -> list[Row] | None:
    """Lines of a name, a space and a caption, or None if some line is not one."""
    lines = list(numbered_lines(text, path))
    if lines and columns_of(tuple(lines[0][1].split())) == (0, [1], None):
        del lines[0]  # a header
    # Names have their suffix or not, all alike, so that an unknown header is not taken for one.
    named = any(_NAMED_LINE.fullmatch(line) for _, line in lines)
    matches = [(at, (_NAMED_LINE if named else _STEM_LINE).fullmatch(x)) for at, x in lines]
    rows = [make_row(where, match[1], [match[2]]) for where, match in matches if match]
    return rows if len(rows) == len(lines) and any(row.captions for row in rows) else None


def from_sidecars(folder: str) -> list[Row]:
    """Each line of `a.txt` is a caption of `a.jpg`. The folder may hold the texts alone."""
    files = [os.path.relpath(path, folder) for path in walk(folder)]
    texts = {os.path.splitext(x)[0]: x for x in files if x.lower().endswith(_SIDECARS)}
    photos = list(filter(is_photo, files)) or list(texts)
    rows = []
    for photo in photos:
        if name := texts.get(photo) or texts.get(os.path.splitext(photo)[0]):
            path = os.path.join(folder, name)
            lines = [line for _, line in numbered_lines(read_text(path), path)]
            if lines and all(map(_YOLO_LABEL.fullmatch, lines)):
                raise ValueError(f"{path} holds YOLO's boxes, not captions")
            rows.append(make_row(path, photo, lines))
    if not rows:
        raise ValueError(f"{folder} is a folder with no caption files, such as a.txt for a.jpg")
    if len(rows) < len(photos):
        logger.warning("%s: %d photos have no caption file", folder, len(photos) - len(rows))
    return rows
