"""COCO's caption and instance files, and Karpathy's, which also hold a split."""

import logging
import os
from dataclasses import dataclass
from typing import Any

from detectron2.structures import BoxMode
from pycocotools import mask as mask_utils

from ...structures import Record
from ...utils.reading import clean_caption, id_key, read_json
from . import schema
from .rows import USUAL_KEYS, Keys, missing_key, part_of
from .schema import (
    BoxEntry,
    CaptionEntry,
    Category,
    Image,
    KarpathyImage,
    Rle,
    Sentence,
    listed,
    place_of,
)

logger = logging.getLogger(__name__)


@dataclass
class CocoSet:
    """A data set as every reader gives it."""

    records: list[Record]
    """Detectron2's dicts plus "captions". Without "annotations", boxes were never labelled."""
    categories: list[dict[str, Any]]
    """In the order of their labels. One that no instances file lists has "unlisted"."""


def read_captions(path: str, document: Any, keys: Keys = USUAL_KEYS) -> list[Record]:
    """The images of a captions file, with their file names as written there.

    A file without "annotations", such as `image_info_test2017.json`, gives images alone.

    Args:
        path: the file, for messages.
        document: its JSON value.
        keys: the user's choice among the keys of its annotations and images.
    """
    if keys.photo and isinstance(document, dict):
        _choose(path, document.get("images"), keys.photo, "file_name", "photo")
    if keys.caption and isinstance(document, dict):
        _choose(path, document.get("annotations"), keys.caption, "caption", "caption")
    records, blank, flagged = _read_images(path, document), 0, 0
    entries = listed(path, document, "annotations", CaptionEntry) if _labelled(document) else []
    for position, entry in enumerate(entries):
        if entry.is_rejected or entry.is_precanned:
            flagged += 1
            continue
        try:
            if caption := clean_caption("", entry.caption):
                _image_of(entry.image_id, records)["captions"].append(caption)
            else:
                blank += 1
        except ValueError as error:
            raise _placed(error, path, document, position) from None
    if blank:
        logger.warning("%s: skipped %d empty captions", path, blank)
    if flagged:
        logger.warning("%s: left out %d captions marked as rejected or precanned", path, flagged)
    return list(records.values())


def read_instances(path: str) -> CocoSet:
    """The images, boxes and classes of an instances file. Labels follow the order of the ids."""
    document = read_json(path)
    records, categories = _read_images(path, document), read_categories(path, document)
    if not _labelled(document):
        return CocoSet(list(records.values()), categories)
    labels = {category["id"]: label for label, category in enumerate(categories)}
    for record in records.values():
        record["annotations"] = []
    boxes = []
    for position, entry in enumerate(listed(path, document, "annotations", BoxEntry)):
        try:
            annotation = _annotation(entry, labels)
            _image_of(entry.image_id, records)["annotations"].append(annotation)
        except ValueError as error:
            raise _placed(error, path, document, position) from None
        boxes.append(annotation["bbox"])
        document["annotations"][position] = None  # frees memory for the next ones
    schema.check_pixels(path, boxes)
    for record in records.values():
        schema.check_box_count(path, record["image_id"], len(record["annotations"]))
    return CocoSet(list(records.values()), categories)


def read_categories(path: str, document: Any) -> list[dict[str, Any]]:
    """An instances file's classes, by id."""
    by_id: dict[int, Category] = {}
    for category in listed(path, document, "categories", Category):
        if by_id.setdefault(category.id, category) != category:
            raise ValueError(f"{path}: category {category.id} is listed twice")
    schema.check_class_count(path, len(by_id))
    return [
        {"id": key, "name": x.name.strip(), "supercategory": str(x.supercategory or "")}
        | ({"keypoints": list(map(str, x.keypoints))} if isinstance(x.keypoints, list) else {})
        for key, x in sorted(by_id.items())
    ]


def is_karpathy(document: Any) -> bool:
    """Whether a JSON document is in Karpathy's format."""
    images = document.get("images") if isinstance(document, dict) else None
    first = images[0] if isinstance(images, list) and images else None
    return isinstance(first, dict) and {"sentences", "filename", "split"} <= first.keys()


def has_coco_ids(document: Any) -> bool:
    """Whether Karpathy's file has COCO's ids. Its "imgid" only counts the file's entries."""
    return document["images"][0].get("cocoid") is not None


