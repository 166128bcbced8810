"""Reading what a system wrote: captions to score, and boxes to caption from."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ...structures import Record
from ...utils.reading import id_key, json_lines, parse_json, read_text
from ..folders import NameIndex
from .coco import ID, field, read_detection


def read_entries(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON list or of JSON Lines, each with its place."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        rows = ((f"{path}: entry {i}", x) for i, x in enumerate(parse_json(text, path)))
    elif re.match(r"\s*\{[^\r\n]*\}[ \t]*(?:[\r\n]|$)", text):
        rows = (row for row in json_lines(text, path))
    else:
        parse_json(text, path)
        raise ValueError(f"{path} must hold a list of results, or one on each line")
    for where, entry in rows:
        if not isinstance(entry, dict):
            raise ValueError(f"{where} is not an object")
        yield where, entry


def match_results(path: str, records: Sequence[Record], subset: bool) -> dict[Any, dict[str, Any]]:
    """Each image's one entry, found by its "image_id" or its "file"."""
    by_id = {id_key(record["image_id"]): record["image_id"] for record in records}
    by_name = {record["file_name"]: record["image_id"] for record in records}
    names = NameIndex(by_name)
    found, counts, unknown = {}, Counter[Any](), []
    for where, entry in read_entries(path):
        if "error" in entry:
            continue
        if "file" in entry and "image_id" not in entry:
            key, image = field(where, entry, "file", str), None
        else:
            key = field(where, entry, "image_id", ID)
            image = by_id.get(id_key(key))
        if image is None and isinstance(key, str):
            image = by_name.get(names.find(key, where))
        if image is None:
            unknown.append(key)
        else:
            found[image] = {**entry, "where": where}
            counts[image] += 1
    missing = [x["image_id"] for x in records if x["captions"] and x["image_id"] not in found]
    faults = {
        "that the references do not have": unknown,
        "with more than one result": [image for image, count in counts.items() if count > 1],
        "without a result (--subset scores the rest)": [] if subset and found else missing,
    }
    if any(faults.values()):
        parts = [f"{len(ids)} images {what}: {_some(ids)}" for what, ids in faults.items() if ids]
        raise ValueError(f"{path} has {'; and '.join(parts)}")
    return found


def detections_for(
    path: str, photos: Sequence[str], categories: dict[int, str]
) -> list[list[dict[str, Any]]]:
    """Each photo's boxes, from `detcap caption` records or from COCO results.

    A COCO result names its photo by "file_name", or by an "image_id" that the photo's name ends in.
    """
    found: dict[str, list[dict[str, Any]]] = {photo: [] for photo in photos}
    names, numbered = NameIndex(photos), dict[int, list[str]]()
    for photo in photos:
        if digits := re.search(r"\d+$", os.path.splitext(os.path.basename(photo))[0]):
            numbered.setdefault(int(digits[0]), []).append(photo)
    total = matched = 0
    for where, entry in read_entries(path):
        key = next((x for x in ("file", "file_name") if x in entry), "image_id")
        name = id_key(field(where, entry, key, ID))
        owners = numbered.get(name, []) if isinstance(name, int) else [names.find(name, where)]
        if len(owners) > 1:
            raise ValueError(f'{where}: image {name} may be any of {owners}; give its "file_name"')
        boxes = _boxes(where, entry, categories)
        total += 1
        for owner in filter(None, owners):
            found[owner] += boxes
            matched += 1
    if total and not matched:
        raise ValueError(f'{path} names none of these photos, by "file_name" or by "image_id"')
    return list(found.values())


def _boxes(where: str, entry: dict[str, Any], categories: dict[int, str]) -> list[dict[str, Any]]:
    if "error" in entry:
        return []
    if "detections" not in entry:
        if not categories and "label" not in entry:
            raise ValueError(
                f'{where} needs a "label", since this model\'s category ids are unknown'
            )
        return read_detection(where, entry, categories)
    try:
        return [
            {
                "box": x["box"],
                "label": x["category"],
                "score": x.get("score", 1),
                "like": x.get("like"),
            }
            for x in entry["detections"]
        ]
    except (KeyError, TypeError):
        raise ValueError(f'{where}: each of "detections" needs a "category" and a "box"') from None


def _some(ids: Sequence[Any], count: int = 10) -> str:
    return ", ".join(map(repr, ids[:count])) + (", ..." if len(ids) > count else "")
