"""A JSON Lines file of results that a killed run can continue.

Beside OUT lies the hidden `.OUT.run`, in JSON: "version" (1), the "options" that shape the
captions, and the "folder" from which the records' paths start, relative to OUT's.
"""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Any

from ..utils.files import (
    check_version,
    locked,
    open_output,
    suffixed,
    write_json,
    write_whole,
    writing,
)
from ..utils.outputs import is_cut_record, is_record

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Journal:
    """The records of `--jsonl`. Entering it locks the file and readies it for `photos`.

    Args:
        path: "-" is standard output.
        options: a value for each flag that shapes the captions; a resumed run must have the same.
        resume: keep the records that are there, but for those of photos to try again.
    """

    def __init__(
        self, path: str, photos: Sequence[str], options: dict[str, Any], resume: bool
    ) -> None:
        self._path, self._photos, self._options = path, photos, options
        self._resume = resume and os.path.isfile(path)
        self._stack = contextlib.ExitStack()
        self._file: IO[bytes] = sys.stdout.buffer
        self._folder = os.getcwd()
        self._done: set[str] = set()
        self._heads: set[str] = set()  # of earlier records, where their options are not known

    def __enter__(self) -> "Journal":
        if self._path == "-":
            return self
        with contextlib.ExitStack() as stack:
            if os.path.isfile(self._path) or not os.path.exists(self._path):
                stack.enter_context(locked(self._beside(".lock"), self._path))
                if self._resume and any(self._lines()):
                    self._continue()
                else:
                    open_output(self._path, "wb").close()
                    self._note_options()
            self._file = stack.enter_context(open_output(self._path, "ab"))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        self._stack.close()

    def earlier(self) -> Iterator[dict[str, Any]]:
        """The records that were kept, with paths that hold from the current folder."""
        for line in self._lines() if self._resume else ():
            record = json.loads(line)
            yield record | {"file": _rebased(record["file"], self._folder, os.getcwd())}

    def has(self, photo: str) -> bool:
        """Whether an earlier run captioned it."""
        return _place(photo) in self._done

    def add(self, record: dict[str, Any]) -> None:
        """Append a record, and hand it to the system."""
        if self._heads and (heads := _heads(record)) and not heads & self._heads:
            raise ValueError(
                f"{self._path} has captions by {', '.join(sorted(self._heads))}, and these "
                f"options give {', '.join(sorted(heads))}; pass its options, or name another file"
            )
        record = record | {"file": _rebased(record["file"], os.getcwd(), self._folder)}
        with writing("standard output" if self._path == "-" else self._path):
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()

    def _continue(self) -> None:
        files = []
        for record in map(json.loads, self._lines()):
            files.append(record["file"])
            self._heads |= _heads(record)
        self._folder = self._find_folder(files, self._check_options())
        again = set(map(_place, self._photos))
        with write_whole(self._path) as file:
            for line in self._lines():
                record = json.loads(line)
                place = _place(os.path.join(self._folder, record["file"]))
                if "error" not in record:
                    self._done.add(place)
                if "error" not in record or place not in again:
                    file.write(line.rstrip() + b"\n")

    def _check_options(self) -> str | None:
        """The folder in which the earlier run began, if that was noted."""
        note = self._beside(".run")
        if not os.path.exists(note):
            logger.warning("%s does not say with which options it began; give the same", self._path)
            return None
        try:
            with open(note, "rb") as file:
                stored = json.load(file)
            version, folder = int(stored["version"]), str(stored["folder"])
            theirs = dict(stored["options"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{note} is damaged; delete it to resume unchecked") from None
        check_version(note, "run", version, FORMAT_VERSION)
        changes = [
            f"{flag} was {theirs.get(flag) or 'not given'}, and is {ours or 'not given'}"
            for flag, ours in (dict.fromkeys(theirs) | self._options).items()
            if (theirs.get(flag) or None) != (ours or None)
        ]
        if changes:
            raise ValueError(
                f"{self._path} was begun with other options: {'; '.join(changes)}. Pass the same, "
                f"or name another file. To mix them on purpose, delete {note}."
            )
        self._heads.clear()
        return os.path.realpath(os.path.join(os.path.dirname(note), folder))

    def _find_folder(self, files: Sequence[str], noted: str | None) -> str:
        here = os.getcwd()
        for folder in noted or here, here:
            if noted == here or any(os.path.exists(os.path.join(folder, x)) for x in files):
                return folder
        if set(map(os.path.basename, files)).isdisjoint(map(os.path.basename, self._photos)):
            return here
        raise ValueError(
            f"{self._path} has records of photos such as {files[0]}, which cannot be found from "
            "here and would be repeated; resume from the folder in which it was begun"
        )

    def _note_options(self) -> None:
        note = self._beside(".run")
        folder = os.path.relpath(self._folder, os.path.dirname(note))
        write_json(note, {"version": FORMAT_VERSION, "folder": folder, "options": self._options})

    def _lines(self) -> Iterator[bytes]:
        """The whole records. A last line that was cut short is passed over."""
        with open(self._path, "rb") as file:
            for number, line in enumerate(file, 1):
                if is_record(line):
                    yield line
                elif line.strip() and not is_cut_record(line):
                    raise ValueError(
                        f"{self._path}: line {number} is not a record of `detcap caption`; name "
                        "another file"
                    )

    def _beside(self, suffix: str) -> str:
        folder, name = os.path.split(os.path.realpath(self._path))
        return os.path.join(folder, suffixed(f".{name}", suffix))


def _heads(record: dict[str, Any]) -> set[str]:
    return {caption["head"] for caption in record.get("captions", ())}


def _place(path: str) -> str:
    """The same for all routes to a photo's folder. Two links to one photo stay two photos."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _rebased(path: str, start: str, new_start: str) -> str:
    if start == new_start or os.path.isabs(path):
        return path
    return os.path.relpath(_place(os.path.join(start, path)), new_start)
