"""Finding photos on the disk: the one that a file lists, or all that a user's paths take in."""

import functools
import glob
import hashlib
import logging
import os
import re
from collections.abc import Iterator, Sequence

from ..utils.reading import local_file
from ..utils.store import content_of
from .matching import PhotoIndex, folders_agree, is_absolute, same_folders
from .photos import EXTENSIONS, looks_like_photo

logger = logging.getLogger(__name__)

# All that the readers of a folder of captions, lists or entities open.
_TEXTS = ".txt", ".txt.gz", ".caption", ".xml", ".csv", ".jsonl"
# Hidden folders, and the thumbnails, bins and snapshots that macOS, Windows and NAS boxes keep.
_SYSTEM_FOLDER = re.compile(
    r"\..*|__MACOSX|System Volume Information|[@#$](?:eaDir|.*(?:recycle|snapshot|thumb).*)",
    re.IGNORECASE | re.DOTALL,
)


class PhotoFolder:
    """A data set's image folder, or None if its photos are not needed."""

    def __init__(self, root: str | None) -> None:
        self.root = root

    def locate(self, names: Sequence[str], where: str) -> list[str]:
        """The path of each listed photo or, if there is none, the path at which it was expected.

        A photo that is not where it is listed may be found by the end of its name.
        """
        if self.root is None:
            return list(names)
        paths = [os.path.join(self.root, name) for name in names]
        listed = {path: x for x, path in zip(names, paths, strict=True) if os.path.isfile(path)}
        taken: dict[str, str] = {}
        for position, name in enumerate(names):
            if paths[position] in listed or (found := self._index.find(name, where)) is None:
                continue
            path = os.path.join(self.root, self._index.paths[found])
            if path in listed and not (is_absolute(name) or same_folders(listed[path], name)):
                continue  # a file that lists both a.jpg and sub/a.jpg means two photos
            if not folders_agree(other := taken.setdefault(path, name), name):
                raise ValueError(f"{where}: both {other!r} and {name!r} would be {path}")
            paths[position] = path
        return paths

    def has(self, path: str) -> bool:
        """Whether there is a photo at a path that `locate` gave."""
        return self.root is not None and os.path.isfile(path)

    @functools.cached_property
    def _index(self) -> PhotoIndex:
        assert self.root is not None
        return PhotoIndex(photos_under(self.root))


def photos_under(root: str) -> list[str]:
    """The paths of all photos in a folder, from that folder."""
    if not os.path.isdir(root):
        return []
    start = len(os.path.join(root, ""))
    return [
        x[start:]
        for x in walk(root)
        if is_photo(x) or (not x.lower().endswith(_TEXTS) and looks_like_photo(x))
    ]


def fingerprint(path: str) -> str | None:
    """A hash of an annotation file, or of a folder's texts and its photos' names.

    None if it cannot be read, which its reader will explain.
    """
    if os.path.isdir(path):
        names = [x for x in walk(path) if is_photo(x) or x.lower().endswith(_TEXTS)]
        listing = [x if is_photo(x) else (x, content_of(x)) for x in names]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()
    try:
        return content_of(local_file(path))
    except (OSError, ValueError):
        return None


def is_photo(path: str) -> bool:
    """Whether a file's suffix is a photo's."""
    return path.lower().endswith(EXTENSIONS)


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
            for path in walk(match, leave_out) if os.path.isdir(match) else [match]:
                if named or is_photo(path) or looks_like_photo(path):
                    photos.setdefault(os.path.abspath(path), path)
                else:
                    passed_over += 1
    if passed_over:
        logger.warning("Passed over %d files that are not photos", passed_over)
    return list(photos.values())


def walk(root: str, leave_out: str | None = None) -> Iterator[str]:
    """Files that are not hidden or a system's, in order. Links are followed, to a folder once."""
    seen = {os.path.realpath(leave_out)} - {os.path.realpath(root)} if leave_out else set()

    def refuse(error: OSError) -> None:
        logger.warning("Cannot look into %s: %s", error.filename, error.strerror)

    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(x for x in folders if not _SYSTEM_FOLDER.fullmatch(x))
        start = os.path.join(folder, "")
        yield from (start + x for x in sorted(names) if not x.startswith("."))
