"""Work on annotations that is done once, kept on the disk, and shared between processes.

An entry's name is a hash of the work's options, the contents of the files that it reads, and the
code that does it. So no other release ever opens it, and the layout needs no version of its own:
pickled items, their int64 offsets, their count, and a SHA-256 of the name and all that. The last
item has the work's warnings, and what its `watched` functions found.
"""

import contextlib
import copyreg
import functools
import hashlib
import io
import logging
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from importlib import metadata
from multiprocessing import context, reduction
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from detectron2.structures import BoxMode
from detectron2.utils.logger import log_first_n
from filelock import FileLock

from ..utils.files import cache_folder, remove_partial, write_whole
from ..utils.reading import local_path, without_collector

logger = logging.getLogger(__name__)

MAX_BYTES, MAX_ENTRIES = 5 * 10**9, 500
_SUFFIX, _SUM_BYTES = ".prepared", 32
# Seconds. The process that holds the lock may have been stopped.
_PATIENCE = 900
_MAX_READ = 2**30  # a system call gives at most 2 GB
_CODE = "data", "text", "utils"
_LIBRARIES = "chardet", "inflect", "msgspec", "openpyxl", "pillow", "pillow-heif"

T = TypeVar("T")
_looks: dict[str, Callable[[str], Any]] = {}
_found: ContextVar[dict[str, dict[str, Any]] | None] = ContextVar("found", default=None)


def watched(look: Callable[[str], T]) -> Callable[[str], T]:
    """Marks a question about a path. An entry is made anew once an answer that it used changes."""
    name = look.__name__
    _looks[name] = look

    @functools.wraps(look)
    def ask(path: str) -> T:
        answer = look(path)
        if (found := _found.get()) is not None:
            found.setdefault(name, {}).setdefault(path, answer)
        return answer

    return ask


is_file, is_folder = watched(os.path.isfile), watched(os.path.isdir)


@watched
def content_of(path: str) -> str | None:
    """A hash of a file's bytes, or None if it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(local := local_path(path)):
            with open(local, "rb") as file:
                return _hash_on(hashlib.sha256(), file, os.path.getsize(local)).hexdigest()
    return None


@watched
def stamp_of(path: str) -> tuple[int, ...] | None:
    """What any write to a file changes, for files that are too large to hash."""
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return None


class Items(Sequence[Any]):
    """An entry's items, each decoded anew when it is asked for."""

    def __init__(self, source: bytes | int) -> None:
        """Take the entry's bytes, or its file's descriptor."""
        self._source = source
        if isinstance(source, int):
            weakref.finalize(self, os.close, source)
        self._size = os.fstat(source).st_size if isinstance(source, int) else len(source)
        end = self._size - _SUM_BYTES - 8
        count = int.from_bytes(self._read(end, end + 8), "little")
        self._offsets = np.frombuffer(self._read(end - 8 * (count + 1), end), "<i8")
        self.digest = self._read(end + 8, self._size).hex()

    def __len__(self) -> int:
        return len(self._offsets) - 2

    def __getitem__(self, index: Any) -> Any:
        return self._decode(range(len(self))[index])

    def notes(self) -> tuple[list[tuple[str, str]], dict[str, dict[str, Any]]]:
        """Each warning's logger and text, and each watched function's answers."""
        return self._decode(len(self))

    def _decode(self, index: int) -> Any:
        start, end = self._offsets[index : index + 2].tolist()
        return _Unpickler(io.BytesIO(self._read(start, end))).load()

    def _read(self, start: int, end: int) -> bytes:
        if isinstance(self._source, bytes):
            return self._source[start:end]
        # A mapped file would come to count whole in the memory of each process.
        parts = range(start, end, _MAX_READ)
        return b"".join(os.pread(self._source, min(end - at, _MAX_READ), at) for at in parts)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker gets the open file, since its name may be gone by then.
        if isinstance(self._source, int) and context.get_spawning_popen():
            return _inherited, (reduction.DupFd(self._source),)
        return Items, (self._read(0, self._size),)


def _inherited(descriptor: Any) -> Items:
    return Items(descriptor.detach())


class _Pickler(pickle.Pickler):
    dispatch_table = copyreg.dispatch_table | {BoxMode: lambda mode: (BoxMode, (mode.value,))}


