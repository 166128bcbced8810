"""A JSON Lines file of results that a killed run can continue."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import IO, Any

_START = b'{"file": '


class Journal:
    def __init__(self, path: str, resume: bool) -> None:
        """The path "-" is standard output. Without `resume`, an existing file is emptied."""
        self._path = path
        self._resume = resume
        self._stack = contextlib.ExitStack()
        self._file: IO[bytes] = sys.stdout.buffer

    def __enter__(self) -> "Journal":
        if self._path != "-":
            os.makedirs(os.path.dirname(self._path) or ".", exist_ok=True)
            self._file = self._stack.enter_context(
                open(self._path, "a+b" if self._resume else "ab")
            )
            if os.path.isfile(self._path):
                self._lock()
                if not self._resume:
                    self._file.truncate(0)
        return self

    def __exit__(self, *_: Any) -> None:
        self._stack.close()

    def earlier(self) -> Iterator[dict[str, Any]]:
        """The records that are there. A last line that a kill cut short is removed."""
        if not self._resume:
            return
        end = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                self._file.truncate(end)
                break
            end += len(line)
            if line.strip():
                yield self._parse(line, number)

    def add(self, record: dict[str, Any]) -> None:
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()

    def _parse(self, line: bytes, number: int) -> dict[str, Any]:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record = json.loads(line)
            if isinstance(record["file"], str) and ("error" in record or "captions" in record):
                return record
        raise ValueError(
            f"{self._path}: line {number} is not a record of `detcap caption`; name another file"
        )

    def _lock(self) -> None:
        """Two runs on one file would repeat each other."""
        try:
            import fcntl

            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._stack.close()
            raise OSError(f"another run is writing {self._path}; wait for it to end") from None
        except (ImportError, OSError):  # Windows, and some network disks, have no such locks
            pass
