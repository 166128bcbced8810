"""One self-contained web page of photos, in which pointing at a word lights its box."""

import base64
import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import IO, Any

from ..data.photos import UnreadablePhoto, is_readable, read_photo
from ..structures import Caption, Record
from ..utils.files import StrPath, common_folder, has_content, write_whole
from .colours import colours_of
from .drawings import preview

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
.box.region { border-style: dashed; outline: 1px solid white }
.box.lit { border-width: 4px; box-shadow: 0 0 0 200rem #0008; z-index: 1 }
figcaption { padding: .25rem .9rem; overflow-wrap: anywhere }
p, ul { margin: .5rem 0 }
ul { padding-left: 1.1rem }
.word { color: var(--ink); font-weight: 600; cursor: pointer; border-radius: 3px }
.word.lit { color: white; background: var(--ink) }
small, ul { color: #595959; font-size: .85rem }
.guess { color: #8a4b00; font-size: .85rem }
.error { color: #b71c1c }
nav { margin-bottom: 1rem }
</style>
<nav hidden><label>Order <select autocomplete="off">
<option value="0">As listed</option>
<option value="-1">Most confident first</option>
<option value="1">Least confident first</option>
</select></label></nav>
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
const main = document.querySelector("main"), figures = [...main.children];
const rated = figure => "confidence" in figure.dataset;
document.querySelector("nav").hidden = !figures.some(rated);
document.querySelector("select").addEventListener("change", ({target}) => {
  const sign = Number(target.value);
  const before = (a, b) => sign && (rated(b) - rated(a)
    || sign * (a.dataset.confidence - b.dataset.confidence) || 0);
  for (const figure of [...figures].sort(before)) main.append(figure);
});
</script>
</html>
"""


class Gallery:
    """A page that is being written. Each figure goes straight to the disk."""

    def __init__(self, file: IO[bytes], photos: Iterable[str]) -> None:
        self._file, self._folder = file, os.path.join(common_folder(photos), "")
        self.has_captions = False

    def add(
        self,
        path: str,
        captions: Sequence[Caption],
        references: Sequence[str] = (),
        note: str = "",
        shown: tuple[bytes, tuple[int, int]] | None = None,
    ) -> None:
        """Add a photo with its captions.

        Args:
            path: the photo's file.
            captions: their boxes are in pixels of the upright photo.
            references: listed below the captions.
            note: put before the photo's name, such as its scores.
            shown: the photo's `preview` and its full width and height, to save reading it.
        """
        if shown is None:
            try:
                photo = read_photo(path)
            except UnreadablePhoto as error:
                return self.add_failure(path, str(error))
            shown = preview(photo), photo.size
        self._write(_figure(self._name(path), *shown, captions, references, note))
        self.has_captions |= bool(captions)

    def add_failure(self, path: str, message: str) -> None:
        """Add a message in place of a photo."""
        text = escape(message.replace(path, self._name(path)))
        self._write(f'<figure><figcaption><p class="error">{text}</p></figcaption></figure>\n')

    def _name(self, path: str) -> str:
        if os.path.isfile(path) and os.path.abspath(path).startswith(self._folder):
            return os.path.relpath(path, self._folder)
        # A URL's password and query are left out with its folders.
        return os.path.basename(path.partition("?")[0])

    def _write(self, html: str) -> None:
        self._file.write(html.encode(errors="replace"))


@contextlib.contextmanager
def open_gallery(path: StrPath, photos: Iterable[str]) -> Iterator[Gallery]:
    """Write a gallery, whole or not at all, that names `photos` from their common folder."""
    with write_whole(path) as file:
        file.write(_HEAD.encode())
        yield Gallery(file, photos)
        file.write(_TAIL.encode())


def write_worst_first(
    path: StrPath,
    records: Mapping[Any, Record],
    written: Mapping[Any, Sequence[Caption]],
    scores: Mapping[str, Mapping[Any, float]],
    limit: int,
) -> None:
    """Write a gallery of evaluated images with their references and scores, by rising CIDEr.

    Args:
        path: the page to write.
        records: the data set's records, by image id.
        written: the model's captions, by image id.
        scores: for each metric, its values by image id.
        limit: the most images to show.
    """
    order = sorted(written, key=lambda image: scores.get("CIDEr", {}).get(image, 0))
    if len(order) > limit:
        logger.info("%s shows the worst %d of %d images", path, limit, len(order))
    photos = [records[image]["file_name"] for image in order]
    if has_content(path) and not any(map(is_readable, photos[:limit])):
        return logger.warning("None of the photos can be read, so %s is left as it was", path)
    with open_gallery(path, photos) as gallery:
        for image in order[:limit]:
            note = " · ".join(f"{metric} {values[image]:.1f}" for metric, values in scores.items())
            record = records[image]
            gallery.add(record["file_name"], written[image], record["captions"], note)


def _figure(
    name: str,
    jpeg: bytes,
    size: tuple[int, int],
    captions: Sequence[Caption],
    references: Sequence[str],
    note: str,
) -> str:
    inks = {("box", box): ink for box, ink in colours_of(captions).items()}
    inks |= {("box region", x.region): "#1c1c1c" for x in captions if x.region}
    marks = {key: f'data-box="{i}" style="--ink:{ink}' for i, (key, ink) in enumerate(inks.items())}
    boxes = []
    for (kind, box), mark in marks.items():
        x0, y0, x1, y1 = (100 * side / whole for side, whole in zip(box, size * 2, strict=True))
        place = f"left:{x0:.2f}%;top:{y0:.2f}%;width:{x1 - x0:.2f}%;height:{y1 - y0:.2f}%"
        boxes.append(f'<div class="{kind}" {mark};{place}"></div>')
    lines = []
    for caption in captions:
        line, done = "", 0
        if caption.region:
            mark = marks["box region", caption.region]
            line = f'<small class="word" tabindex="0" {mark}">Region</small> '
        for word in sorted(caption.groundings, key=lambda grounding: grounding.span):
            start, end = word.span
            opening = f'<span class="word" tabindex="0" title="{escape(word.category)}" '
            line += f'{escape(caption.text[done:start])}{opening}{marks["box", word.box]}">'
            line, done = f"{line}{escape(caption.text[start:end])}</span>", end
        line += escape(caption.text[done:])
        if caption.confidence is not None:
            line += f" <small>confidence&nbsp;{caption.confidence:.0%}</small>"
        lines.append(f"<p>{line}</p>")
        if not caption.supported:
            cause = "no detection" if caption.confidence is None else "little in the photo"
            lines.append(f'<p class="guess">A guess: {cause} supports this caption</p>')
    if references:
        lines.append(f"<ul>{''.join(f'<li>{escape(text)}</li>' for text in references)}</ul>")
    source = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    photo = f'<img src="{source}" alt="{escape(captions[0].text if captions else name)}">'
    footer = f"<p><small>{escape(' · '.join(filter(None, [note, name])))}</small></p>"
    first = captions[0].confidence if captions else None
    order = "" if first is None else f' data-confidence="{first:.4f}"'
    return (
        f'<figure{order}><div class="photo">{photo}{"".join(boxes)}</div>'
        f"<figcaption>{''.join(lines)}{footer}</figcaption></figure>\n"
    )
