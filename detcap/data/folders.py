"""Finding the photo that an annotation means, or that a user's paths take in."""

import functools
import glob
import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from .photos import EXTENSIONS, looks_like_photo

logger = logging.getLogger(__name__)


class NameIndex:
    """Paths by how they end, since annotations come with other machines' folders in front."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_name: dict[str, list[str]] = {}
        for path in paths:
            name = _parts(path)[-1].lower()
            stem = os.path.splitext(name)[0]
            # Spreadsheets drop the zeros in front of a number.
            for key in {name, stem, stem.lstrip("0") if stem.isdigit() else stem}:
                self._by_name.setdefault(key, []).append(path)

    def find(self, name: str, where: str) -> str | None:
        """The one path with the longest ending in common with `name`, which may lack its suffix."""
        wanted = _parts(name)

        def fit(path: str) -> tuple[int, bool, bool]:
            parts = _parts(path)
            pairs = zip(parts[-2::-1], wanted[-2::-1], strict=False)
            shared = [a.lower() == b.lower() for a, b in pairs]
            folders = [*shared, False].index(False)
            return folders, len(parts) == folders + 1, parts[-1] == wanted[-1]

        paths = self._by_name.get(wanted[-1].lower(), [])
        if len(paths) > 1:
            first, second, *_ = sorted(paths, key=fit, reverse=True)
            if fit(first) == fit(second):
                raise ValueError(f"{where}: {name!r} may be {first} or {second}; give its folder")
            return first
        return paths[0] if paths else None


class PhotoFolder:
    def __init__(self, root: str | None) -> None:
        self.root = root

    def locate(self, name: str, where: str) -> str:
        """The path of a listed photo. If there is none, the path at which it was expected."""
        if self.root is None:
            return name
        path = os.path.join(self.root, name)
        if not os.path.isdir(self.root) or os.path.isfile(path):
            return path
        found = self._index.find(name, where)
        return os.path.join(self.root, found) if found and folders_agree(found, name) else path

    @functools.cached_property
    def _index(self) -> NameIndex:
        assert self.root is not None
        return NameIndex(os.path.relpath(path, self.root) for path in _walk(self.root))


def folders_agree(first: str, second: str) -> bool:
    """Whether the folders that two paths both give, counted from the end, are the same."""
    pairs = zip(_parts(first)[-2::-1], _parts(second)[-2::-1], strict=False)
    return all(a.lower() == b.lower() for a, b in pairs)


def find_photos(patterns: Sequence[str], leave_out: str | None = None) -> list[str]:
    """The files that paths, folders and globs stand for, each once.

    A path that does not exist stays in the list, so that it gets its error like any other.
    """
    photos: dict[str, str] = {}
    passed_over = 0
    for pattern in patterns:
        if os.path.lexists(pattern) or not glob.has_magic(pattern):
            named, matches = not os.path.isdir(pattern), [pattern]
        else:
            matches = sorted(glob.glob(os.path.expanduser(pattern), recursive=True))
            named, matches = not matches, matches or [pattern]
        for match in matches:
            for path in _walk(match, leave_out) if os.path.isdir(match) else [match]:
                if named or path.lower().endswith(EXTENSIONS) or looks_like_photo(path):
                    photos.setdefault(os.path.abspath(path), path)
                else:
                    passed_over += 1
    if passed_over:
        logger.warning("Passed over %d files that are not photos", passed_over)
    return list(photos.values())


def _walk(root: str, leave_out: str | None = None) -> Iterator[str]:
    """Files that are not hidden, in order. Links are followed, to each folder once."""
    seen = {os.path.realpath(leave_out)} - {os.path.realpath(root)} if leave_out else set()

    def refuse(error: OSError) -> None:
        logger.warning("Cannot look into %s: %s", error.filename, error.strerror)

    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(x for x in folders if not x.startswith(".") and x != "__MACOSX")
        yield from (os.path.join(folder, x) for x in sorted(names) if not x.startswith("."))


def _parts(path: str) -> list[str]:
    # macOS stores accents apart from their letters.
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".")] or [""]
