"""Saving drawn photos so that they can be told from photos."""

import contextlib
import os

from PIL import Image, PngImagePlugin

from ..utils.files import StrPath, write_whole


def is_drawing(path: str) -> bool:
    """Whether `save_drawing` wrote this file."""
    if path.endswith(".png") and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(56)[37:] == b"tEXtSoftware\0detcap"  # the chunk after the header
    return False


def save_drawing(drawing: Image.Image, path: StrPath) -> None:
    """Write a PNG that names detcap as its software."""
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", "detcap")
    with write_whole(path) as file:
        drawing.save(file, "PNG", compress_level=3, pnginfo=signature, icc_profile=None)
