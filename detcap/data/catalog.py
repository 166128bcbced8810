"""Caption data sets in Detectron2's catalogs. Their records are read once, and kept packed."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..config import one_of
from ..structures import Record
from ..text import tokenizer
from ..text.lexicon import Lexicon
from ..utils.files import StrPath
from ..utils.reading import without_collector
from ..utils.store import PackedList, cached_list, stamp_of
from .folders import fingerprint, photos_under
from .photos import is_readable
from .readers import Keys, flickr, load_dataset
from .readers.coco import CocoSet
from .readers.rows import USUAL_KEYS
from .splits import PARTS, Split, own_split, read_split

_PATHS = ("IMAGES", "CAPTIONS", "INSTANCES", "ENTITIES", "SPLIT")
_KEYS = ("NAME", *_PATHS, "PART", "CLASSES", "MIN_COUNT", "CAPTION_KEY", "PHOTO_KEY")
_OUTLINE_KEYS = "image_id", "file_name", "imgid", "height", "width"
_RIGHT = {"left": "right", "Left": "Right", "LEFT": "RIGHT"}


@dataclass(frozen=True, eq=False)
class Records(Sequence[Record]):
    """A data set's records: the `rows` at `positions`, each decoded when it is asked for."""

    rows: Sequence[Record]
    positions: np.ndarray
    added: dict[str, tuple[Sequence[Any], np.ndarray]] = field(default_factory=dict)
    """More keys: the values of each, and which of those each record has."""

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Records":
        """Records that are in memory."""
        return cls(records, np.arange(len(records)))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Any:
        record = self.rows[int(self.positions[index])]
        more = {key: values[int(which[index])] for key, (values, which) in self.added.items()}
        return record | more if more else record

    @without_collector()
    def unpacked(self) -> list[Record]:
        """All records as a list, which at COCO's size takes gigabytes."""
        return list(self)

    @without_collector()
    def outlines(self) -> list[Record]:
        """Each record's ids, file name and size, and "captioned", "labelled" and "has_object"."""
        packed = isinstance(self.rows, PackedList)
        outlines: Any = self.rows[-2] if packed else list(map(_outline, self.rows))
        return [outlines[position] for position in self.positions.tolist()]

    def where(self, flags: Iterable[bool]) -> "Records":
        """The records whose flag is set."""
        keep = np.fromiter(flags, bool, len(self))
        added = {key: (values, which[keep]) for key, (values, which) in self.added.items()}
        return replace(self, positions=self.positions[keep], added=added)

    def with_key(self, key: str, values: Sequence[Any]) -> "Records":
        """The records, each with one of `values` under `key`."""
        return replace(self, added=self.added | {key: (values, np.arange(len(self)))})

    @property
    def digest(self) -> str | None:
        """The records, without added keys, as part of a store's key. None unless packed."""
        if not isinstance(self.rows, PackedList):
            return None
        return hashlib.sha256(self.rows.digest.encode() + self.positions.tobytes()).hexdigest()


def tokenizer_key(name: str) -> str | None:
    """A tokenizer as part of a store's key. None for a user's own, which may be edited."""
    module = getattr(tokenizer.get_tokenizer(name), "__module__", None)
    return name if module == tokenizer.__name__ else None


def lexicon_key(lexicon: Lexicon) -> Any:
    """A lexicon as part of a store's key."""
    return tokenizer_key(lexicon.tokenizer) and (lexicon.tokenizer, lexicon.names)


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
    contents: Callable[[], list[Any]] = field(default=lambda: [None], compare=False)
    """Gives hashes of what `load` reads, for the store's key. Without it, nothing is kept."""

    @classmethod
    def of_files(
        cls,
        captions: str,
        images: str | None,
        instances: str | None = None,
        split: str | None = None,
        classes: Sequence[str] = (),
        keys: Keys = USUAL_KEYS,
    ) -> "Source":
        """The source of what `load_dataset` reads with these arguments."""
        files = [captions] if instances is None else [captions, instances]
        load = functools.partial(load_dataset, captions, images, instances, classes, keys)
        key = captions, images, instances, split, tuple(classes), keys
        return cls(
            load,
            key,
            split,
            images is not None,
            images or "",
            lambda: list(map(fingerprint, files)),
        )

    @classmethod
    def of_entities(
        cls, folder: str, images: str, split: str | None = None, min_count: int = 100
    ) -> "Source":
        """A folder in Flickr30k Entities' format; a class needs `min_count` training phrases."""

        def load() -> CocoSet:
            records = flickr.read_entities(folder, images)
            train = records
            if split:
                train = read_split(split).among(records, warn=False).select(records, "train")
            return flickr.label(records, flickr.mine_classes(train, min_count))

        files = [os.path.join(folder, name) for name in ("Sentences", "Annotations")]
        key = *files, images, split, min_count
        return cls(load, key, split, bool(images), images, lambda: list(map(fingerprint, files)))


@dataclass(frozen=True)
class _Loader:
    """What `DatasetCatalog` calls for a data set of ours."""

    name: str
    source: Source
    part: str | None

    def __call__(self) -> list[Record]:
        return self.records().unpacked()

    def records(self, anew: bool = False) -> Records:
        records, about = _select(self.source, self.part, anew)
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


