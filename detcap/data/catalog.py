"""Registering caption data sets with Detectron2's catalogs."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..config import one_of
from ..structures import Record
from ..utils.files import StrPath
from .folders import fingerprint
from .photos import is_readable
from .prepared import Items, content_of, prepared, stamp_of
from .readers import flickr
from .readers.coco import CocoSet
from .readers.sources import load_dataset
from .records import Records, outline
from .splits import PARTS, Split, own_split, read_split

_PATHS = ("IMAGES", "CAPTIONS", "INSTANCES", "ENTITIES", "SPLIT")
_KEYS = ("NAME", *_PATHS, "PART", "CLASSES", "MIN_COUNT")
_RIGHT = {"left": "right", "Left": "Right", "LEFT": "RIGHT"}


@dataclass(frozen=True)
class Source:
    """Files that one or more data sets are read from."""

    load: Callable[[], CocoSet] = field(compare=False)
    key: tuple[Any, ...]
    """Its paths and options; sources with equal keys are read once."""
    split: str | None = None
    has_photos: bool = True
    root: str = ""
    """The image folder, which a split's file names leave out."""
    files: Callable[[], Sequence[str]] | None = field(default=None, compare=False)
    """Gives the annotation files and folders that `load` reads. Without it, nothing is kept."""

    @classmethod
    def of_files(
        cls,
        captions: str,
        images: str | None,
        instances: str | None = None,
        split: str | None = None,
        classes: Sequence[str] = (),
    ) -> "Source":
        """Captions of any format, with COCO's instances if given."""
        load = functools.partial(load_dataset, captions, images, instances, classes)
        key = captions, images, instances, split, tuple(classes)
        files = [captions] if instances is None else [captions, instances]
        return cls(load, key, split, images is not None, images or "", files.copy)

    @classmethod
    def of_entities(
        cls, folder: str, images: str, split: str | None = None, min_count: int = 100
    ) -> "Source":
        """A folder in Flickr30k Entities' format."""

        def load() -> CocoSet:
            records = flickr.read_entities(folder, images)
            train = records
            if split:
                train = read_split(split).among(records, warn=False).select(records, "train")
            return flickr.label(records, flickr.mine_classes(train, min_count))

        files = [os.path.join(folder, name) for name in ("Sentences", "Annotations")]
        key = files[0], images, split, min_count
        return cls(load, key, split, bool(images), images, files.copy)


@dataclass(frozen=True)
class _Loader:
    """What `DatasetCatalog` calls for a data set of ours."""

    name: str
    source: Source
    part: str | None

    def __call__(self) -> list[Record]:
        return self.records().unpacked()

    def records(self) -> Records:
        records, about = _select(self.source, self.part)
        metadata = MetadataCatalog.get(self.name)
        if categories := about["categories"]:
            metadata.set(
                thing_classes=[c["name"] for c in categories],
                thing_supercategories=[c.get("supercategory") or "" for c in categories],
                thing_category_ids=[None if "unlisted" in c else c["id"] for c in categories],
                thing_dataset_id_to_contiguous_id={c["id"]: i for i, c in enumerate(categories)},
            )
        if points := next(filter(None, (c.get("keypoints") for c in categories)), None):
            pairs = [(x, re.sub("[Ll]eft|LEFT", lambda m: _RIGHT[m[0]], x)) for x in points]
            mirrored = [(left, right) for left, right in pairs if left != right in points]
            metadata.set(keypoint_names=points, keypoint_flip_map=mirrored)
        return records


def records_of(name: str) -> Records:
    """`DatasetCatalog.get`, but the records of a data set of ours stay packed."""
    load = DatasetCatalog.data.get(name)
    return load.records() if isinstance(load, _Loader) else Records.of(DatasetCatalog.get(name))


def register_coco_captions(
    name: str,
    captions_json: StrPath,
    image_root: StrPath | None = None,
    instances_json: StrPath | None = None,
) -> None:
    """Register a data set. Its files are read when it is first used.

    The captions may be in any format that detcap reads, and the boxes are in COCO's. Images that
    `instances_json` does not list count as having no box labels, and train only the caption
    heads. Images that it alone lists train only the detector. Without `image_root`, file names
    stay as they are written.
    """
    instances = None if instances_json is None else os.fspath(instances_json)
    images = None if image_root is None else os.fspath(image_root)
    register_source(name, Source.of_files(os.fspath(captions_json), images, instances))
    if images is not None:
        MetadataCatalog.get(name).set(image_root=images)
    if instances is not None:
        MetadataCatalog.get(name).set(json_file=instances, evaluator_type="coco")


def register_source(name: str, source: Source, part: str | None = None) -> None:
    """Register a source, or one part of it, under a name."""
    metadata = MetadataCatalog.get(name)
    if name in DatasetCatalog:
        if metadata.get("caption_sources") == (source, part):
            return
        raise ValueError(f"data set {name!r} is already registered with other files; rename it")
    DatasetCatalog.register(name, _Loader(name, source, part))
    metadata.set(caption_sources=(source, part))


