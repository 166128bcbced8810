"""Data loaders that keep captioned images without boxes."""

import logging
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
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
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info

from ..config import overridden, within
from ..structures import Record
from ..utils.reading import id_key
from ..utils.store import cached_list
from .cache import FeatureCache
from .catalog import Records, check_registered, has_photos, records_of, register_declared
from .layouts import LayoutMapper
from .mapper import CachedMapper, CaptionMapper
from .overlap import without_test_images
from .photos import UnreadablePhoto
from .readers import detections_key, load_detections
from .readers.bottom_up import RegionFiles, open_region_files
from .regions import RegionMapper
from .samplers import build_sampler
from .simulated_features import FeatureSimulator

logger = logging.getLogger(__name__)

_NO_PIXELS = (
    *("MODEL.META_ARCHITECTURE", "CaptionedDetector", "MODEL.CAPTION.DETECTOR", "GivenBoxes"),
    *("MODEL.CAPTION.FEATURES", ""),
)


def build_train_loader(cfg: CfgNode, cache: FeatureCache | None = None) -> Iterable[list[Record]]:
    """Endless batches of `training_records`: of photos, of a cache's entries, or of layouts.

    Their order is drawn from NumPy's global generator during this call.
    """
    own, *more = _streams(cfg)
    sets = _trainable(own)
    loader = _train_loader(own, sets, cache)
    if not more:
        return loader
    photos = [record for records in sets for record in records]
    simulator = None if cache is None else FeatureSimulator.from_cache(photos, cache)
    return _WithLayouts(loader, _train_loader(more[0], _trainable(more[0]), None), simulator)


def training_records(cfg: CfgNode) -> list[Records]:
    """What is trained on, for each of DATASETS.TRAIN and then each of DATASETS.TRAIN_LAYOUTS."""
    return [records for stream in _streams(cfg) for records in _trainable(stream)]


def _streams(cfg: CfgNode) -> list[CfgNode]:
    """The config of each part of a batch: the model's own inputs, then any layouts."""
    names, total = cfg.DATASETS.TRAIN_LAYOUTS, cfg.SOLVER.IMS_PER_BATCH
    if not names and not cfg.SOLVER.LAYOUTS_PER_BATCH:
        return [cfg]
    if not names or not cfg.MODEL.CAPTION.FEATURE_CACHE:
        raise ValueError(
            "SOLVER.LAYOUTS_PER_BATCH, DATASETS.TRAIN_LAYOUTS and MODEL.CAPTION.FEATURE_CACHE "
            "must be set together"
        )
    count = within("SOLVER.LAYOUTS_PER_BATCH", cfg.SOLVER.LAYOUTS_PER_BATCH, 1, total - 1)
    layouts = ["SOLVER.IMS_PER_BATCH", count, "DATASETS.TRAIN", tuple(names), *_NO_PIXELS]
    layouts += ["DATASETS.DETECTION_FILES_TRAIN", ()]
    return [overridden(cfg, ["SOLVER.IMS_PER_BATCH", total - count]), overridden(cfg, layouts)]


def reads_photos(cfg: CfgNode) -> bool:
    """False for a model without a detector, whose boxes come from files."""
    options = cfg.MODEL.CAPTION
    own = cfg.MODEL.META_ARCHITECTURE, options.DETECTOR, options.FEATURES
    return _NO_PIXELS[1::2] != own and not reads_regions(cfg)


def reads_regions(cfg: CfgNode) -> bool:
    """Whether the model's inputs are DATASETS.REGION_FEATURES."""
    return cfg.MODEL.CAPTION.DETECTOR == "GivenRegions"


@dataclass
class _WithLayouts:
    """Batches of photos followed by layouts, which get "simulated_features"."""

    photos: Iterable[list[Record]]
    layouts: Iterable[list[Record]]
    simulator: FeatureSimulator | None

    def __iter__(self) -> Iterator[list[Record]]:
        for photos, layouts in zip(self.photos, self.layouts, strict=False):
            if self.simulator is not None:
                for item in layouts:
                    item["simulated_features"] = self.simulator(item.get("captions", ()))
            yield [*photos, *layouts]


def _train_loader(
    cfg: CfgNode, sets: list[Records], cache: FeatureCache | None
) -> Iterable[list[Record]]:
    mapper = build_mapper(cfg, cfg.DATASETS.TRAIN[0], True, cache)
    photos = _TrainingPhotos(sets, mapper, cfg.DATALOADER.MAX_UNREADABLE)
    sampler = build_sampler(cfg, sets)
    return build_detection_train_loader(cfg, dataset=photos, mapper=_as_it_is, sampler=sampler)