def records_of(name: str, anew: bool = False) -> Records:
    """`DatasetCatalog.get`, but packed. `anew` bypasses the store, so the files' warnings show."""
    load = DatasetCatalog.data.get(name)
    return load.records(anew) if isinstance(load, _Loader) else Records.of(DatasetCatalog.get(name))


def register_coco_captions(
    name: str,
    captions_json: StrPath,
    image_root: StrPath | None = None,
    instances_json: StrPath | None = None,
    *,
    caption_key: str | None = None,
    photo_key: str | None = None,
) -> None:
    """Register a data set. Its files are read when it is first used.

    Args:
        name: its name in `DatasetCatalog` and in configs.
        captions_json: a file or folder of captions, in any format that detcap reads.
        image_root: the photos' folder. Without it, file names stay as they are written.
        instances_json: boxes in COCO's format. Images that it does not list train only the caption
            heads, and images that it alone lists train only the detector.
        caption_key: the key or column of the captions, if its name does not say so.
        photo_key: the same for the one that names the photo.
    """
    instances = None if instances_json is None else os.fspath(instances_json)
    images = None if image_root is None else os.fspath(image_root)
    keys = Keys(caption_key, photo_key)
    register_source(name, Source.of_files(os.fspath(captions_json), images, instances, keys=keys))
    if images is not None:
        MetadataCatalog.get(name).set(image_root=images)
    if instances is not None:
        MetadataCatalog.get(name).set(json_file=instances, evaluator_type="coco")


def register_source(name: str, source: Source, part: str | None = None) -> None:
    """Register a source under a name, for `DatasetCatalog` and configs.

    Args:
        name: the data set's name.
        source: its files.
        part: "train", "val" or "test", or None for all of it.
    """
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


def files_of(name: str) -> list[str]:
    """The annotation files and folders that a data set was registered with."""
    source, _ = MetadataCatalog.get(name).get("caption_sources", (None, None))
    return [x for x in source.key if isinstance(x, str) and x != source.root] if source else []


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
    given = {k for k, x in entry.items() if x is not None} if isinstance(entry, dict) else set()
    if not {"NAME"} <= given <= set(_KEYS) or ("CAPTIONS" in given) == ("ENTITIES" in given):
        raise ValueError(
            f"DATASETS.DECLARE: {entry!r} must have NAME and either CAPTIONS or ENTITIES; its "
            f"keys may be {', '.join(_KEYS)}"
        )
    images, captions, instances, entities, split = (
        os.path.join(root, os.path.expanduser(entry[key])) if key in given else "" for key in _PATHS
    )
    name, part = entry["NAME"], entry.get("PART")
    if split or part is not None:
        one_of(f"DATASETS.DECLARE: the PART of {name}", part, PARTS)
    files = captions, images or None, instances or None
    keys = Keys(entry.get("CAPTION_KEY"), entry.get("PHOTO_KEY"))
    if entities:
        source = Source.of_entities(entities, images, split or None, entry.get("MIN_COUNT", 100))
    elif part is not None or "CLASSES" in given:
        source = Source.of_files(*files, split or None, entry.get("CLASSES") or (), keys)
    else:
        return register_coco_captions(name, *files, caption_key=keys.caption, photo_key=keys.photo)
    register_source(name, source, part)


def _select(source: Source, part: str | None, anew: bool = False) -> tuple[Records, dict[str, Any]]:
    """A part's records, and the source's "categories" and "kind" of split."""
    stamps = tuple(stamp_of(x) for x in source.key if isinstance(x, str))
    rows = _packed(source, part is not None, anew, stamps)
    about = rows[-1]
    positions = np.array(about["parts"][part], int)
    if part == "test" and not len(positions) and not source.split:
        raise ValueError(f"{source.key[0]} marks no image as test, so PART: test needs a SPLIT")
    return Records(rows, positions), about


@functools.lru_cache(maxsize=16)
def _packed(source: Source, in_parts: bool, anew: bool, stamps: tuple[Any, ...]) -> PackedList:
    """Opened once in a process, for as long as the `stamps` of the source's files stay the same."""

    def key() -> list[Any]:
        if anew:
            return [None]
        photos, folder = photos_under(source.root), os.path.join(source.root, "")
        parts = ["records", source.key, in_parts, *source.contents(), photos]
        if source.split:
            parts.append(fingerprint(source.split))
        elif in_parts:  # which photos are set aside depends on which are readable
            parts.append([stamp_of(folder + photo) for photo in photos])
        return parts

    return cached_list(key, functools.partial(_read, source, in_parts))


def _read(source: Source, in_parts: bool) -> Iterator[Any]:
    """Each record, then the list of their outlines, and then what `_select` needs."""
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
    yield list(map(_outline, records))
    yield about


def _outline(record: Record) -> Record:
    return {key: record[key] for key in _OUTLINE_KEYS if key in record} | {
        "captioned": bool(record.get("captions")),
        "labelled": "annotations" in record,
        "has_object": any(not box.get("iscrowd") for box in record.get("annotations", ())),
    }


def _split_of(source: Source, given: Split | None, records: list[Record]) -> Split:
    if given:
        root = os.path.join(source.root, "")
        names = [x["file_name"].removeprefix(root) for x in records]
        pairs = zip(records, names, strict=True)
        return given.among([{"image_id": x["image_id"], "file_name": name} for x, name in pairs])
    # Training can skip an unreadable image, and evaluation must not.
    return own_split(records, is_readable if source.has_photos else bool)
