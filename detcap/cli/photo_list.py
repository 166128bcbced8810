"""The photos of one `detcap caption`: those of its paths, and then those of `--files-from`."""

import contextlib
import logging
import os
import select
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from ..data.folders import find_photos
from ..utils.disk import DiskDict
from ..visualization.drawings import is_drawing

logger = logging.getLogger(__name__)

_MAX_LINE = 2**16


class PhotoList:
    """Each photo's path once, kept on the disk. Iterating waits for the end of the list.

    Args:
        paths: photos, folders and globs. Drawings among them are left out, unless they are named.
        files_from: a file with a path on each line, or "-" for standard input.
        drawings_folder: is not looked into.

    Attributes:
        is_open: whether the list is a pipe that has not ended yet.
    """

    def __init__(
        self, paths: Sequence[str], files_from: str | None, drawings_folder: str | None
    ) -> None:
        if not paths and not files_from:
            raise ValueError("name some photos, or a list of them with --files-from")
        found = find_photos(paths, leave_out=drawings_folder)
        if drawn := set(filter(is_drawing, set(found) - set(paths))):
            logger.warning("Passed over %d of detcap's own drawings", len(drawn))
        self._paths = DiskDict[str, str]((os.path.abspath(x), x) for x in found if x not in drawn)
        self._name = "standard input" if files_from == "-" else files_from or ""
        self._sources = ", ".join(filter(None, [*paths, self._name]))
        self._file: Any = _open(files_from) if files_from else None
        self.is_open = self._file is not None and not self._file.seekable()
        if self.is_open:  # `select` does not see the lines in a buffer
            self._buffer, self._file = self._file, getattr(self._file, "raw", self._file)
        self._rest = self._read()
        if not self.is_open:
            self._finish()

    def __iter__(self) -> Iterator[str]:
        self._finish()
        return iter(self._paths.values())

    def __len__(self) -> int:
        self._finish()
        return len(self._paths)

    def so_far(self) -> Iterable[str]:
        """The photos that have been read."""
        return self._paths.values()

    def stream(self) -> Iterator[str]:
        """All photos, each as soon as its line has come."""
        yield from self._paths.values()
        yield from iter(lambda: next(self._rest, ""), "")  # leaving early must not close `_rest`

    def is_ready(self) -> bool:
        """Whether `stream` can go on without waiting."""
        with contextlib.suppress(OSError):  # Windows cannot tell
            return not self.is_open or bool(select.select([self._file], [], [], 0)[0])
        return False

    def _finish(self) -> None:
        for _ in self._rest:
            pass

    def _read(self) -> Iterator[str]:
        number = 0
        while self._file and (line := os.fsdecode(self._file.readline(_MAX_LINE))):
            number += 1
            if "\0" in line or len(os.fsencode(line)) == _MAX_LINE:
                raise ValueError(
                    f"{self._name}: line {number} is not a path; --files-from takes UTF-8 text "
                    "with one path on each line"
                )
            path = line.removeprefix("\ufeff").rstrip("\r\n")
            if path.strip() and os.path.abspath(path) not in self._paths:
                self._paths[os.path.abspath(path)] = path
                yield path
        self.is_open = False
        if self._file and self._name != "standard input":
            self._file.close()
        if not self._paths:
            raise ValueError(f"there are no photos in {self._sources}")


def _open(path: str) -> IO[Any]:
    if path == "-":
        return getattr(sys.stdin, "buffer", sys.stdin)
    try:
        return open(path, "rb")
    except OSError as error:
        raise type(error)(f"--files-from: cannot read {path}: {error.strerror}") from None
