"""Filling the feature cache of a frozen detector."""

import hashlib
import logging
import math
import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from detectron2.utils.logger import log_every_n_seconds
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..batching.images import original_size
from ..data.build import open_records
from ..data.cache import FeatureCache
from ..data.mapper import CaptionMapper, resized_size
from ..data.photos import UnreadablePhoto
from ..modeling.base import CaptionModel
from ..modeling.detectors import DETECTOR_REGISTRY
from ..modeling.regions import OwnPooling
from ..structures import Record

logger = logging.getLogger(__name__)


def prepare_cache(cfg: CfgNode, model: CaptionModel, names: Sequence[str]) -> FeatureCache | None:
    """The config's cache, if it has one, holding every readable photo of these data sets."""
    if not cfg.MODEL.CAPTION.FEATURE_CACHE:
        return None
    records = [x for name in names for x in open_records(cfg, name).outlines()]
    return cache_photos(cfg, model, records)


def cache_photos(
    cfg: CfgNode, model: CaptionModel, records: Sequence[Record], given: bool = False
) -> FeatureCache:
    """`prepare_cache` for records. With `given` they bring boxes, so only maps are needed."""
    folder = cfg.MODEL.CAPTION.FEATURE_CACHE
    if not model.freeze_detector:
        raise ValueError("MODEL.CAPTION.FEATURE_CACHE needs MODEL.CAPTION.FREEZE_DETECTOR True")
    if cfg.MODEL.CAPTION.COMPACT_CACHE and not _is_averaged(model):
        raise ValueError(
            f"two bits a value would spoil the map {model.region_pooler.in_feature!r}; set "
            "MODEL.CAPTION.COMPACT_CACHE False"
        )
    settings = _settings(cfg, model) | {"source of boxes": "given" if given else "detector"}
    cache = FeatureCache(folder, settings, cfg.MODEL.CAPTION.COMPACT_CACHE)
    photos = {record["file_name"]: record for record in records}
    # Processes must agree on what is missing, or their shares would not cover it.
    absent = cache.lacking(list(photos)) if comm.is_main_process() else None
    missing = [photos[path] for path in comm.all_gather(absent)[0]]
    if missing:
        _check_room(cfg, model, cache, missing)
        _fill(cfg, model, cache, missing[comm.get_rank() :: comm.get_world_size()], given)
        comm.synchronize()
    cache.reload()
    return cache


def _is_averaged(model: CaptionModel) -> bool:
    """Whether regions are means of the map's cells, in which rounding errors cancel."""
    return not isinstance(model.region_pooler.shape, OwnPooling)


def _settings(cfg: CfgNode, model: CaptionModel) -> dict[str, Any]:
    weights = hashlib.sha256()
    for key, value in sorted(model.state_dict().items()):
        if not key.startswith("caption") or key.startswith("caption_features"):
            weights.update(value.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    settings = {
        "detector weights": weights.hexdigest(),
        "MODEL.CAPTION.DETECTOR": _detector_name(cfg),
        "classes": model.language.class_names,
        "MODEL.CAPTION.REGIONS.IN_FEATURE": model.region_pooler.in_feature,
        "MODEL.CAPTION.PRECISION": model.execution.inference_type(model.device),
        "TEST.DETECTIONS_PER_IMAGE": cfg.TEST.DETECTIONS_PER_IMAGE,
    }
    if model.execution.uses_int8(model.device):
        settings["MODEL.CAPTION.CALIBRATION"] = model.execution.calibration.digest()
    for key in "FORMAT", "MIN_SIZE_TEST", "MAX_SIZE_TEST", "PAD_STEP":
        settings[f"INPUT.{key}"] = cfg.INPUT[key]
    detector = {k: v for k, v in cfg.MODEL.items() if k not in ("CAPTION", "DEVICE", "WEIGHTS")}
    return settings | _flatten(detector, "MODEL")


def _detector_name(cfg: CfgNode) -> str:
    """For detectors that keep no weights in the model. A hub model's folder may move."""
    name = cfg.MODEL.CAPTION.DETECTOR
    return name if name in DETECTOR_REGISTRY else ""


def _flatten(node: Any, name: str) -> dict[str, Any]:
    if not isinstance(node, dict):
        return {name: node}
    return {k: v for key, x in node.items() for k, v in _flatten(x, f"{name}.{key}").items()}


def _check_room(
    cfg: CfgNode, model: CaptionModel, cache: FeatureCache, records: list[Record]
) -> None:
    shape, limits = model.region_pooler.shape, (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    needed = 0
    for record in records:
        size = record.get("height", limits[0]), record.get("width", limits[1])
        size = resized_size(size, *limits)
        cells = [shape.height, shape.width]
        if shape.stride:
            cells = [math.ceil(side / shape.stride) for side in model.padding.shape(size)]
        needed += cache.entry_bytes(
            np.array([*cells, shape.channels]), cfg.TEST.DETECTIONS_PER_IMAGE
        )
    free = shutil.disk_usage(folder := cache.folder).free
    plan = f"Caching {len(records)} photos takes {needed / 1e9:.2f} GB"
    if needed > free:
        raise OSError(
            f"{plan}, and {folder} has {free / 1e9:.2f} GB free; set MODEL.CAPTION.FEATURE_CACHE "
            'to a folder on a larger disk, or to "" to train without one'
            + ". MODEL.CAPTION.COMPACT_CACHE True takes an eighth of that"
            * (not cache.compact and _is_averaged(model))
        )
    logger.info("%s of the %.0f GB free in %s", plan, free / 1e9, folder)


class _Photos:
    def __init__(self, cfg: CfgNode, records: list[Record]) -> None:
        self._mapper = CaptionMapper(cfg, is_train=False)
        self._paths = [record["file_name"] for record in records]

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Record | None:
        try:
            return self._mapper({"file_name": self._paths[index]})
        except UnreadablePhoto:
            return None  # whoever needs the photo reports it


def _fill(
    cfg: CfgNode, model: CaptionModel, cache: FeatureCache, records: list[Record], given: bool
) -> None:
    photos: Any = _Photos(cfg, records)
    loader = DataLoader(photos, batch_size=None, num_workers=cfg.DATALOADER.NUM_WORKERS)
    with inference_context(model), cache.writer() as add:
        hidden = None if comm.is_main_process() else True
        for done, item in enumerate(tqdm(loader, "Photos", leave=False, disable=hidden), 1):
            if item is not None:
                item["detections"] = [] if given else None
                detected = model.inference.detect_alone(item)
                add(item["file_name"], detected, original_size(item))
            log_every_n_seconds(logging.INFO, f"Cached {done} of {len(records)}", 30, name=__name__)
