"""Lists of things for an open-vocabulary detector to look for."""

import csv
import functools
import os
import re
from collections.abc import Iterable

from ..utils.files import StrPath
from ..utils.reading import read_text
from .tokenizer import tokenize

MAX_NAMES = 5000
MAX_WORDS = 8
_MAX_CHARACTERS = 20 * MAX_WORDS

Names = tuple[tuple[str, ...], ...]
"""Things, each with its name and then its synonyms."""

_SEPARATOR = re.compile(
    "[,;\t\uff0c\u3001]|"
    # A full stop, but not that of an abbreviation or a number.
    r"(?<!\b[a-z])(?<!\b(?:st|mr|dr|no|mt|jr))(?<!\bmrs)\.(?!\d)",
    re.IGNORECASE,
)
_LIST_MARK = re.compile(r"^(?:[-*\u2022]|\d+[.):])\s+")
# Ids of WordNet and Freebase, and the like. A short number is an id only if every line has one.
_ID = r"[a-z]{0,3}[-_]?\d{5,}|/[a-z]/\w+"
_PROMPT = re.compile(
    r"^(?:(?:an?|the) (?:[\w-]+ ){0,3}?)?(?:photo|photograph|picture|image) of ", re.IGNORECASE
)
_ARTICLE = re.compile(r"^(?:an?|the) ", re.IGNORECASE)
_NOT_A_WORD = re.compile(r"""[!"#$%()*,:;<=>?@[\\\]^`{|}~]|(?<!\d)/| [-+.'] """)
# The headers of a column of names, best first.
_NAME_COLUMNS = (
    r"display ?names?",
    r"((class|object|category|label|thing|item) ?)?names?",
    r"class(es)?|objects?|categor(y|ies)|things?|items?",
    r"labels?",
)
_FILE = re.compile(r"\.(?:txt|csv|tsv|names|json|ya?ml|md|lst|list)$|^[.~]?[/\\]", re.IGNORECASE)


def read_names(objects: StrPath | Iterable[str | Iterable[str]]) -> Names:
    """The things in "lvis", a text file, text with commas, or a list.

    An entry of a list may itself be a list: a name and its synonyms.
    """
    where = "objects"
    if isinstance(objects, str) and objects.strip().lower() == "lvis":
        return _lvis()
    if isinstance(objects, str | os.PathLike):
        text = os.fspath(objects)
        is_file = os.path.exists(text) and not os.path.isdir(text)
        if is_file or _FILE.search(text) or not isinstance(objects, str):
            where, text = text, read_text(text)
        objects = _split(text, where)
    if not isinstance(objects, Iterable):
        raise ValueError(f'objects is {objects!r}; give names, a text file of them, or "lvis"')
    things: dict[str, tuple[str, ...]] = {}
    count = 0
    for entry in objects:
        listed = entry if isinstance(entry, list | tuple) and entry else [entry]
        names = tuple(_in_words(name, where) for name in listed)
        things.setdefault(names[0].lower(), names)
        if (count := count + len(names)) > MAX_NAMES:
            raise ValueError(f"{where} has over {MAX_NAMES:,} names; use that many at most")
    if not things:
        raise ValueError(f'{where} has no names; give some, such as "forklift, pallet", or "lvis"')
    return tuple(things.values())


def _split(text: str, where: str) -> list[str | list[str]]:
    """The entries of a text: a table's column of names, or else what lies between separators."""
    stripped = (line.partition("#")[0].lstrip("\ufeff").strip() for line in text.splitlines())
    lines = [line for line in stripped if line.strip(',;\t" ')]
    if any(re.match(r"[\[{]|\w+:\s*(?:\[|$)", line) for line in lines):
        raise ValueError(f"{where} looks like JSON or YAML; give one name a line, or use commas")
    lines = _without_header(lines, where) if len(lines) > 1 else lines
    is_numbered = len(lines) > 1 and all(re.match(r"\d+\s", line) for line in lines)
    own_id = re.compile(rf"(?:{_ID}{'|[0-9]+' * is_numbered}):? +", re.IGNORECASE)
    entries: list[str | list[str]] = []
    for line in _without_counts(lines):
        match = own_id.match(line)
        cells = _SEPARATOR.split(line[match.end() :] if match else _LIST_MARK.sub("", line))
        names = [x for cell in cells if (x := cell.strip().strip("\"'\u201c\u201d"))]
        names = [x for x in names if not re.fullmatch(rf"\d+|{_ID}", x, re.IGNORECASE)]
        # The names that follow one id are one thing's.
        entries += [names] if match and names else names
    return entries


