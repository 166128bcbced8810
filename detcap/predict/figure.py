"""One photo and its captions as a figure of a web page."""

import base64
from collections.abc import Sequence
from html import escape

from ..structures import Caption
from .draw import colours_of


def figure(
    name: str,
    jpeg: bytes,
    size: tuple[int, int],
    captions: Sequence[Caption],
    references: Sequence[str] = (),
    note: str = "",
) -> str:
    """The HTML of a photo and its captions. `size` is the width and height of the boxes' frame."""
    colours = colours_of(captions)
    marks = {
        box: f'data-box="{i}" style="--ink:{ink}' for i, (box, ink) in enumerate(colours.items())
    }
    boxes = []
    for box, mark in marks.items():
        x0, y0, x1, y1 = (100 * side / whole for side, whole in zip(box, size * 2, strict=True))
        place = f"left:{x0:.2f}%;top:{y0:.2f}%;width:{x1 - x0:.2f}%;height:{y1 - y0:.2f}%"
        boxes.append(f'<div class="box" {mark};{place}"></div>')
    lines = []
    for caption in captions:
        line, done = "", 0
        for word in sorted(caption.groundings, key=lambda grounding: grounding.span):
            start, end = word.span
            opening = f'<span class="word" tabindex="0" title="{escape(word.category)}" '
            line += f'{escape(caption.text[done:start])}{opening}{marks[word.box]}">'
            line, done = f"{line}{escape(caption.text[start:end])}</span>", end
        lines.append(f"<p>{line}{escape(caption.text[done:])}</p>")
        if not caption.supported:
            lines.append('<p class="guess">A guess: no detection supports this caption</p>')
    if references:
        lines.append(f"<ul>{''.join(f'<li>{escape(text)}</li>' for text in references)}</ul>")
    source = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    photo = f'<img src="{source}" alt="{escape(captions[0].text if captions else name)}">'
    footer = f"<p><small>{escape(' · '.join(filter(None, [note, name])))}</small></p>"
    return (
        f'<figure><div class="photo">{photo}{"".join(boxes)}</div>'
        f"<figcaption>{''.join(lines)}{footer}</figcaption></figure>\n"
    )


def failure(message: str) -> str:
    """The HTML that stands in for a photo that could not be captioned."""
    return f'<figure><figcaption><p class="error">{escape(message)}</p></figcaption></figure>\n'
