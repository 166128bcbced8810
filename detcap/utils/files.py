"""Writing files so that nothing is lost, and checking the versions of stored formats."""

import contextlib
import hashlib
import io
import json
import math
import os
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

StrPath = str | os.PathLike[str]

_NAME_BYTES = 255
_locks: dict[tuple[int, str], FileLock] = {}


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Add the file's name to the errors of writing it."""
    try:
        yield
    except OSError as error:
        if error.strerror is None:  # it is named already
            raise
        named = type(error)(f"cannot write {os.fspath(path)}: {error.strerror}")
        named.errno = error.errno
        raise named from error


class _NamedFile(io.FileIO):
    shown: StrPath

    def write(self, data: Any) -> int:
        with writing(self.shown):
            return super().write(data)


def open_output(path: StrPath, mode: str, shown: StrPath | None = None) -> IO[bytes]:
    """Open a binary file for writing, such that its errors name it, or else `shown`."""
    with writing(shown or path):
        raw = _NamedFile(path, mode)
    raw.shown = shown or path
    return io.BufferedWriter(raw)


@contextlib.contextmanager
def write_whole(path: StrPath) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only once it is complete and on the disk.

    A replaced file keeps its permissions.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # /dev/stdout cannot be replaced
        with open_output(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".detcap-{uuid.uuid4().hex}.part")
    with locked(partial.with_suffix(".lock"), path):  # tells `remove_partial` that it is in use
        try:
            with open_output(partial, "wb", path) as file:
                copy_permissions(target, partial)  # first, so that no content is ever exposed
                yield file
                file.flush()
                with writing(path):
                    os.fsync(file.fileno())
            with writing(path):
                os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)


def copy_permissions(source: StrPath, target: StrPath) -> None:
    """Give `target` the owner, group and mode of `source`, if that exists."""
    if not os.path.exists(source):
        return
    status = os.stat(source)
    # Only root may give a file away, and some systems have no owners or modes.
    for owner in (-1, status.st_gid), (status.st_uid, -1):
        with contextlib.suppress(OSError, AttributeError):
            os.chown(target, *owner)
    with contextlib.suppress(OSError):
        os.chmod(target, stat.S_IMODE(status.st_mode))


def remove_partial(folder: StrPath) -> None:
    """Delete what killed processes left half written in a folder."""
    for partial in Path(folder).glob(".detcap-*.part"):
        if (os.getpid(), os.path.realpath(partial.with_suffix(".lock"))) in _locks:
            continue
        with contextlib.suppress(OSError), locked(partial.with_suffix(".lock"), partial):
            partial.unlink()


@contextlib.contextmanager
def locked(lock_file: StrPath, output: StrPath, wait: float = 0) -> Iterator[None]:
    """Keep other processes and threads from writing `output`. It nests, and a kill frees it.

    Args:
        lock_file: made on entering, and removed on leaving.
        output: what is protected, for messages.
        wait: seconds to wait for another holder, before a `BlockingIOError`.
    """
    key = os.getpid(), os.path.realpath(lock_file)
    lock = _locks.get(key) or FileLock(key[1])
    with writing(output):
        os.makedirs(os.path.dirname(key[1]), exist_ok=True)
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            raise BlockingIOError(
                f"another run is writing {os.fspath(output)}; wait for it to end, or write "
                "somewhere else"
            ) from None
    _locks[key] = lock
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            del _locks[key]
            with contextlib.suppress(OSError):
                os.remove(key[1])
        lock.release()


def has_content(path: StrPath) -> bool:
    """Whether there is a file that is not empty, so that writing it would lose something."""
    return os.path.isfile(path) and os.path.getsize(path) > 0


def identity(path: StrPath) -> object:
    """A value that is equal for all paths and links, symbolic or hard, to one file."""
    real = os.path.realpath(path)
    try:
        status = os.stat(real)
    except FileNotFoundError:
        return real
    return status.st_dev, status.st_ino


def strings_in(value: Any) -> Iterator[str]:
    """All strings in nested arguments or config values, any of which may name a file."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(part)


def common_folder(paths: Iterable[str]) -> str:
    """The absolute path of the innermost folder that holds all those files that exist."""
    common = None
    for path in filter(os.path.isfile, paths):
        folder = os.path.dirname(os.path.abspath(path))
        common = folder if common in (None, folder) else os.path.commonpath([common, folder])
    return common or os.sep


def file_digest(path: StrPath | None) -> str | None:
    """The SHA-256 of a file's content in hex, or None if it is no readable file."""
    if path and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            digest = hashlib.sha256()
            while block := file.read(2**20):
                digest.update(block)
            return digest.hexdigest()
    return None


def suffixed(name: str, suffix: str) -> str:
    """`name + suffix`. If that is too long for a file, a hash stands for the end of `name`."""
    encoded = os.fsencode(name)
    if len(encoded) + len(suffix) <= _NAME_BYTES:
        return name + suffix
    ending = f"-{hashlib.sha256(encoded).hexdigest()[:12]}{suffix}"
    return encoded[: _NAME_BYTES - len(ending)].decode(errors="ignore") + ending


def write_json(path: StrPath, content: Any) -> None:
    """Write strict JSON, whole or not at all."""
    with write_whole(path) as file:
        file.write(json.dumps(_strict(content), indent=1).encode())


def _strict(value: Any) -> Any:
    """Replace NaN, the AP of a class without boxes, by null."""
    if isinstance(value, dict):
        return {key: _strict(x) for key, x in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


def check_version(path: StrPath, kind: str, version: int, newest: int) -> None:
    """Refuse a file that a later release wrote.

    Args:
        path, kind: the file and its format's name, for the message.
        version: the file's.
        newest: the last that this release reads.
    """
    if version > newest:
        raise ValueError(
            f"{os.fspath(path)} is in {kind} format {version}, and this detcap reads up to "
            f"{newest}; upgrade detcap"
        )
