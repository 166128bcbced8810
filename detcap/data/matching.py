"""The one rule for telling which photo an annotation, a result or a split means."""

import functools
import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

from ..structures import Record
from ..utils.reading import id_key

logger = logging.getLogger(__name__)

# Words and then a number, as in "COCO_val2014_000000000042" and "IMG0042". Not a hash or a UUID.
_NUMBERED = re.compile(
    r"(?:[^\W\d_]+(?:20\d\d)?[-_ ]+)*(?:img|image|photo|pic|frame|dsc)?([0-9]{1,18})"
)
_COCO_2014 = re.compile(r"coco_[a-z]+201\d_([0-9]{12}\.jpg)")
_ABSOLUTE = re.compile(r"[/\\]|[a-zA-Z]:[/\\]")

Folders = tuple[str, ...]
Key = TypeVar("Key")


class Reference(NamedTuple):
    """How a file points at a photo: by its image id, its file name, or both."""

    image_id: int | str | None = None
    name: str | None = None

    def __repr__(self) -> str:
        return repr(self.name or self.image_id)


class PhotoIndex:
    """Finds paths by how they end, in a time that does not depend on how many there are.

    A name fits a path if the file names are the same and so are all the folders that both give,
    counted from the end. Case does not matter, and the name may lack its suffix or be only the
    number that the path's name ends in.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        self._groups: dict[str | int, list[int]] = {}
        self._endings: dict[str | int, dict[tuple[Folders, bool], list[int]]] = {}
        for position, path in enumerate(self.paths):
            name = _parts(path)[-1].lower()
            stem = os.path.splitext(name)[0]
            keys: set[str | int] = {name, stem}
            if number := _NUMBERED.fullmatch(stem):
                keys.add(int(number[1]))
            if coco := _COCO_2014.fullmatch(name):
                keys.add(coco[1])
            for key in keys:
                self._groups.setdefault(key, []).append(position)

    def find(self, name: str, where: str) -> int | None:
        """The position of the path that fits best. Raises if two fit equally well."""
        parts = _parts(name)
        file = parts[-1].lower()
        found = self._fitting(file, _folders(name))
        if not found and re.fullmatch(r"[0-9]{1,18}", file):
            found = self._fitting(int(file), _folders(name))
        if not found and (coco := _COCO_2014.fullmatch(file)):
            found = self._fitting(coco[1], ())  # COCO moved and renamed its photos in 2017
        if len(found) > 1:
            exact = [i for i in found if _parts(self.paths[i])[-len(parts) :] == parts]
            if len(exact) != 1:
                first, second = (self.paths[i] for i in found[:2])
                raise ValueError(
                    f"{where}: {name!r} may be {first} or {second}; give its whole file name, "
                    "with its folder"
                )
            found = exact
        return found[0] if found else None

    def _fitting(self, key: str | int, folders: Folders) -> list[int]:
        group = self._groups.get(key, [])
        if len(group) < 2:
            return [i for i in group if not folders or _agree(_folders(self.paths[i]), folders)]
        if key not in self._endings:
            endings = self._endings.setdefault(key, {})
            for position in group:
                own = _folders(self.paths[position])
                for depth in range(len(own) + 1):
                    endings.setdefault((own[:depth], depth == len(own)), []).append(position)
        # The same folders; else a path with more in front; else the longest one with fewer.
        shorter = [(folders[:depth], True) for depth in reversed(range(len(folders)))]
        probes = (folders, True), (folders, False), *shorter
        return next(filter(None, map(self._endings[key].get, probes)), [])


def match_photos(
    references: Collection[Reference], records: Sequence[Record], where: str
) -> dict[Reference, int]:
    """The position in `records` of each reference's photo, for those that have one.

    A file name decides, by `PhotoIndex`'s rule, and an id stands in where it fits nothing.
    """
    return _Matcher(records, where).match(references)


def folders_agree(first: str, second: str) -> bool:
    """Whether the folders that two paths both give, counted from the end, are the same."""
    return _agree(_folders(first), _folders(second))


class _Matcher:
    def __init__(self, records: Sequence[Record], where: str) -> None:
        self._records, self._where = records, where
        self._ids = {id_key(x["image_id"]): i for i, x in enumerate(records) if "image_id" in x}

    @functools.cached_property
    def _index(self) -> PhotoIndex:
        return PhotoIndex(record.get("file_name", "") for record in self._records)

    def match(self, references: Collection[Reference]) -> dict[Reference, int]:
        keys = {x: id_key(x.image_id) for x in references}
        numbers = self._numbers({n for x, n in keys.items() if not x.name and isinstance(n, int)})
        found, names = {}, {}
        for reference, key in keys.items():
            position = self._ids.get(key)
            if reference.name:
                if position is None or not self._is_called(position, reference.name):
                    names[reference] = reference.name
            elif isinstance(key, int):
                position = numbers.get(key)
            elif position is None:
                names[reference] = key
            if position is not None:
                found[reference] = position
        named = self._names(set(names.values()))
        return found | {x: named[name] for x, name in names.items() if name in named}

    def _is_called(self, position: int, name: str) -> bool:
        path = self._records[position].get("file_name", "")
        return _parts(path)[-1] == _parts(name)[-1] and folders_agree(path, name)

    def _numbers(self, numbers: set[int]) -> dict[int, int]:
        """All the numbers of a file mean one thing: ids, numbers in names, or Karpathy's imgid."""
        by_id = {n: self._ids[n] for n in numbers if n in self._ids}
        if len(by_id) == len(numbers):
            return by_id
        imgids = {x["imgid"]: i for i, x in enumerate(self._records) if "imgid" in x}
        by_imgid = {n: imgids[n] for n in numbers} if numbers <= imgids.keys() else {}
        try:
            by_name = self._find({n: str(n) for n in sorted(numbers)})
        except ValueError:
            if not (by_id or by_imgid):
                raise
            by_name = {}
        if len(by_name) == len(by_imgid) > 0 and by_name != by_imgid:
            raise ValueError(
                f'{self._where}: its ids may be "imgid" or the numbers in the photos\' names; '
                'give each entry a "file_name"'
            )
        best = max(by_id, by_imgid, by_name, key=len)
        if by_id and best is not by_id and any(best.get(n) != i for n, i in by_id.items()):
            meaning = '"imgid"' if best is by_imgid else "the numbers in the photos' names"
            logger.warning("%s: reading its ids as %s, which fit better", self._where, meaning)
        return best

    def _names(self, names: set[str]) -> dict[str, int]:
        found = self._find({name: name for name in sorted(names)})
        if names and not found and all(map(_ABSOLUTE.match, names)):
            # Written on another machine, or before the photos were moved.
            parts = {name: _parts(name) for name in sorted(names)}
            levels = zip(*(x[:-1] for x in parts.values()), strict=False)
            depth = [*(len(set(level)) == 1 for level in levels), False].index(False)
            if not any(map(os.path.exists, names)):
                found = self._find({name: "/".join(x[depth:]) for name, x in parts.items()})
            if found:
                name, position = next(iter(found.items()))
                message = "%s: its photos seem to have moved; taking %s for %s, and so on"
                logger.warning(message, self._where, self._index.paths[position], name)
        taken: dict[int, str] = {}
        for name, position in found.items():
            if not folders_agree(other := taken.get(position, name), name):
                path = self._index.paths[position]
                raise ValueError(f"{self._where}: both {other!r} and {name!r} would be {path}")
            taken[position] = max(other, name, key=len)
        return found

    def _find(self, names: dict[Key, str]) -> dict[Key, int]:
        found = {key: self._index.find(name, self._where) for key, name in names.items()}
        return {key: position for key, position in found.items() if position is not None}


def _agree(first: Folders, second: Folders) -> bool:
    return first[: len(second)] == second[: len(first)]


def _folders(path: str) -> Folders:
    """From the innermost outward."""
    return tuple(_parts(path.lower())[-2::-1])


def _parts(path: str) -> list[str]:
    # macOS stores accents apart from their letters.
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    while ".." in parts:
        del parts[: parts.index("..") + 1]
    return [part for part in parts if part not in ("", ".")] or [""]
