"""Data loaders that keep captioned images without boxes."""

from collections.abc import Iterable, Sequence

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
from torch.utils.data import DataLoader

from ..config import within
from .catalog import register_declared
from .coco import Record, load_detections
from .mapper import CaptionMapper


def build_train_loader(cfg: CfgNode) -> Iterable[list[Record]]:
    # Detectron2's own gathering of records drops images without boxes, and in release 0.6 it
    # fails under NumPy 2.
    records = [record for name in cfg.DATASETS.TRAIN for record in load_records(cfg, name)]
    keep_empty = not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
    records = [r for r in records if keep_empty or r.get("captions") or _has_object(r)]
    if not any(record.get("captions") for record in records):
        raise ValueError(f"DATASETS.TRAIN {cfg.DATASETS.TRAIN} has no captions")
    sampler = None
    if cfg.DATALOADER.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
        boxes = [{"annotations": record.get("annotations", [])} for record in records]
        factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
            boxes, cfg.DATALOADER.REPEAT_THRESHOLD
        )
        sampler = RepeatFactorTrainingSampler(factors)
    mapper = CaptionMapper(cfg, is_train=True)
    return build_detection_train_loader(cfg, dataset=records, mapper=mapper, sampler=sampler)


def largest_training_size(cfg: CfgNode) -> tuple[int, int]:
    """The shorter and longer side that a training batch can reach."""
    short, long = max(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TRAIN
    # Without grouping, upright and wide images share a batch.
    return min(short, long) if short and cfg.DATALOADER.ASPECT_RATIO_GROUPING else long, long


def build_test_loader(cfg: CfgNode, name: str) -> DataLoader[list[Record]]:
    records = load_test_records(cfg, name)
    dataset = MapDataset(DatasetFromList(records, copy=False), CaptionMapper(cfg, is_train=False))
    return DataLoader(
        dataset,
        batch_size=within("TEST.IMS_PER_BATCH", cfg.TEST.IMS_PER_BATCH, 1),
        sampler=InferenceSampler(len(records)),
        num_workers=cfg.DATALOADER.NUM_WORKERS,
        collate_fn=trivial_batch_collator,
    )


def load_records(cfg: CfgNode, name: str) -> list[Record]:
    """A data set's records, once all of its images are known to exist."""
    register_declared(cfg)
    records = DatasetCatalog.get(name)
    if not records:
        raise ValueError(f"data set {name!r} has no images")
    missing = [r["file_name"] for r in records if not PathManager.isfile(r["file_name"])]
    if missing:
        raise FileNotFoundError(
            f"data set {name!r}: {len(missing)} of {len(records)} images are missing, such as "
            f"{', '.join(missing[:3])}; check its image folder"
        )
    return records


def load_test_records(cfg: CfgNode, name: str) -> list[Record]:
    """`load_records`, with the boxes of the data set's DETECTION_FILES_TEST entry."""
    records, path = load_records(cfg, name), detection_file(cfg, name)
    if not path:
        return records
    metadata = MetadataCatalog.get(name)
    labels = metadata.get("thing_dataset_id_to_contiguous_id", {})
    found = load_detections(path, {i: metadata.thing_classes[c] for i, c in labels.items()})
    if found and not any(record["image_id"] in found for record in records):
        raise ValueError(f"{path} has no image id of data set {name!r}")
    return [{**record, "detections": found.get(record["image_id"], [])} for record in records]


def detection_file(cfg: CfgNode, name: str) -> str:
    files: Sequence[str] = cfg.DATASETS.DETECTION_FILES_TEST
    if files and len(files) != len(cfg.DATASETS.TEST):
        raise ValueError("DATASETS.DETECTION_FILES_TEST needs one file per entry of DATASETS.TEST")
    return dict(zip(cfg.DATASETS.TEST, files, strict=False)).get(name, "")


def _has_object(record: Record) -> bool:
    return any(not box.get("iscrowd") for box in record.get("annotations", ()))
