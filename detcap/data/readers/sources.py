"""A data set from a captions file of any format and a COCO instances file."""

import os
from collections.abc import Sequence

from ...structures import Record
from ...utils.reading import id_key, without_collector
from ..folders import PhotoFolder, is_photo
from ..matching import Reference, match_photos
from . import coco
from .captions import read_references
from .classes import with_classes
from .coco import CocoSet
from .rows import USUAL_KEYS, Keys


def load_dataset(
    captions: str,
    image_root: str | None,
    instances: str | None = None,
    classes: Sequence[str] = (),
    keys: Keys = USUAL_KEYS,
) -> CocoSet:
    """The images of either file. COCO's captions join the boxes by id, all others by file name.

    Args:
        captions: a file or folder of captions, in any format.
        image_root: the photos' folder. Without it, file names stay as they are written.
        instances: boxes in COCO's format.
        classes: the detector's, in its order. The default is those of `instances`, by id.
        keys: the user's choice among the keys or columns of `captions`.
    """
    folder = PhotoFolder(image_root)
    with without_collector():
        records, has_ids = read_references(captions, keys)
        labelled = CocoSet([], []) if instances is None else coco.read_instances(instances)
        if has_ids:
            _locate(records, folder, captions)
            _locate(labelled.records, folder, instances or "")
            records = join_by_id(
                records, labelled.records, captions, instances, image_root is not None
            )
        else:
            records = _join_by_name(records, labelled.records, folder, captions, instances)
    return with_classes(CocoSet(records, labelled.categories), classes, instances)


def join_by_id(
    records: list[Record],
    labelled: list[Record],
    captions: str,
    instances: str | None,
    same_files: bool = True,
) -> list[Record]:
    """Captioned and labelled images as one list.

    Args:
        records: the captioned images, which are changed in place.
        labelled: the images with boxes.
        captions: where the first came from, for messages.
        instances: where the second came from, or None if there are none.
        same_files: whether file names must agree. COCO's differ between 2014 and 2017.
    """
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
    names = [record["file_name"] for record in records]
    paths = folder.locate(names, captions)
    # A "name" that is no photo on the disk may still be a labelled one's id, or its name's end.
    lost = [x for x, path in zip(names, paths, strict=True) if labelled and not folder.has(path)]
    found = match_photos([Reference(name) for name in lost], labelled, captions)
    by_id = {id_key(record["image_id"]): record for record in labelled}
    _locate(labelled, folder, instances or "")
    by_path = {os.path.normpath(record["file_name"]): record for record in labelled}
    all_ids = all(id_key(name) in by_id for name in names)
    joined, labelled_paths = False, set(by_path)
    listed = set(map(os.path.normpath, paths))
    for record, name, path in zip(records, names, paths, strict=True):
        known = by_path.get(os.path.normpath(path))
        if known is None and Reference(name) in found:
            known = labelled[found[Reference(name)]]
            if is_photo(name) and os.path.normpath(known["file_name"]) in listed and folder.root:
                known = None  # that photo is listed too, by its own name
        if all_ids and folder.has(path) and by_id[id_key(name)] is not known:
            raise ValueError(f"{captions}: {name} is one photo's id and another's name; give names")
        if known is None:
            # A name, so that it cannot collide with the ids of the labelled photos.
            image_id = name if folder.root is None else os.path.relpath(path, folder.root or ".")
            by_path[os.path.normpath(path)] = record | {"file_name": path, "image_id": image_id}
        else:
            joined |= os.path.normpath(known["file_name"]) in labelled_paths
            known["captions"] += record["captions"]
            known |= {key: record[key] for key in ("split", "imgid") if key in record}
    if instances is not None and not joined:
        raise ValueError(f"{instances} and {captions} have no file name in common")
    return list(by_path.values())


def _locate(records: list[Record], folder: PhotoFolder, where: str) -> None:
    paths = folder.locate([record["file_name"] for record in records], where)
    for record, path in zip(records, paths, strict=True):
        record["file_name"] = path
