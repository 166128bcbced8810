"""Rows in tables: CSV, TSV and xlsx."""

import csv
import io
import itertools
import logging
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...utils.reading import check_bytes, read_bytes
from .rows import (
    PHOTO,
    Columns,
    Keys,
    Row,
    UnknownColumns,
    as_text,
    check_columns,
    find_columns,
    make_row,
    quoted,
)

logger = logging.getLogger(__name__)

MAX_COLUMNS = 1000
_DELIMITERS = "\t;,|"
_TITLE_ROWS = 10
# Punctuation in a sentence: before a space and more words, or within a number such as 5,000.
_PROSE = re.compile(r"[,;](?=\s)(?!\s+[\d.]+\s*(?:[,;]\s|$))|(?<=\d),(?=\d{3}\b)")


class _Line(NamedTuple):
    where: str
    cells: list[str]
    text: str = ""
    """As a CSV file has it."""
    error: str | None = None
    """Why that is not valid CSV."""


class _Layout(NamedTuple):
    header: list[str] | None
    columns: Columns
    width: int


def from_workbook(path: str, keys: Keys) -> list[Row]:
    """The rows of all visible sheets that have a photo column and a caption column."""
    import openpyxl

    rows, tables, others = list[Row](), 0, dict[str, _Line]()
    try:
        file = io.BytesIO(read_bytes(path))
        check_bytes(path, sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            lines = _sheet_lines(sheet, path)
            start = list(itertools.islice(lines, _TITLE_ROWS + 1))
            if found := _layout(start, keys):
                rows += _rows(itertools.chain(start[found[0] :], lines), found[1])
                tables += 1
            elif start:
                others[sheet.title] = max(start, key=lambda line: len(line.cells))
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise ValueError(f"{path} is not a whole xlsx file: {error}") from None
    if not tables:
        raise _no_columns(path, list(others.values()))
    if others:
        logger.warning("%s: passing over the sheets %s, which have no captions", path, [*others])
    return rows


def from_delimited(text: str, path: str, keys: Keys) -> list[Row] | None:
    """A table with any of the usual delimiters, or None if its columns cannot be told.

    Args:
        text: the file's content.
        path: its name, for messages.
        keys: the user's choice of columns.
    """
    for delimiter in _DELIMITERS:
        if found := _layout(_first_lines(text, path, delimiter), keys):
            start, layout = found
            try:
                lines = list(itertools.islice(_split(text, path, delimiter), start, None))
                lines = _mended(lines, delimiter, layout)
            except ValueError:
                if delimiter in ",;":
                    raise
                # Scripts write tabs and bars without quoting, so quotation marks are text.
                lines = list(_split(text, path, delimiter, csv.QUOTE_NONE))[start:]
            return list(_rows(iter(lines), layout))
    return None


def no_columns(text: str, path: str) -> UnknownColumns:
    """The error for a text that is no known kind of table."""
    return _no_columns(path, [line for x in _DELIMITERS for line in _first_lines(text, path, x)])


def _no_columns(path: str, lines: Sequence[_Line]) -> UnknownColumns:
    widest = max((line.cells for line in lines), key=len, default=[])
    return UnknownColumns(
        f"{path}: cannot tell which columns hold the photos and the captions, among "
        f'{quoted(widest)}; give them the headers "file_name" and "caption", or choose with '
        "--photo-key and --caption-key (PHOTO_KEY and CAPTION_KEY in DATASETS.DECLARE)"
    )


def _sheet_lines(sheet: Any, path: str) -> Iterator[_Line]:
    sheet.reset_dimensions()  # some programs store wrong ones
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        where, beyond = f"{path}: sheet {sheet.title!r}, row {number}", values[MAX_COLUMNS:]
        if beyond.count(None) < len(beyond):
            raise ValueError(f"{where} has a value past the limit of {MAX_COLUMNS:,} columns")
        # Excel stores a carriage return as _x000D_.
        if cells := _trimmed([as_text(x).replace("_x000D_", " ") for x in values[:MAX_COLUMNS]]):
            yield _Line(where, cells)


def _first_lines(text: str, path: str, delimiter: str) -> list[_Line]:
    return list(itertools.islice(_split(text[: 2**20], path, delimiter), _TITLE_ROWS + 1))


def _split(
    text: str, path: str, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL
) -> Iterator[_Line]:
    """The rows that are not empty. One that is not valid CSV is cut at every delimiter."""
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != "\t", strict=True
    )
    while (start := reader.line_num) < len(lines):
        try:
            cells, error = next(reader), None
        except csv.Error as cause:
            cells, error = lines[start].rstrip("\r\n").split(delimiter), str(cause)
        if cells := _trimmed(cells):
            own = "".join(lines[start : reader.line_num]).rstrip("\r\n ")
            yield _Line(f"{path}: line {start + 1}", cells, own, error)


