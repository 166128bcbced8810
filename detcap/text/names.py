"""Lists of things for an open-vocabulary detector to look for."""

import functools
import os
import re
from collections.abc import Iterable

from ..utils.files import StrPath
from ..utils.reading import read_text
from .tokenizer import tokenize

MAX_NAMES = 5000
MAX_WORDS = 8

Names = tuple[tuple[str, ...], ...]
"""Things, each with its name and then its synonyms."""

_SEPARATOR = re.compile("[,;\t\uff0c\u3001]")
_LIST_MARK = re.compile(r"^(?:[-*\u2022]|\d+[.):])\s+")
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
        names = tuple(_checked(name, where) for name in listed)
        things.setdefault(names[0].lower(), names)
        if (count := count + len(names)) > MAX_NAMES:
            raise ValueError(f"{where} has over {MAX_NAMES:,} names; use that many at most")
    if not things:
        raise ValueError(f'{where} has no names; give some, such as "forklift, pallet", or "lvis"')
    return tuple(things.values())


def _split(text: str, where: str) -> list[str]:
    if re.search(r"^\s*[\[{]|^\s*\w+:\s*(?:\[|$)", text, re.MULTILINE):
        raise ValueError(f"{where} looks like JSON or YAML; give one name a line, or use commas")
    lines = (line.partition("#")[0].lstrip("\ufeff").strip() for line in text.splitlines())
    cells = (cell for line in lines for cell in _SEPARATOR.split(_LIST_MARK.sub("", line)))
    names = (cell.strip().strip("\"'\u201c\u201d") for cell in cells)
    return [name for name in names if name and not name.isdigit()]  # a number is a class's id


def _checked(name: object, where: str) -> str:
    if not isinstance(name, str) or not tokenize(name):
        raise ValueError(f"{where}: {name!r} is not a name in words")
    words = name.replace("_", " ").split()
    if len(words) > MAX_WORDS or len(name) > 20 * MAX_WORDS:
        raise ValueError(
            f"{where}: {name[:60]!r} is too long for a name ({MAX_WORDS} words at most); put "
            "commas or line breaks between names"
        )
    return " ".join(words)


@functools.cache
def _lvis() -> Names:
    from detectron2.data.datasets.lvis_v1_categories import LVIS_CATEGORIES

    def plain(name: str) -> str:
        return re.sub(r"\s*\(.*?\)", "", name.replace("_", " ")).strip()

    things: dict[str, list[str]] = {}
    for category in LVIS_CATEGORIES:  # "bow (weapon)" and "bow (decorative ribbons)" become one
        names = list(map(plain, category["synonyms"]))
        things.setdefault(names[0].lower(), []).extend(names)
    return tuple(tuple(dict.fromkeys(names)) for names in things.values())
