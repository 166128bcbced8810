"""Reading what a system wrote: captions to score, and boxes to caption from or to score."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from ...structures import Record
from ...utils.reading import (
    clean_caption,
    id_key,
    json_lines,
    parse_json,
    read_text,
    without_collector,
)
from ...utils.store import content_of, stamp_of
from ..matching import Reference, match_photos
from . import schema, ultralytics
from .rows import USUAL_KEYS, Keys
from .schema import DetectionEntry

logger = logging.getLogger(__name__)

_NAME_KEYS = "file", "file_name", "filename", "image_path", "image_name", "image", "path"

Detection = dict[str, Any]
"""One of an input's "detections": a "box", a "label", a "score" and a "like"."""


def read_entries(path: str) -> list[tuple[str, dict[str, Any]]]:
    """The objects of a JSON list or of JSON Lines, each with its place. Failures are left out."""
    text = read_text(path)
    if re.match(r"\s*\[", text):
        rows = [(f"{path}: entry {i}", x) for i, x in enumerate(parse_json(text, path))]
    elif re.match(r"\s*\{[^\r\n]*\}[ \t]*(?:[\r\n]|$)", text):
        rows = list(json_lines(text, path))
    else:
        parse_json(text, path)
        raise ValueError(f"{path} must hold a list of results, or one on each line")
    for where, entry in rows:
        if not isinstance(entry, dict):
            raise ValueError(f"{where} is not an object")
    return [(where, entry) for where, entry in rows if not entry.get("error")]


def match_results(
    path: str, records: Sequence[Record], subset: bool, keys: Keys = USUAL_KEYS
) -> dict[Any, dict[str, Any]]:
    """Each image's one entry, by image id, with its place as "where"."""
    entries = [(where, x, _reference(where, x)) for where, x in read_entries(path)]
    positions = match_photos({reference for *_, reference in entries}, records, path)
    found, counts, unknown = {}, Counter[Any](), []
    for where, entry, reference in entries:
        several = entry["captions"] if isinstance(entry.get("captions"), list) else []
        for text in entry.get("caption"), *(x.get("text") for x in several if isinstance(x, dict)):
            clean_caption(where, text)  # for its limit
        if reference in positions:
            found[image := records[positions[reference]]["image_id"]] = {**entry, "where": where}
            counts[image] += 1
        else:
            unknown.append(reference)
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
    path: str, photos: Sequence[str], categories: dict[int, str], classes: str | None = None
) -> list[list[Detection]]:
    """Each photo's boxes, from `detcap caption` records, or COCO's or Ultralytics' results.

    `categories` gives the names of category ids, for the entries that have no name of their own.
    """
    if ultralytics.holds_results(path):
        return ultralytics.read_results(path, photos)
    listed = _read_detections(path, categories)
    # Whole paths first: only they tell cam1/a.jpg from cam2/a.jpg when run inside cam1.
    for spell in os.path.abspath, str:
        if positions := match_photos(listed, [{"file_name": spell(x)} for x in photos], path):
            break
    if listed and not positions:
        raise ValueError(
            f"{path} names none of these photos: it has {_some(list(listed), 3)}, and they are "
            f'{_some(photos, 3)}. Give each entry its photo\'s "file_name".'
        )
    found: list[list[Detection]] = [[] for _ in photos]
    for reference, position in positions.items():
        found[position] += listed[reference]
        schema.check_box_count(path, photos[position], len(found[position]))
    named = set(positions.values())
    if unnamed := [photo for position, photo in enumerate(photos) if position not in named]:
        message = "%s has no entry for %d of the %d photos, which get no boxes: %s"
        logger.warning(message, path, len(unnamed), len(photos), _some(unnamed, 3))
    return found


def load_detections(
    path: str,
    names: dict[int, Any],
    records: Sequence[Record] | None = None,
    classes: str | None = None,
) -> dict[Any, list[Detection]]:
    """A results file as each image's "detections", by the `id_key` of its image id.

    `names` maps category ids to labels. Given the `records`, an entry may also name its photo,
    and the key is that record's id; an image that is none of them has a `Reference` as its key.
    """
    if records is not None and ultralytics.holds_results(path):
        sizes = [(x.get("height"), x.get("width")) for x in records]
        boxes = ultralytics.read_results(path, [x["file_name"] for x in records], sizes)
        return {id_key(x["image_id"]): own for x, own in zip(records, boxes, strict=True)}
    listed, found = _read_detections(path, names), dict[Any, list[Detection]]()
    positions = match_photos(listed, records or (), path)
    for reference, detections in listed.items():
        if records is None:
            key = id_key(reference.name if reference.image_id is None else reference.image_id)
        elif reference in positions:
            key = id_key(records[positions[reference]]["image_id"])
        else:
            key = reference
        found.setdefault(key, []).extend(detections)
        schema.check_box_count(path, key, len(found[key]))
    return found


