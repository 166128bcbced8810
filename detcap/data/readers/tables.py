"""Captions listed by file name: CSV, TSV, xlsx, JSON Lines and Flickr's token files."""

import csv
import io
import itertools
import logging
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...utils.reading import check_bytes, clean_caption, json_lines, local_file
from ..photos import EXTENSIONS

logger = logging.getLogger(__name__)

# Best first, since a table may have both a file name and an id.
_PHOTO_COLUMNS = [
    re.compile(r"((image|img|photo|picture) ?)?(file ?(name|path)?|path)"),
    re.compile(r"(image|img|photo|picture)s?( ?name)?|name"),
    re.compile(r"(image|img|photo) ?id"),
]
_CAPTION_COLUMNS = [
    re.compile(r"(captions?|sentences?)( ?\d+| [a-z]| text)?"),
    re.compile(r"(descriptions?|alt( ?text)?|text)( ?\d+)?"),
    re.compile(r"comments?( ?\d+)?"),
]
_PHOTO = rf".+(?:{'|'.join(map(re.escape, EXTENSIONS))})"
_TOKEN_LINE = re.compile(rf"({_PHOTO}(?:\.\d+)?)#\d+(?:[\t ](.*))?", re.IGNORECASE)
_SWALLOWED_ROW = re.compile(rf"[\r\n]{_PHOTO}[\t,;|]", re.IGNORECASE)
_DELIMITERS = "\t;,|"
_TITLE_ROWS = 10


class Listed(NamedTuple):
    where: str
    photo: str
    captions: list[str]


Row = tuple[str, Sequence[str]]


def is_workbook(path: str) -> bool:
    with open(local_file(path), "rb") as file:
        start = file.read(4)
    if start == b"\xd0\xcf\x11\xe0":
        raise ValueError(f"{path} is an old or encrypted Excel file; save it as .xlsx or CSV")
    return start == b"PK\x03\x04"


def from_workbook(path: str) -> list[Listed]:
    """All visible sheets that have a photo column and a caption column."""
    import openpyxl

    try:
        with open(local_file(path), "rb") as file:
            check_bytes(path, sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {}
            for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # some programs store wrong ones
                sheets[sheet.title] = [
                    (f"{path}: sheet {sheet.title!r}, row {number}", [_text(x) for x in cells])
                    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1)
                ]
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise ValueError(f"{path} is not a whole xlsx file: {error}") from None
    tables = {title: rows for title, rows in sheets.items() if _layout(rows)}
    if not tables:
        raise _no_columns(path)
    if others := [title for title, rows in sheets.items() if rows and title not in tables]:
        logger.warning("%s: passing over the sheets %s, which have no captions", path, others)
    return [entry for rows in tables.values() for entry in _from_rows(rows)]


def from_text(text: str, path: str) -> list[Listed]:
    if text.lstrip().startswith("{"):
        return [from_object(where, value) for where, value in json_lines(text, path)]
    if _TOKEN_LINE.fullmatch(re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0]):
        return list(_from_tokens(text, path))
    for delimiter in _DELIMITERS:
        start = itertools.islice(_split(text, path, delimiter, strict=False), 4 * _TITLE_ROWS)
        if _layout(list(start)):
            return list(_from_rows(_all_rows(text, path, delimiter)))
    raise _no_columns(path)


def from_object(where: str, entry: Any) -> Listed:
    """One JSON object with a photo's name and one or more captions."""
    columns = _columns(list(entry)) if isinstance(entry, dict) else None
    if columns is None:
        raise ValueError(f'{where} needs a "file_name", and a "caption" or a list of "captions"')
    values = list(entry.values())
    cells = [values[i] for i in columns[1] if values[i] is not None]
    captions = [x for cell in cells for x in (cell if isinstance(cell, list) else [cell])]
    if not all(isinstance(caption, str) for caption in captions):
        raise ValueError(f"{where} has a caption that is not text")
    return _listed(where, _text(values[columns[0]]), captions)


