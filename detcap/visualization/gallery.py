"""One self-contained web page of photos, in which pointing at a word lights its box."""

import base64
import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

from ..data.coco import Record
from ..data.photos import UnreadablePhoto, read_photo
from ..files import StrPath, write_whole
from ..structures import Caption
from .draw import colours_of, preview

logger = logging.getLogger(__name__)

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Grounded captions</title>
<style>
body { margin: 1.5rem; font: 16px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #f3f3f1 }
main { display: grid; gap: 1.25rem; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)) }
figure { margin: 0; background: white; border-radius: 6px; overflow: hidden }
.photo { position: relative; width: fit-content; margin: auto; overflow: hidden }
img { display: block; max-width: 100%; max-height: 28rem }
.box { position: absolute; box-sizing: border-box; border: 2px solid var(--ink) }
.box.lit { border-width: 4px; box-shadow: 0 0 0 200rem #0008; z-index: 1 }
figcaption { padding: .25rem .9rem; overflow-wrap: anywhere }
p, ul { margin: .5rem 0 }
ul { padding-left: 1.1rem }
.word { color: var(--ink); font-weight: 600; cursor: pointer; border-radius: 3px }
.word.lit { color: white; background: var(--ink) }
small, ul { color: #595959; font-size: .85rem }
.error { color: #b71c1c }
</style>
<main>
"""
_TAIL = """</main>
<script>
for (const [name, lit] of [["mouseover", true], ["mouseout", false],
                           ["focusin", true], ["focusout", false]]) {
  addEventListener(name, ({target}) => {
    const box = target.dataset?.box;
    if (box === undefined) return;
    for (const part of target.closest("figure").querySelectorAll(`[data-box="${box}"]`))
      part.classList.toggle("lit", lit);
  });
}
</script>
</html>
"""


@contextlib.contextmanager
def open_gallery(path: StrPath) -> Iterator[Callable[[str], object]]:
    """Gives a function that adds a figure. Each goes straight to the disk."""
    with write_whole(path) as file:
        file.write(_HEAD.encode())
        yield lambda html: file.write(html.encode(errors="replace"))
        file.write(_TAIL.encode())


def figure(
    name: str,
    jpeg: bytes,
    size: tuple[int, int],
    captions: Sequence[Caption],
    references: Sequence[str] = (),
    note: str = "",
) -> str:
    """`size` is the width and height that the boxes refer to."""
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
    return f'<figure><figcaption><p class="error">{escape(message)}</p></figcaption></figure>\n'


def write_worst_first(
    path: StrPath,
    records: Mapping[Any, Record],
    written: Mapping[Any, Sequence[Caption]],
    scores: Mapping[str, Mapping[Any, float]],
    limit: int,
) -> None:
    """Evaluated images with their references and scores, by rising CIDEr."""
    order = sorted(written, key=lambda image: scores.get("CIDEr", {}).get(image, 0))
    if len(order) > limit:
        logger.info("%s shows the worst %d of %d images", path, limit, len(order))
    with open_gallery(path) as add:
        for image in order[:limit]:
            file, references = records[image]["file_name"], records[image]["captions"]
            note = " · ".join(f"{metric} {values[image]:.1f}" for metric, values in scores.items())
            try:
                photo = read_photo(file)
            except UnreadablePhoto as error:
                add(failure(str(error)))
            else:
                name = os.path.basename(file)
                add(figure(name, preview(photo), photo.size, written[image], references, note))
