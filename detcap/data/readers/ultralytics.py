"""Ultralytics' results: for each photo, a `.txt` from `save_txt` or a `.json` from `to_json`."""

import contextlib
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from ...utils.reading import numbered_lines, read_bytes, read_json, read_text
from ..matching import Reference, match_photos
from ..photos import UnreadablePhoto, read_photo
from . import schema
from .classes import read_class_names
from .schema import Number

logger = logging.getLogger(__name__)

_NAME_FILES = "classes.txt", "data.yaml"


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
    path: str, photos: Sequence[str], sizes: Sequence[tuple[Any, Any]] | None = None
) -> list[list[dict[str, Any]]]:
    """Each photo's "detections". One without a file has none, which is how Ultralytics says so.

    Args:
        sizes: the photos' heights and widths, where they are known without opening them.
    """
    root = Path(path)
    files = [x for x in sorted(root.rglob("*")) if x.suffix.lower() in (".txt", ".json")]
    files = [x for x in files if x.name not in _NAME_FILES] if root.is_dir() else [root]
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
    names = _class_names(root) if any(x.suffix.lower() == ".txt" for x in files) else []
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
            height, width = sizes[at] if sizes and all(sizes[at]) else _size(photos[at])
            for x in boxes:
                x["box"] = [a * b for a, b in zip(x["box"], (width, height) * 2, strict=True)]
        found[at] = boxes
    return found


def _photo_name(file: Path, root: Path) -> str:
    folders = file.relative_to(root).parts[:-1]
    return "/".join([*(x for x in folders if x != "labels"), file.stem])


def _size(photo: str) -> tuple[int, int]:
    with contextlib.suppress(UnreadablePhoto):  # whoever needs the photo reports it
        return read_photo(photo).size[::-1]
    return 1, 1


def _class_names(root: Path) -> list[str]:
    """From the results' folder or the one above. Without any, numbers are the model's classes."""
    folder = (root if root.is_dir() else root.parent).absolute()
    for file in (x / name for x in (folder, folder.parent) for name in _NAME_FILES):
        if file.is_file() and file.suffix == ".txt":
            return read_class_names(str(file))
        if file.is_file():
            try:
                names = yaml.load(read_text(str(file)), yaml.BaseLoader)["names"]
                return (
                    names if isinstance(names, list) else [names[str(i)] for i in range(len(names))]
                )
            except (yaml.YAMLError, KeyError, TypeError):
                raise ValueError(f'{file} must list the classes under "names", from 0') from None
    logger.warning(
        "%s has no classes.txt or data.yaml, so its class numbers are taken to be the model's",
        folder,
    )
    return []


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
        if names and label >= len(names):
            raise ValueError(f"{where} has class {label:.0f}, but {len(names)} classes are named")
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        name = names[int(label)] if names else int(label)
        boxes.append({"box": box, "label": name, "score": rest[0] if rest else 1.0})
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
