"""The names that captions use for each class."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import NamedTuple

from ..utils.reading import read_text
from .inflection import both_numbers
from .tokenizer import DEFAULT_TOKENIZER, WRITTEN, get_tokenizer, is_mark

logger = logging.getLogger(__name__)

_COCO = files(__package__) / "coco_lexicon.txt"
_NOT_OBJECTS = ("train track", "train station", "bus stop", "bus station", "ski slope", "ski lift")
# Captions write the classes "PalletJack" and "pallet-jack" as "pallet jack".
_WORD_BREAK = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|(?<=\w{2})-(?=\w)")
# NBT's file lists these under two categories each.
_OWNERS = {"cattle": "cow", "ewe": "sheep", "recliner": "couch"}


class Name(NamedTuple):
    """One name of a class, in both numbers."""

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
    """Fine-grained names, grouped by class.

    Args:
        names: the first of each class is the class's own.
        tokenizer: its name in TOKENIZER_REGISTRY.
        not_objects: phrases that contain a name without naming that object, as "bus stop" does.
    """

    def __init__(
        self,
        names: Sequence[Name],
        tokenizer: str = DEFAULT_TOKENIZER,
        not_objects: Sequence[str] = _NOT_OBJECTS,
    ) -> None:
        self.names = list(names)
        self.tokenizer = tokenizer
        self.tokenize = get_tokenizer(tokenizer)
        self.by_category: dict[int, list[int]] = {}
        self._forms: dict[tuple[str, ...], tuple[int, bool] | None] = {
            tuple((phrase + ending).split()): None for phrase in not_objects for ending in ("", "s")
        }
        for index, name in enumerate(self.names):
            self.by_category.setdefault(name.category, []).append(index)
            self._forms[tuple(name.plural.split())] = index, True
            self._forms[tuple(name.singular.split())] = index, False
        self._longest = max(map(len, self._forms), default=0)
        self._openers = {form[0] for form in self._forms}

    def own_name(self, category: int) -> Name:
        """The class's own name."""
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

    def words(self, text: str) -> list[str]:
        """A text's tokens, less its punctuation and signs."""
        return _words(text, self.tokenizer)

    def find(self, text: str) -> list[Mention]:
        """The names among a text's `words`."""
        return self.mentions(self.words(text))

    def lookup(self, phrase: str) -> Mention | None:
        """The entry for a phrase that is a name as a whole."""
        words = self.words(phrase)
        found = self.mentions(words)
        return found[0] if found and found[0].end - found[0].start == len(words) else None


def build_lexicon(
    class_names: Sequence[str], path: str = "", tokenizer: str = DEFAULT_TOKENIZER
) -> Lexicon:
    """Give each class its own name, and those on its line of a file.

    Args:
        class_names: in the detector's order.
        path: the file. A line holds comma-separated names, the class's first, and `name/plural`
            overrides the plural. Default: the usual names of COCO's classes.
        tokenizer: its name in TOKENIZER_REGISTRY.
    """

    def normalise(phrase: str) -> str:
        return " ".join(_words(phrase.replace("_", " "), tokenizer))

    lines = _read_lines(path, normalise)
    own = [normalise(name) for name in class_names]
    counts = Counter(own)
    for name, phrase in zip(class_names, own, strict=True):
        if not phrase or counts[phrase] > 1:
            raise ValueError(f"class {name!r} needs a name in words that no other class has")
    entries = [_line_of(phrase, lines) for phrase in own]
    unused = [line[0][0] for line in lines if line not in entries]
    if path and class_names and len(unused) == len(lines):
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
    # After all other names, so that a listed one wins.
    for category, name in enumerate(class_names):
        forms = _inflect(normalise(_WORD_BREAK.sub(" ", name)) or own[category], None)
        if forms[0] != inflected[category][0][0] and taken.isdisjoint(forms):
            names.append(Name(category, *forms))
            taken.update(forms)
    return Lexicon(names, tokenizer)


def _words(text: str, tokenizer: str) -> list[str]:
    tokens = get_tokenizer(tokenizer)(text)
    return [x for x in tokens if not is_mark(x)] if tokenizer == WRITTEN else tokens


def singular_of(word: str) -> str:
    """The singular of a word in either number."""
    return both_numbers(word)[0]


_Line = list[tuple[str, str | None]]


def _read_lines(path: str, normalise: Callable[[str], str]) -> list[_Line]:
    try:
        text = read_text(path) if path else _COCO.read_text(encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot read the lexicon: {error}") from error
    lines = []
    for row in text.splitlines():
        cells = [cell.partition("/") for cell in re.split("[,;:\t]", row.partition("#")[0])]
        line = [(normalise(a), normalise(b) or None) for a, _, b in cells if normalise(a)]
        if line:
            lines.append(line)
    return lines


def _line_of(phrase: str, lines: list[_Line]) -> _Line:
    return next((line for line in lines if phrase in line[0]), [(phrase, None)])


def _inflect(name: str, plural: str | None) -> tuple[str, str]:
    return both_numbers(name) if plural is None else (name, plural)
