"""The images that weights have learned from, in about three bytes a fingerprint.

An image has up to two fingerprints. One is of its file's content, and survives renaming. The other
is of its id and captions, and survives resizing or having no photo at all.

Format 1 is JSON: "version", and "fingerprints", the sorted 40-bit values' differences as
little-endian 64-bit integers, byte plane by byte plane, through zlib and base64.
"""

import base64
import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..structures import Record
from ..utils.files import check_version
from ..utils.store import cached
from .catalog import Records

FORMAT_VERSION = 1
# Reading all of COCO's 19 GB would delay each run by minutes.
_SAMPLE_BYTES = 2**14
_MAX_BYTES = 8 * 10**8


class SeenImages:
    """A set of images. With COCO in it, fewer than one other image in a million is mistaken."""

    def __init__(self, fingerprints: Iterable[int] = ()) -> None:
        self._sorted = np.unique(np.fromiter(fingerprints, "<u8"))

    @classmethod
    def of(cls, records: Iterable[Record]) -> "SeenImages":
        """The images of a data set's records."""
        return cls(value for record in records for value in _fingerprints(record))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "SeenImages":
        """The reverse of `to_json`."""
        check_version("the list of seen images", "seen-images", stored["version"], FORMAT_VERSION)
        planes = zlib.decompressobj().decompress(
            base64.b64decode(stored["fingerprints"]), _MAX_BYTES
        )
        steps = np.frombuffer(planes, np.uint8).reshape(8, -1).T.copy().view("<u8")
        return cls(steps.cumsum())

    def to_json(self) -> dict[str, Any]:
        """The stored form."""
        steps = np.diff(self._sorted, prepend=np.uint64(0))
        planes = steps.view(np.uint8).reshape(-1, 8).T.tobytes()
        packed = base64.b64encode(zlib.compress(planes)).decode()
        return {"version": FORMAT_VERSION, "fingerprints": packed}

    def __or__(self, other: "SeenImages") -> "SeenImages":
        return SeenImages(np.concatenate([self._sorted, other._sorted]))

    def __contains__(self, record: Record) -> bool:
        values = np.fromiter(_fingerprints(record), "<u8")
        first, last = (self._sorted.searchsorted(values, side) for side in ("left", "right"))
        return bool((first < last).any())


def seen_in(sets: Sequence[Records]) -> SeenImages:
    """The images of these data sets. At COCO's size that takes seconds, so it is kept."""
    stored = cached(
        lambda: ["seen", FORMAT_VERSION, *(records.digest for records in sets)],
        lambda: SeenImages.of(record for records in sets for record in records).to_json(),
    )
    return SeenImages.from_json(stored)


def _fingerprints(record: Record) -> Iterator[int]:
    if record.get("captions") and "image_id" in record:
        # Copies of a data set differ in spaces, capitals and the order of the captions.
        captions = sorted({re.sub(r"\W+", "", text.lower()) for text in record["captions"]})
        text = " ".join([str(record["image_id"]).lstrip("0"), *captions])
        yield _hash(text.encode(errors="surrogatepass"))
    if (content := content_fingerprint(record.get("file_name", ""))) is not None:
        yield content


def content_fingerprint(path: str) -> int | None:
    """A hash of a file's size and middle, or None if it cannot be read."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _SAMPLE_BYTES) // 2)
        return _hash(b"%d " % size + file.read(_SAMPLE_BYTES))


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:5], "big")
