"""Drawing grounded captions and attention on photos, and saving the drawings."""

import contextlib
import functools
import io
import itertools
import os
from collections.abc import Sequence
from importlib.util import find_spec

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from ..structures import Box, Caption, Word
from ..utils.files import StrPath, write_whole

_PALETTE = ("#d81b60", "#1e88e5", "#2e7d32", "#ef6c00", "#8e24aa", "#00838f", "#6d4c41")
_WIDTH, _MARGIN, _LINE = 512, 10, 26
_PREVIEW = 800
_TILE, _TILES = 200, 5


def colours_of(captions: Sequence[Caption]) -> dict[Box, str]:
    """A colour for each box that a word is grounded on."""
    boxes = dict.fromkeys(g.box for caption in captions for g in caption.groundings)
    return dict(zip(boxes, itertools.cycle(_PALETTE)))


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
    size = size or photo.size
    scale = min(max(1, _WIDTH / photo.width), 2 * _WIDTH / max(photo.size))
    photo = _scaled(photo.convert("RGB"), scale)
    width, colours, font = max(photo.width, _WIDTH), colours_of(captions), _font()

    letters, y = [], photo.height + _MARGIN
    for caption in captions:
        inks = {i: colours[g.box] for g in caption.groundings for i in range(*g.span)}
        x = float(_MARGIN)
        for i, letter in enumerate(caption.text):
            starts_word = i and caption.text[i - 1] == " "
            word = caption.text[i:].split(" ")[0] if starts_word else letter
            if x + font.getlength(word) > width - _MARGIN:
                x, y = _MARGIN, y + _LINE
            letters.append(((x, y), letter, inks.get(i, "black")))
            x += font.getlength(letter)
        y += _LINE

    page = Image.new("RGB", (width, y + _MARGIN), "white")
    page.paste(photo)
    canvas = ImageDraw.Draw(page)
    factors = (photo.width / size[0], photo.height / size[1]) * 2
    words = [g for caption in captions for g in caption.groundings]
    covered = {box: colours[g.box] for g in words for box in g.boxes}
    for box, colour in (covered | colours).items():
        corners = [side * factor for side, factor in zip(box, factors, strict=True)]
        canvas.rectangle(corners, outline=colour, width=3)
    for place, letter, ink in letters:
        canvas.text(place, letter, ink, font)
    return page


def draw_attention(photo: Image.Image, words: Sequence[Word], size: tuple[int, int]) -> Image.Image:
    """Draw the photo once for each word, with each box as bright as its share of the attention.

    Args:
        photo: at any scale.
        words: those of a caption that was made with `details=True`.
        size: the width and height that the boxes refer to.
    """
    tile = _scaled(photo.convert("RGB"), _TILE / max(photo.size))
    dark, factors = tile.point(lambda x: x // 5), (tile.width / size[0], tile.height / size[1]) * 2
    across, down = _TILE + _MARGIN, tile.height + _LINE + _MARGIN
    page_size = min(len(words), _TILES) * across, -(-len(words) // _TILES) * down
    page = Image.new("RGB", page_size, "white")
    for i, word in enumerate(words):
        light, most = Image.new("L", tile.size), max((x for _, x in word.attention), default=0)
        for box, weight in reversed(word.attention):  # the brightest on top
            corners = [side * factor for side, factor in zip(box, factors, strict=True)]
            ImageDraw.Draw(light).rectangle(corners, round(255 * weight / (most or 1)))
        x, y = i % _TILES * across, i // _TILES * down
        page.paste(Image.composite(tile, dark, light), (x, y))
        label = f"{word.word} {word.probability:.0%}"
        ImageDraw.Draw(page).text((x, y + tile.height + 2), label, "black", _font())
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


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Matplotlib's font, which has more alphabets than Pillow's own."""
    spec = find_spec("matplotlib")
    folder = os.path.dirname(spec.origin or "") if spec else ""
    path = os.path.join(folder, "mpl-data", "fonts", "ttf", "DejaVuSans.ttf")
    size = _LINE - 8
    return ImageFont.truetype(path, size) if os.path.isfile(path) else ImageFont.load_default(size)
