"""The one rule for telling which photo an annotation, a result or a split means."""

import filecmp
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from ..structures import Record
from ..utils.reading import id_key

# Words and then a number, as in "COCO_val2014_000000000042" and "IMG0042". Not a hash or a UUID.
_NUMBERED = re.compile(
    r"(?:[^\W\d_]+(?:20\d\d)?[-_ ]+)*(?:img|image|photo|pic|frame|dsc)?([0-9]{1,18})"
)
# What publishers and tools put before a name, along with folders of their own: COCO until 2017,
# and an annotation server for an upload.
_PREFIXED = re.compile(
    r"(?:^|/)(?:coco_[a-z]+201\d_(?=\d{12}\.jpg)|upload/\d+/[0-9a-f]{8}-)([^/]+)$"
)
_ABSOLUTE = re.compile(r"[/\\]|[a-zA-Z]:[/\\]")

Folders = tuple[str, ...]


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
            if original := _original(path):
                keys.add(original)
            for key in keys:
                self._groups.setdefault(key, []).append(position)

    def find(
        self, name: str, where: str, allowed: Callable[[int], bool] | None = None
    ) -> int | None:
        """The position of the path that fits best, or None. Raises if two fit equally well.

        Args:
            name: a file name, with or without folders.
            where: the file that has the name, for messages.
            allowed: tells whether the path at a position may be meant.
        """
        parts = _parts(name)
        file = parts[-1].lower()
        found = self._fitting(file, _folders(name))
        if not found and re.fullmatch(r"[0-9]{1,18}", file):
            found = self._fitting(int(file), _folders(name))
        if not found and (original := _original(name)):
            found = self._fitting(original, ())
        found = list(filter(allowed, found)) if allowed else found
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

    Args:
        references: all those of one file, since they are read alike.
        records: the photos, each with a "file_name" or an "image_id".
        where: the file, for messages.
    """
    return _Matcher(records, where).match(references)


def folders_agree(first: str, second: str) -> bool:
    """Whether the folders that two paths both give, counted from the end, are the same."""
    return _agree(_folders(first), _folders(second))


def same_folders(first: str, second: str) -> bool:
    """Whether two paths give the same folders, and no others."""
    return _folders(first) == _folders(second)


def is_absolute(name: str) -> bool:
    """Whether a name is a whole path, on this system or another."""
    return _ABSOLUTE.match(name) is not None


class _Matcher:
    def __init__(self, records: Sequence[Record], where: str) -> None:
        self._records, self._where = records, where
        self._ids = {id_key(x["image_id"]): i for i, x in enumerate(records) if "image_id" in x}
        self._imgids = {x["imgid"]: i for i, x in enumerate(records) if "imgid" in x}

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
            elif position is None and (position := self._imgids.get(key)) is None:
                names[reference] = key
            if position is not None:
                found[reference] = position
        settled = (
            {found[x]: x.name or str(keys[x]) for x in found if x not in names} if names else {}
        )
        named = self._names(set(names.values()), settled)
        return found | {x: named[name] for x, name in names.items() if name in named}

    def _is_called(self, position: int, name: str) -> bool:
        path = self._records[position].get("file_name", "")
        return _parts(path)[-1] == _parts(name)[-1] and folders_agree(path, name)

    def _numbers(self, numbers: set[int]) -> dict[int, int]:
        """All the numbers of a file mean one thing: ids, the rows' own ids, or numbers in names."""
        by_id = {n: self._ids[n] for n in numbers if n in self._ids}
        by_imgid = {n: self._imgids[n] for n in numbers} if numbers <= self._imgids.keys() else {}
        # An id that is text is only the photo's name, which is no better than the row's own id.
        are_names = any(isinstance(self._records[i]["image_id"], str) for i in by_id.values())
        if len(by_id) == len(numbers) and not (are_names and by_imgid):
            return by_id
        try:
            found = {n: self._index.find(str(n), self._where) for n in sorted(numbers)}
        except ValueError:
            if not (by_id or by_imgid):
                raise
            found = {}
        by_name = {n: position for n, position in found.items() if position is not None}
        best = max(by_id, by_imgid, by_name, key=len)
        is_tie = len(by_name) == len(by_imgid) > 0 and by_name != by_imgid
        is_unsure = len(best) < len(numbers) and any(best.get(n) != i for n, i in by_id.items())
        if is_tie or is_unsure:
            raise ValueError(
                f"{self._where}: its numbers may be the ids that the annotations give, or the "
                'numbers in the photos\' names; give each entry a "file_name"'
            )
        return best

    def _names(self, names: set[str], settled: dict[int, str]) -> dict[str, int]:
        """Each name's photo. `settled` has the photos that are already known by another name.

        A photo goes to the name that is its very path, or else to the one that gives most folders.
        So "a.jpg" is not the photo that the same file calls "sub/a.jpg".
        """
        if not names:
            return {}
        paths = self._index.paths
        whole = {os.path.abspath(path): position for position, path in enumerate(paths)}
        found = {x: whole[path] for x in names if (path := os.path.abspath(x)) in whole}
        settled = settled | {position: name for name, position in found.items()}
        taken: dict[int, str] = {}

        def is_free(name: str, position: int) -> bool:
            if _is_another_photo(name, paths[position]):
                return False
            if position in settled:
                return same_folders(settled[position], name)
            other = taken.get(position, name)
            return same_folders(other, name) or not folders_agree(other, name)

        for name in sorted(names - found.keys(), key=lambda x: (-len(_folders(x)), x)):
            position = self._index.find(name, self._where, functools.partial(is_free, name))
            if position is not None:
                if not folders_agree(other := taken.setdefault(position, name), name):
                    path = paths[position]
                    raise ValueError(f"{self._where}: both {other!r} and {name!r} would be {path}")
                found[name] = position
        return found


def _is_another_photo(name: str, path: str) -> bool:
    """Whether the disk shows that a name, though it ends like a path, does not mean that photo."""
    if not os.path.isfile(path) or _original(name):
        return False
    if os.path.isfile(name):
        return not filecmp.cmp(name, path, shallow=False)
    folders = _folders(os.path.abspath(path))
    if is_absolute(name):  # from another machine: the folders that the user typed, and at least one
        folders = folders[: len(_folders(path)) or 1]
    return not _agree(folders, _folders(name))


def _original(path: str) -> str | None:
    """A file's name without what a publisher or a tool put before it, if it has that."""
    match = _PREFIXED.search("/".join(_parts(path.lower())[-3:]))
    return match[1] if match else None


def _agree(first: Folders, second: Folders) -> bool:
    return first[: len(second)] == second[: len(first)]


def _folders(path: str) -> Folders:
    """From the innermost outward."""
    return tuple(_parts(path.lower())[-2::-1])


def _parts(path: str) -> list[str]:
    # macOS stores accents apart from their letters.
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    if ".." in parts:
        del parts[: len(parts) - parts[::-1].index("..")]
    return [part for part in parts if part not in ("", ".")] or [""]
