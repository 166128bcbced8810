"""Finding the evaluation images that a model's detector or heads have learned from."""

import functools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.utils.logger import log_first_n

from ..data.catalog import Records, records_of
from ..data.overlap import shared_images
from ..data.seen import SeenImages
from ..structures import Record
from ..utils.reading import read_json

logger = logging.getLogger(__name__)

TRAINED = "in the training set"
TRAIN2017 = "in the detector's train2017"
PERHAPS = "perhaps in the detector's train2017"

_TRAIN2017_FILE = re.compile(r"(train2017[/\\]|COCO_train2014_)\d{12}\.")
_VAL2014_FILE = re.compile(r"COCO_val2014_(\d{12})\.")
_VAL2017_LISTS = "captions_val2017.json", "instances_val2017.json", "instances_minival2014.json"


class Leaks(NamedTuple):
    """The images of a data set that a model has seen."""

    counts: dict[str, int]
    """How many, by where it saw them. A place that cannot be checked has no count."""
    unseen: list[Any] | None
    """The ids of the others, or None if it has seen none."""


def find_leaks(cfg: CfgNode, name: str, history: dict[str, Any]) -> Leaks:
    """Compare a data set with what a model has learned from, and warn of any overlap.

    Args:
        cfg: its DATASETS.TRAIN stands in for the record of weights that have none.
        name: the data set.
        history: the weights' `provenance`.
    """
    records = records_of(name)
    flags = _in_training(cfg, records, history)
    if history["train2017"]:
        flags |= _in_train2017(records)
    counts = {place: sum(found) for place, found in flags.items()}
    leaked = [any(found) for found in zip(*flags.values(), strict=True)]
    if not any(leaked):
        return Leaks(counts, None)
    places = "; ".join(f"{count} {place}" for place, count in counts.items() if count)
    message = (
        f"The model has seen {sum(leaked)} of the {len(records)} images of {name} ({places}). "
        "Their scores are marked as leaked, and the other images are also scored alone."
    )
    if counts.get(PERHAPS):
        message += f" To settle those in doubt, put COCO's {_VAL2017_LISTS[0]} in annotations/."
    log_first_n(logging.WARNING, message, name=__name__, key="message")
    pairs = zip(records.outlines(), leaked, strict=True)
    return Leaks(counts, [record["image_id"] for record, seen in pairs if not seen])


def _in_training(cfg: CfgNode, records: Records, history: dict[str, Any]) -> dict[str, list[bool]]:
    if "seen" in history:
        seen = SeenImages.from_json(history["seen"])
        return {TRAINED: [record in seen for record in records]}
    try:
        return {TRAINED: shared_images(records, list(map(records_of, cfg.DATASETS.TRAIN)))}
    except FileNotFoundError:
        logger.warning(
            "These weights have no record of their training images, and DATASETS.TRAIN is not on "
            "this disk, so leaks from it cannot be counted"
        )
        return {}


def _in_train2017(records: Records) -> dict[str, list[bool]]:
    """By COCO's file names, or else by the captions. All of val2014 but val2017 is in it."""
    val2017 = _val2017_ids(records.outlines())
    sure, perhaps = [], []
    for record in records:
        path = record.get("file_name", "")
        val2014 = _VAL2014_FILE.search(path)
        if val2014 and val2017 is not None:
            sure.append(int(val2014[1]) not in val2017)
        else:
            sure.append(bool(_TRAIN2017_FILE.search(path)) or record in _most_of_train2017())
        perhaps.append(bool(val2014) and val2017 is None and not sure[-1])
    return {TRAIN2017: sure} | ({PERHAPS: perhaps} if any(perhaps) else {})


def _val2017_ids(records: Sequence[Record]) -> set[int] | None:
    """From a list beside the records' val2014 folder, if there is one."""
    paths = (record.get("file_name", "") for record in records)
    if path := next(filter(_VAL2014_FILE.search, paths), None):
        folder = os.path.join(os.path.dirname(os.path.dirname(path)), "annotations")
        for listing in filter(os.path.isfile, (os.path.join(folder, x) for x in _VAL2017_LISTS)):
            return {image["id"] for image in read_json(listing)["images"]}
    return None


@functools.cache
def _most_of_train2017() -> SeenImages:
    """116,827 of its 118,287 images, for copies under other file names."""
    return SeenImages.from_json(read_json(str(Path(__file__).with_name("train2017.json"))))
