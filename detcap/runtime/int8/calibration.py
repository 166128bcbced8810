"""Choosing the photos that int8 calibrates on, and measuring a network's activations on them."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import convert_PIL_to_numpy
from PIL import Image
from safetensors.torch import load_file, save
from torch import Tensor

from ...batching.images import Input
from ...data.folders import find_photos
from ...data.mapper import resized_size
from ...data.photos import UnreadablePhoto, read_photo
from .network import Network

OPTION = "--calibration, or MODEL.CAPTION.CALIBRATION"
# The ranges are extremes, so more photos would only make the steps coarser.
MAX_PHOTOS = 16
# A photo whose channels all have a smaller standard deviation, of 255, counts as blank.
_MIN_CONTRAST = 10
_SHIPPED = Path(__file__).with_name("ranges")


class Calibration:
    """The photos to calibrate on: those that the user named, or else the model's first inputs.

    Blank and repeated photos do not count, since they would give ranges that clip the others.

    Args:
        photos: the paths that the user named.
        limits: the shorter side, and the limit of the longer, to which a photo is resized.
        input_format: the model's order of channels.
    """

    def __init__(
        self,
        photos: Sequence[str] = (),
        limits: tuple[int, int] = (800, 1333),
        input_format: str = "BGR",
    ) -> None:
        self.photos, self._limits, self._input_format = tuple(photos), limits, input_format
        self._offered: Sequence[str] = ()
        self._observed: list[Tensor] = []

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Calibration":
        """Take photos at even steps from those that MODEL.CAPTION.CALIBRATION names."""
        named = cfg.MODEL.CAPTION.CALIBRATION
        photos = find_photos([named]) if named else []
        if named and not (photos and Path(photos[0]).exists()):
            raise ValueError(f"there are no photos in {named} ({OPTION})")
        count = min(len(photos), MAX_PHOTOS)
        chosen = [os.path.abspath(photos[i * len(photos) // count]) for i in range(count)]
        return cls(chosen, (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST), cfg.INPUT.FORMAT)

    def offer(self, paths: Sequence[str]) -> None:
        """Name a whole job's photos ahead, so that all its processes calibrate on the same."""
        self._offered = list(paths)

    def observe(self, inputs: Iterable[Input]) -> None:
        """Keep the images of a model's inputs, until there are enough."""
        for item in inputs:
            if not self.is_ready and "image" in item:
                _keep_if_useful(item["image"], self._observed)

    @property
    def is_ready(self) -> bool:
        """Whether the photos are settled."""
        return bool(self.photos or self._offered) or len(self._observed) >= MAX_PHOTOS

    def digest(self) -> str:
        """The SHA-256 of the photos, for the feature cache's key."""
        if self.photos:
            contents = [Path(photo).read_bytes() for photo in self.photos]
        else:
            contents = [image.numpy().tobytes() for image in self.images()]
        return hashlib.sha256(b"".join(hashlib.sha256(x).digest() for x in contents)).hexdigest()

    def images(self) -> list[Tensor]:
        """The (3, H, W) images, resized as at inference; none before they are settled."""
        images: list[Tensor] = []
        if self.photos:
            for path in self.photos:
                _keep_if_useful(self._read(path), images)
            if not images:
                raise ValueError(f"{self.photos[0]} and the others are blank ({OPTION})")
            return images
        for path in self._offered:
            is_pipe = os.path.exists(path) and not os.path.isfile(path)  # it can be read only once
            if len(images) < MAX_PHOTOS and not is_pipe:
                with suppress(UnreadablePhoto):  # the job reports it, in its turn
                    _keep_if_useful(self._read(path), images)
        return images or (self._observed if self.is_ready else [])

    def _read(self, path: str) -> Tensor:
        photo = read_photo(path)
        height, width = resized_size((photo.height, photo.width), *self._limits)
        resized = photo.resize((width, height), Image.Resampling.BILINEAR)
        pixels = convert_PIL_to_numpy(resized, self._input_format).transpose(2, 0, 1)
        return torch.from_numpy(pixels.copy())


def _keep_if_useful(image: Tensor, kept: list[Tensor]) -> None:
    has_contrast = image.numel() > 3 and image.float().std((1, 2)).max() >= _MIN_CONTRAST
    if has_contrast and not any(torch.equal(image, other) for other in kept):
        kept.append(image.detach().clone())


def measure(network: Network, samples: Iterable[Tensor]) -> list[Tensor]:
    """For each layer, the (3, channels) least, greatest and mean activation on these inputs."""
    each = [
        [_summary(x, x, x, (0, 2, 3)) for x in network.activations(images)] for images in samples
    ]
    by_layer = (torch.stack(layer, 1) for layer in zip(*each, strict=True))
    ranges = [_summary(least, most, mean, (0,)) for least, most, mean in by_layer]
    if not all(x.isfinite().all() for x in ranges):
        raise ValueError("int8 cannot be calibrated: the backbone's activations are not finite")
    return ranges


def _summary(low: Tensor, high: Tensor, mean: Tensor, dims: tuple[int, ...]) -> Tensor:
    return torch.stack([low.amin(dims), high.amax(dims), mean.mean(dims)])


def shipped_path(digest: str) -> Path:
    """Where the package would hold the ranges of the network with this digest."""
    return _SHIPPED / f"v1-{digest[:32]}.safetensors"


def save_ranges(ranges: list[Tensor]) -> bytes:
    """Ranges in format 1: a safetensors file, with the layers' indices for names."""
    return save({str(index): x.bfloat16() for index, x in enumerate(ranges)})


def load_ranges(path: Path) -> list[Tensor]:
    """The reverse of `save_ranges`."""
    stored = load_file(path)
    return [stored[str(index)].float() for index in range(len(stored))]
