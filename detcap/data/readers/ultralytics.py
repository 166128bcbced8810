"""Ultralytics' results: a `.txt` or a `.json` for each photo, and the names of their classes."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from ...structures import Record
from ...utils.reading import numbered_lines, read_bytes, read_json, read_text
from ..matching import Reference, match_photos
from ..photos import UnreadablePhoto, photo_size
from . import schema
from .classes import read_class_names
from .schema import DetectionEntry, Number

_NAME_LISTS = "classes.txt", "*.names", "*.labels"
_LEVELS_UP = 2  # from labels/train or train/labels


class _Entry(Struct):
    name: str
    confidence: Number
    box: dict[str, Number]


def holds_results(path: str) -> bool:
    """Whether a path is a folder of such files, or one of them."""
    if os.path.isdir(path):
        return True
    start = read_bytes(path, 1000)
    if path.lower().endswith(".txt"):
        return not re.search(rb"[\[{]", start)
    return b'"confidence"' in start and b'"x1"' in start


def read_results(
    path: str, records: Sequence[Record], classes: str | None
) -> list[list[dict[str, Any]]]:
    """Each record's "detections". One without a file has none, which is how Ultralytics says so.

    Args:
        path: a folder of results, or one photo's.
        records: the photos, each with a "file_name".
        classes: what names the class numbers, as `--classes`.
    """
    photos = [record["file_name"] for record in records]
    root = Path(path)
    files = [x for x in sorted(root.rglob("*")) if x.suffix.lower() in (".txt", ".json")]
    files = [x for x in files if x.name not in _NAME_LISTS] if root.is_dir() else [root]
    named = [(Reference(None, _photo_name(file, root)), file) for file in files]
    positions = match_photos(dict(named), [{"file_name": photo} for photo in photos], path)
    if not root.is_dir() and len(photos) == 1 and root.suffix.lower() == ".json":
        positions = {named[0][0]: 0}
    if not positions:
        raise ValueError(
            f"{path} has the results of none of these photos; it must be a folder with a.txt or "
            "a.json for a.jpg"
        )
    found: list[list[dict[str, Any]]] = [[] for _ in photos]
    taken: dict[int, Path] = {}
    has_numbers = any(file.suffix.lower() == ".txt" for x, file in named if x in positions)
    names = class_names(path, classes) if has_numbers else []
    for reference, file in (pair for pair in named if pair[0] in positions):
        if taken.setdefault(at := positions[reference], file) != file:
            raise ValueError(
                f"both {taken[at]} and {file} have the boxes of {photos[at]}; keep one"
            )
        is_text = file.suffix.lower() == ".txt"
        boxes = _from_text(str(file), names) if is_text else _from_json(str(file))
        schema.check_box_count(str(file), photos[at], len(boxes))
        boxes = [x for x in boxes if x["box"][0] < x["box"][2] and x["box"][1] < x["box"][3]]
        if boxes and (is_text or all(max(x["box"]) < 1.1 for x in boxes)):
            size = size_of(records[at]) or (1, 1)
            for x in boxes:
                x["box"] = [a * b for a, b in zip(x["box"], size * 2, strict=True)]
        found[at] = boxes
    return found


def size_of(record: Record) -> tuple[int, int] | None:
    """The width and height that a record states, or else its photo has."""
    if record.get("width") and record.get("height"):
        return record["width"], record["height"]
    with contextlib.suppress(UnreadablePhoto):  # whoever needs the photo reports it
        return photo_size(record["file_name"])
    return None


def is_validation_file(
    path: str, given: Sequence[dict[str, Any]], boxes: Sequence[DetectionEntry]
) -> bool:
    """Whether results in COCO's format may be from Ultralytics' validation, which counts from 1.

    Such a file has its usual name, or its ids are the photos' stems, or it rounds as that does.

    Args:
        path: the results file.
        given: its objects as they are written.
        boxes: the same, checked.
    """

    def decimals(values: Sequence[float]) -> int:
        return next((n for n in range(6) if all(round(x, n) == x for x in values)), 6)

    if os.path.basename(path).lower().startswith("predictions.json"):
        return True
    if all(x.get("image_id") == os.path.splitext(str(x.get("file_name")))[0] for x in given):
        return True
    sides = [side for x in boxes[:1000] for side in x.bbox or ()]
    return (decimals(sides), decimals([x.score or 0 for x in boxes[:1000]])) == (3, 5)


def name_files(path: str) -> list[str]:
    """The files that list classes in the results' folder, or in the nearest one above it."""
    start = Path(os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path)))
    for folder in [start, *start.parents][: _LEVELS_UP + 1]:
        files = [x for pattern in _NAME_LISTS for x in folder.glob(pattern) if x.is_file()]
        configs = (
            x for pattern in ("*.yaml", "*.yml") for x in folder.glob(pattern) if x.is_file()
        )
        files += [
            x for x in configs if re.search(rb"(?m)^\W{0,3}names:", read_bytes(str(x), 2**20))
        ]
        if files:
            return sorted(map(str, files))
    return []


def class_names(path: str, classes: str | None) -> list[str]:
    """The names of the class numbers in `path`: from `classes`, or else from the files near it."""
    files = [classes] if classes else name_files(path)
    lists = list(map(read_class_names, files))
    if lists and all(names == lists[0] for names in lists):
        return lists[0]
    cause = (
        f"{' and '.join(files)} differ"
        if files
        else "no data.yaml, classes.txt or .names file is near"
    )
    raise ValueError(
        f"{path} has YOLO's class numbers, and {cause}. Pass --classes (in a config, "
        "DATASETS.DETECTION_CLASSES) with a file of their names, with coco for YOLO's usual 80, "
        "or with the instances file whose category ids they are."
    )


def _photo_name(file: Path, root: Path) -> str:
    folders = file.relative_to(root).parts[:-1]
    return "/".join([*(x for x in folders if x != "labels"), file.stem])


def _from_text(path: str, names: list[str]) -> list[dict[str, Any]]:
    boxes = []
    for where, line in numbered_lines(read_text(path), path) if os.path.getsize(path) else ():
        try:
            label, x, y, width, height, *rest = map(float, line.split())
        except ValueError:
            rest = [0.0] * 2
        if len(rest) > 1 or not label.is_integer() or label < 0:
            raise ValueError(
                f'{where} is not "class x y width height [confidence]"; for masks, poses, rotated '
                "boxes or tracks, save each photo's `to_json()` instead"
            )
        if not all(-0.1 < value < 1.1 for value in (x, y, width, height, *rest)):
            raise ValueError(f"{where}: its box and confidence must run from 0 to 1")
        if label >= len(names):
            raise ValueError(f"{where} has class {label:.0f}, but {len(names)} classes are named")
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        boxes.append({"box": box, "label": names[int(label)], "score": rest[0] if rest else 1.0})
    return boxes


def _from_json(path: str) -> list[dict[str, Any]]:
    if not isinstance(entries := read_json(path), list):
        raise ValueError(f"{path} must hold the list that Ultralytics' `to_json()` gives")
    boxes = []
    for i, entry in enumerate(schema.convert(entries, _Entry, lambda i: f"{path}: entry {i}")):
        if not {"x1", "y1", "x2", "y2"} <= set(entry.box):
            raise ValueError(f'{path}: the "box" of entry {i} needs x1, y1, x2 and y2')
        # A rotated box has four corners.
        xs, ys = ([v for key, v in entry.box.items() if key.startswith(axis)] for axis in "xy")
        box = min(xs), min(ys), max(xs), max(ys)
        boxes.append({"box": box, "label": entry.name, "score": entry.confidence})
    return boxes
