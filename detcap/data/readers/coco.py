"""Readers for COCO's caption, instance and result files. Errors name the file and the entry."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from detectron2.structures import BoxMode
from pycocotools import mask as mask_utils

from ...structures import Record
from ...utils.reading import MAX_BOXES_PER_IMAGE, clean_caption, id_key, read_json

logger = logging.getLogger(__name__)

ID = (int, str)
NUMBER = (int, float)


@dataclass
class CocoSet:
    records: list[Record]
    """Detectron2's dicts plus "captions". Without "annotations", boxes were never labelled."""
    categories: list[dict[str, Any]]


def read_captions(path: str, document: Any) -> list[Record]:
    """The images of a captions file, with their file names as written there."""
    records, blank = _read_images(path, document), 0
    for where, entry in entries(path, document, "annotations"):
        if caption := clean_caption(where, field(where, entry, "caption", str)):
            _image_of(where, entry, records)["captions"].append(caption)
        else:
            blank += 1
    if blank:
        logger.warning("%s: skipped %d empty captions", path, blank)
    return list(records.values())


def read_instances(path: str) -> CocoSet:
    document = read_json(path)
    records = _read_images(path, document)
    for record in records.values():
        record["annotations"] = []
    by_id: dict[Any, dict[str, Any]] = {}
    for where, category in entries(path, document, "categories"):
        field(where, category, "name", str)
        if (key := _category_id(where, category, "id")) in by_id:
            raise ValueError(f"{where} is listed twice")
        by_id[key] = {**category, "id": key}
    labels = {category_id: label for label, category_id in enumerate(sorted(by_id))}

    for where, entry in entries(path, document, "annotations"):
        boxes = _image_of(where, entry, records)["annotations"]
        boxes.append(_annotation(where, entry, labels))
        if len(boxes) > MAX_BOXES_PER_IMAGE:
            raise ValueError(
                f"{path}: image {entry['image_id']!r} has more boxes than the limit, "
                f"{MAX_BOXES_PER_IMAGE:,}; cut it into tiles"
            )
    return CocoSet(list(records.values()), [by_id[category_id] for category_id in labels])


def load_detections(path: str, names: dict[int, Any]) -> dict[Any, list[dict[str, Any]]]:
    """A COCO results file as each image's "detections", by `id_key`.

    `names` maps category ids to names. An entry may have a "label", and with it "like", in place
    of "category_id".
    """
    found: dict[Any, list[dict[str, Any]]] = {}
    for where, entry in entries(path, {"results": read_json(path)}, "results"):
        detections = found.setdefault(id_key(field(where, entry, "image_id", ID)), [])
        detections += read_detection(where, entry, names)
    return found


def read_detection(where: str, entry: dict[str, Any], names: dict[int, str]) -> list[Record]:
    """One entry of a results file, or nothing if its box is empty."""
    x, y, width, height = _box(where, entry)
    label = entry.get("label") or _category_of(where, entry, names)
    box, score = (x, y, x + width, y + height), field(where, entry, "score", NUMBER)
    detection = {"box": box, "label": label, "score": score, "like": entry.get("like")}
    return [detection] if width > 0 and height > 0 else []


def entries(path: str, document: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of one of a document's lists, each with its place for error messages."""
    if not isinstance(document, dict) or not isinstance(document.get(key), list):
        raise ValueError(f'{path} has no list of "{key}"; is it the right file, in COCO format?')
    kind = "category" if key == "categories" else key.removesuffix("s")
    for position, entry in enumerate(document[key]):
        if not isinstance(entry, dict):
            raise ValueError(f'{path}: entry {position} of "{key}" is not an object')
        yield f"{path}: {kind} {entry.get('id', f'at position {position}')}", entry


def field(where: str, entry: dict[str, Any], key: str, kinds: Any) -> Any:
    value = entry.get(key)
    if type(value) in (int, str, list) and isinstance(value, kinds):  # millions of times for COCO
        return value
    if key not in entry:
        raise ValueError(f'{where} has no "{key}"; is it the right file, in COCO format?')
    if kinds is ID and isinstance(entry[key], float) and entry[key].is_integer():
        return int(entry[key])  # as pandas writes ids
    if not isinstance(entry[key], kinds) or isinstance(entry[key], bool):
        raise ValueError(f'{where} has {entry[key]!r} as "{key}", which is of the wrong type')
    if isinstance(entry[key], float) and not math.isfinite(entry[key]):
        raise ValueError(f'{where} has {entry[key]} as "{key}"; it must be a finite number')
    return entry[key]


def _annotation(where: str, entry: dict[str, Any], labels: dict[int, int]) -> Record:
    crowd = entry.get("iscrowd", 0)
    if crowd not in (0, 1):
        raise ValueError(f'{where} has {crowd!r} as "iscrowd"; it must be 0 or 1')
    annotation = {
        "bbox": _box(where, entry),
        "bbox_mode": BoxMode.XYWH_ABS,
        "category_id": _category_of(where, entry, labels),
        "iscrowd": int(crowd),
    }
    if isinstance(entry.get("area"), NUMBER):
        annotation["area"] = entry["area"]
    shape = entry.get("segmentation")
    try:
        if isinstance(shape, dict):
            plain = isinstance(shape["counts"], list)
            annotation["segmentation"] = (
                mask_utils.frPyObjects(shape, *shape["size"]) if plain else shape
            )
        elif shape:
            annotation["segmentation"] = [p for p in shape if len(p) >= 6 and len(p) % 2 == 0]
    except (KeyError, TypeError):
        raise ValueError(f'{where} has a "segmentation" that is neither polygons nor RLE') from None
    if points := entry.get("keypoints"):
        # COCO counts pixels; Detectron2 wants their centres.
        annotation["keypoints"] = [v if i % 3 == 2 else v + 0.5 for i, v in enumerate(points)]
    return annotation


def _image_of(where: str, entry: dict[str, Any], records: dict[Any, Record]) -> Record:
    image_id = field(where, entry, "image_id", ID)
    if (key := id_key(image_id)) not in records:
        raise ValueError(f'{where} refers to image {image_id!r}, which "images" does not list')
    return records[key]


def _category_id(where: str, entry: dict[str, Any], key: str) -> int:
    return field(where, {key: id_key(field(where, entry, key, ID))}, key, int)


def _category_of(where: str, entry: dict[str, Any], categories: dict[int, Any]) -> Any:
    category = _category_id(where, entry, "category_id")
    if category not in categories:
        raise ValueError(f"{where} has category {category}, which the data set does not list")
    return categories[category]


def _box(where: str, entry: dict[str, Any]) -> list[float]:
    box = field(where, entry, "bbox", list)
    finite = len(box) == 4 and all(isinstance(x, NUMBER) and math.isfinite(x) for x in box)
    if not finite or min(box[2:]) < 0:
        raise ValueError(f'{where} has "bbox" {box}; it must be [x, y, width, height]')
    return box


def _read_images(path: str, document: Any) -> dict[Any, Record]:
    records: dict[Any, Record] = {}
    for where, image in entries(path, document, "images"):
        image_id = field(where, image, "id", ID)
        if id_key(image_id) in records:
            raise ValueError(f"{where} is listed twice")
        # The references of some benchmarks list ids alone.
        name = field(where, image, "file_name", str) if "file_name" in image else str(image_id)
        records[id_key(image_id)] = {
            "image_id": image_id,
            "file_name": name,
            "captions": [],
            **{k: int(field(where, image, k, NUMBER)) for k in ("height", "width") if k in image},
        }
    return records
