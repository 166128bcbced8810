"""A JSON Lines file of results that a killed run can continue.

Beside OUT lies its note, the hidden `.OUT.run`, in JSON: "version" (1), the "options" that change
captions, and the "folder" from which the records' paths start, relative to OUT's. A run that
replaces OUT writes the hidden `.OUT.new`, which takes OUT's place when the run ends.
"""

import contextlib
import hashlib
import json
import logging
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..data.photos import UnreadablePhoto, photo_bytes
from ..utils.disk import DiskDict
from ..utils.files import (
    check_version,
    file_digest,
    has_content,
    locked,
    open_output,
    write_json,
    write_whole,
    writing,
)
from ..utils.reading import is_url
from .outputs import beside, finish_replacement, start_replacement

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class _Earlier(NamedTuple):
    """What decides whether an earlier record stays."""

    file: str
    sha256: str | None  # None for a failure, and in older records
    failed: bool


class Journal:
    """The records of `--jsonl`. Entering locks and reads the file; only `start` changes it.

    Args:
        path: "-" is standard output.
        photos: those of this run.
        options: what changes captions; a resumed run must have the same. A flag that the note
            lacks was not given. Any other entry that it lacks is newer than it, and goes unchecked.
        resume: keep the earlier records that still hold.
        overwrite: with `resume`, continue an interrupted replacement of the file, if there is one.

    Attributes:
        done: the photos that have a record already.
    """

    def __init__(
        self,
        path: str,
        photos: Iterable[str],
        options: dict[str, Any],
        resume: bool,
        overwrite: bool,
    ) -> None:
        self._target = self._path = path
        self._is_file = path != "-" and (os.path.isfile(path) or not os.path.exists(path))
        self._photos = DiskDict[str, str]((_place(x), x) for x in (photos if resume else ()))
        self._options, self._resume, self._overwrite = options, resume, overwrite
        self._stack = contextlib.ExitStack()
        self._file: IO[bytes] | None = None
        self._folder = os.getcwd()
        self._digests = DiskDict[str, str | None]()
        self._kept = DiskDict[int, str]()  # each kept record's number, and its photo's path now
        self._unchecked_heads: set[str] = set()  # of earlier records whose options are not known
        self._captioned = False
        self.done = DiskDict[str, None]()

    def __enter__(self) -> "Journal":
        if self._is_file:
            with contextlib.ExitStack() as stack:
                stack.enter_context(locked(beside(self._target, ".lock"), self._target))
                new = beside(self._target, ".new")
                if not self._resume:
                    self._path = new if has_content(self._target) else self._target
                elif self._overwrite and has_content(new):
                    self._path = new
                if self._resume and has_content(self._path):
                    self._read_earlier()
                self._stack = stack.pop_all()
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        with self._stack:
            if self._file is None or self._path == self._target:
                return
            if not self._captioned:
                self._discard_new()
                logger.warning("No caption was written, so %s is left as it was", self._target)
            elif error_type is None:
                self._replace_target()
            else:
                message = "%s is left as it was; to finish replacing it, pass --resume --overwrite"
                logger.warning(message, self._target)

    def start(self) -> None:
        """Drop the records that no longer hold, and open the file for new ones."""
        if self._is_file:
            if self._path == self._target:
                self._discard_new()
            if self._kept:
                with write_whole(self._path) as file:
                    for number, record in enumerate(self._records()):
                        if number in self._kept:
                            file.write(_line(record | {"file": self._kept[number]}))
            elif self._path == self._target:
                open_output(self._path, "wb").close()
            else:
                start_replacement(self._target)
            if not self._unchecked_heads:
                note = beside(self._path, ".run")
                folder = os.path.relpath(self._folder, os.path.dirname(note))
                about = {"version": FORMAT_VERSION, "folder": folder, "options": self._options}
                write_json(note, about)
        if self._path == "-":
            self._file = sys.stdout.buffer
        else:
            self._file = self._stack.enter_context(open_output(self._path, "ab"))

    def earlier_files(self) -> Iterator[str]:
        """The photos of the kept records, as paths from the current folder."""
        return (_rebased(file, self._folder, os.getcwd()) for file in self._kept.values())

    def earlier(self) -> Iterator[dict[str, Any]]:
        """The kept records, each naming its photo as this run does. Call it after `start`."""
        for file, record in zip(self.earlier_files(), self._records(), strict=False):
            yield record | {"file": self._photos.get(_place(file), file)}

    def add(self, record: dict[str, Any]) -> None:
        """Append a record, and flush it."""
        assert self._file is not None
        theirs, ours = self._unchecked_heads, _heads(record)
        if theirs and ours and not theirs & ours:
            raise ValueError(
                f"{self._target} has captions by {', '.join(sorted(theirs))}, and these options "
                f"give {', '.join(sorted(ours))}; pass its options, or name another file"
            )
        record = record | {"file": _rebased(record["file"], os.getcwd(), self._folder)}
        with writing("standard output" if self._path == "-" else self._target):
            self._file.write(_line(record))
            self._file.flush()
        self._captioned |= bool(ours)

    def _read_earlier(self) -> None:
        numbered = DiskDict[int, _Earlier]()
        for number, record in enumerate(self._records()):
            numbered[number] = _Earlier(record["file"], record.get("sha256"), "error" in record)
            self._unchecked_heads |= _heads(record)
        if not (earlier := numbered.values()):
            return
        self._captioned, here = bool(self._unchecked_heads), os.getcwd()
        noted = self._check_note() or here

        def has_photos(folder: str) -> bool:
            return any(self._is_current(record, folder) for record in earlier)

        # The noted folder is wrong once it is renamed, or once OUT and its note are moved.
        self._folder = here if not has_photos(noted) and has_photos(here) else noted
        self._match(earlier)
        if any(not (x.sha256 or x.failed) for x in earlier):
            message = '%s has records without a "sha256", so a change to their photos goes unseen'
            logger.warning(message, self._target)

    def _match(self, earlier: Collection[_Earlier]) -> None:
        """Decide which records stay, and for which photos."""
        lost = DiskDict[int, _Earlier]()  # the records whose photo has changed, moved or gone
        changed = DiskDict[str | None, None]()
        for number, record in enumerate(earlier):
            path = _rebased(record.file, self._folder, os.getcwd())
            photo = self._photos.get(_place(path))
            if record.failed:
                if photo is None and os.path.exists(path):  # those of this run are tried again
                    self._kept[number] = record.file
            elif self._is_current(record, self._folder):
                self._kept[number] = record.file
                if photo:
                    self.done[photo] = None
            else:
                lost[number], changed[photo] = record, None
        if lost:
            self._follow_moves(lost, changed)
            kept = self._kept
            self._kept = DiskDict((i, kept[i]) for i in range(len(earlier)) if i in kept)

    def _follow_moves(
        self, lost: MutableMapping[int, _Earlier], changed: Mapping[str | None, None]
    ) -> None:
        """Give lost records to the new photos of the same content. Drop those of changed photos."""
        # For each content, a queue of photos: the range of their places in `free`.
        by_content, free = DiskDict[object, range](), DiskDict[tuple[object, int], str]()
        new_names, renamed = DiskDict[str, None](), DiskDict[str, str]()  # files; folders
        for photo in (x for x in self._photos.values() if x not in self.done):
            new_names[os.path.basename(photo)] = None
            same = by_content.setdefault(key := self._key(photo, self._digest(photo)), range(0))
            if photo not in changed:  # or it would keep the text and drawing of another photo
                free[key, same.stop], by_content[key] = photo, range(same.stop + 1)
        for number, (file, sha256, _) in lost.items():
            if sha256 and (same := by_content.get(key := self._key(file, sha256), range(0))):
                photo, by_content[key] = free[key, same.start], same[1:]
                self.done[photo] = None
                self._kept[number] = _rebased(photo, os.getcwd(), self._folder)
                renamed[os.path.dirname(file)] = os.path.dirname(self._kept[number])
                del lost[number]
        for number, (file, sha256, _) in lost.items():
            folder, name = os.path.split(file)
            if not sha256 and name in new_names:
                raise ValueError(
                    f"{self._target} has a record of {file}, which cannot be found from here and "
                    "might be repeated; resume from the folder in which it was begun, with the "
                    "photos under their old paths, or delete such records"
                )
            if self._key(file, sha256) in by_content:  # an equal record has taken its photo
                continue
            moved = os.path.join(renamed.get(folder, folder), name)
            places = (_rebased(x, self._folder, os.getcwd()) for x in (file, moved))
            if not any(self._digest(x) not in (None, sha256) for x in places):  # it may come back
                self._kept[number] = file

    def _is_current(self, record: _Earlier, folder: str) -> bool:
        """Whether the record's photo is at its path and, as far as can be told, unchanged."""
        path = _rebased(record.file, folder, os.getcwd())
        if record.sha256:
            return self._digest(path) == record.sha256
        return not record.failed and (is_url(path) or os.path.exists(path))

    def _digest(self, path: str) -> str | None:
        if path not in self._digests:
            self._digests[path] = self._read_digest(path)
        return self._digests[path]

    def _read_digest(self, path: str) -> str | None:
        if is_url(path) and path in self._photos:  # no other address in OUT is contacted
            with contextlib.suppress(UnreadablePhoto):
                return hashlib.sha256(photo_bytes(path)).hexdigest()
        return file_digest(path)

    def _key(self, file: str, sha256: str | None) -> object:
        # Given boxes are looked up by a photo's name, so under another name it may get others.
        return sha256, "--detections" in self._options and os.path.basename(file)

    def _check_note(self) -> str | None:
        """Refuse other options than the noted ones, and return the noted folder."""
        note = beside(self._path, ".run")
        if not os.path.exists(note):
            logger.warning("%s does not say with which options it began; give the same", self._path)
            return None
        try:
            stored = json.loads(Path(note).read_bytes())
            version, folder = int(stored["version"]), str(stored["folder"])
            theirs = dict(stored["options"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{note} is damaged; delete it to resume unchecked") from None
        check_version(note, "run", version, FORMAT_VERSION)
        changes = [
            f"{flag} was {theirs.get(flag) or 'not given'}, and is {ours or 'not given'}"
            for flag, ours in (dict.fromkeys(theirs) | self._options).items()
            if (flag in theirs or flag.startswith("--"))
            and (theirs.get(flag) or None) != (ours or None)
        ]
        if changes:
            raise ValueError(
                f"{self._path} was begun with other options: {'; '.join(changes)}. Pass the same, "
                f"or name another file. To mix them on purpose, delete {note}."
            )
        self._unchecked_heads.clear()
        return os.path.realpath(os.path.join(os.path.dirname(note), folder))

    def _records(self) -> Iterator[dict[str, Any]]:
        """The whole records. A last line that a kill cut short is passed over."""
        with open(self._path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    is_cut = not line.endswith(b"\n") and b'{"file": '.startswith(line[:9])
                    if is_cut or not line.strip():
                        continue
                    record = None
                if not _is_record(record):
                    raise ValueError(
                        f"{self._path}: line {number} is not a record of `detcap caption`; name "
                        "another file"
                    )
                yield record

    def _replace_target(self) -> None:
        # A kill between these steps leaves records without a note, never with another run's.
        note = Path(beside(self._target, ".run"))
        with writing(self._target):
            note.unlink(missing_ok=True)
            finish_replacement(self._target)
            with contextlib.suppress(FileNotFoundError):
                os.replace(beside(self._path, ".run"), note)

    def _discard_new(self) -> None:
        new = beside(self._target, ".new")
        for path in new, beside(new, ".run"):
            Path(path).unlink(missing_ok=True)


def _is_record(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("file"), str):
        return False
    return "error" in value or {"width", "height", "captions", "detections"} <= set(value)


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _heads(record: dict[str, Any]) -> set[str]:
    return {caption["head"] for caption in record.get("captions", ())}


def _place(path: str) -> str:
    """A path that is the same by every route to its folder. Two links to a photo stay two."""
    folder, name = os.path.split(path)
    return path if is_url(path) else os.path.join(os.path.realpath(folder), name)


def _rebased(path: str, start: str, new_start: str) -> str:
    """A path from the folder `start`, as a path from `new_start`."""
    if start == new_start or os.path.isabs(path) or is_url(path):
        return path
    return os.path.relpath(_place(os.path.join(start, path)), new_start)
