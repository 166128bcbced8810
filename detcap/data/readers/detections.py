"""Boxes that a detector wrote: COCO's results, Ultralytics', or `detcap caption` records."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...structures import Record
from ...utils.files import file_digest
from ...utils.reading import (
    id_key,
    is_json_lines,
    json_lines,
    parse_json,
    read_json,
    read_text,
    without_collector,
)
from ...utils.store import content_of, stamp_of
from ..folders import fingerprint
from ..matching import Reference, match_photos
from . import schema, ultralytics
from .classes import coco_classes, read_class_names
from .coco import read_categories
from .json_rows import objects_among
from .rows import a_few, reference_in
from .schema import DetectionEntry

logger = logging.getLogger(__name__)

Detection = dict[str, Any]
"""One of an input's "detections": a "box", a "label", a "score" and a "like"."""


class Entry(NamedTuple):
    """An object of a results file: its place, itself as written, and its checked form."""

    where: str
    row: dict[str, Any]
    checked: DetectionEntry


class ClassNames(NamedTuple):
    """What the numbers of a results file stand for."""

    by_id: dict[int, Any]
    by_label: dict[int, str]
    """For a label that is a number. If empty, it counts among the model's classes."""


class _Boxes(NamedTuple):
    """The boxes of one entry, and the size and hash of the picture that they were found in."""

    where: str
    detections: list[Detection]
    size: tuple[float, float] | None
    sha256: str | None = None


def detections_for(
    path: str, photos: Sequence[str], categories: dict[int, str], classes: str | None = None
) -> list[list[Detection]]:
    """`load_detections` as a list with each photo's boxes. The file must name one of them.

    Args:
        path: as for `load_detections`.
        photos: their paths.
        categories: the class name of each category id, as `category_names` gives them.
        classes: as for `load_detections`.
    """
    # The ids are no numbers, which the file's own ids would be taken for.
    records = [{"image_id": (i,), "file_name": photo} for i, photo in enumerate(photos)]
    found = load_detections(path, categories, records, classes)
    unnamed = [x["file_name"] for x in records if x["image_id"] not in found]
    check_unnamed(path, list(found), unnamed, len(unnamed), len(photos))
    return [found.get(record["image_id"], []) for record in records]


def check_unnamed(
    path: str, listed: Sequence[Any], unnamed: Sequence[Any], count: int, total: int
) -> None:
    """Warn of the photos that a file has no entry for, and raise if that is all of them.

    Args:
        path: the file.
        listed, unnamed: some of the photos that it names, and some that it lacks.
        count, total: it lacks `count` of `total` photos.
    """
    if listed and count == total:
        raise ValueError(
            f"{path} names none of these photos: it has {a_few(listed, 3)}, and they are "
            f'{a_few(unnamed, 3)}. Give each entry its photo\'s path as "file_name".'
        )
    if count:
        message = "%s has no entry for %d of the %d photos, which get no boxes: %s"
        logger.warning(message, path, count, total, a_few(unnamed, 3))


def load_detections(
    path: str, names: dict[int, Any], records: Sequence[Record], classes: str | None = None
) -> dict[Any, list[Detection]]:
    """Read boxes from `detcap caption` records, or from COCO's or Ultralytics' results.

    Args:
        path: a file, or a folder with one for each photo.
        names: the label of each category id, for entries that give no name.
        records: the images. Boxes from a picture of another size are scaled to theirs.
        classes: what names the file's class numbers in place of `names`, as `--classes`.

    Returns:
        The "detections" by the `id_key` of each record's id, or by a `Reference` for other images.
    """
    if ultralytics.holds_results(path):
        boxes = ultralytics.read_results(path, records, classes)
        return {id_key(x["image_id"]): own for x, own in zip(records, boxes, strict=True)}
    with without_collector():
        entries = checked_entries(_read_objects(path))
        meant = names_in_file(path, entries, class_numbers(entries), names, classes)
        return assign_boxes(entries, meant, records, path)


