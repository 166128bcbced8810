"""A photo with its captions, each grounded word coloured like its box."""

import itertools
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from ..structures import Box, Caption

_PALETTE = ("#d81b60", "#1e88e5", "#2e7d32", "#ef6c00", "#8e24aa", "#00838f", "#6d4c41")
_WIDTH, _MARGIN, _LINE = 512, 10, 26


def draw_captions(photo: Image.Image, captions: Sequence[Caption]) -> Image.Image:
    scale = max(_WIDTH, min(photo.width, 2 * _WIDTH)) / photo.width
    photo = photo.convert("RGB").resize(
        (round(photo.width * scale), round(photo.height * scale) or 1)
    )
    boxes = dict.fromkeys(g.box for caption in captions for g in caption.groundings)
    colours: dict[Box, str] = dict(zip(boxes, itertools.cycle(_PALETTE)))
    font = ImageFont.load_default(_LINE - 7)

    letters, y = [], photo.height + _MARGIN
    for caption in captions:
        inks = {i: colours[g.box] for g in caption.groundings for i in range(*g.span)}
        x = float(_MARGIN)
        for i, letter in enumerate(caption.text):
            if i and caption.text[i - 1] == " ":
                word = caption.text[i:].split(" ")[0]
                if x + font.getlength(word) > photo.width - _MARGIN:
                    x, y = _MARGIN, y + _LINE
            letters.append(((x, y), letter, inks.get(i, "black")))
            x += font.getlength(letter)
        y += _LINE

    page = Image.new("RGB", (photo.width, y + _MARGIN), "white")
    page.paste(photo)
    canvas = ImageDraw.Draw(page)
    for box, colour in colours.items():
        canvas.rectangle([side * scale for side in box], outline=colour, width=3)
    for place, letter, ink in letters:
        canvas.text(place, letter, ink, font)
    return page