class _Unpickler(pickle.Unpickler):
    """Builds plain values and `BoxMode`, so that an entry can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        if name != BoxMode.__name__:
            raise pickle.UnpicklingError(f"prepared annotations cannot hold {module}.{name}")
        return BoxMode


def remembered(key: Callable[[], Sequence[Any]], work: Callable[[], T]) -> T:
    """`prepared` for one value."""
    return prepared(key, lambda: [work()])[0]


def prepared(key: Callable[[], Sequence[Any]], work: Callable[[], Iterable[Any]]) -> Items:
    """The plain values that `work` gives, from the cache if they are there.

    One process does the work while the others wait. Without a usable cache, each does its own.

    Args:
        key: gives all that the values depend on, apart from `watched` functions. A None in it
            stands for something unknown, and then nothing is kept.
    """
    if None in (parts := key()):
        return Items(_packed("", work))
    name = hashlib.sha256(ascii([_code(), *parts]).encode()).hexdigest()[:32]
    path = cache_folder("annotations") / f"{name}{_SUFFIX}"
    if (items := _opened(path)) is None:
        with _alone(path):
            if (items := _opened(path)) is None:
                content = _packed(name, work)
                if len(content) <= MAX_BYTES and key() == parts:  # or a file changed meanwhile
                    _store(path, content)
                items = _opened(path)
                return Items(content) if items is None else items
    for source, message in items.notes()[0]:
        logging.getLogger(source).warning("%s", message)
    return items


@functools.cache
def _code() -> str:
    digest = hashlib.sha256(sys.version.encode())
    for library in _LIBRARIES:
        digest.update(repr([x.version for x in metadata.distributions(name=library)]).encode())
    for package in _CODE:
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.*")):
            if path.suffix in (".py", ".txt"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


@without_collector()
def _packed(name: str, work: Callable[[], Iterable[Any]]) -> bytes:
    file, offsets = io.BytesIO(), [0]

    def add(item: Any) -> None:
        _Pickler(file, protocol=5).dump(item)
        offsets.append(file.tell())

    with _noting() as notes:
        for item in work():
            add(item)
    add(notes)
    file.write(np.array([*offsets, len(offsets) - 1], "<i8").tobytes())
    digest = hashlib.sha256(name.encode())
    digest.update(file.getbuffer())
    file.write(digest.digest())
    return file.getvalue()


@contextlib.contextmanager
def _noting() -> Iterator[tuple[list[tuple[str, str]], dict[str, Any]]]:
    warnings, found, thread = list[tuple[str, str]](), dict[str, Any](), threading.get_ident()

    class Note(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                warnings.append((record.name, record.getMessage()))

    ours, handlers = logging.getLogger("detcap"), list[logging.Handler]([Note(logging.WARNING)])
    if logging.lastResort and not ours.hasHandlers():  # which any handler would silence
        handlers.append(logging.lastResort)
    with contextlib.ExitStack() as stack:
        stack.callback(_found.reset, _found.set(found))
        for handler in handlers:
            ours.addHandler(handler)
            stack.callback(ours.removeHandler, handler)
        yield warnings, found


@without_collector()
def _opened(path: Path) -> Items | None:
    """None for an entry that is missing, damaged or out of date."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size - _SUM_BYTES
            if _hash_on(hashlib.sha256(path.stem.encode()), file, size).digest() != file.read():
                return None
            items = Items(os.dup(file.fileno()))
    except OSError:
        return None
    for name, answers in items.notes()[1].items():
        if any(_looks[name](asked) != answer for asked, answer in answers.items()):
            return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the entries that were used last are removed last
    return items


def _hash_on(digest: Any, file: IO[bytes], count: int) -> Any:
    while count > 0 and (chunk := file.read(min(count, 2**20))):
        digest.update(chunk)
        count -= len(chunk)
    return digest


@contextlib.contextmanager
def _alone(path: Path) -> Iterator[None]:
    """The lock only saves work, so a failure to get it is none."""
    lock = FileLock(path.with_suffix(".lock"), timeout=_PATIENCE)
    with contextlib.suppress(OSError, NotImplementedError):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        yield
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):
                os.remove(lock.lock_file)
            lock.release()


def _store(path: Path, content: bytes) -> None:
    try:
        remove_partial(path.parent)
        _make_room(path.parent, len(content))
        with write_whole(path) as file:
            file.write(content)
    except OSError as error:
        message = (
            f"Cannot keep prepared annotations in {path.parent} ({os.strerror(error.errno or 0)}), "
            "so each start reads them anew; set DETCAP_CACHE to another folder"
        )
        log_first_n(logging.WARNING, message, name=__name__, key="message")


def _make_room(folder: Path, needed: int) -> None:
    entries = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):  # another process may have removed it
            entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 2):
        needed += size
        if needed > MAX_BYTES or count > MAX_ENTRIES:
            with contextlib.suppress(OSError):
                path.unlink()