def read_karpathy(path: str, document: Any) -> list[Record]:
    """Records with a "split", such as "train", and with the file's "imgid"."""
    records = []
    for image in listed(path, document, "images", KarpathyImage):
        where, stem = f"{path}: image {image.filename}", os.path.splitext(image.filename)[0]
        captions = [clean_caption(where, _text(sentence)) for sentence in image.sentences]
        records.append(
            {
                "image_id": id_key(stem) if image.cocoid is None else image.cocoid,
                "file_name": os.path.join(image.filepath or "", image.filename),
                "captions": list(filter(None, captions)),
                "split": part_of(image.split) or image.split,
                **({} if image.imgid is None else {"imgid": image.imgid}),
            }
        )
    return records


def _choose(path: str, entries: Any, key: str, usual: str, what: str) -> None:
    """Put the values of the user's key under the usual one."""
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict):
            if key not in entry:
                raise missing_key(path, what, key, list(entry))
            entry[usual] = entry[key]


def _labelled(document: dict[str, Any]) -> bool:
    return document.get("annotations") is not None


def _placed(error: ValueError, path: str, document: Any, position: int) -> ValueError:
    """An annotation's place is spelled out only on failure, since COCO has over a million."""
    return ValueError(f"{place_of(path, document, 'annotations', position)}{error}")


def _read_images(path: str, document: Any) -> dict[Any, Record]:
    records: dict[Any, Record] = {}
    for image in listed(path, document, "images", Image):
        name = image.file_name or str(image.id)
        record: Record = {"image_id": image.id, "file_name": name, "captions": []}
        # Exporters write 0 or null for a size that they do not know.
        if image.height:
            record["height"] = int(image.height)
        if image.width:
            record["width"] = int(image.width)
        if image.domain:
            record["domain"] = str(image.domain)
        if records.setdefault(id_key(image.id), record) != record:
            raise ValueError(f"{path}: image {image.id} is listed twice, and the entries differ")
    return records


def _image_of(image_id: int | str, records: dict[Any, Record]) -> Record:
    if record := records.get(image_id) or records.get(id_key(image_id)):
        return record
    raise ValueError(f' refers to image {image_id!r}, which "images" does not list')


def _annotation(entry: BoxEntry, labels: dict[int, int]) -> Record:
    if entry.category_id not in labels:
        raise ValueError(f" has category {entry.category_id}, which the data set does not list")
    shape = _shape(entry.segmentation) if entry.segmentation else None
    box = entry.bbox or _extent(shape)
    if len(box) != 4 or box[2] < 0 or box[3] < 0:
        raise schema.wrong("", "bbox", box)
    annotation = {
        "bbox": box,
        "bbox_mode": BoxMode.XYWH_ABS,
        "category_id": labels[entry.category_id],
        "iscrowd": int(entry.iscrowd or 0),
    }
    if isinstance(entry.area, int | float):
        annotation["area"] = entry.area
    if shape is not None:
        annotation["segmentation"] = shape
    if points := entry.keypoints:
        # COCO counts pixels; Detectron2 wants their centres.
        annotation["keypoints"] = [int(v) if i % 3 == 2 else v + 0.5 for i, v in enumerate(points)]
    return annotation


def _shape(given: Rle | list[Any]) -> Any:
    """Compressed RLE or a list of polygons, as Detectron2 takes them."""
    if isinstance(given, Rle):
        rle = {"size": list(given.size), "counts": given.counts}
        return rle if isinstance(given.counts, str) else mask_utils.frPyObjects(rle, *given.size)
    if len(given) == 1 and type(given[0]) is list and len(given[0]) % 2 == 0:  # most of COCO
        return given if len(given[0]) >= 6 else []
    kinds = set(map(type, given))
    if len(kinds) > 1:
        raise schema.wrong("", "segmentation", given)
    if float in kinds:  # one polygon, not in a list
        given = [given]
    elif all(len(point) == 2 for point in given):  # one polygon, as points
        given = [[x for point in given for x in point]]
    return [polygon for polygon in given if len(polygon) >= 6 and len(polygon) % 2 == 0]


def _extent(shape: Any) -> list[float]:
    if not shape:
        raise schema.absent("", "bbox")
    if isinstance(shape, dict):
        return mask_utils.toBbox(shape).tolist()
    xs, ys = ([v for polygon in shape for v in polygon[start::2]] for start in (0, 1))
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def _text(sentence: Sentence) -> str | None:
    if sentence.raw is None and isinstance(sentence.tokens, list):
        return " ".join(map(str, sentence.tokens))
    return sentence.raw
