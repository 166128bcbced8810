"""Whole pages that `CaptionVisualizer` draws, previews, and saving the drawings."""

import contextlib
import io
import os
from collections.abc import Sequence

from PIL import Image, PngImagePlugin

from ..structures import Caption, Word
from ..utils.files import StrPath, write_whole

_PREVIEW = 800
_TILE, _TILES, _GAP = 208, 5, 10


def preview(photo: Image.Image) -> bytes:
    """A small JPEG, without the photo's metadata."""
    small, file = _scaled(photo, min(1, _PREVIEW / max(photo.size))), io.BytesIO()
    small.info = {}
    small.save(file, "JPEG", quality=85)
    return file.getvalue()


def draw_captions(
    photo: Image.Image, captions: Sequence[Caption], size: tuple[int, int] | None = None
) -> Image.Image:
    """Draw the captions below the photo, with each grounded word coloured like its box.

    Args:
        photo: at any scale.
        captions: their boxes are in pixels of `size`.
        size: the width and height that the boxes refer to. Default: the photo's.
    """
    from .visualizer import PAGE_WIDTH, CaptionVisualizer  # slow, and most runs draw nothing

    scale = min(max(1, PAGE_WIDTH / photo.width), 2 * PAGE_WIDTH / max(photo.size))
    visualizer = CaptionVisualizer(_scaled(photo.convert("RGB"), scale), size=size or photo.size)
    return Image.fromarray(visualizer.draw_captions(captions, below=True).get_image())


def draw_attention(photo: Image.Image, words: Sequence[Word], size: tuple[int, int]) -> Image.Image:
    """Draw the photo once for each word, with each box as bright as its share of the attention.

    Args:
        photo: at any scale.
        words: those of a caption that was made with `details=True`.
        size: the width and height that the boxes refer to.
    """
    from .visualizer import CaptionVisualizer

    small = _scaled(photo.convert("RGB"), _TILE / max(photo.size))
    tiles = [CaptionVisualizer(small, size=size).draw_attention(x).get_image() for x in words]
    across, down = _TILE + _GAP, max(map(len, tiles))
    page_size = min(len(words), _TILES) * across, -(-len(words) // _TILES) * down
    page = Image.new("RGB", page_size, "white")
    for i, tile in enumerate(tiles):
        page.paste(Image.fromarray(tile), (i % _TILES * across, i // _TILES * down))
    return page


def save_drawing(drawing: Image.Image, path: StrPath) -> None:
    """Write a PNG that names detcap as its software, so that it is not taken for a photo."""
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", "detcap")
    with write_whole(path) as file:
        drawing.save(file, "PNG", compress_level=3, pnginfo=signature, icc_profile=None)


def is_drawing(path: str) -> bool:
    """Whether `save_drawing` wrote this file."""
    if path.endswith(".png") and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(56)[37:] == b"tEXtSoftware\0detcap"  # the chunk after the header
    return False


def _scaled(photo: Image.Image, scale: float) -> Image.Image:
    width, height = (max(1, round(side * scale)) for side in photo.size)
    return photo.resize((width, height), reducing_gap=3.0)
