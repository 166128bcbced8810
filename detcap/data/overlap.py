"""Keeping the images that a run is scored on out of its training."""

import functools
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ..structures import Record
from ..utils.reading import id_key
from ..utils.store import cached
from .catalog import Records, records_of
from .seen import content_fingerprint

logger = logging.getLogger(__name__)

# COCO 2014 and 2017 have the same photos under different names.
_COCO_FILE = re.compile(r"(?:COCO_(?:train|val)2014_|(?:train|val)2017/)(\d{12})\.\w+$")


def without_test_images(cfg: CfgNode, sets: Sequence[Records]) -> list[Records]:
    """Each training set without the images that the config scores or fits thresholds on.

    With DATASETS.KEEP_TEST_IMAGES they stay.
    """
    tests = [] if cfg.DATASETS.KEEP_TEST_IMAGES else _test_sets(cfg)

    def shared(records: Records) -> list[bool]:
        """Kept, since a start asks several times, and at COCO's size each takes seconds."""
        return cached(
            lambda: ["shared images", os.getcwd(), *(x.digest for x in (records, *tests))],
            lambda: shared_images(records, tests),
        )

    kept = [records.where(not x for x in shared(records)) for records in sets]
    if any(sets) and not any(kept):
        raise ValueError(
            "every training image is also in DATASETS.TEST, TEST.ROWS_DATASET or a "
            "THRESHOLD_DATASET, so none is left to train on; evaluate on other images, or set "
            "DATASETS.KEEP_TEST_IMAGES True to score the training set on purpose"
        )
    return kept


def _test_sets(cfg: CfgNode) -> list[Records]:
    heads = [x for x in cfg.MODEL.CAPTION.values() if isinstance(x, CfgNode)]
    names = [*cfg.DATASETS.TEST, cfg.TEST.ROWS_DATASET]
    names += [options.get("THRESHOLD_DATASET") for options in heads]
    sets = []
    for name in filter(DatasetCatalog.__contains__, dict.fromkeys(names)):
        try:
            sets.append(records_of(name))
        except FileNotFoundError:
            logger.info("%s is not on this disk, so training cannot leave out its images", name)
    return sets


def shared_images(records: Records, others: Sequence[Records]) -> list[bool]:
    """For each record, whether one of `others` has the same image.

    Two images are the same if their files are or are copies, or if their ids and captions are.
    """
    if not others:
        return [False] * len(records)
    real_folder = functools.cache(os.path.realpath)

    def file_of(record: Record) -> object:
        if (path := record.get("file_name")) is None:
            return None
        if coco := _COCO_FILE.search(path := os.fspath(path)):
            return coco[1]
        folder, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
        return real_folder(folder), name

    ours = records.outlines()
    our_ids = [id_key(x.get("image_id")) for x in ours]
    wanted, files = set(our_ids), set[object]()
    texts: set[tuple[object, frozenset[str]]] = set()
    for other in others:
        outlines = other.outlines()
        files.update(filter(None, map(file_of, outlines)))
        # Outlines have no captions, and whole records are slow to read.
        same_id = other.where(id_key(x.get("image_id")) in wanted for x in outlines)
        texts.update(filter(None, map(_id_and_captions, same_id)))
    ids, is_copy = {image for image, _ in texts}, _copy_test(others)
    return [
        file_of(outline) in files
        or is_copy(outline)
        or (image in ids and _id_and_captions(records[i]) in texts)
        for i, (outline, image) in enumerate(zip(ours, our_ids, strict=True))
    ]


def _copy_test(sets: Sequence[Records]) -> Callable[[Record], bool]:
    """Tells whether an outline's file is a copy of one of theirs. Its size rules out most."""
    paths = {os.path.realpath(x.get("file_name", "")) for part in sets for x in part.outlines()}
    paths = set(filter(os.path.isfile, paths))
    sizes, counts = set(map(os.path.getsize, paths)), Counter(map(content_fingerprint, paths))

    def is_copy(outline: Record) -> bool:
        path = outline.get("file_name", "")
        fits = os.path.isfile(path) and os.path.getsize(path) in sizes
        # A picture that stands for several test images is a placeholder, and none of them.
        return fits and counts[content_fingerprint(path)] == 1

    return is_copy


def _id_and_captions(record: Record) -> tuple[object, frozenset[str]] | None:
    if not record.get("captions") or "image_id" not in record:
        return None
    return id_key(record["image_id"]), frozenset(record["captions"])
