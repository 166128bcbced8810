"""Readers for COCO's caption, instance and result files. Errors name the file and the entry."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager
from pycocotools import mask as mask_utils

Record = dict[str, Any]
_ID = (int, str)
_NUMBER = (int, float)


@dataclass
class CocoSet:
    records: list[Record]
    """Detectron2's dicts plus "captions". Without "annotations", boxes were never labelled."""
    categories: list[dict[str, Any]]


def load_coco(captions_json: str, image_root: str, instances_json: str | None = None) -> CocoSet:
    """The images of either file, joined by id."""
    document = _read_json(captions_json)
    records = _read_images(captions_json, document, image_root)
    for where, entry in _entries(captions_json, document, "annotations"):
        caption = _field(where, entry, "caption", str)
        if caption.strip():
            _image_of(where, entry, records)["captions"].append(caption)
    if instances_json is None:
        return CocoSet(list(records.values()), [])

    labelled = _read_instances(instances_json, image_root)
    if not any(record["image_id"] in records for record in labelled.records):
        raise ValueError(f"{instances_json} and {captions_json} have no image id in common")
    for record in labelled.records:
        known = records.setdefault(record["image_id"], record)
        for key in "file_name", "height", "width":
            if key in known and key in record and known[key] != record[key]:
                raise ValueError(
                    f"image {record['image_id']!r} has {key} {known[key]!r} in {captions_json} "
                    f"but {record[key]!r} in {instances_json}; the files must agree"
                )
        known |= {**record, "captions": known["captions"]}
    return CocoSet(list(records.values()), labelled.categories)


def load_detections(path: str, names: dict[int, str]) -> dict[Any, list[dict[str, Any]]]:
    """A COCO results file as each image's "detections". `names` maps category ids to names.

    An entry may have a "label", and with it "like", in place of "category_id".
    """
    found: dict[Any, list[dict[str, Any]]] = {}
    for where, entry in _entries(path, {"results": _read_json(path)}, "results"):
        x, y, width, height = _box(where, entry)
        label = entry.get("label") or _category_of(where, entry, names)
        detections = found.setdefault(_field(where, entry, "image_id", _ID), [])
        if width > 0 and height > 0:
            box, score = (x, y, x + width, y + height), _field(where, entry, "score", _NUMBER)
            detections.append(
                {"box": box, "label": label, "score": score, "like": entry.get("like")}
            )
    return found


def _read_json(path: str) -> Any:
    try:
        with PathManager.open(path, "rb") as file:
            return json.load(file)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path} does not exist. COCO's files go under $DETECTRON2_DATASETS (default: "
            "./datasets), and those of DATASETS.DECLARE under DATASETS.ROOT."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def _entries(path: str, document: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(document, dict) or not isinstance(document.get(key), list):
        raise ValueError(f'{path} has no list of "{key}"; is it the right file, in COCO format?')
    kind = "category" if key == "categories" else key[:-1]
    for position, entry in enumerate(document[key]):
        if not isinstance(entry, dict):
            raise ValueError(f'{path}: entry {position} of "{key}" is not an object')
        yield f"{path}: {kind} {entry.get('id', f'at position {position}')}", entry


def _field(where: str, entry: dict[str, Any], key: str, kinds: Any) -> Any:
    if key not in entry:
        raise ValueError(f'{where} has no "{key}"; is it the right file, in COCO format?')
    if not isinstance(entry[key], kinds) or isinstance(entry[key], bool):
        raise ValueError(f'{where} has {entry[key]!r} as "{key}", which is of the wrong type')
    if isinstance(entry[key], float) and not math.isfinite(entry[key]):
        raise ValueError(f'{where} has {entry[key]} as "{key}"; it must be a finite number')
    return entry[key]


def _image_of(where: str, entry: dict[str, Any], records: dict[Any, Record]) -> Record:
    image_id = _field(where, entry, "image_id", _ID)
    if image_id not in records:
        raise ValueError(f'{where} refers to image {image_id!r}, which "images" does not list')
    return records[image_id]


def _category_of(where: str, entry: dict[str, Any], categories: dict[int, Any]) -> Any:
    category = _field(where, entry, "category_id", int)
    if category not in categories:
        raise ValueError(f"{where} has category {category}, which the data set does not list")
    return categories[category]


def _box(where: str, entry: dict[str, Any]) -> list[float]:
    box = _field(where, entry, "bbox", list)
    finite = len(box) == 4 and all(isinstance(x, _NUMBER) and math.isfinite(x) for x in box)
    if not finite or min(box[2:]) < 0:
        raise ValueError(f'{where} has "bbox" {box}; it must be [x, y, width, height]')
    return box


def _read_images(path: str, document: Any, image_root: str) -> dict[Any, Record]:
    records: dict[Any, Record] = {}
    for where, image in _entries(path, document, "images"):
        image_id = _field(where, image, "id", _ID)
        if image_id in records:
            raise ValueError(f"{where} is listed twice")
        records[image_id] = {
            "image_id": image_id,
            "file_name": os.path.join(image_root, _field(where, image, "file_name", str)),
            "captions": [],
            **{k: int(_field(where, image, k, _NUMBER)) for k in ("height", "width") if k in image},
        }
    return records


def _read_instances(path: str, image_root: str) -> CocoSet:
    document = _read_json(path)
    records = _read_images(path, document, image_root)
    for record in records.values():
        record["annotations"] = []
    by_id = {}
    for where, category in _entries(path, document, "categories"):
        _field(where, category, "name", str)
        if _field(where, category, "id", int) in by_id:
            raise ValueError(f"{where} is listed twice")
        by_id[category["id"]] = category
    labels = {category_id: label for label, category_id in enumerate(sorted(by_id))}

    for where, entry in _entries(path, document, "annotations"):
        annotation = {
            "bbox": _box(where, entry),
            "bbox_mode": BoxMode.XYWH_ABS,
            "category_id": _category_of(where, entry, labels),
            "iscrowd": _field(where, {"iscrowd": 0} | entry, "iscrowd", int),
        }
        shape = entry.get("segmentation")
        if isinstance(shape, dict):
            plain = isinstance(shape["counts"], list)
            annotation["segmentation"] = (
                mask_utils.frPyObjects(shape, *shape["size"]) if plain else shape
            )
        elif shape:
            annotation["segmentation"] = [p for p in shape if len(p) >= 6 and len(p) % 2 == 0]
        if points := entry.get("keypoints"):
            # COCO counts pixels; Detectron2 wants their centres.
            annotation["keypoints"] = [v if i % 3 == 2 else v + 0.5 for i, v in enumerate(points)]
        _image_of(where, entry, records)["annotations"].append(annotation)
    return CocoSet(list(records.values()), [by_id[category_id] for category_id in labels])
