"""Reading and augmenting one image, without making its captions false."""

import copy
import logging
import re
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, MetadataCatalog
from detectron2.data import detection_utils as utils
from detectron2.data import transforms as T

from ..config import overridden
from ..structures import Record
from .cache import FeatureCache
from .photos import UnreadablePhoto, read_photo

logger = logging.getLogger(__name__)

_SIDE = re.compile(r"\b(?:left|right)(?:most|hand)?\b")


def names_a_side(record: Record) -> bool:
    """Whether a caption says "left" or "right", so that mirroring the image would make it false."""
    text = " ".join(record.get("captions", ())).lower()
    return ("left" in text or "right" in text) and bool(_SIDE.search(text))


class CaptionMapper:
    """Detectron2's `DatasetMapper` for records with "captions".

    Captioned images are never cropped or flipped vertically, and are not mirrored when a caption
    says "left" or "right". At test time, ground-truth "instances" are kept where the config's
    SOURCE or GUIDE_SOURCE needs them, or if `keeps_truth` is set.
    """

    def __init__(self, cfg: CfgNode, is_train: bool = True) -> None:
        options = cfg.MODEL.CAPTION
        self._stock = DatasetMapper(_for_keypoints(cfg, is_train), is_train)
        self.keeps_truth = is_train or "ground_truth" in (options.SOURCE, options.CGO.GUIDE_SOURCE)
        steps = self._stock.augmentations.augs
        safe = [
            s
            for s in steps
            if not isinstance(s, T.RandomCrop) and not getattr(s, "vertical", False)
        ]
        if len(safe) < len(steps):
            logger.warning("Crops and vertical flips apply only to images without captions.")
        self._captioned = T.AugmentationList(safe)
        self._unmirrored = T.AugmentationList([s for s in safe if not isinstance(s, T.RandomFlip)])

    def __call__(self, record: Record) -> Record:
        record = copy.deepcopy(record)
        pixels = utils.convert_PIL_to_numpy(
            read_photo(record["file_name"]), self._stock.image_format
        )
        _check_size(record, pixels.shape[:2])
        labels = None
        if "sem_seg_file_name" in record:
            labels = utils.read_image(record.pop("sem_seg_file_name"), "L").squeeze(2)

        # Given boxes would not follow a flip or a crop.
        if record.get("detections") is not None or names_a_side(record):
            augment = self._unmirrored
        else:
            augment = (
                self._captioned if any(record.get("captions", ())) else self._stock.augmentations
            )
        transforms = augment(image := T.AugInput(pixels, sem_seg=labels))
        record["image"] = torch.from_numpy(image.image.transpose(2, 0, 1).copy())
        if labels is not None:
            record["sem_seg"] = torch.from_numpy(image.sem_seg.astype(np.int64))
        return self._move_labels(record, transforms, image.image.shape[:2])

    def _move_labels(self, record: Record, transforms: Any, size: tuple[int, int]) -> Record:
        if self.keeps_truth and "annotations" in record:
            self._stock._transform_annotations(record, transforms, size)
        record.pop("annotations", None)
        if self.keeps_truth:
            for phrase in (phrase for caption in record.get("phrases", ()) for phrase in caption):
                phrase["box"] = transforms.apply_box([phrase["box"]])[0].tolist()
        return record


class CachedMapper(CaptionMapper):
    """Gives "precomputed" from a feature cache in place of "image", and never augments."""

    def __init__(self, cfg: CfgNode, is_train: bool, cache: FeatureCache) -> None:
        super().__init__(cfg, is_train)
        self._cache = cache
        self._stock.use_instance_mask = self._stock.use_keypoint = False
        self._stock.recompute_boxes = False

    def __call__(self, record: Record) -> Record:
        record = copy.deepcopy(record)
        try:
            record["precomputed"], original = self._cache.read(record["file_name"])
        except KeyError:
            read_photo(record["file_name"])  # says why it could not be cached, if that is why
            raise UnreadablePhoto(f"{record['file_name']} changed after it was cached") from None
        _check_size(record, original)
        size = record["precomputed"].instances.image_size
        return self._move_labels(
            record, T.TransformList([T.ResizeTransform(*original, *size)]), size
        )


def _for_keypoints(cfg: CfgNode, is_train: bool) -> CfgNode:
    """The config for `DatasetMapper`: keypoints are on only to train, and then need names."""
    if not cfg.MODEL.KEYPOINT_ON:
        return cfg
    if not is_train or cfg.MODEL.CAPTION.FREEZE_DETECTOR:
        return overridden(cfg, ["MODEL.KEYPOINT_ON", False])
    sets = [MetadataCatalog.get(name) for name in cfg.DATASETS.TRAIN]
    if all(x.get("keypoint_names") and x.get("keypoint_flip_map") is not None for x in sets):
        return cfg
    raise ValueError(
        f"MODEL.KEYPOINT_ON is set, but the categories of {cfg.DATASETS.TRAIN} name no "
        '"keypoints"; add those, or set MODEL.CAPTION.FREEZE_DETECTOR True'
    )


def resized_size(size: tuple[int, int], shorter: int, longest: int) -> tuple[int, int]:
    """The height and width that Detectron2 resizes a test image to, but at least one pixel.

    Args:
        size: the photo's height and width.
        shorter: INPUT.MIN_SIZE_TEST; 0 keeps the size.
        longest: INPUT.MAX_SIZE_TEST.
    """
    if not shorter:
        return size
    height, width = T.ResizeShortestEdge.get_output_shape(*size, shorter, longest)
    return max(height, 1), max(width, 1)


def _check_size(record: Record, size: tuple[int, ...]) -> None:
    stated = record.setdefault("height", size[0]), record.setdefault("width", size[1])
    if stated != tuple(size):
        raise UnreadablePhoto(
            f"{record['file_name']} is {size[1]}x{size[0]} when upright, but its annotations say "
            f"{stated[1]}x{stated[0]}; correct one of them"
        )
