"""Writing files so that nothing is lost, and checking the versions of stored formats."""

import contextlib
import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator
from typing import IO, Any

StrPath = str | os.PathLike[str]


@contextlib.contextmanager
def write_whole(path: StrPath) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete and on the disk."""
    if os.path.exists(path) and not os.path.isfile(path):  # /dev/stdout cannot be replaced
        with open(path, "wb") as file:
            yield file
        return
    path = os.path.realpath(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = os.path.join(os.path.dirname(path), f".detcap-{uuid.uuid4().hex}.part")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)


def write_json(path: StrPath, content: Any) -> None:
    with write_whole(path) as file:
        file.write(json.dumps(_strict(content), indent=1).encode())


def _strict(value: Any) -> Any:
    """JSON has no NaN, which is the AP of a class without boxes."""
    if isinstance(value, dict):
        return {key: _strict(x) for key, x in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


def refuse_existing(path: str, allowed: bool, way_out: str = "--overwrite") -> None:
    if os.path.isfile(path) and not allowed:
        raise FileExistsError(f"{path} exists; pass {way_out}, or name another file")


def refuse_input(path: str | None, inputs: Iterable[str | None]) -> None:
    if path and os.path.realpath(path) in {os.path.realpath(x) for x in inputs if x}:
        raise ValueError(f"{path} is used for something else here; name another file to write")


def check_version(path: StrPath, kind: str, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"{os.fspath(path)} is in {kind} format {version}, and this detcap reads up to "
            f"{newest}; upgrade detcap"
        )