def _layout(lines: Sequence[_Line], keys: Keys) -> tuple[int, _Layout] | None:
    """The position of the first row of data, and the table's layout."""
    for index, line in enumerate(lines[:_TITLE_ROWS]):
        below = lines[index + 1].cells if index + 1 < len(lines) else []
        if find_columns(line.cells, below, keys).complete:
            columns = check_columns(line.where, line.cells, below, keys)
            return index + 1, _Layout(_stripped(line.cells), columns, len(line.cells))
        if re.fullmatch(PHOTO, line.cells[0].strip()) and len(line.cells) > 1:
            # Without a header, a third column could be anything.
            is_pair = len(line.cells) == 2 or _as_pair(line) is not None
            earlier = any(re.match(PHOTO, x) for above in lines[:index] for x in above.cells)
            if earlier or not is_pair or keys.are_chosen:
                return None
            return index, _Layout(None, Columns(0, [1]), 2)
    return None


def _mended(lines: list[_Line], delimiter: str, layout: _Layout) -> list[_Line]:
    """Refuse quotations that went wrong, and let a pair's caption have unquoted commas."""
    is_pairs = delimiter == "," and layout.width == 2 and layout.columns.photo == 0
    # With a space after every comma of the table, only a row of two cells shows that it is pairs.
    if all(len(x.cells) > 2 and x.text.partition(",")[2].startswith(" ") for x in lines):
        is_pairs = False
    mended = []
    for line in lines:
        if is_pairs and (line.error or len(line.cells) > 2) and (pair := _as_pair(line)):
            line = _Line(line.where, pair)
        if line.error:
            raise ValueError(f"{line.where}: {line.error}; check its quotation marks")
        if any(_holds_rows(cell, line, delimiter, layout.columns) for cell in line.cells):
            raise ValueError(f"{line.where} opens a quotation that takes in later rows; close it")
        mended.append(line)
    return mended


def _as_pair(line: _Line) -> list[str] | None:
    """A line as a photo and an unquoted caption, if its further commas are those of a sentence."""
    photo, _, caption = (part.strip() for part in line.text.rstrip(", ").partition(","))
    is_quoted = caption.startswith('"') and (not line.error or caption.endswith('"'))
    is_open = line.error and caption.startswith('"') and caption.count('"') % 2
    if photo != line.cells[0].strip() or is_quoted or is_open or re.search("[\r\n]", caption):
        return None
    return None if "," in _PROSE.sub("", caption) else [photo, caption]


def _holds_rows(cell: str, line: _Line, delimiter: str, columns: Columns) -> bool:
    """Whether a cell of several lines has as many of the table's delimiters as a row needs."""
    if not re.search("[\r\n]", cell) or cell.lstrip().startswith(("[", "{")):
        return False
    is_spaced = line.text.partition(delimiter)[2].startswith(" ")
    name = rf"{PHOTO}|[\w-]+" if is_spaced else PHOTO
    if re.search(rf"[\r\n](?:{name}){re.escape(delimiter)}", cell):
        return True
    unlike_prose = re.sub(r"[,;]\s|(?<=\d),(?=\d{3}\b)", "", cell)
    return unlike_prose.count(delimiter) >= max(columns.photo or 0, columns.captions[0], 1)


def _rows(lines: Iterator[_Line], layout: _Layout) -> Iterator[Row]:
    header, columns, width = layout
    for where, cells, text, _ in lines:
        if len(cells) > width:
            raise ValueError(
                f"{where} has {len(cells)} cells, but the table has {width} columns; put its "
                "caption in quotation marks, or give each column a header"
            )
        # Joined files repeat the header, and tables pasted from Markdown end in a fence.
        if _stripped(cells) == header or (len(cells) == 1 and cells[0].startswith("```")):
            continue
        # A number that runs into words, just before the caption's column, lacks its delimiter.
        is_short = columns.captions[0] == len(cells) != (columns.photo or 0) + 1
        is_short &= text.endswith(cells[-1].strip())
        if is_short and (joined := re.fullmatch(r"(\d+)\s+(\S.*)", cells[-1].strip())):
            cells = [*cells[:-1], *joined.groups()]
        yield make_row(where, cells + [""] * (width - len(cells)), columns)


def _stripped(cells: Sequence[str]) -> list[str]:
    return [cell.strip("\ufeff ") for cell in cells]


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
