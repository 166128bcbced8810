"""Training and test loaders. Unlike Detectron2's, they keep captioned images without boxes."""

import itertools
import logging
import os
import random
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import (
    DatasetFromList,
    MapDataset,
    MetadataCatalog,
    build_detection_train_loader,
)
from detectron2.data.build import trivial_batch_collator
from detectron2.data.samplers import InferenceSampler
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import log_first_n
from detectron2.utils.registry import Registry
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info

from ..config import within
from ..structures import Record
from ..utils.reading import id_key
from ..utils.store import cached_list
from .cache import FeatureCache
from .catalog import Records, check_registered, has_photos, records_of, register_declared
from .declarations import InputSource, declared, reads_photos
from .layouts import LayoutMapper
from .mapper import CachedMapper, CaptionMapper
from .overlap import without_test_images
from .photos import UnreadablePhoto
from .readers import detections_key, load_detections
from .samplers import build_sampler

logger = logging.getLogger(__name__)

LAYOUT_FEATURES_REGISTRY = Registry("LAYOUT_FEATURES")
LAYOUT_FEATURES_REGISTRY.__doc__ = (
    "Called as `obj(cfg, model, cache)`, with the cache of the training photos, for a `Simulator`."
)

Mapper = Callable[[Record], Record]
Simulator = Callable[[Sequence[Sequence[str]]], torch.Tensor]
"""From some captions of each of B images to (B, channels) features of the whole images."""


def build_train_loader(
    cfg: CfgNode, cache: FeatureCache | None = None, simulator: Simulator | None = None
) -> Iterable[list[Record]]:
    """Endless batches of `training_records`: of photos, of a cache's entries, or of layouts.

    Their order is drawn from NumPy's global generator during this call.

    Args:
        cfg: the run's config.
        cache: gives each photo's features in place of its pixels.
        simulator: gives features to the images of DATASETS.TRAIN_LAYOUTS.
    """
    names, layout_names = cfg.DATASETS.TRAIN, cfg.DATASETS.TRAIN_LAYOUTS
    every, count = training_records(cfg), cfg.SOLVER.LAYOUTS_PER_BATCH
    sets, layout_sets = every[: len(names)], every[len(names) :]
    photos: Iterable[list[Record]] = itertools.repeat([])
    if rest := cfg.SOLVER.IMS_PER_BATCH - count:
        photos = _train_loader(cfg, names, sets, build_mapper(cfg, names[0], True, cache), rest)
    if not layout_names:
        return photos
    mapper = _layout_mapper(cfg, layout_names[0], True)
    return _WithLayouts(
        photos, _train_loader(cfg, layout_names, layout_sets, mapper, count), simulator
    )


def training_records(cfg: CfgNode) -> list[Records]:
    """What is trained on, for each of DATASETS.TRAIN and then each of DATASETS.TRAIN_LAYOUTS."""
    _check_layouts(cfg)
    # A model that opens no photo needs labelled boxes, or else captions for its own inputs.
    needed = "captioned" if input_source(cfg) else None if reads_photos(cfg) else "labelled"
    whole = [_with_detections(cfg, name, "TRAIN") for name in cfg.DATASETS.TRAIN]
    sets = _trainable(cfg, "TRAIN", whole, needed)
    if layouts := list(map(records_of, cfg.DATASETS.TRAIN_LAYOUTS)):
        sets += _trainable(cfg, "TRAIN_LAYOUTS", layouts, "labelled")
    return sets


def _check_layouts(cfg: CfgNode) -> None:
    names, count = cfg.DATASETS.TRAIN_LAYOUTS, cfg.SOLVER.LAYOUTS_PER_BATCH
    if not names and not count:
        return
    if not names or not cfg.MODEL.CAPTION.FEATURE_CACHE:
        raise ValueError(
            "SOLVER.LAYOUTS_PER_BATCH, DATASETS.TRAIN_LAYOUTS and MODEL.CAPTION.FEATURE_CACHE "
            "must be set together"
        )
    within("SOLVER.LAYOUTS_PER_BATCH", count, 1, cfg.SOLVER.IMS_PER_BATCH)
    if (name := cfg.DATASETS.LAYOUT_FEATURES) and name not in LAYOUT_FEATURES_REGISTRY:
        raise ValueError(
            f"DATASETS.LAYOUT_FEATURES {name!r} is not registered. For simulated features, run "
            "`python projects/starter/main.py` in place of `detcap train`; for layouts "
            'without features, set the key to ""'
        )


