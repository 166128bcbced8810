"""Captions in tables: CSV, TSV and xlsx."""

import csv
import io
import itertools
import logging
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...utils.reading import check_bytes, read_bytes
from .rows import PHOTO, Columns, Row, as_text, columns_of, make_row

logger = logging.getLogger(__name__)

_SWALLOWED_ROW = re.compile(rf"[\r\n]{PHOTO}[\t,;|]")
_TIGHT_COMMA = re.compile(r'^[^,"\n]*,[^"\r\n]*[^\s,],[^\s,]', re.MULTILINE)
_DELIMITERS = "\t;,|"
_TITLE_ROWS = 10

Cells = tuple[str, Sequence[str]]
"""A line's place and its cells."""


class _Layout(NamedTuple):
    start: int  # the first row of data
    columns: Columns
    width: int


def is_workbook(path: str) -> bool:
    """Whether a file is in Excel's format, whatever its name."""
    start = read_bytes(path, 4)
    if start == b"\xd0\xcf\x11\xe0":
        raise ValueError(f"{path} is an old or encrypted Excel file; save it as .xlsx or CSV")
    return start == b"PK\x03\x04"


def from_workbook(path: str) -> list[Row]:
    """All visible sheets that have a photo column and a caption column."""
    import openpyxl

    def text(cell: Any) -> str:
        return as_text(cell).replace("_x000D_", " ")  # Excel's carriage return

    try:
        file = io.BytesIO(read_bytes(path))
        check_bytes(path, sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = {}
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # some programs store wrong ones
            sheets[sheet.title] = [
                (f"{path}: sheet {sheet.title!r}, row {number}", list(map(text, cells)))
                for number, cells in enumerate(sheet.iter_rows(values_only=True), 1)
            ]
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise ValueError(f"{path} is not a whole xlsx file: {error}") from None
    tables = {title: layout for title, lines in sheets.items() if (layout := _layout(lines))}
    if not tables:
        raise no_columns(path)
    if others := [title for title, lines in sheets.items() if lines and title not in tables]:
        logger.warning("%s: passing over the sheets %s, which have no captions", path, others)
    return [row for title, layout in tables.items() for row in _rows(sheets[title], layout)]


def from_delimited(text: str, path: str) -> list[Row] | None:
    """A table with any of the usual delimiters, or None if its columns cannot be told."""
    for delimiter in _DELIMITERS:
        lines = _split(text, path, delimiter, strict=False)
        start = list(itertools.islice(lines, 4 * _TITLE_ROWS))
        layout = _layout(start)
        if delimiter == "," and _is_pairs(text, start, layout):
            pairs = list(_pairs(text, path))
            if layout := _layout(pairs):
                return list(_rows(pairs, layout))
        if layout:
            return list(_rows(_all_lines(text, path, delimiter), layout))
    return None


def no_columns(path: str) -> ValueError:
    """The error for a file that is no known kind of table."""
    return ValueError(
        f"{path}: cannot tell which columns hold the photos and the captions; give them the "
        'headers "file_name" and "caption" (or "caption 1", "caption 2", ...)'
    )


def _split(text: str, path: str, delimiter: str, **dialect: Any) -> Iterator[Cells]:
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
            raise _bad_quotes(f"{path}: line {line}", error) from None


def _all_lines(text: str, path: str, delimiter: str) -> list[Cells]:
    try:
        return [_whole(*line) for line in _split(text, path, delimiter, strict=True)]
    except ValueError:
        if delimiter not in "\t|":
            raise
        # Scripts write these without quoting, so a quotation mark is part of the caption.
        return list(_split(text, path, delimiter, quoting=csv.QUOTE_NONE))


def _is_pairs(text: str, lines: Sequence[Cells], layout: _Layout | None) -> bool:
    """Whether the table is only a photo and then a caption, so that other commas are text."""
    if layout and layout.start and columns_of(tuple(lines[layout.start - 1][1])).complete:
        return layout.columns == (0, [1], None) and layout.width == 2
    # Without a header, some row must have two cells, and other commas a space, as prose has.
    rows = [cells for _, x in lines if (cells := _trimmed(x)) and re.fullmatch(PHOTO, cells[0])]
    return any(len(cells) == 2 for cells in rows) and not _TIGHT_COMMA.search(text[:10_000])


def _pairs(text: str, path: str) -> Iterator[Cells]:
    """Each line cut at its first comma, unless its cells are quoted."""
    numbered = enumerate(io.StringIO(text, newline=""), 1)
    for number, line in numbered:
        where, cells = f"{path}: line {number}", line.rstrip(", \r\n").split(",", 1)
        if any(cell.lstrip().startswith('"') for cell in cells):
            # An odd quotation mark opens a cell that goes on in the next lines.
            rest = (x for _, x in numbered) if line.count('"') % 2 else ()
            reader = csv.reader(itertools.chain([line], rest), skipinitialspace=True, strict=True)
            try:
                cells = next(reader)
            except csv.Error as error:
                if rest or line.lstrip().startswith('"') or cells[-1].endswith('"'):
                    raise _bad_quotes(where, error) from None
        yield _whole(where, cells)


def _whole(where: str, cells: Sequence[str]) -> Cells:
    if any(map(_SWALLOWED_ROW.search, cells)):
        raise ValueError(f"{where} opens a quotation that takes in later rows; close it")
    return where, cells


def _bad_quotes(where: str, error: csv.Error) -> ValueError:
    return ValueError(f"{where}: {error}; check its quotation marks")


def _layout(lines: Sequence[Cells]) -> _Layout | None:
    filled = (i for i, (_, cells) in enumerate(lines) if any(map(str.strip, cells)))
    for index in itertools.islice(filled, _TITLE_ROWS):
        cells = _trimmed(lines[index][1])
        if (columns := columns_of(tuple(cells))).complete:
            return _Layout(index + 1, columns, len(cells))
        # Without a header, a third column could be anything.
        if len(cells) == 2 and re.fullmatch(PHOTO, cells[0].strip()):
            earlier = any(re.match(PHOTO, x) for _, above in lines[:index] for x in above)
            return None if earlier else _Layout(index, Columns(0, [1]), 2)
    return None


def _rows(lines: Sequence[Cells], layout: _Layout) -> Iterator[Row]:
    start, (photo, captions, split), width = layout
    header = [x.strip("\ufeff ") for x in _trimmed(lines[start - 1][1])] if start else None
    for where, given in lines[start:]:
        cells = _trimmed(given)
        if len(cells) > width:
            raise ValueError(
                f"{where} has {len(cells)} cells, but the table has {width} columns; put its "
                "caption in quotation marks, or give each column a header"
            )
        if len(cells) == 1 and cells[0].startswith("```"):  # pasted from Markdown
            continue
        if not cells or [x.strip("\ufeff ") for x in cells] == header:  # joined files repeat it
            continue
        # No delimiter after the caption's number, as in one row of Kaggle's Flickr30k.
        one_short = captions == [len(given)] and photo != len(given) - 1
        if one_short and (joined := re.fullmatch(r"\s*(\d+)\s+(.+)", given[-1])):
            cells[-1:] = joined.groups()
        cells += [""] * (width - len(cells))
        part = None if split is None else cells[split]
        yield make_row(where, cells[photo or 0], [cells[i] for i in captions], part)


def _trimmed(cells: Sequence[str]) -> list[str]:
    cells = list(cells)
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
