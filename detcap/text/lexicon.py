"""The names that captions use for each class."""

import logging
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from .tokenizer import tokenize

logger = logging.getLogger(__name__)

_COCO = files(__package__) / "coco_lexicon.txt"
# Phrases that contain a name without naming that object.
_NOT_OBJECTS = ("train track", "train station", "bus stop", "bus station", "ski slope", "ski lift")
# NBT's file lists these under two categories each.
_OWNERS = {"cattle": "cow", "ewe": "sheep", "recliner": "couch"}


class Name(NamedTuple):
    category: int
    singular: str
    plural: str


class Mention(NamedTuple):
    """A name at `words[start:end]`."""

    start: int
    end: int
    name: int
    category: int
    plural: bool


class Lexicon:
    """Fine-grained names, grouped by class. The first of each class is the class's own."""

    def __init__(self, names: Sequence[Name]) -> None:
        self.names = list(names)
        self.by_category: dict[int, list[int]] = {}
        self._forms: dict[tuple[str, ...], tuple[int, bool] | None] = {
            tuple((phrase + ending).split()): None
            for phrase in _NOT_OBJECTS
            for ending in ("", "s")
        }
        for index, name in enumerate(self.names):
            self.by_category.setdefault(name.category, []).append(index)
            self._forms[tuple(name.plural.split())] = index, True
            self._forms[tuple(name.singular.split())] = index, False
        self._longest = max(map(len, self._forms))
        self._openers = {form[0] for form in self._forms}

    def own_name(self, category: int) -> Name:
        return self.names[self.by_category[category][0]]

    def mentions(self, words: Sequence[str]) -> list[Mention]:
        """Find names left to right, longest first, so "hot dog" is never a dog."""
        found, done = [], 0
        for start, word in enumerate(words):
            if start < done or word not in self._openers:
                continue
            for end in range(min(start + self._longest, len(words)), start, -1):
                form = tuple(words[start:end])
                if form in self._forms:
                    if (entry := self._forms[form]) is not None:
                        name, plural = entry
                        found.append(Mention(start, end, name, self.names[name].category, plural))
                    done = end
                    break
        return found

    def lookup(self, phrase: str) -> Mention | None:
        """The entry for a phrase that is a name as a whole."""
        words = tokenize(phrase)
        found = self.mentions(words)
        return found[0] if found and found[0].end - found[0].start == len(words) else None


def build_lexicon(class_names: Sequence[str], path: str = "") -> Lexicon:
    """Give each class its own name and those on its line of the file (default: COCO's names).

    A line holds comma-separated names, the class's first. `name/plural` overrides the plural.
    """
    lines = _read_lines(path)
    own = [_normalise(name) for name in class_names]
    for name, phrase in zip(class_names, own, strict=True):
        if not phrase or own.count(phrase) > 1:
            raise ValueError(f"class {name!r} needs a name in words that no other class has")
    entries = [_line_of(phrase, lines) for phrase in own]
    unused = [line[0][0] for line in lines if line not in entries]
    if path and len(unused) == len(lines):
        raise ValueError(f"{path}: no line starts with a class name, such as {class_names[0]!r}")
    if path and unused:
        logger.warning("%s: ignoring the lines for %s, which are not classes", path, unused)

    inflected = [[_inflect(*entry) for entry in line] for line in entries]
    owners = {form: own.index(owner) for form, owner in _OWNERS.items() if owner in own}
    owners |= {form: c for c, line in enumerate(inflected) for form in line[0]}
    names: list[Name] = []
    taken: set[str] = set()
    for category, line in enumerate(inflected):
        for rank, forms in enumerate(line):
            free = all(f not in taken and owners.get(f, category) == category for f in forms)
            if rank == 0 or free:
                names.append(Name(category, *forms))
                taken.update(forms)
    return Lexicon(names)


_Line = list[tuple[str, str | None]]


def _normalise(phrase: str) -> str:
    return " ".join(tokenize(phrase))


def _read_lines(path: str) -> list[_Line]:
    try:
        text = (Path(path) if path else _COCO).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read MODEL.CAPTION.LEXICON {path} as UTF-8: {error}") from error
    lines = []
    for row in text.splitlines():
        cells = [cell.partition("/") for cell in row.partition("#")[0].split(",")]
        line = [(_normalise(a), _normalise(b) or None) for a, _, b in cells if _normalise(a)]
        if line:
            lines.append(line)
    return lines


def _line_of(phrase: str, lines: list[_Line]) -> _Line:
    return next((line for line in lines if phrase in line[0]), [(phrase, None)])


def _inflect(name: str, plural: str | None) -> tuple[str, str]:
    """(singular, plural) of a name that may be given in either number."""
    if plural is not None:
        return name, plural
    import inflect  # takes seconds, and a stored lexicon does not need it

    engine = inflect.engine()
    looks_plural = name.endswith(("people", "children")) or (
        name.endswith("s") and not name.endswith(("ss", "us", "as")) and name[-3:] != "sis"
    )
    singular = engine.singular_noun(name) if looks_plural else False
    return (singular, name) if singular else (name, engine.plural_noun(name).lower())