def has_photos(name: str) -> bool:
    """False for a data set that was registered without an image folder."""
    source, _ = MetadataCatalog.get(name).get("caption_sources", (None, None))
    return source is None or source.has_photos


def robust_training_part(name: str) -> Records | None:
    """The training images that go with the val or test part of a robust split."""
    source, part = MetadataCatalog.get(name).get("caption_sources", (None, None))
    if part in ("val", "test") and _select(source, part)[1]["kind"] == "robust":
        return _select(source, "train")[0]
    return None


def register_declared(cfg: CfgNode) -> None:
    """Register the data sets of DATASETS.DECLARE, and check that the config names no others."""
    for entry in cfg.DATASETS.DECLARE:
        _declare(entry, os.path.expanduser(cfg.DATASETS.ROOT))
    for name in *cfg.DATASETS.TRAIN, *cfg.DATASETS.TRAIN_LAYOUTS, *cfg.DATASETS.TEST:
        check_registered(name)


def check_registered(name: str) -> None:
    """Raise, with the way out, if there is no data set of this name."""
    if name not in DatasetCatalog:
        raise ValueError(
            f"data set {name!r} is not registered; list its files under DATASETS.DECLARE, "
            "or call register_coco_captions"
        )


def _declare(entry: Any, root: str) -> None:
    keys = {k for k, value in entry.items() if value is not None} if isinstance(entry, dict) else {}
    if not {"NAME"} <= set(keys) <= set(_KEYS) or (("CAPTIONS" in keys) == ("ENTITIES" in keys)):
        raise ValueError(
            f"DATASETS.DECLARE: {entry!r} must have NAME and either CAPTIONS or ENTITIES; its "
            f"keys may be {', '.join(_KEYS)}"
        )
    images, captions, instances, entities, split = (
        os.path.join(root, os.path.expanduser(entry[key])) if key in keys else "" for key in _PATHS
    )
    name, part = entry["NAME"], entry.get("PART")
    if split or part is not None:
        one_of(f"DATASETS.DECLARE: the PART of {name}", part, PARTS)
    if entities:
        source = Source.of_entities(entities, images, split or None, entry.get("MIN_COUNT", 100))
    elif part is not None or "CLASSES" in keys:
        classes = entry.get("CLASSES") or ()
        source = Source.of_files(
            captions, images or None, instances or None, split or None, classes
        )
    else:
        return register_coco_captions(name, captions, images or None, instances or None)
    register_source(name, source, part)


def _select(source: Source, part: str | None) -> tuple[Records, dict[str, Any]]:
    """A part's records, and the source's "categories" and "kind" of split."""
    stamps = tuple(stamp_of(x) for x in source.key if isinstance(x, str))
    items = _read_once(source, part is not None, stamps)
    about = items[-1]
    positions = np.array(about["parts"][part], int)
    if part == "test" and not len(positions) and not source.split:
        raise ValueError(f"{source.key[0]} marks no image as test, so PART: test needs a SPLIT")
    return Records(items, functools.partial(items.__getitem__, -2), positions, items.digest), about


@functools.lru_cache(maxsize=16)
def _read_once(source: Source, in_parts: bool, stamps: tuple[Any, ...]) -> Items:
    def key() -> list[Any]:
        if source.files is None:
            return [None]
        files = [*source.files(), *([source.split] if source.split else [])]
        return ["records", source.key, in_parts, *map(fingerprint, files)]

    return prepared(key, functools.partial(_read, source, in_parts))


def _read(source: Source, in_parts: bool) -> Iterator[Any]:
    """Each record, then all their outlines, and then what `_select` needs."""
    split = read_split(source.split) if source.split else None
    dataset = source.load()
    records, about = dataset.records, dict[str, Any](categories=dataset.categories)
    if in_parts:
        split = _split_of(source, split, records)
        numbered = [{"image_id": x["image_id"], "at": i} for i, x in enumerate(records)]
        chosen = {part: split.select(numbered, part) for part in PARTS}
        for stub in (x for x in chosen["train"] if "held_out" in x):
            records[stub["at"]] = records[stub["at"]] | {"held_out": True}
        about |= {"kind": split.kind, "parts": {p: [x["at"] for x in chosen[p]] for p in PARTS}}
    else:
        about["parts"] = {None: list(range(len(records)))}
    yield from records
    yield list(map(outline, records))
    yield about


def _split_of(source: Source, given: Split | None, records: list[Record]) -> Split:
    if given:
        root = os.path.join(source.root, "")
        names = [x["file_name"].removeprefix(root) for x in records]
        pairs = zip(records, names, strict=True)
        return given.among([{"image_id": x["image_id"], "file_name": name} for x, name in pairs])
    # Training can skip an unreadable image, and evaluation must not.
    return own_split(records, _is_readable if source.has_photos else bool)


def _is_readable(path: str) -> bool:
    return content_of(path) is not None and is_readable(path)
