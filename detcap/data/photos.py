"""Opening a photo as its owner sees it: upright, in 8-bit sRGB, transparency on white."""

import contextlib
import functools
import io
import os
import re
from typing import IO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ..utils.reading import local_path

MAX_PIXELS = 175_000_000
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".gif", ".bmp"),
    *(".ppm", ".pgm", ".jp2", ".avif", ".heic", ".heif"),
)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|....ftyp(?:hei[cx]|mif1|avif)",
    re.S,
)
# Told by content, not by name. Formats that Pillow hands to other programs are left out.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "JPEG2000", "AVIF", "HEIF")
_SRGB = ImageCms.createProfile("sRGB")


class UnreadablePhoto(OSError):
    """A photo that cannot be read. The message names the file and the cause."""


def read_photo(path: str | os.PathLike[str]) -> Image.Image:
    """The photo in a file or at a URL, as `upright_rgb` gives it."""
    path = os.fspath(path)
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # opening a pipe would block
            raise OSError("it is not a regular file")
        with open(local_path(path), "rb") as file:
            return _as_seen(_loaded(_open(file)))
    except Exception as error:  # decoders raise all kinds on damaged files
        cause = getattr(error, "strerror", None) or error
        raise UnreadablePhoto(f"cannot read {path}: {cause}") from error


def decode_photo(content: bytes, name: str) -> Image.Image:
    """`read_photo` for a file's content. Errors call it `name`."""
    try:
        return _as_seen(_loaded(_open(io.BytesIO(content))))
    except Exception as error:  # decoders raise all kinds on damaged files
        raise UnreadablePhoto(f"cannot read {name}: {error}") from error


def is_readable(path: str) -> bool:
    """Whether the whole photo can be decoded."""
    with contextlib.suppress(UnreadablePhoto):
        return read_photo(path) is not None
    return False


def looks_like_photo(path: str) -> bool:
    """Whether a file starts as a photo does, whatever its name."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return _SIGNATURE.match(file.read(12)) is not None
    return False


def upright_rgb(photo: Image.Image) -> Image.Image:
    """A copy in 8-bit sRGB, turned as its EXIF says, and without metadata."""
    return _as_seen(_loaded(photo).copy())


def _loaded(photo: Image.Image) -> Image.Image:
    if not 0 < photo.width * photo.height <= MAX_PIXELS:
        raise ValueError(f"it has {photo.width}x{photo.height} pixels; the limit is {MAX_PIXELS:,}")
    photo.load()  # before the orientation is read, since loading a TIFF applies it
    return photo


def _as_seen(photo: Image.Image) -> Image.Image:
    # In place, since it turns the pixels and then rewrites the EXIF, at which broken EXIF fails.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(photo, in_place=True)
    photo = _rgb(photo)
    photo.info = {}  # or a second call would convert the colours again
    return photo


def _open(file: IO[bytes]) -> Image.Image:
    start = file.read(12)
    file.seek(0)
    if not start:
        raise ValueError("the file is empty")
    try:
        return Image.open(file, formats=_formats())
    except Image.DecompressionBombError:
        raise ValueError(f"it has more pixels than the limit, {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        if start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1") and "HEIF" not in _formats():
            raise ValueError("HEIC needs `pip install pillow-heif`") from None
        raise ValueError("it is damaged, or not an image") from None


@functools.cache
def _formats() -> tuple[str, ...]:
    with contextlib.suppress(ImportError):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _rgb(photo: Image.Image) -> Image.Image:
    profile = photo.info.get("icc_profile")
    if photo.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(photo, dtype=np.float32))
        ranges = [65535] if photo.mode.startswith("I;16") else [1, 255, 65535]
        white = next((top for top in ranges if values.max() <= top), values.max())
        photo = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    alpha = photo.convert("RGBA").getchannel("A") if photo.has_transparency_data else None
    mode = "CMYK" if photo.mode == "CMYK" else "L" if photo.mode in ("1", "L", "LA") else "RGB"
    photo = photo if photo.mode == mode else photo.convert(mode)
    if profile and (transform := _to_srgb(profile, mode)):
        photo = transform.apply(photo)
    photo = photo if photo.mode == "RGB" else photo.convert("RGB")
    if alpha is None:
        return photo
    return Image.composite(photo, Image.new("RGB", photo.size, "white"), alpha)


@functools.lru_cache(maxsize=16)  # a camera gives all its photos the same profile
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged or is for another mode, which viewers ignore too."""
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
