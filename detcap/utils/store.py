"""The one store under $DETCAP_CACHE: results that are slow to make, keyed by their inputs.

An entry is a list of plain values. Its file holds a checksum, each value's pickle, their offsets
and their count, so that processes can share it and decode one value at a time.
"""

import contextlib
import copyreg
import hashlib
import io
import logging
import os
import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from multiprocessing import context, reduction
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from detectron2.structures import BoxMode
from detectron2.utils.logger import log_first_n

from .files import file_digest, locked, remove_partial, write_whole
from .reading import local_path, without_collector

VERSION = 1
"""Raise it when the layout changes, or when the same inputs would give another result."""
MAX_BYTES, MAX_ENTRIES = 5 * 10**9, 500
_SUM_BYTES = 32
_LOCK_SECONDS = 900  # the process that holds the lock may have been stopped

T = TypeVar("T")
Key = Callable[[], Sequence[Any]]
"""Gives plain values: a name for the work, and all that its result depends on.

A None among them stands for something unknown, and then nothing is kept.
"""


class PackedList(Sequence[Any]):
    """An entry's values, each decoded anew when it is asked for."""

    def __init__(self, source: bytes | int) -> None:
        """Take the entry's bytes, or its file's descriptor."""
        self._source = source
        if isinstance(source, int):
            weakref.finalize(self, os.close, source)
        self._size = os.fstat(source).st_size if isinstance(source, int) else len(source)
        end = self._size - 8
        count = int.from_bytes(self._read(end, self._size), "little")
        self._offsets = np.frombuffer(self._read(end - 8 * (count + 1), end), "<i8")
        self.digest = self._read(0, _SUM_BYTES).hex()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        return _Unpickler(io.BytesIO(self._read(*self._offsets[index : index + 2]))).load()

    def _read(self, start: int, end: int) -> bytes:
        if isinstance(self._source, bytes):
            return self._source[start:end]
        # A mapped file would come to count whole in the memory of each process.
        return os.pread(self._source, end - start, start)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker gets the open file, since its name may be gone by then.
        if isinstance(self._source, int) and context.get_spawning_popen():
            return _inherited, (reduction.DupFd(self._source),)
        return PackedList, (self._read(0, self._size),)


def cached(key: Key, make: Callable[[], T]) -> T:
    """What `make` gives, from the store if it is there: bytes, text, numbers, lists or dicts."""
    parts = key()
    return make() if None in parts else _entry(parts, key, lambda: [make()])[0]


def cached_list(key: Key, make: Callable[[], Iterable[Any]]) -> PackedList:
    """`cached` for many values, which stay on the disk until they are used."""
    parts = key()
    return PackedList(_pack("", make)) if None in parts else _entry(parts, key, make)


def content_of(path: str) -> str | None:
    """A hash of a file's or a URL's bytes for a key, or None if they cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        return file_digest(local_path(path))
    return None


def stamp_of(path: str) -> tuple[int, ...] | None:
    """What any write to a file changes, for files that are too large or too many to hash."""
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return None


def store_folder() -> Path:
    """Where entries are kept. It may not exist, or be read-only."""
    usual = os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "detcap")
    return Path(os.path.expanduser(os.getenv("DETCAP_CACHE") or usual), "store")


def _entry(parts: Sequence[Any], key: Key, make: Callable[[], Iterable[Any]]) -> PackedList:
    """One process makes a missing entry while the others wait."""
    name = hashlib.sha256(ascii([VERSION, *parts]).encode()).hexdigest()[:32]
    path = store_folder() / f"{name}.entry"
    if (entry := _open(path)) is not None:
        return entry
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # the lock only saves work
            stack.enter_context(locked(path.with_suffix(".lock"), path, _LOCK_SECONDS))
        if (entry := _open(path)) is None:
            content = _pack(name, make)
            if len(content) <= MAX_BYTES and key() == parts:  # or an input changed meanwhile
                _write(path, content)
            if (entry := _open(path)) is None:
                return PackedList(content)
    return entry


@without_collector()
def _pack(name: str, make: Callable[[], Iterable[Any]]) -> bytes:
    file = io.BytesIO()
    offsets = [file.seek(_SUM_BYTES)]
    for value in make():
        _Pickler(file, protocol=5).dump(value)
        offsets.append(file.tell())
    file.write(np.array([*offsets, len(offsets) - 1], "<i8").tobytes())
    file.seek(_SUM_BYTES)
    checksum = _hash_rest(file, name)
    file.seek(0)
    file.write(checksum)
    return file.getvalue()


def _open(path: Path) -> PackedList | None:
    """None for an entry that is missing or damaged."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(_SUM_BYTES) == _hash_rest(file, path.stem):
            with contextlib.suppress(OSError):
                os.utime(path)  # the entries that were used last are removed last
            return PackedList(os.dup(file.fileno()))
    return None


def _hash_rest(file: IO[bytes], prefix: str = "") -> bytes:
    digest = hashlib.sha256(prefix.encode())
    while chunk := file.read(2**20):
        digest.update(chunk)
    return digest.digest()


def _write(path: Path, content: bytes) -> None:
    try:
        remove_partial(path.parent)
        _make_room(path.parent, len(content))
        with write_whole(path) as file:
            file.write(content)
    except OSError as error:
        message = (
            f"Cannot keep results in {path.parent} ({os.strerror(error.errno or 0)}), so each "
            "start makes them anew; set DETCAP_CACHE to another folder"
        )
        log_first_n(logging.WARNING, message, name=__name__, key="message")


def _make_room(folder: Path, needed: int) -> None:
    entries = []
    for path in folder.glob("*.entry"):
        with contextlib.suppress(OSError):  # another process may have removed it
            entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 2):
        needed += size
        if needed > MAX_BYTES or count > MAX_ENTRIES:
            with contextlib.suppress(OSError):
                path.unlink()


def _inherited(descriptor: Any) -> PackedList:
    return PackedList(descriptor.detach())


class _Pickler(pickle.Pickler):
    dispatch_table = copyreg.dispatch_table | {BoxMode: lambda mode: (BoxMode, (mode.value,))}


class _Unpickler(pickle.Unpickler):
    """Builds plain values and `BoxMode`, so that an entry can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        if name != BoxMode.__name__:
            raise pickle.UnpicklingError(f"the store cannot hold {module}.{name}")
        return BoxMode