def detections_key(path: str, records: Sequence[Record], classes: str | None = None) -> list[Any]:
    """All on the disk that `load_detections` depends on, as part of a store's key."""
    if ultralytics.holds_results(path):
        return [None]
    unsized = [
        stamp_of(x["file_name"]) for x in records if not (x.get("width") and x.get("height"))
    ]
    return [path, content_of(path), classes or "", unsized]


def category_names(classes: Sequence[str], ids: Sequence[int | None] = ()) -> dict[int, str]:
    """A model's class names by category id. If it has no ids, only COCO's are known."""
    if known := {i: name for i, name in zip(ids, classes, strict=False) if i is not None}:
        return known
    coco = {x["id"]: x["name"] for x in COCO_CATEGORIES if x["isthing"]}
    return coco if list(coco.values()) == list(classes) else {}


def field(where: str, entry: dict[str, Any], key: str, kind: Any) -> Any:
    """An entry's value for a key that it must have, as `kind`."""
    if key not in entry:
        raise schema.absent(where, key)
    return schema.convert([entry[key]], kind, lambda _: f'{where}: "{key}"')[0]


def _reference(where: str, entry: dict[str, Any]) -> Reference:
    name = next((x for key in _NAME_KEYS if isinstance(x := entry.get(key), str) and x), None)
    image_id = id_key(entry.get("image_id"))
    if type(image_id) in (int, str):
        return Reference(image_id, name)
    if name is None:
        raise ValueError(f'{where} needs an "image_id" or a "file_name", to say which photo it is')
    return Reference(None, name)


def _read_detections(path: str, names: dict[int, Any]) -> dict[Reference, list[Detection]]:
    found: dict[Reference, list[Detection]] = {}
    with without_collector():
        rows = read_entries(path)
        entries = schema.convert([x for _, x in rows], DetectionEntry, lambda i: rows[i][0])
        for (where, given), entry in zip(rows, entries, strict=True):
            found.setdefault(_reference(where, given), []).extend(_boxes(where, entry, names))
    sides = [entry.bbox for entry in entries if entry.bbox]
    schema.check_pixels(path, [*sides, *(x.box for e in entries for x in e.detections or ())])
    return found


def _boxes(where: str, entry: DetectionEntry, names: dict[int, Any]) -> list[Detection]:
    if entry.detections is not None:
        return [
            {"box": list(x.box), "label": x.category, "score": x.score, "like": x.like}
            for x in entry.detections
        ]
    if entry.bbox is None or entry.score is None:
        raise schema.absent(where, "bbox" if entry.bbox is None else "score")
    if len(entry.bbox) != 4 or min(entry.bbox[2:]) < 0:
        raise schema.wrong(where, "bbox", entry.bbox)
    x, y, width, height = entry.bbox
    box, label = (x, y, x + width, y + height), _label(where, entry, names)
    detection = {"box": box, "label": label, "score": entry.score, "like": entry.like}
    return [detection] if width > 0 and height > 0 else []


def _label(where: str, entry: DetectionEntry, names: dict[int, Any]) -> Any:
    """A name decides, since YOLO's ids, for one, are not COCO's."""
    if entry.label or (entry.label == 0 and entry.category_id is None):
        return entry.label
    if entry.category_name and not str(entry.category_name).isdigit():
        return str(entry.category_name).strip()
    if entry.category_id in names:
        return names[entry.category_id]
    if entry.category_id is None or not names:
        cause = "no category" if names else "no label, and this model's category ids are unknown"
    else:
        cause = f"category {entry.category_id}, which is not among the ids {_some(list(names), 5)}"
    raise ValueError(f'{where} has {cause}; give each entry its class\'s name as "label"')


def _some(ids: Sequence[Any], count: int = 10) -> str:
    return ", ".join(map(repr, ids[:count])) + (", ..." if len(ids) > count else "")