def _trainable(cfg: CfgNode, key: str, whole: list[Records], needed: str | None) -> list[Records]:
    """The records of DATASETS.<key> that are no test images, and have something to learn from.

    Detectron2's own filter would drop captioned images without boxes.
    """
    sets = without_test_images(cfg, whole)
    for name, before, after in zip(cfg.DATASETS[key], whole, sets, strict=True):
        if count := len(before) - len(after):
            message = f"Leaving {count} of the {len(before)} images of {name} out of training, "
            message += "since they are evaluated on. DATASETS.KEEP_TEST_IMAGES True keeps them."
            log_first_n(logging.WARNING, message, name=__name__, key="message")
    outlines = [records.outlines() for records in sets]
    if not any(x["captioned"] for part in outlines for x in part):
        raise ValueError(f"DATASETS.{key} {cfg.DATASETS[key]} has no captions")
    keep_empty = not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS

    def has_content(x: Record) -> bool:
        return keep_empty or x["captioned"] or x["has_object"]

    kept = [x for part in outlines for x in part if has_content(x)]
    if skipped := sum(map(len, sets)) - len(kept):
        logger.info("Skipping %d images with neither captions nor boxes", skipped)
    if needed and not any(x[needed] for x in kept):
        needed = None  # the mapper says what is missing
    return [
        records.where(has_content(x) and (needed is None or x[needed]) for x in part)
        for records, part in zip(sets, outlines, strict=True)
    ]


def _train_loader(
    cfg: CfgNode, names: Sequence[str], sets: list[Records], mapper: Mapper, batch_size: int
) -> Iterable[list[Record]]:
    return build_detection_train_loader(
        cfg,
        dataset=_TrainingPhotos(sets, mapper, cfg.DATALOADER.MAX_UNREADABLE),
        mapper=_as_it_is,
        sampler=build_sampler(cfg, names, sets),
        total_batch_size=batch_size,
    )


@dataclass
class _WithLayouts:
    """Batches of photos followed by layouts, which get features from their captions."""

    photos: Iterable[list[Record]]
    layouts: Iterable[list[Record]]
    simulator: Simulator | None

    def __iter__(self) -> Iterator[list[Record]]:
        for photos, layouts in zip(self.photos, self.layouts, strict=False):
            if self.simulator is not None:
                drawn = self.simulator(list(map(_set_captions_aside, layouts)))
                for item, features in zip(layouts, drawn, strict=True):
                    item["precomputed"] = replace(item["precomputed"], image_features=features)
            yield [*photos, *layouts]


