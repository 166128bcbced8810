"""A data set's records, which stay packed until one is asked for."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ..structures import Record
from ..text import tokenizer
from ..text.lexicon import Lexicon
from ..utils.reading import without_collector
from .prepared import remembered

T = TypeVar("T")
_NAMING = "image_id", "file_name", "imgid", "height", "width"


def outline(record: Record) -> Record:
    """The little of a record that is needed to find its photo, and to tell whether it can train."""
    return {key: record[key] for key in _NAMING if key in record} | {
        "captioned": bool(record.get("captions")),
        "labelled": "annotations" in record,
        "has_object": any(not box.get("iscrowd") for box in record.get("annotations", ())),
    }


@dataclass(frozen=True, eq=False)
class Records(Sequence[Record]):
    """Those of a source's records that are at `positions`."""

    rows: Sequence[Record]
    all_outlines: Callable[[], list[Record]]
    positions: np.ndarray
    source_digest: str | None = None
    """A hash of `rows`, if they are packed."""
    added: dict[str, tuple[Sequence[Any], np.ndarray]] = field(default_factory=dict)
    """More keys: the values of each, and which of those each record has."""

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Records":
        """Records that are in memory."""
        return cls(records, partial(_outlines, records), np.arange(len(records)))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Any:
        record = self.rows[int(self.positions[index])]
        more = {key: values[int(which[index])] for key, (values, which) in self.added.items()}
        return record | more if more else record

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    @without_collector()
    def unpacked(self) -> list[Record]:
        """All of them, which at COCO's size takes gigabytes."""
        return list(self)

    @without_collector()
    def outlines(self) -> list[Record]:
        """Each record's `outline`."""
        return list(map(self.all_outlines().__getitem__, self.positions.tolist()))

    def where(self, flags: Iterable[bool]) -> "Records":
        """Those whose flag is set."""
        keep = np.fromiter(flags, bool, len(self))
        added = {key: (values, which[keep]) for key, (values, which) in self.added.items()}
        return replace(self, positions=self.positions[keep], added=added)

    def with_key(self, key: str, values: Sequence[Any]) -> "Records":
        """With one of `values` for each record."""
        return replace(self, added=self.added | {key: (values, np.arange(len(self)))})

    @property
    def digest(self) -> str | None:
        """A hash of the records without their added keys, if they are packed."""
        if self.source_digest is None:
            return None
        return hashlib.sha256(self.source_digest.encode() + self.positions.tobytes()).hexdigest()


def summary(sets: Sequence[Records], options: Sequence[Any], work: Callable[[], T]) -> T:
    """What `work` makes of records, which is kept between runs if they are all packed.

    `options` name the work, and have all else that it depends on, as the key of `prepared`.
    """
    key = [*(records.digest for records in sets), *options]
    return work() if None in key else remembered(lambda: key, work)


def tokenizer_key(name: str) -> str | None:
    """A tokenizer as an option of `summary`. A user's own is unknown, since it may be edited."""
    module = getattr(tokenizer.get_tokenizer(name), "__module__", None)
    return name if module == tokenizer.__name__ else None


def lexicon_key(lexicon: Lexicon) -> Any:
    """The same for a lexicon."""
    return tokenizer_key(lexicon.tokenizer) and (lexicon.tokenizer, lexicon.names)


def _outlines(records: Sequence[Record]) -> list[Record]:
    return list(map(outline, records))
