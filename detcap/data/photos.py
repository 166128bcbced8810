"""Opening a photo as its owner sees it: upright, in 8-bit sRGB, transparency on white."""

import contextlib
import functools
import io
import os
import re
import urllib.request
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from detectron2.utils.file_io import PathManager
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from ..config import silence_telemetry
from ..utils.reading import is_url

MAX_PIXELS = 175_000_000
MAX_DOWNLOAD_BYTES = 500_000_000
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
_RAW = "it is a camera's raw file, of which at most a thumbnail can be read; export it as a JPEG"
_RAW_SUFFIXES = (
    ".arw",
    ".cr2",
    ".cr3",
    ".dng",
    ".nef",
    ".nrw",
    ".orf",
    ".pef",
    ".raf",
    ".rw2",
    ".srw",
)
# Why a file that starts so cannot be opened. The first that fits counts.
_CAUSES = {
    rb"\Z": "the file is empty",
    rb"....ftypcrx|FUJIFILMCCD|IIR[OS]|IIU\0": _RAW,
    rb"....ftyp(?!hei[cx]|m[is]f1|avi[fs])|....(?:moov|mdat|wide)|RIFF....AVI|\x1aE\xdf\xa3|FLV"
    rb"|\0\0\x01[\xb3\xba]|0&\xb2u": "it is a video; save the frames that you want as photos",
    rb"%PDF": "it is a PDF; save its pages as photos",
}
_SRGB = ImageCms.createProfile("sRGB")


class UnreadablePhoto(OSError):
    """A photo that cannot be read. The message names the file and the cause."""


def read_photo(path: str | os.PathLike[str]) -> Image.Image:
    """The photo in a file or at a URL, as `upright_rgb` gives it."""
    with _reading(path := os.fspath(path)), _file_at(path) as file:
        return _as_seen(_loaded(_open(file, path)))


def decode_photo(content: bytes, name: str) -> Image.Image:
    """`read_photo` for a file's content. Errors call it `name`."""
    with _reading(name):
        return _as_seen(_loaded(_open(io.BytesIO(content), name)))


def photo_bytes(path: str) -> bytes:
    """The content of a photo's file or URL. No download is kept, since the photo may change."""
    with _reading(path), _file_at(path) as file:
        return file.read()


def photo_size(path: str) -> tuple[int, int]:
    """The upright photo's width and height. It is decoded only if it lies on its side."""
    with _reading(path), _file_at(path) as file:
        photo = _open(file, path)
        with contextlib.suppress(Exception):  # broken EXIF is ignored
            if photo.getexif().get(ExifTags.Base.Orientation, 1) > 4:
                return _as_seen(_loaded(photo)).size
        return photo.size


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


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise all kinds on damaged files
        cause = getattr(error, "strerror", None) or error
        raise UnreadablePhoto(f"cannot read {name}: {cause}") from error


def _file_at(path: str) -> IO[bytes]:
    if os.path.isfile(path):
        return open(path, "rb")
    if os.path.exists(path):  # opening a pipe would block
        raise OSError("it is not a regular file")
    if not is_url(path):
        silence_telemetry()
        return PathManager.open(path, "rb")
    with urllib.request.urlopen(path, timeout=60) as response:
        content = response.read(MAX_DOWNLOAD_BYTES + 1)
    if len(content) > MAX_DOWNLOAD_BYTES:
        raise ValueError(f"it is larger than the limit of a download, {MAX_DOWNLOAD_BYTES:,} bytes")
    return io.BytesIO(content)


def _open(file: IO[bytes], name: str) -> Image.Image:
    start = file.read(12)
    file.seek(0)
    try:
        photo = Image.open(file, formats=_formats())
    except Image.DecompressionBombError:
        raise ValueError(f"it has more pixels than the limit, {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise ValueError(_why_unknown(start, name)) from None
    return _full_page(photo) if photo.format == "TIFF" else photo


def _why_unknown(start: bytes, name: str) -> str:
    if start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1") and "HEIF" not in _formats():
        return "HEIC needs `pip install pillow-heif`"
    usual = _RAW if name.lower().endswith(_RAW_SUFFIXES) else "it is damaged, or not an image"
    return next((x for mark, x in _CAUSES.items() if re.match(mark, start, re.DOTALL)), usual)


def _full_page(tiff: Any) -> Image.Image:
    """A TIFF's first page that is no reduced copy. A raw file has its photo outside the pages."""
    with contextlib.suppress(EOFError, SyntaxError):  # no more pages, or one of sensor data
        for page in range(16):
            tiff.seek(page)
            if not tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1:
                return tiff
    raise ValueError(_RAW)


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
