"""Collections in a temporary file, for what grows with the number of photos.

SQLite holds up to 500 KB of each in memory, and deletes the file however the process ends. A key is
known by its `repr`, values are copies, and forked processes must leave a collection alone.
"""

import pickle
import sqlite3
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class _Table:
    def __init__(self, unique: str) -> None:
        self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._run("PRAGMA journal_mode = OFF")
        self._run("PRAGMA cache_size = -500")
        self._run("CREATE TABLE pairs (key, pair)")
        self._run(f"CREATE {unique} INDEX keys ON pairs (key)")

    def _run(self, query: str, *values: Any) -> list[Any]:
        try:
            return self._db.execute(query, values).fetchall()
        except sqlite3.OperationalError as error:
            raise OSError(
                f"cannot write a temporary file: {error}; set TMPDIR to a folder with room"
            ) from None

    def _put(self, key: Any, value: Any) -> None:
        self._run("REPLACE INTO pairs VALUES (?, ?)", repr(key), pickle.dumps((key, value)))

    def _get(self, key: Any) -> list[Any]:
        rows = self._run("SELECT pair FROM pairs WHERE key = ? ORDER BY rowid", repr(key))
        return [pickle.loads(pair)[1] for (pair,) in rows]


class DiskDict(_Table, MutableMapping[K, V]):
    """A dict, in the order in which its keys were last set."""

    def __init__(self, pairs: Any = ()) -> None:
        super().__init__("UNIQUE")
        self.update(pairs)

    def __setitem__(self, key: K, value: V) -> None:
        self._put(key, value)

    def __getitem__(self, key: K) -> V:
        if not (found := self._get(key)):
            raise KeyError(key)
        return found[0]

    def __delitem__(self, key: K) -> None:
        if key not in self:
            raise KeyError(key)
        self._run("DELETE FROM pairs WHERE key = ?", repr(key))

    def __iter__(self) -> Iterator[K]:
        last = 0  # a page at a time, so that keys may be deleted meanwhile
        query = "SELECT rowid, pair FROM pairs WHERE rowid > ? ORDER BY rowid LIMIT 64"
        while rows := self._run(query, last):
            last = rows[-1][0]
            yield from (pickle.loads(pair)[0] for _, pair in rows)

    def __len__(self) -> int:
        return self._run("SELECT count(*) FROM pairs")[0][0]

    def __bool__(self) -> bool:
        return bool(self._run("SELECT 1 FROM pairs LIMIT 1"))


class DiskGroups(_Table, Generic[K, V]):
    """A list for each key."""

    def __init__(self) -> None:
        super().__init__("")

    def add(self, key: K, value: V) -> None:
        """Append to a key's list."""
        self._put(key, value)

    def __getitem__(self, key: K) -> list[V]:
        return self._get(key)

    def __iter__(self) -> Iterator[K]:
        last = ""
        query = "SELECT key, pair FROM pairs WHERE key > ? ORDER BY key LIMIT 1"
        while rows := self._run(query, last):
            ((last, pair),) = rows
            yield pickle.loads(pair)[0]
