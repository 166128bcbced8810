"""What all of detcap's stored formats share."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO

StrPath = str | os.PathLike[str]


@contextlib.contextmanager
def write_whole(path: StrPath) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete and on the disk."""
    partial = f"{os.fspath(path)}.{os.getpid()}.part"
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)


def check_version(path: StrPath, kind: str, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"{os.fspath(path)} is in {kind} format {version}, and this detcap reads up to "
            f"{newest}; upgrade detcap"
        )
