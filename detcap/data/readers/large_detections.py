"""Boxes for more photos than memory holds.

Entries and photos are sorted on the disk into groups whose names may fit one another, and each
group is then matched as a whole file would be.
"""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import ijson

from ...structures import Record
from ...utils.disk import DiskDict, DiskGroups
from ...utils.files import file_digest
from ...utils.reading import is_json_lines, parse_json
from . import detections, ultralytics
from .detections import Detection
from .json_rows import objects_among
from .rows import reference_in

# The entries that show whether a file's boxes are in pixels, and which tool wrote it.
_SAMPLE = 1000
# What names that fit each other have in common: the number or stem, without prefix and suffixes.
_AFFIXES = re.compile(r"^[0-9a-f]{8}-|(?:\.[a-z][a-z0-9]{1,4})+$")
_NUMBERED = re.compile(r"(?:\D|20\d\d[-_ ])*0*([0-9]+)")


def detections_on_disk(
    path: str, photos: Iterable[str], categories: dict[int, str], classes: str | None = None
) -> Mapping[str, list[Detection]]:
    """`detections_for` as a map from each photo to its boxes.

    Memory does not grow if the file is JSON or JSON Lines in plain UTF-8. Others are read whole.

    Args:
        path, categories, classes: as for `detections_for`.
        photos: their paths.
    """
    try:
        index = _Index(path, categories, classes)
    except (ijson.JSONError, UnicodeDecodeError):
        photos = list(photos)
        boxes = detections.detections_for(path, photos, categories, classes)
        return dict(zip(photos, boxes, strict=True))
    groups, found = DiskGroups[str, str](), DiskDict[str, list[Detection]]()
    for photo in photos:
        groups.add(index.group_of(photo), photo)
    unnamed, count = list[str](), 0
    for group in groups:
        records: list[Record] = [{"image_id": (x,), "file_name": x} for x in groups[group]]
        own = detections.assign_boxes(index.entries[group], index.names, records, path)
        for record in records:
            found[record["file_name"]] = own.get(record["image_id"], [])
            if record["image_id"] not in own:
                unnamed, count = [*unnamed, record["file_name"]][:4], count + 1
    listed = [reference_in(where, row) for where, row, _ in index.sample[:4]]
    detections.check_unnamed(path, listed, unnamed, count, len(found))
    return found


class _Index:
    """A file's entries by group. Raises `ijson.JSONError` if it cannot be read in parts."""

    def __init__(self, path: str, names: dict[int, Any], classes: str | None) -> None:
        self.entries = DiskGroups[str, detections.Entry]()
        self.sample: list[detections.Entry] = []
        self._by_content = DiskDict[str, str | None]()  # None if several entries have it
        numbers: set[int] = set()
        for where, row in objects_among(_values_in(path), skip_errors=True):
            (entry,) = detections.checked_entries([(where, row)])
            reference = reference_in(where, row)
            self.entries.add(group := _group(str(reference.name or reference.image_id)), entry)
            numbers |= detections.class_numbers([entry])
            if digest := entry.checked.sha256:
                self._by_content[digest] = None if digest in self._by_content else group
            if len(self.sample) < _SAMPLE:
                self.sample.append(entry)
        self.names = detections.names_in_file(path, self.sample, numbers, names, classes)

    def group_of(self, photo: str) -> str:
        """That of the photo's name, unless a record of another name has its content."""
        digest = file_digest(photo) if self._by_content else None
        return (digest and self._by_content.get(digest)) or _group(photo)


def _values_in(path: str) -> Iterator[tuple[str, Any]]:
    if not os.path.isfile(path) or ultralytics.holds_results(path):
        raise ijson.JSONError
    with open(path, "rb") as file:
        start = file.read(2**20)
        file.seek(0)
        if b"\n" in start.strip() and is_json_lines(start.decode(errors="replace")):
            for number, line in enumerate(file, 1):
                if text := line.decode("utf-8-sig").strip():
                    yield (where := f"{path}: line {number}"), parse_json(text, where)
        elif start.lstrip().startswith(b"["):
            for i, value in enumerate(ijson.items(file, "item", use_float=True)):
                yield f"{path}: entry {i}", value
        else:
            raise ijson.JSONError


def _group(name: str) -> str:
    name = re.split(r"[/\\]", unicodedata.normalize("NFC", name).lower())[-1]
    number = _NUMBERED.fullmatch(stem := _AFFIXES.sub("", name))
    return number[1] if number else stem
