"""Reading and augmenting one image, without making its captions false."""

import copy
import logging

from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from PIL import Image

from ..text.tokenizer import tokenize
from .coco import Record

logger = logging.getLogger(__name__)

_SIDES = {"left", "right", "leftmost", "rightmost", "lefthand", "righthand"}


class CaptionMapper:
    """Detectron2's `DatasetMapper` for records with "captions".

    Captioned images are never cropped or flipped vertically, and are not mirrored when a caption
    says "left" or "right". At test time, ground-truth "instances" are kept where the config's
    SOURCE or GUIDE_SOURCE needs them.
    """

    def __init__(self, cfg: CfgNode, is_train: bool = True) -> None:
        options = cfg.MODEL.CAPTION
        self._any = DatasetMapper(cfg, is_train)
        if "ground_truth" in (options.SOURCE, options.CGO.GUIDE_SOURCE):
            self._any.is_train = True  # the augmentations are built; now it only keeps the boxes
        steps = self._any.augmentations.augs
        safe = [
            s
            for s in steps
            if not isinstance(s, T.RandomCrop) and not getattr(s, "vertical", False)
        ]
        if len(safe) < len(steps):
            logger.warning("Crops and vertical flips apply only to images without captions.")
        self._captioned = self._with(safe)
        self._sided = self._with([s for s in safe if not isinstance(s, T.RandomFlip)])

    def __call__(self, record: Record) -> Record:
        words = {w for text in record.get("captions", ()) for w in tokenize(text.replace("-", " "))}
        mapper = self._sided if words & _SIDES else self._captioned if words else self._any
        try:
            return mapper(record)
        except (OSError, Image.DecompressionBombError) as error:
            raise OSError(f"cannot read {record['file_name']}: {error}") from error

    def _with(self, steps: list[T.Augmentation]) -> DatasetMapper:
        mapper = copy.copy(self._any)
        mapper.augmentations = T.AugmentationList(steps)
        return mapper
