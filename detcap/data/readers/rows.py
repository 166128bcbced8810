"""What the formats that list captions by file name share: a row, and the names of its columns."""

import ast
import functools
import json
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...structures import Record
from ...utils.reading import clean_caption
from ..photos import EXTENSIONS

logger = logging.getLogger(__name__)

PHOTO = rf".+?(?i:{'|'.join(map(re.escape, EXTENSIONS))})"
# Flickr's "#0", and Flickr8k-CN's "#enc#0".
TOKEN = r"(?:#[A-Za-z]+)?#\d+"

# Best first, since a table may have both a file name and an id.
_PHOTO_COLUMNS = [
    re.compile(r"((image|img|photo|picture) ?)?(file ?(name|path)?|path)"),
    re.compile(r"(image|img|photo|picture)s?( ?name)?|name"),
    re.compile(r"(image|img|photo) ?id"),
]
_CAPTION_COLUMNS = [
    re.compile(r"(captions?|sentences?)( ?\d+| [a-z]| text| strs?)?"),
    re.compile(r"(descriptions?|alt( ?text)?|text)( ?\d+)?"),
    re.compile(r"comments?( ?\d+)?"),
    re.compile(r"raw|answers?|references?( strs)?"),
]
_PARTS = {"train": "train", "training": "train", "restval": "train", "test": "test"}
_PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_STRING = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'""")
_LIST = re.compile(rf"\[\s*(?:(?:{_STRING.pattern})\s*(?:,\s*)?)*\]")
_NUMBERED_PHOTO = re.compile(rf"({PHOTO}){TOKEN}")


class Keys(NamedTuple):
    """The user's choice of the keys or columns that hold the caption and name the photo."""

    caption: str | None = None
    photo: str | None = None
    optional: bool = False
    """Whether a file may lack them, as when one option serves both references and results."""


USUAL_KEYS = Keys()


class Row(NamedTuple):
    """One line or object of a captions file."""

    where: str
    photo: str
    captions: list[str]
    split: str | None = None


class Columns(NamedTuple):
    """The positions of a table's columns, or of an object's keys."""

    photo: int | None
    captions: list[int]
    split: int | None = None

    @property
    def complete(self) -> bool:
        """Whether there is both a photo and a caption."""
        return self.photo is not None and bool(self.captions)


@functools.lru_cache(maxsize=64)
def columns_of(header: tuple[str, ...]) -> Columns:
    """Which of these headers or keys hold the photo, its captions and its part of a split."""
    names = [re.sub(r"[\W_]+", " ", name).strip().lower() for name in header]

    def best(patterns: list[re.Pattern[str]]) -> list[int]:
        found = ([i for i, name in enumerate(names) if p.fullmatch(name)] for p in patterns)
        return next(filter(None, found), [])

    split = names.index("split") if "split" in names else None
    return Columns(next(iter(best(_PHOTO_COLUMNS)), None), best(_CAPTION_COLUMNS), split)


def part_of(split: Any) -> str | None:
    """Which of "train", "val" and "test" a file's word for a part means, if any."""
    return _PARTS.get(str(split).strip().lower())


def make_row(where: str, photo: Any, cells: Iterable[Any], split: Any = None) -> Row:
    """A checked row. A cell holds a caption, or a list of them as Python or JSON prints it."""
    name = as_text(photo).strip()
    if not name:
        raise ValueError(f"{where} names no photo; repeat the file name in every row")
    if "#" in name and (numbered := _NUMBERED_PHOTO.fullmatch(name)):
        name = numbered[1]
    captions = [clean_caption(where, x) for cell in cells for x in _unlisted(cell)]
    return Row(where, name, list(filter(None, captions)), split and part_of(split))


def as_text(cell: Any) -> str:
    """A cell as it is shown: pandas and Excel store 12 as 12.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)


def to_records(rows: Sequence[Row], path: str) -> list[Record]:
    """One record for each photo, whose id is its name."""
    if not rows:
        raise ValueError(f"{path} has no captions: there is no row below its header")
    records: dict[str, Record] = {}
    for row in rows:
        new = {"image_id": row.photo, "file_name": row.photo, "captions": []}
        record = records.setdefault(row.photo, new)
        record["captions"] += row.captions
        if row.split:
            # A photo that any row evaluates on is never trained on.
            record["split"] = max(record.get("split", "train"), row.split, key="train".__ne__)
    if blank := [row.where.removeprefix(f"{path}: ") for row in rows if not row.captions]:
        places = "; ".join(blank[:5]) + "; ..." * (len(blank) > 5)
        logger.warning("%s: skipped %d rows without a caption (%s)", path, len(blank), places)
    return list(records.values())


def _unlisted(cell: Any) -> list[Any]:
    text = cell.strip() if isinstance(cell, str) else ""
    # NumPy prints no commas, so Python's own parser would join the captions into one.
    if not _LIST.fullmatch(text):
        return [cell]
    try:
        return json.loads(text, strict=False)
    except ValueError:
        pass
    try:
        return [ast.literal_eval(string) for string in _STRING.findall(text)]
    except (SyntaxError, ValueError):
        return [cell]
