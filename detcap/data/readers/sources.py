"""A data set from a captions file of any format and a COCO instances file."""

import logging
import os
import re
from collections.abc import Sequence
from typing import Any

from ...structures import Record
from ...utils.reading import clean_caption, id_key, parse_json, read_text, without_collector
from ..folders import NameIndex, PhotoFolder, folders_agree
from . import coco, tables
from .coco import CocoSet

logger = logging.getLogger(__name__)


def load_dataset(captions: str, image_root: str | None, instances: str | None = None) -> CocoSet:
    """The images of either file. COCO's captions join the boxes by id, all others by file name.

    Without `image_root`, file names stay as they are written.
    """
    folder = PhotoFolder(image_root)
    with without_collector():
        records, has_ids = read_caption_file(captions)
        labelled = CocoSet([], []) if instances is None else coco.read_instances(instances)
        if has_ids:
            _locate(records, folder, captions)
            _locate(labelled.records, folder, instances or "")
            records = join_by_id(
                records, labelled.records, captions, instances, image_root is not None
            )
        else:
            records = _join_by_name(records, labelled.records, folder, captions, instances)
    return CocoSet(records, labelled.categories)


def read_caption_file(path: str) -> tuple[list[Record], bool]:
    """Records with file names as written, and whether the file gave them ids."""
    if tables.is_workbook(path):
        return _group(tables.from_workbook(path), path), False
    text = read_text(path)
    start = text[:1000].lstrip()[:1]
    one_object_a_line = re.match(r"\s*\{[^\r\n]*\}[ \t]*(?:[\r\n]\s*\{)", text)
    if start not in ("{", "[") or one_object_a_line:
        if not start or (path.lower().endswith(".json") and not one_object_a_line):
            parse_json(text, path)
        return _group(tables.from_text(text, path), path), False
    document = parse_json(text, path)
    if isinstance(document, list):
        rows = [tables.from_object(f"{path}: entry {i}", x) for i, x in enumerate(document)]
        return _group(rows, path), False
    if is_karpathy(document):
        return read_karpathy(path, document), "cocoid" in document["images"][0]
    if path.lower().endswith((".jsonl", ".ndjson")):
        return _group([tables.from_object(f"{path}: line 1", document)], path), False
    return coco.read_captions(path, document), True


def is_karpathy(document: Any) -> bool:
    images = document.get("images") if isinstance(document, dict) else None
    return isinstance(images, list) and all(
        isinstance(image, dict) and "sentences" in image for image in images[:1] or [None]
    )


def read_karpathy(path: str, document: Any) -> list[Record]:
    """Each record's "split" is "train", "val" or "test". `imgid` is not COCO's id, so unused."""
    records = []
    for where, image in coco.entries(path, document, "images"):
        name = coco.field(where, image, "filename", str)
        split = coco.field(where, image, "split", str)
        sentences = coco.entries(where, image, "sentences")
        captions = [clean_caption(at, coco.field(at, x, "raw", str)) for at, x in sentences]
        records.append(
            {
                "image_id": image.get("cocoid", id_key(os.path.splitext(name)[0])),
                "file_name": os.path.join(image.get("filepath", ""), name),
                "captions": list(filter(None, captions)),
                "split": "train" if split == "restval" else split,
            }
        )
    return records


def join_by_id(
    records: list[Record],
    labelled: list[Record],
    captions: str,
    instances: str | None,
    same_files: bool = True,
) -> list[Record]:
    """Without `same_files`, names may differ, as COCO's do between 2014 and 2017."""
    by_id = {id_key(record["image_id"]): record for record in records}
    if instances is not None and not any(id_key(x["image_id"]) in by_id for x in labelled):
        raise ValueError(f"{instances} and {captions} have no image id in common")
    for record in labelled:
        known = by_id.setdefault(id_key(record["image_id"]), record)
        for key in ["file_name"] * same_files + ["height", "width"]:
            if key in known and key in record and known[key] != record[key]:
                raise ValueError(
                    f"image {record['image_id']!r} has {key} {known[key]!r} in {captions} "
                    f"but {record[key]!r} in {instances}; the files must agree"
                )
        known |= {**record, "image_id": known["image_id"], "captions": known["captions"]}
    return list(by_id.values())


def _join_by_name(
    records: list[Record],
    labelled: list[Record],
    folder: PhotoFolder,
    captions: str,
    instances: str | None,
) -> list[Record]:
    by_name = {record["file_name"]: record for record in labelled}
    names = NameIndex(by_name)
    _locate(labelled, folder, instances or "")
    by_path = {os.path.normpath(record["file_name"]): record for record in labelled}
    by_id = {id_key(record["image_id"]): record for record in labelled}
    joined = 0
    for record, path in zip(records, _paths(records, folder, captions), strict=True):
        name = record["file_name"]
        known = by_path.get(os.path.normpath(path))
        if known is None and not os.path.isfile(path):
            match = names.find(name, captions)
            same = match is not None and folders_agree(match, name)
            known = by_name[match] if same else by_id.get(id_key(name))
        elif known is not None and by_id.get(id_key(name), known) is not known:
            raise ValueError(f"{captions}: {name} is one photo's id and another's name; give names")
        if known is None:
            # A name, so that it cannot collide with the ids of the labelled photos.
            image_id = name if folder.root is None else os.path.relpath(path, folder.root or ".")
            by_path[os.path.normpath(path)] = record | {"file_name": path, "image_id": image_id}
        else:
            joined += "annotations" in known
            known["captions"] += record["captions"]
            known |= {"split": record["split"]} if "split" in record else {}
    if instances is not None and not joined:
        raise ValueError(f"{instances} and {captions} have no file name in common")
    return list(by_path.values())


def _locate(records: list[Record], folder: PhotoFolder, where: str) -> None:
    for record, path in zip(records, _paths(records, folder, where), strict=True):
        record["file_name"] = path


def _paths(records: list[Record], folder: PhotoFolder, where: str) -> list[str]:
    """A photo that is not where it is listed may be found by its name, but not by two folders'."""
    names = [record["file_name"] for record in records]
    paths, taken = [folder.locate(name, where) for name in names], dict[str, str]()
    for name, path in zip(names, paths, strict=True):
        if taken.setdefault(path, name) != name and not folders_agree(taken[path], name):
            raise ValueError(f"{where}: both {taken[path]!r} and {name!r} would be {path}")
    return paths


def _group(rows: Sequence[tables.Listed], path: str) -> list[Record]:
    records: dict[str, Record] = {}
    for row in rows:
        record = {"image_id": row.photo, "file_name": row.photo, "captions": []}
        records.setdefault(row.photo, record)["captions"] += filter(None, row.captions)
    if blank := sum(not any(row.captions) for row in rows):
        logger.warning("%s: skipped %d rows without a caption", path, blank)
    return list(records.values())