def _without_header(lines: list[str], where: str) -> list[str]:
    """The lines of a list as they are, or the names of a table."""
    delimiter = max(",;\t", key="".join(lines[:5]).count)
    try:
        rows = list(
            csv.reader([f"{x}\n" for x in lines], delimiter=delimiter, skipinitialspace=True)
        )
    except csv.Error as error:
        raise ValueError(f"{where}: {error}; give one name a line") from None
    # Below a title, only a row of several cells can be told from a thing's name.
    start = next((i for i, row in enumerate(rows[:5]) if any(row[1:])), 0)
    for first, *below in (rows[i:] for i in sorted({0, start})):
        header = [re.sub(r"[\W_]+", " ", cell).strip().lower() for cell in first]
        columns = [i for x in _NAME_COLUMNS for i, y in enumerate(header) if re.fullmatch(x, y)]
        has_ids = len(below) > 1 and all(len(row) > 1 and row[0].isdigit() for row in below)
        if header[0].isdigit() or not (columns or has_ids):
            continue
        if not columns:  # a header in another language
            return [delimiter.join(row) for row in below]
        is_table = has_ids or "id" in header or where.lower().endswith((".csv", ".tsv"))
        if is_table or any(header[i] not in ("label", "labels") for i in columns):
            return [" ".join(row[columns[0]].split()) for row in below if len(row) > columns[0]]
        if first is rows[0]:
            raise ValueError(
                f"{where}: line 1, {lines[0][:60]!r}, may be a header or name a thing; remove it, "
                "or move it down"
            )
    return lines


def _without_counts(lines: list[str]) -> list[str]:
    """Lines of different names may end in their positions, as in "cat 0" and "dog 1"."""
    names, ends = ([line.rpartition(" ")[i] for line in lines] for i in (0, 2))
    counts = ([str(i + first) for i in range(len(lines))] for first in (0, 1))
    return names if len(set(names)) == len(lines) > 1 and ends in counts else lines


def _in_words(name: object, where: str) -> str:
    """A name without a prompt's opening, an article, or a remark in brackets."""
    if isinstance(name, str) and len(name) > _MAX_CHARACTERS:
        raise _too_long(name, where)
    words = _plain(name) if isinstance(name, str) else ""
    words = _ARTICLE.sub("", _PROMPT.sub("", words))
    if not tokenize(words) or _NOT_A_WORD.search(words) or not words.isprintable():
        raise ValueError(f"{where}: {name!r} is not a name in words; put commas between names")
    if len(words.split()) > MAX_WORDS:
        raise _too_long(words, where)
    return words


def _too_long(name: str, where: str) -> ValueError:
    return ValueError(
        f"{where}: {name[:60]!r} is too long for a name ({MAX_WORDS} words at most); put commas or "
        "line breaks between names"
    )


def _plain(name: str) -> str:
    return " ".join(re.sub(r"\(.*?\)|_", " ", name).split())


@functools.cache
def _lvis() -> Names:
    from detectron2.data.datasets.lvis_v1_categories import LVIS_CATEGORIES

    things: dict[str, list[str]] = {}
    for category in LVIS_CATEGORIES:  # "bow (weapon)" and "bow (decorative ribbons)" become one
        names = list(map(_plain, category["synonyms"]))
        things.setdefault(names[0].lower(), []).extend(names)
    return tuple(tuple(dict.fromkeys(names)) for names in things.values())