def _trainable(cfg: CfgNode) -> list[Records]:
    """The records of DATASETS.TRAIN that are no test images, and have something to learn from."""
    # Detectron2's own gathering of records drops images without boxes, and in release 0.6 it
    # fails under NumPy 2.
    whole = [_with_boxes(cfg, name, "TRAIN") for name in cfg.DATASETS.TRAIN]
    sets = without_test_images(cfg, whole)
    for name, before, after in zip(cfg.DATASETS.TRAIN, whole, sets, strict=True):
        if count := len(before) - len(after):
            message = f"Leaving {count} of the {len(before)} images of {name} out of training, "
            message += "since they are evaluated on. DATASETS.KEEP_TEST_IMAGES True keeps them."
            log_first_n(logging.WARNING, message, name=__name__, key="message")
    outlines = [records.outlines() for records in sets]
    if not any(x["captioned"] for part in outlines for x in part):
        raise ValueError(f"DATASETS.TRAIN {cfg.DATASETS.TRAIN} has no captions")
    keep_empty = not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS

    def has_content(x: Record) -> bool:
        return keep_empty or x["captioned"] or x["has_object"]

    kept = [x for part in outlines for x in part if has_content(x)]
    if skipped := sum(map(len, sets)) - len(kept):
        logger.info("Skipping %d images with neither captions nor boxes", skipped)
    needed = None
    if reads_regions(cfg):
        needed = "captioned"
    elif not reads_photos(cfg) and any(x["labelled"] for x in kept):
        needed = "labelled"
    return [
        records.where(has_content(x) and (needed is None or x[needed]) for x in part)
        for records, part in zip(sets, outlines, strict=True)
    ]


class _TrainingPhotos(torch.utils.data.Dataset[Record]):
    """Gives the next readable image in place of one that cannot be read, up to a limit."""

    def __init__(self, sets: list[Records], mapper: Callable[[Record], Record], limit: int):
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
) -> Callable[[Record], Record]:
    """What turns the records of a data set, once it is read, into the model's inputs."""
    if reads_regions(cfg):
        return RegionMapper(cfg.MODEL.CAPTION.REGIONS.CHANNELS)
    if not reads_photos(cfg):
        classes = MetadataCatalog.get(name).get("thing_classes", [])
        return LayoutMapper(classes, cfg.INPUT.BOX_NOISE, is_train)
    mapper = CaptionMapper(cfg, is_train) if cache is None else CachedMapper(cfg, is_train, cache)
    mapper.keeps_truth |= keep_truth
    return mapper


def _region_files(cfg: CfgNode) -> RegionFiles:
    root = os.path.expanduser(cfg.DATASETS.ROOT)
    paths = [os.path.join(root, os.path.expanduser(x)) for x in cfg.DATASETS.REGION_FEATURES]
    if not paths:
        raise ValueError("GivenRegions needs the files of DATASETS.REGION_FEATURES")
    return open_region_files(paths)


def largest_training_size(cfg: CfgNode) -> tuple[int, int]:
    """The shorter and longer side that a training batch can reach."""
    short, long = max(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TRAIN
    # Without grouping, upright and wide images share a batch.
    return min(short, long) if short and cfg.DATALOADER.ASPECT_RATIO_GROUPING else long, long


def build_test_loader(
    cfg: CfgNode, name: str, cache: FeatureCache | None = None, keep_truth: bool = False
) -> DataLoader[list[Record]]:
    """A data set's batches in order. With `keep_truth`, inputs have their true "instances"."""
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
    """`open_records`, unpacked."""
    return open_records(cfg, name).unpacked()


def open_records(cfg: CfgNode, name: str) -> Records:
    """A data set's records whose photos exist. Only one that is not scored may lack some."""
    register_declared(cfg)
    check_registered(name)
    records = records_of(name)
    if not records:
        raise ValueError(f"data set {name!r} has no images")
    if reads_regions(cfg):
        return records.with_key("regions", _region_files(cfg).locate(records.outlines(), name))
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
    return _with_boxes(cfg, name, "TEST").unpacked()


def _with_boxes(cfg: CfgNode, name: str, part: str) -> Records:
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