def _from_tokens(text: str, path: str) -> Iterator[Listed]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            if not (match := _TOKEN_LINE.fullmatch(line.strip())):
                raise ValueError(f"{path}: line {number} is not `name.jpg#0<TAB>caption`")
            yield _listed(f"{path}: line {number}", match[1], [match[2] or ""])


def _split(text: str, path: str, delimiter: str, **dialect: Any) -> Iterator[Row]:
    spaces = delimiter != "\t"
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=spaces, **dialect)
    line = 1
    try:
        for cells in reader:
            yield f"{path}: line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        if dialect.get("strict") is not False:
            raise ValueError(f"{path}: line {line}: {error}; check its quotation marks") from None


def _all_rows(text: str, path: str, delimiter: str) -> list[Row]:
    try:
        rows = list(_split(text, path, delimiter, strict=True))
        for where, cells in rows:
            if any(map(_SWALLOWED_ROW.search, cells)):
                raise ValueError(f"{where} opens a quotation that takes in later rows; close it")
        return rows
    except ValueError:
        if delimiter not in "\t|":
            raise
        # Scripts write these without quoting, so a quotation mark is part of the caption.
        return list(_split(text, path, delimiter, quoting=csv.QUOTE_NONE))


def _layout(rows: Sequence[Row]) -> tuple[int, int, list[int], int] | None:
    """The first row of data, the photo column, the caption columns and the table's width."""
    filled = (i for i, (_, cells) in enumerate(rows) if any(map(str.strip, cells)))
    for index in itertools.islice(filled, _TITLE_ROWS):
        cells = _trimmed(rows[index][1])
        if columns := _columns(cells):
            return index + 1, *columns, len(cells)
        # Without a header, a third column could be anything.
        if len(cells) == 2 and re.fullmatch(_PHOTO, cells[0].strip(), re.IGNORECASE):
            earlier = any(re.search(_PHOTO, x, re.I) for _, row in rows[:index] for x in row)
            return None if earlier else (index, 0, [1], 2)
    return None


def _columns(header: Sequence[str]) -> tuple[int, list[int]] | None:
    names = [re.sub(r"[\W_]+", " ", name).strip().lower() for name in header]

    def best(patterns: list[re.Pattern[str]]) -> list[int]:
        found = ([i for i, name in enumerate(names) if p.fullmatch(name)] for p in patterns)
        return next(filter(None, found), [])

    photos, captions = best(_PHOTO_COLUMNS), best(_CAPTION_COLUMNS)
    return (photos[0], captions) if photos and captions else None


def _from_rows(rows: Sequence[Row]) -> Iterator[Listed]:
    layout = _layout(rows)
    assert layout is not None
    start, photo, captions, width = layout
    header = _trimmed(rows[start - 1][1]) if start else None
    for where, cells in rows[start:]:
        cells = _trimmed(cells)
        if len(cells) > width:
            raise ValueError(
                f"{where} has {len(cells)} cells, but the table has {width} columns; put its "
                "caption in quotation marks, or give each column a header"
            )
        if cells and cells != header:  # files that were joined repeat their header
            cells += [""] * (width - len(cells))
            yield _listed(where, cells[photo], [cells[i] for i in captions])


def _listed(where: str, photo: str, captions: Sequence[str]) -> Listed:
    if not photo.strip():
        raise ValueError(f"{where} names no photo; repeat the file name in every row")
    return Listed(where, photo.strip(), [clean_caption(where, caption) for caption in captions])


def _trimmed(cells: Sequence[str]) -> list[str]:
    cells = list(cells)
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell).replace("_x000D_", " ")  # Excel's carriage return


def _no_columns(path: str) -> ValueError:
    return ValueError(
        f"{path}: cannot tell which columns hold the photos and the captions; give them the "
        'headers "file_name" and "caption" (or "caption 1", "caption 2", ...)'
    )