def _set_captions_aside(item: Record) -> list[str]:
    """Move half of an input's captions aside. Features made from a target would give it away."""
    captions = item.get("captions", [])
    order, kept = random.sample(range(len(captions)), len(captions)), max(1, len(captions) // 2)
    for key in {"captions", "phrases"} & item.keys():
        item[key] = [item[key][i] for i in order[:kept]]
    item["source_captions"] = [captions[i] for i in order[kept:]]
    return item["source_captions"]


class _TrainingPhotos(torch.utils.data.Dataset[Record]):
    """Gives the next readable image in place of one that cannot be read, up to a limit."""

    def __init__(self, sets: list[Records], mapper: Mapper, limit: int) -> None:
        # Buffers, not Python objects, which each worker would come to copy.
        packed: list[Any] = [
            x if x.digest else DatasetFromList(x.unpacked(), copy=False) for x in sets if x
        ]
        self._records = ConcatDataset[Record](packed)
        self._mapper = mapper
        self._limit = min(limit, len(self) - 1)
        self._unreadable = torch.zeros(len(self), dtype=torch.bool).share_memory_()

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        if get_worker_info() is not None:
            # Schedulers signal every process. A worker that died of it would make PyTorch raise
            # in the trainer, which is about to save.
            signal.signal(signal.SIGTERM, _leave_quietly)
        while True:
            try:
                return self._mapper(self._records[index])
            except UnreadablePhoto as error:
                self._count(index, error)
            index = (index + 1) % len(self)

    def _count(self, index: int, error: UnreadablePhoto) -> None:
        if not self._unreadable[index]:
            self._unreadable[index] = True
            logger.warning("Skipping an image (%d so far): %s", self._unreadable.sum(), error)
        if self._unreadable.sum() > self._limit:
            raise OSError(
                f"more than {self._limit} training images are unreadable; the last: {error}. "
                "`detcap check` lists them; mend them, or raise DATALOADER.MAX_UNREADABLE."
            )


def _leave_quietly(*_: Any) -> None:
    os._exit(0)


def _as_it_is(record: Record) -> Record:
    return record


def build_mapper(
    cfg: CfgNode,
    name: str,
    is_train: bool,
    cache: FeatureCache | None = None,
    keep_truth: bool = False,
) -> Mapper:
    """A function from a data set's records to the model's inputs.

    Args:
        cfg: its detector decides whether they are photos, layouts or an `InputSource`'s.
        name: the data set, which must have been read.
        is_train: whether to augment.
        cache: gives each photo's features in place of its pixels.
        keep_truth: also give test inputs their true "instances".
    """
    if source := input_source(cfg):
        return source.mapper(cfg, is_train)
    if not reads_photos(cfg):
        return _layout_mapper(cfg, name, is_train)
    mapper = CaptionMapper(cfg, is_train) if cache is None else CachedMapper(cfg, is_train, cache)
    mapper.keeps_truth |= keep_truth
    return mapper


def _layout_mapper(cfg: CfgNode, name: str, is_train: bool) -> LayoutMapper:
    classes = MetadataCatalog.get(name).get("thing_classes", [])
    return LayoutMapper(classes, cfg.INPUT.BOX_NOISE, is_train)


def input_source(cfg: CfgNode) -> InputSource | None:
    """Where the model's inputs come from, if not from photos or annotations."""
    source = declared(cfg).source
    if source is None and cfg.DATASETS.REGION_FEATURES:
        raise ValueError(
            "DATASETS.REGION_FEATURES is read by the detector GivenRegions of projects/bottom_up; "
            "run `python projects/bottom_up/main.py` in place of `detcap`"
        )
    return source


def largest_training_size(cfg: CfgNode) -> tuple[int, int]:
    """The shorter and longer side that a training batch can reach."""
    short, long = max(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TRAIN
    # Without grouping, upright and wide images share a batch.
    return min(short, long) if short and cfg.DATALOADER.ASPECT_RATIO_GROUPING else long, long


def build_test_loader(
    cfg: CfgNode, name: str, cache: FeatureCache | None = None, keep_truth: bool = False
) -> DataLoader[list[Record]]:
    """A data set's batches of TEST.IMS_PER_BATCH, in order; the arguments are `build_mapper`'s."""
    records = load_test_records(cfg, name)
    return DataLoader(
        MapDataset(
            DatasetFromList(records, copy=False), build_mapper(cfg, name, False, cache, keep_truth)
        ),
        batch_size=within("TEST.IMS_PER_BATCH", cfg.TEST.IMS_PER_BATCH, 1),
        sampler=InferenceSampler(len(records)),
        num_workers=cfg.DATALOADER.NUM_WORKERS,
        collate_fn=trivial_batch_collator,
    )


def load_records(cfg: CfgNode, name: str) -> list[Record]:
    """`open_records` as a list."""
    return open_records(cfg, name).unpacked()


def open_records(cfg: CfgNode, name: str) -> Records:
    """A data set's records whose photos exist. Only one that is not scored may lack some."""
    register_declared(cfg)
    check_registered(name)
    records = records_of(name)
    if not records:
        raise ValueError(f"data set {name!r} has no images")
    if source := input_source(cfg):
        return records.with_key("source", source.locate(cfg, name, records.outlines()))
    if not reads_photos(cfg):
        return records
    if not has_photos(name):
        raise ValueError(
            f"data set {name!r} has no IMAGES; give it a folder, or train without pixels by "
            'MODEL.CAPTION.DETECTOR "GivenBoxes"'
        )
    paths = [x["file_name"] for x in records.outlines()]
    missing = [x for x in paths if not (os.path.isfile(x) or PathManager.isfile(x))]
    if not missing:
        return records
    message = (
        f"data set {name!r}: {len(missing)} of {len(records)} images are missing, such as "
        f"{', '.join(missing[:3])}"
    )
    # Sets that are downloaded by URL lose some photos. Most of them missing is a wrong folder.
    only_trains = name in cfg.DATASETS.TRAIN and name not in cfg.DATASETS.TEST
    if not only_trains or 2 * len(missing) > len(records):
        raise FileNotFoundError(f"{message}; check its image folder")
    logger.warning("%s; training on the others", message)
    absent = set(missing)
    return records.where(path not in absent for path in paths)


def load_test_records(cfg: CfgNode, name: str) -> list[Record]:
    """`load_records`, with the boxes of the data set's DETECTION_FILES_TEST entry."""
    return _with_detections(cfg, name, "TEST").unpacked()


def _with_detections(cfg: CfgNode, name: str, part: str) -> Records:
    records, path = open_records(cfg, name), detection_file(cfg, name, part)
    if not path:
        return records
    metadata = MetadataCatalog.get(name)
    labels = metadata.get("thing_dataset_id_to_contiguous_id", {})
    names = {i: metadata.thing_classes[c] for i, c in labels.items()}

    outlines, classes = records.outlines(), cfg.DATASETS.DETECTION_CLASSES

    def read() -> list[list[Record]]:
        found = load_detections(path, names, outlines, classes=classes)
        if found and not any(id_key(x["image_id"]) in found for x in outlines):
            raise ValueError(f"{path} names no image of data set {name!r}")
        return [found.get(id_key(x["image_id"]), []) for x in outlines]

    def key() -> list[Any]:
        return ["detections", records.digest, names, *detections_key(path, outlines, classes)]

    return records.with_key("detections", cached_list(key, read))


def detection_file(cfg: CfgNode, name: str, part: str = "TEST") -> str:
    """The results file whose boxes replace the detector's on a data set, or ""."""
    files: Sequence[str] = cfg.DATASETS[f"DETECTION_FILES_{part}"]
    if files and len(files) != len(cfg.DATASETS[part]):
        raise ValueError(
            f"DATASETS.DETECTION_FILES_{part} needs one file per entry of DATASETS.{part}"
        )
    return dict(zip(cfg.DATASETS[part], files, strict=False)).get(name, "")
