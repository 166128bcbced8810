"""Saving drawn photos so that they can be told from photos."""

from PIL import Image, PngImagePlugin

from ..utils.files import StrPath, write_whole


def save_drawing(drawing: Image.Image, path: StrPath) -> None:
    """Write a PNG that names detcap as its software."""
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", "detcap")
    with write_whole(path) as file:
        drawing.save(file, "PNG", compress_level=3, pnginfo=signature, icc_profile=None)
