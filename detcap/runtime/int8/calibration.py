"""The ranges of a network's activations on real photos, which fix what its integers stand for."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import convert_PIL_to_numpy
from PIL import Image, ImageEnhance, ImageOps
from safetensors.torch import load_file, save
from torch import Tensor

from ...batching.images import Input
from ...data.folders import find_photos
from ...data.mapper import resized_size
from ...data.photos import read_photo
from .network import Network

logger = logging.getLogger(__name__)

KEY = "--calibration, or MODEL.CAPTION.CALIBRATION"
# The ranges are extremes, so more photos would only make the steps coarser.
MAX_PHOTOS = 16
_SHIPPED = Path(__file__).with_name("ranges")


@dataclass(frozen=True)
class Calibration:
    """The photos to calibrate on, and how the model takes them. They are never its inputs."""

    photos: tuple[str, ...] = ()
    limits: tuple[int, int] = (800, 1333)
    input_format: str = "BGR"

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Calibration":
        """Takes photos at even steps from those that MODEL.CAPTION.CALIBRATION names."""
        named = cfg.MODEL.CAPTION.CALIBRATION
        photos = find_photos([named]) if named else []
        if named and not (photos and Path(photos[0]).exists()):
            raise ValueError(f"there are no photos in {named} ({KEY})")
        count = min(len(photos), MAX_PHOTOS)
        chosen = tuple(str(Path(photos[i * len(photos) // count]).absolute()) for i in range(count))
        return cls(chosen, (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST), cfg.INPUT.FORMAT)

    def digest(self) -> str:
        """The SHA-256 of the photos' files."""
        each = (hashlib.sha256(Path(photo).read_bytes()).digest() for photo in self.photos)
        return hashlib.sha256(b"".join(each)).hexdigest()

    def inputs(self) -> Iterator[Input]:
        """The photos, resized as at inference."""
        for photo in map(read_photo, self.photos) if self.photos else _stand_ins():
            height, width = resized_size((photo.height, photo.width), *self.limits)
            resized = photo.resize((width, height), Image.Resampling.BILINEAR)
            pixels = convert_PIL_to_numpy(resized, self.input_format).transpose(2, 0, 1)
            yield {"image": torch.from_numpy(pixels.copy())}


def measure(network: Network, samples: Iterable[Tensor]) -> list[Tensor]:
    """For each layer, (3, channels): the least, the greatest and the mean activation."""
    each = [
        [_summary(x, x, x, (0, 2, 3)) for x in network.activations(images)] for images in samples
    ]
    by_layer = (torch.stack(layer, 1) for layer in zip(*each, strict=True))
    ranges = [_summary(least, most, mean, (0,)) for least, most, mean in by_layer]
    if not all(x.isfinite().all() for x in ranges):
        raise ValueError("int8 cannot be calibrated: the backbone's activations are not finite")
    return ranges


def shipped_path(digest: str) -> Path:
    """Where the package has the ranges of the network with this digest, if it does."""
    return _SHIPPED / f"v1-{digest[:32]}.safetensors"


def read_ranges(path: Path) -> list[Tensor]:
    """The ranges that `ranges_file` wrote."""
    stored = load_file(path)
    return [stored[str(index)].float() for index in range(len(stored))]


def ranges_file(ranges: list[Tensor]) -> bytes:
    """Format 1: a safetensors file, with the layers' indices for names."""
    return save({str(index): x.bfloat16() for index, x in enumerate(ranges)})


def _summary(low: Tensor, high: Tensor, mean: Tensor, dims: tuple[int, ...]) -> Tensor:
    return torch.stack([low.amin(dims), high.amax(dims), mean.mean(dims)])


def _stand_ins() -> list[Image.Image]:
    """The one real photo that comes with Detectron2's requirements, varied to widen the ranges."""
    from matplotlib.cbook import get_sample_data

    logger.warning("int8 is calibrated on a stock photo; some like yours do better (%s)", KEY)
    photo = read_photo(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    red, green, blue = ImageEnhance.Color(ImageOps.equalize(photo)).enhance(2).split()
    views = [
        ImageEnhance.Sharpness(photo).enhance(3),
        Image.merge("RGB", (green, red, blue)).transpose(Image.Transpose.ROTATE_90),
        ImageOps.mirror(Image.merge("RGB", (blue, green, red))),
        ImageOps.invert(photo),
    ]
    mosaic = Image.new("RGB", (512, 512))
    for index, view in enumerate(views):
        mosaic.paste(view.resize((256, 256)), (index // 2 * 256, index % 2 * 256))
    return [*views[:3], mosaic]