def assign_boxes(
    entries: Sequence[Entry], names: ClassNames, records: Sequence[Record], path: str
) -> dict[Any, list[Detection]]:
    """`load_detections` for entries that have been read.

    Args:
        entries: all those that may be of these records.
        names: from `names_in_file`.
        records, path: as for `load_detections`.
    """
    listed, found = dict[Reference, list[_Boxes]](), dict[Any, list[Detection]]()
    for where, row, entry in entries:
        boxes = _boxes(where, entry, names.by_id)
        for box in (x for x in boxes.detections if names.by_label and isinstance(x["label"], int)):
            box["label"] = _named(where, box["label"], names.by_label)
        listed.setdefault(reference_in(where, row), []).append(boxes)
    positions = _match_boxes(listed, records, path)
    for reference, parts in listed.items():
        record = records[positions[reference]] if reference in positions else None
        size = ultralytics.size_of(record) if record and any(x.size for x in parts) else None
        own = found.setdefault(id_key(record["image_id"]) if record else reference, [])
        own += [detection for part in parts for detection in _scaled(part, size)]
        schema.check_box_count(path, reference, len(own))
    return found


def detections_key(path: str, records: Sequence[Record], classes: str | None = None) -> list[Any]:
    """All on the disk that `load_detections` depends on, as part of a store's key."""
    if ultralytics.holds_results(path):
        return [None]
    names = [classes] if classes else ultralytics.name_files(path)
    unsized = [stamp_of(x["file_name"]) for x in records if not x.get("width")]
    return [path, fingerprint(path), [(x, content_of(x)) for x in names], unsized]


def category_names(classes: Sequence[str], ids: Sequence[int | None] = ()) -> dict[int, str]:
    """A model's class names by category id. If it has no ids, only COCO's are known."""
    if known := {i: name for i, name in zip(ids, classes, strict=False) if i is not None}:
        return known
    return coco_classes() if list(coco_classes().values()) == list(classes) else {}


def checked_entries(rows: Sequence[tuple[str, dict[str, Any]]]) -> list[Entry]:
    """Check a results file's objects, each given with its place."""
    checked = schema.convert([row for _, row in rows], DetectionEntry, lambda i: rows[i][0])
    return [Entry(where, row, x) for (where, row), x in zip(rows, checked, strict=True)]


def class_numbers(entries: Sequence[Entry]) -> set[int]:
    """The category ids of the entries that name no class."""
    return {x.category_id for _, _, x in entries if not _name(x) and x.category_id is not None}


def names_in_file(
    path: str, sample: Sequence[Entry], numbers: set[int], own: dict[int, Any], classes: str | None
) -> ClassNames:
    """Tell what a file's class numbers mean, and refuse it if its boxes are not in pixels.

    Args:
        path, classes: as for `load_detections`.
        sample: all its entries, or the first of them.
        numbers: the `class_numbers` of all.
        own: the model's label of each category id.
    """
    entries = [x.checked for x in sample]
    sides = [entry.bbox for entry in entries if entry.bbox]
    schema.check_pixels(path, [*sides, *(x.box for e in entries for x in e.detections or ())])
    if numbers:
        is_yolo = ultralytics.is_validation_file(path, [x.row for x in sample], entries)
        own = _names_of(numbers, path, own, classes, is_yolo)
    return ClassNames(own, dict(enumerate(read_class_names(classes))) if classes else {})


def _read_objects(path: str) -> list[tuple[str, dict[str, Any]]]:
    text = read_text(path)
    if is_json_lines(text):
        return list(objects_among(json_lines(text, path), skip_errors=True))
    document = parse_json(text, path)
    if isinstance(document, dict) and document.keys() & {"detections", "bbox", "error"}:
        document = [document]
    if not isinstance(document, list):
        raise ValueError(f"{path} must hold a list of results, or one on each line")
    entries = ((f"{path}: entry {i}", x) for i, x in enumerate(document))
    return list(objects_among(entries, skip_errors=True))


