"""One self-contained web page of photos, in which pointing at a word lights its box."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..data.photos import UnreadablePhoto, read_photo
from ..predict.draw import preview
from ..predict.figure import failure, figure
from ..structures import Caption, Record
from ..utils.files import StrPath, write_whole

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
.guess { color: #8a4b00; font-size: .85rem }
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
