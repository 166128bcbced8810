"""Counting the evaluation images that a model has seen before."""

import functools
import logging
import os
import re
from collections.abc import Sequence

from detectron2.config import CfgNode

from ..checkpoint.origin import origin_of
from ..data.catalog import records_of
from ..data.records import Records
from ..structures import Record
from ..utils.reading import id_key, read_json

logger = logging.getLogger(__name__)

# The zoo's COCO and LVIS models, by their folder or file name, and the hub's DETR.
_SAW_TRAIN2017 = re.compile(r"(COCO|LVISv[\d.]+)-\w+/|model_final_[0-9a-f]{6}\.pkl|detr-resnet")

_counts: dict[tuple[str | None, ...], int] = {}


def count_leaks(cfg: CfgNode, name: str) -> dict[str, int]:
    """Counts by kind, each with a warning unless it is zero."""
    records, counts = records_of(name), {}
    try:
        counts["in the training set"] = _shared(records, list(map(records_of, cfg.DATASETS.TRAIN)))
    except FileNotFoundError:
        logger.info("DATASETS.TRAIN is not on this disk, so its overlap with %s is unknown", name)
    if counts.get("in the training set"):
        logger.warning(
            "%d of the %d images of %s are in the training set, so its scores are too high",
            *(counts["in the training set"], len(records), name),
        )
    if _SAW_TRAIN2017.search(origin := origin_of(cfg, cfg.MODEL.WEIGHTS)):
        seen, unknown = _in_train2017(records.outlines())
        counts["in the detector's train2017"] = seen
        if unknown:
            counts["perhaps in the detector's train2017"] = unknown
        if seen or unknown:
            perhaps = f", and about 88% of {unknown} more from val2014," if unknown else ""
            logger.warning(
                "%d of the %d images of %s%s are in COCO train2017, which %s was trained on. "
                "configs/nbt/no_leak_coco.yaml trains a detector that has not seen them.",
                *(seen, len(records), name, perhaps, origin),
            )
    return counts


def _shared(test: Records, train: Sequence[Records]) -> int:
    """Counted once a run, since every evaluation reports it."""
    key = tuple(records.digest for records in (test, *train))
    if None in key or key not in _counts:
        _counts[key] = _count_shared(test, train)
    return _counts[key]


def _count_shared(test: Records, train: Sequence[Records]) -> int:
    """A photo is the same if its file is, or if its id and captions are."""
    real_folder = functools.cache(os.path.realpath)

    def file_of(record: Record) -> tuple[str, str] | None:
        if (path := record.get("file_name")) is None:
            return None
        folder, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
        return real_folder(folder), name

    def words_of(record: Record) -> tuple[object, frozenset[str]] | None:
        if not record.get("captions") or "image_id" not in record:
            return None
        return id_key(record["image_id"]), frozenset(record["captions"])

    ids, seen = {id_key(x.get("image_id")) for x in test.outlines()}, set[object]()
    for records in train:
        outlines = records.outlines()
        seen.update(map(file_of, outlines))
        same_id = records.where(id_key(x.get("image_id")) in ids for x in outlines)
        seen.update(map(words_of, same_id))
    seen.discard(None)
    return sum(file_of(x) in seen or words_of(x) in seen for x in test)


def _in_train2017(records: Sequence[Record]) -> tuple[int, int]:
    """How many are, and for how many it cannot be told without a list of val2017."""
    paths = [record["file_name"] for record in records]
    seen = sum(bool(re.search(r"train2017[/\\]\d{12}\.|COCO_train2014_\d{12}\.", x)) for x in paths)
    val2014 = {int(m[1]): x for x in paths if (m := re.search(r"COCO_val2014_(\d{12})\.", x))}
    if val2014:
        root = os.path.dirname(os.path.dirname(next(iter(val2014.values()))))
        for name in "captions_val2017", "instances_val2017", "instances_minival2014":
            if os.path.isfile(listing := os.path.join(root, "annotations", f"{name}.json")):
                unseen = {image["id"] for image in read_json(listing)["images"]}
                return seen + len(set(val2014) - unseen), 0
    return seen, len(val2014)