def _match_boxes(
    listed: dict[Reference, list[_Boxes]], records: Sequence[Record], path: str
) -> dict[Reference, int]:
    """`match_photos`, but detcap's own records are known by their photos' content first."""
    hashes = {reference: x[0].sha256 for reference, x in listed.items() if x[0].sha256}
    digests = [file_digest(x["file_name"]) for x in records] if hashes else []
    of_photos, of_entries = Counter(digests), Counter[str | None](hashes.values())
    unique = {x: i for i, x in enumerate(digests) if of_photos[x] == of_entries[x] == 1}
    found = {reference: unique[x] for reference, x in hashes.items() if x in unique}
    free = sorted(set(range(len(records))) - set(found.values()))
    named = match_photos(listed.keys() - found.keys(), [records[i] for i in free], path)
    found |= {reference: free[i] for reference, i in named.items()}
    for reference in sorted(named.keys() & hashes.keys(), key=found.__getitem__):
        record, entry = records[found[reference]], listed[reference][0]
        has_changed = digests[found[reference]] not in (None, entry.sha256)
        if has_changed and entry.size == ultralytics.size_of(record):  # so it is no resized copy
            raise ValueError(
                f"{entry.where} is of another photo than {record['file_name']} is now; detect "
                'again, or remove the records\' "sha256" to use their boxes all the same'
            )
    return found


def _names_of(
    numbers: set[int], path: str, own: dict[int, Any], classes: str | None, is_yolo: bool
) -> dict[int, Any]:
    """What a file's category ids stand for. COCO's skip numbers, and YOLO's do not."""
    if classes and classes.lower().endswith(".json"):
        return {x["id"]: x["name"] for x in read_categories(classes, read_json(classes))}
    if classes:
        own = coco_classes() if classes.lower() == "coco" else {}
    if numbers <= own.keys():
        skips_none = list(own) == list(range(1, len(own) + 1))
        if (
            not is_yolo
            or max(numbers) > len(own)
            or (skips_none and not ultralytics.name_files(path))
        ):
            return own
    if not classes and not is_yolo:
        return own
    return dict(enumerate(ultralytics.class_names(path, classes), 0 if 0 in numbers else 1))


def _boxes(where: str, entry: DetectionEntry, names: dict[int, Any]) -> _Boxes:
    size = (entry.width, entry.height) if entry.width and entry.height else None
    if entry.detections is not None:
        detections = [
            {"box": list(x.box), "label": x.category, "score": x.score, "like": x.like}
            for x in entry.detections
        ]
        return _Boxes(where, detections, size, entry.sha256)
    if entry.bbox is None or entry.score is None:
        raise schema.absent(where, "bbox" if entry.bbox is None else "score")
    if len(entry.bbox) != 4 or min(entry.bbox[2:]) < 0:
        raise schema.wrong(where, "bbox", entry.bbox)
    x, y, width, height = entry.bbox
    if size and max(abs(size[0] - width), abs(size[1] - height)) <= 1:
        size = None  # it is the box's own
    label = _name(entry)
    if not label and (label != 0 or entry.category_id is not None):
        label = _named(where, entry.category_id, names)
    box = x, y, x + width, y + height
    detection = {"box": box, "label": label, "score": entry.score, "like": entry.like}
    return _Boxes(where, [detection] if width > 0 and height > 0 else [], size)


def _name(entry: DetectionEntry) -> str | int | None:
    """The class that an entry gives apart from its id, and which therefore decides."""
    if not entry.label and entry.category_name and not str(entry.category_name).isdigit():
        return str(entry.category_name).strip()
    return entry.label


def _named(where: str, number: int | None, names: dict[int, Any]) -> Any:
    if number in names:
        return names[number]
    if number is None or not names:
        cause = "no category" if names else "no label, and this model's category ids are unknown"
    else:
        cause = f"category {number}, which is not among the ids {a_few(list(names), 5)}"
    raise ValueError(
        f'{where} has {cause}; give each entry its class\'s name as "label", or pass --classes'
    )


def _scaled(boxes: _Boxes, size: tuple[int, int] | None) -> list[Detection]:
    if boxes.size is None or size is None or boxes.size == size:
        return boxes.detections
    across, down = size[0] / boxes.size[0], size[1] / boxes.size[1]
    # Resizing rounds each side to whole pixels.
    if abs(across / down - 1) > 0.005 + 2 / min(*size, *boxes.size):
        raise ValueError(
            f"{boxes.where} is of a {boxes.size[0]:g}x{boxes.size[1]:g} picture, and its photo is "
            f"{size[0]}x{size[1]}, which is another shape; detect again in the photo as it is now"
        )
    scale = (across, down) * 2
    return [
        x | {"box": [side * factor for side, factor in zip(x["box"], scale, strict=True)]}
        for x in boxes.detections
    ]
