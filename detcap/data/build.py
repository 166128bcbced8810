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
    DatasetCatalog,
    DatasetFromList,
    MapDataset,
    MetadataCatalog,
    build_detection_train_loader,
)
from detectron2.data.build import trivial_batch_collator
from detectron2.data.samplers import InferenceSampler, RepeatFactorTrainingSampler
from detectron2.utils.file_io import PathManager
from torch.utils.data import DataLoader, get_worker_info

from ..config import overridden, within
from ..structures import Record
from ..utils.reading import id_key
from .cache import FeatureCache
from .catalog import check_registered, has_photos, register_declared
from .layouts import LayoutMapper
from .mapper import CachedMapper, CaptionMapper
from .photos import UnreadablePhoto
from .readers.bottom_up import RegionFiles, open_region_files
from .readers.results import load_detections
from .regions import RegionMapper
from .simulated_features import FeatureSimulator

logger = logging.getLogger(__name__)

_NO_PIXELS = (
    *("MODEL.META_ARCHITECTURE", "CaptionedDetector", "MODEL.CAPTION.DETECTOR", "GivenBoxes"),
    *("MODEL.CAPTION.FEATURES", ""),
)


def build_train_loader(cfg: CfgNode, cache: FeatureCache | None = None) -> Iterable[list[Record]]:
    """Endless training batches: of photos, of a cache's entries, or of layouts."""
    names, total = cfg.DATASETS.TRAIN_LAYOUTS, cfg.SOLVER.IMS_PER_BATCH
    if not names and not cfg.SOLVER.LAYOUTS_PER_BATCH:
        return _train_loader(cfg, cache)
    if not names or not cfg.MODEL.CAPTION.FEATURE_CACHE:
        raise ValueError(
            "SOLVER.LAYOUTS_PER_BATCH, DATASETS.TRAIN_LAYOUTS and MODEL.CAPTION.FEATURE_CACHE "
            "must be set together"
        )
    count = within("SOLVER.LAYOUTS_PER_BATCH", cfg.SOLVER.LAYOUTS_PER_BATCH, 1, total - 1)
    layouts = ["SOLVER.IMS_PER_BATCH", count, "DATASETS.TRAIN", tuple(names), *_NO_PIXELS]
    layouts += ["DATASETS.DETECTION_FILES_TRAIN", ()]
    simulator = None
    if cache is not None:
        photos = [record for name in cfg.DATASETS.TRAIN for record in load_records(cfg, name)]
        simulator = FeatureSimulator.from_cache(photos, cache)
    return _WithLayouts(
        _train_loader(overridden(cfg, ["SOLVER.IMS_PER_BATCH", total - count]), cache),
        _train_loader(overridden(cfg, layouts), None),
        simulator,
    )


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


def _train_loader(cfg: CfgNode, cache: FeatureCache | None) -> Iterable[list[Record]]:
    # Detectron2's own gathering of records drops images without boxes, and in release 0.6 it
    # fails under NumPy 2.
    records = [record for name in cfg.DATASETS.TRAIN for record in _with_boxes(cfg, name, "TRAIN")]
    keep_empty, count = not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS, len(records)
    records = [r for r in records if keep_empty or r.get("captions") or _has_object(r)]
    if len(records) < count:
        logger.info("Skipping %d images with neither captions nor boxes", count - len(records))
    if not any(record.get("captions") for record in records):
        raise ValueError(f"DATASETS.TRAIN {cfg.DATASETS.TRAIN} has no captions")
    if reads_regions(cfg):
        records = [record for record in records if record.get("captions")]
    elif not reads_photos(cfg):
        records = [record for record in records if "annotations" in record] or records
    sampler = None
    if cfg.DATALOADER.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
        boxes = [{"annotations": record.get("annotations", [])} for record in records]
        factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
            boxes, cfg.DATALOADER.REPEAT_THRESHOLD
        )
        sampler = RepeatFactorTrainingSampler(factors)
    mapper = build_mapper(cfg, cfg.DATASETS.TRAIN[0], True, cache)
    photos = _TrainingPhotos(records, mapper, cfg.DATALOADER.MAX_UNREADABLE)
    return build_detection_train_loader(cfg, dataset=photos, mapper=_as_it_is, sampler=sampler)


class _TrainingPhotos(torch.utils.data.Dataset[Record]):
    """Gives the next readable image in place of one that cannot be read, up to a limit."""

    def __init__(self, records: list[Record], mapper: Callable[[Record], Record], limit: int):
        # One buffer, not Python objects, which each worker would come to copy.
        self._records = DatasetFromList(records, copy=False)
        self._mapper = mapper
        self._limit = min(limit, len(records) - 1)
        self._unreadable = torch.zeros(len(records), dtype=torch.bool).share_memory_()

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
    """A data set's records whose photos exist. Only one that is not scored may lack some."""
    register_declared(cfg)
    check_registered(name)
    records = DatasetCatalog.get(name)
    if not records:
        raise ValueError(f"data set {name!r} has no images")
    if reads_regions(cfg):
        return _region_files(cfg).locate(records, name)
    if not reads_photos(cfg):
        return records
    if not has_photos(name):
        raise ValueError(
            f"data set {name!r} has no IMAGES; give it a folder, or train without pixels by "
            'MODEL.CAPTION.DETECTOR "GivenBoxes"'
        )
    missing = [r["file_name"] for r in records if not PathManager.isfile(r["file_name"])]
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
    return [record for record in records if record["file_name"] not in absent]


def load_test_records(cfg: CfgNode, name: str) -> list[Record]:
    """`load_records`, with the boxes of the data set's DETECTION_FILES_TEST entry."""
    return _with_boxes(cfg, name, "TEST")


def _with_boxes(cfg: CfgNode, name: str, part: str) -> list[Record]:
    records, path = load_records(cfg, name), detection_file(cfg, name, part)
    if not path:
        return records
    metadata = MetadataCatalog.get(name)
    labels = metadata.get("thing_dataset_id_to_contiguous_id", {})
    names = {i: metadata.thing_classes[c] for i, c in labels.items()}
    found = load_detections(path, names, records)
    if found and not any(id_key(record["image_id"]) in found for record in records):
        raise ValueError(f"{path} names no image of data set {name!r}")
    return [{**r, "detections": found.get(id_key(r["image_id"]), [])} for r in records]


def detection_file(cfg: CfgNode, name: str, part: str = "TEST") -> str:
    """The results file whose boxes replace the detector's on a data set, or ""."""
    files: Sequence[str] = cfg.DATASETS[f"DETECTION_FILES_{part}"]
    if files and len(files) != len(cfg.DATASETS[part]):
        raise ValueError(
            f"DATASETS.DETECTION_FILES_{part} needs one file per entry of DATASETS.{part}"
        )
    return dict(zip(cfg.DATASETS[part], files, strict=False)).get(name, "")


def _has_object(record: Record) -> bool:
    return any(not box.get("iscrowd") for box in record.get("annotations", ()))
