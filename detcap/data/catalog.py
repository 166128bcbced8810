"""Registering caption data sets with Detectron2's catalogs."""

import functools
import os
import pickle
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..config import one_of
from ..structures import Record
from ..utils.files import StrPath
from ..utils.reading import without_collector
from .photos import is_readable
from .readers import flickr
from .readers.coco import CocoSet
from .readers.sources import load_dataset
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
        return cls(load, key, split, images is not None, images or "")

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

        key = os.path.join(folder, "Sentences"), images, split, min_count
        return cls(load, key, split, bool(images), images)


class _Packed:
    """A source in little memory, so that each evaluation need not parse its files again."""

    def __init__(self, source: Source) -> None:
        self._split = read_split(source.split) if source.split else None
        dataset = source.load()
        # The first selection gets the records as they were read, which saves unpacking them.
        root = os.path.join(source.root, "")
        self.records = [
            {
                "image_id": x["image_id"],
                "file_name": x["file_name"].removeprefix(root),
                "packed": pickle.dumps(x),
                "as_read": x,
            }
            for x in dataset.records
        ]
        self.categories = dataset.categories
        self._has_photos = source.has_photos

    @functools.cached_property
    def split(self) -> Split:
        if self._split:
            return self._split.among(self.records)
        # Training can skip an unreadable image, and evaluation must not.
        return own_split(_unpack(self.records), is_readable if self._has_photos else bool)


def _unpack(stubs: list[Record]) -> list[Record]:
    records = [x.get("as_read") or pickle.loads(x["packed"]) for x in stubs]  # our own bytes
    return [
        x | {"held_out": True} if "held_out" in stub else x
        for x, stub in zip(records, stubs, strict=True)
    ]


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

    def load() -> list[Record]:
        records, packed = _select(source, part), _read(source)
        if categories := packed.categories:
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

    DatasetCatalog.register(name, load)
    metadata.set(caption_sources=(source, part))


def has_photos(name: str) -> bool:
    """False for a data set that was registered without an image folder."""
    source, _ = MetadataCatalog.get(name).get("caption_sources", (None, None))
    return source is None or source.has_photos


def robust_training_part(name: str) -> list[Record] | None:
    """The training images that go with the val or test part of a robust split."""
    source, part = MetadataCatalog.get(name).get("caption_sources", (None, None))
    if part in ("val", "test") and _read(source).split.kind == "robust":
        return _select(source, "train")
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


@without_collector()
def _select(source: Source, part: str | None) -> list[Record]:
    packed = _read(source)
    chosen = packed.records if part is None else packed.split.select(packed.records, part)
    if part == "test" and not chosen and not source.split:
        raise ValueError(f"{source.key[0]} marks no image as test, so PART: test needs a SPLIT")
    records = _unpack(chosen)
    for stub in packed.records:
        stub.pop("as_read", None)
    return records


def _read(source: Source) -> _Packed:
    paths = [x for x in source.key if isinstance(x, str) and os.path.exists(x)]
    return _read_once(source, tuple((x.st_mtime_ns, x.st_size) for x in map(os.stat, paths)))


@functools.lru_cache(maxsize=8)
def _read_once(source: Source, stamps: tuple[Any, ...]) -> _Packed:
    return _Packed(source)
