"""The papers' data sets, under $DETECTRON2_DATASETS."""

import functools
import os
import re
from typing import Any

from ..structures import Record
from ..utils.reading import read_json, without_collector
from .catalog import Source, register_coco_captions, register_source
from .folders import fingerprint
from .readers import coco, sources
from .readers.coco import CocoSet
from .splits import PARTS

SPLIT_FILES = {
    "karpathy": "dataset_coco.json",
    "robust": "split_robust_coco.json",
    "held_out": "split_noc_coco.json",
}


def load_all_of_coco(root: str, karpathy: str | None = None) -> CocoSet:
    """COCO's 123,287 labelled images, from the files of 2017 or 2014, which share their ids.

    Given Karpathy's file, the captions are taken from that.
    """
    photos = _photos_by_id(root)
    with without_collector():
        labelled = [coco.read_instances(path) for path in _annotation_files(root, "instances")]
        if karpathy is not None:
            records = coco.read_karpathy(karpathy, read_json(karpathy))
        else:
            paths = _annotation_files(root, "captions")
            records = [r for path in paths for r in coco.read_captions(path, read_json(path))]
    boxes: list[Record] = [record for part in labelled for record in part.records]
    for record in *records, *boxes:
        expected = os.path.join(root, "train2017", f"{record['image_id']:0>12}.jpg")
        record["file_name"] = photos.get(record["image_id"], expected)
    records = sources.join_by_id(records, boxes, karpathy or "the captions", f"{root}/annotations")
    return CocoSet(records, labelled[0].categories)


def _annotation_files(root: str, kind: str) -> list[str]:
    for year in 2017, 2014:
        paths = [os.path.join(root, "annotations", f"{kind}_{x}{year}.json") for x in PARTS[:2]]
        if all(map(os.path.isfile, paths)):
            return paths
    raise FileNotFoundError(
        f"{root}/annotations needs {kind}_train2017.json and {kind}_val2017.json, or those of "
        "2014; $DETECTRON2_DATASETS names the folder above coco/"
    )


def _contents(root: str, karpathy: str | None) -> list[Any]:
    captions = [karpathy] if karpathy else _annotation_files(root, "captions")
    files = [*_annotation_files(root, "instances"), *captions]
    return [*map(fingerprint, files), sorted(_photos_by_id(root).values())]


def _photos_by_id(root: str) -> dict[int, str]:
    folders = [os.path.join(root, f"{x}{year}") for year in (2014, 2017) for x in PARTS[:2]]
    return {
        int(match[1]): os.path.join(folder, name)
        for folder in filter(os.path.isdir, folders)
        for name in os.listdir(folder)
        if (match := re.fullmatch(r"(?:COCO_[a-z]+2014_)?(\d{12})\.jpg", name))
    }


def _register(datasets: str) -> None:
    root = os.path.join(datasets, "coco")

    def files(part: str) -> tuple[str, str, str]:
        notes = os.path.join(root, "annotations", "")
        return (
            f"{notes}captions_{part}.json",
            os.path.join(root, part),
            f"{notes}instances_{part}.json",
        )

    for year in 2014, 2017:
        for part in "train", "val":
            register_coco_captions(f"coco_{year}_{part}_captions", *files(f"{part}{year}"))
    register_source("coco_2017_train_aside", Source.of_files(*files("train2017")), "val")
    for kind, name in SPLIT_FILES.items():
        split = os.path.join(root, name)
        arguments = root, split if kind == "karpathy" else None
        load = functools.partial(load_all_of_coco, *arguments)
        source = Source(
            load, (root, split), split, contents=functools.partial(_contents, *arguments)
        )
        for part in PARTS:
            register_source(f"coco_{kind}_{part}", source, part)

    root = os.path.join(datasets, "flickr30k")
    images, split = (os.path.join(root, x) for x in ("flickr30k-images", "dataset_flickr30k.json"))
    for part in PARTS:
        register_source(f"flickr30k_{part}", Source.of_entities(root, images, split), part)


_register(os.path.expanduser(os.getenv("DETECTRON2_DATASETS", "datasets")))
