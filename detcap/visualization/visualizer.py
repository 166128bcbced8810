"""Detectron2's `Visualizer`, with captions. Importing it loads Matplotlib and OpenCV."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from detectron2.utils.visualizer import VisImage, Visualizer
from PIL import Image, ImageDraw, ImageFont

from ..data.photos import upright_rgb
from ..structures import Box, Caption, Word
from .colours import colours_of

# Heights of a line of text, in pixels.
_LINE, _SMALLEST_LINE = 26, 12
PAGE_WIDTH = 512
"""The least width of a drawing with its captions below it."""


class CaptionVisualizer(Visualizer):
    """Draws grounded captions, besides all that Detectron2's `Visualizer` draws.

    Args:
        image: a PIL image, or a (height, width, 3) RGB array.
        args, options: as for `Visualizer`, such as `metadata` and `scale`.
        size: the width and height that the captions' boxes refer to. Default: the image's.
    """

    def __init__(
        self,
        image: Image.Image | np.ndarray,
        *args: Any,
        size: tuple[int, int] | None = None,
        **options: Any,
    ) -> None:
        image = upright_rgb(image) if isinstance(image, Image.Image) else image
        super().__init__(image, *args, **options)
        own = self.output.width, self.output.height
        self._factors = np.tile(np.divide(own, size or own), 2)

    def draw_captions(self, captions: Sequence[Caption], *, below: bool = False) -> VisImage:
        """Draw the captions, with each grounded word coloured like its box.

        The text lies over the foot of the image, or with `below` on a strip that is added to it.
        """
        colours = colours_of(captions)
        for region in dict.fromkeys(x.region for x in captions if x.region):
            self.draw_box(self._scaled(region), alpha=1, edge_color="white")
            self.draw_box(self._scaled(region), alpha=1, edge_color="black", line_style="--")
        covered = {box: colours[g.box] for x in captions for g in x.groundings for box in g.boxes}
        for box, colour in (covered | colours).items():
            self.draw_box(self._scaled(box), alpha=1, edge_color=colour)
        texts = [
            (x.text, {i: colours[g.box] for g in x.groundings for i in range(*g.span)})
            for x in captions
        ]
        width, height = self.output.canvas.get_width_height()
        if below:
            self._add_below(_strip(texts, max(width, PAGE_WIDTH), _LINE))
        elif texts:
            strip = _strip(texts, width, max(_SMALLEST_LINE, min(width // 20, height // 14)))
            self.output.fig.figimage(strip[:height], alpha=0.85, zorder=1)
        return self.output

    def draw_attention(self, word: Word) -> VisImage:
        """Light each box by its share of a word's attention, and put the word below the image."""
        light = Image.new("L", (self.output.width, self.output.height))
        most = max((weight for _, weight in word.attention), default=0)
        for box, weight in reversed(word.attention):  # the brightest on top
            ImageDraw.Draw(light).rectangle(self._scaled(box), round(255 * weight / (most or 1)))
        self.output.reset_image(self.img * (0.2 + np.asarray(light)[..., None] * (0.8 / 255)))
        width = max(self.output.canvas.get_width_height()[0], 8 * _LINE)
        self._add_below(_strip([(f"{word.word} {word.probability:.0%}", {})], width, _LINE))
        return self.output

    def _scaled(self, box: Box) -> list[float]:
        return (self._factors * box).tolist()

    def _add_below(self, strip: np.ndarray) -> None:
        """Enlarge the figure around the image, whose coordinates stay as they are."""
        output, (added, width) = self.output, strip.shape[:2]
        left, bottom, own_width, own_height = output.ax.bbox.bounds
        height = output.canvas.get_width_height()[1] + added
        # Matplotlib truncates the size.
        output.fig.set_size_inches((width + 1e-2) / output.dpi, (height + 1e-2) / output.dpi)
        output.fig.set(frameon=True, facecolor="white")
        place = np.divide((left, bottom + added, own_width, own_height), (width, height) * 2)
        output.ax.set_position(place)
        for earlier in output.fig.images:
            earlier.oy += added
        output.fig.figimage(strip, zorder=1)


def _strip(texts: Sequence[tuple[str, dict[int, str]]], width: int, line: int) -> np.ndarray:
    """Wrapped texts on white. Matplotlib has one colour for a text, and reads "$" as a formula.

    Args:
        texts: each with the colours of its letters that are not black, by position.
        width, line: of the strip, and the height of a line, in pixels.
    """
    font, margin = _font(round(0.7 * line)), round(0.4 * line)
    letters, y = [], margin
    for text, inks in texts:
        x = float(margin)
        for i, letter in enumerate(text):
            word = text[i:].split(" ")[0] if i and text[i - 1] == " " else letter
            if x > margin and x + font.getlength(word) > width - margin:
                x, y = margin, y + line
            letters.append(((x, y), letter, inks.get(i, "black")))
            x += font.getlength(letter)
        y += line
    strip = Image.new("RGB", (width, y + margin), "white")
    canvas = ImageDraw.Draw(strip)
    for place, letter, ink in letters:
        canvas.text(place, letter, ink, font)
    return np.asarray(strip)


@functools.lru_cache(maxsize=8)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Matplotlib's font, which has more alphabets than Pillow's own."""
    path = os.path.join(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(path, size) if os.path.isfile(path) else ImageFont.load_default(size)
