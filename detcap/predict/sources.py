"""The forms in which users give photos and detections."""

import hashlib
import io
import os
from typing import IO, Any

import numpy as np
import torch
from PIL import Image

from ..data.photos import UnreadablePhoto, decode_photo, photo_bytes, read_photo, upright_rgb
from ..utils.files import StrPath, file_digest
from ..utils.reading import is_url
from .result import Detection, Result

Photo = StrPath | bytes | IO[bytes] | Image.Image | np.ndarray | torch.Tensor


def is_one_photo(value: Any) -> bool:
    """Whether it is a photo, and not a collection of them."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":  # of paths, as from pandas
        return False
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim != 4
    single = str | os.PathLike | bytes | bytearray | memoryview | Image.Image
    return isinstance(value, single) or hasattr(value, "read")


def name_of(photo: Photo) -> str | None:
    """A photo's path, if it has one."""
    name = photo.name if isinstance(photo, io.IOBase) and hasattr(photo, "name") else photo
    return os.fspath(name) if isinstance(name, str | os.PathLike) else None


def open_photo(photo: Photo) -> tuple[Image.Image, str | None]:
    """Any `Photo`, upright and in RGB, and the SHA-256 of its file if it has one."""
    if isinstance(photo, str) and is_url(photo):
        content = photo_bytes(photo)
        return decode_photo(content, photo), hashlib.sha256(content).hexdigest()
    digest = file_digest(name_of(photo))  # first, so that a later change is never missed
    return _pixels_of(photo), digest


def _pixels_of(photo: Any) -> Image.Image:
    if isinstance(photo, str | os.PathLike):
        return read_photo(photo)
    if isinstance(photo, io.TextIOBase):
        raise ValueError('a photo\'s file must be opened in binary mode, as by open(path, "rb")')
    if isinstance(photo, bytes | bytearray | memoryview):
        return decode_photo(bytes(photo), "the bytes")
    if hasattr(photo, "read"):
        return decode_photo(photo.read(), name_of(photo) or "the file")
    if isinstance(photo, torch.Tensor):
        photo = _as_array(photo.detach().cpu())
    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.ndim < 2 or photo.shape[2:] not in ((), (3,), (4,)):
            raise ValueError(
                f"an array must be (height, width, 3) RGB of uint8, not {photo.shape} "
                f"of {photo.dtype}"
            )
        photo = Image.fromarray(photo)
    if not isinstance(photo, Image.Image):
        raise ValueError(
            "a photo must be a path, bytes, a file, a PIL image, an array or a tensor, not "
            f"{type(photo)}"
        )
    try:
        return upright_rgb(photo)
    except OSError as error:
        raise UnreadablePhoto(f"cannot read the image: {error}") from error


def as_entries(detections: Any) -> Any:
    """Turn a `Result`, its `detections` or their records into a model input's "detections"."""
    if isinstance(detections, Result):
        if detections.error is not None:
            raise ValueError(f"the result given as detections failed: {detections.error}")
        detections = detections.detections
    if not isinstance(detections, list | tuple):
        return detections
    rows = [vars(x) if isinstance(x, Detection) else x for x in detections]
    return [
        {("label" if key == "category" else key): value for key, value in x.items()}
        if isinstance(x, dict) and "label" not in x
        else x
        for x in rows
    ]


def _as_array(pixels: torch.Tensor) -> np.ndarray:
    """(H, W, C) bytes. A first axis of 1, 3 or 4 is taken for the channels, as in torchvision."""
    if pixels.is_floating_point():
        if not ((pixels >= 0) & (pixels <= 1)).all():
            raise ValueError("a tensor of floats must be from 0 to 1; do not normalise it")
        pixels = (pixels.float() * 255).round().byte()
    if pixels.ndim == 3 and len(pixels) in (1, 3, 4):
        pixels = pixels.permute(1, 2, 0).squeeze(2)
    return pixels.contiguous().numpy()
