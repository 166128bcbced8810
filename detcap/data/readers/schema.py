"""The entries of annotation and result files, and the one place that coerces and checks them.

Coercion is msgspec's lax mode: "12" and 12.0 are numbers, and "0" is false.
"""

import functools
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from .rows import missing_key

MAX_BOXES_PER_IMAGE = 10_000
MAX_CLASSES = 20_000
_CHUNK = 1000

Id = int | str
# The bounds also keep out NaN and infinity.
Number = Annotated[float, Meta(ge=-1e9, le=1e9)]
Side = Annotated[float, Meta(ge=0, le=1e9)]
Sides = Annotated[list[Number], Meta(max_length=4)]
Entry = TypeVar("Entry")

_EXPECTED = {
    "bbox": "[x, y, width, height]",
    "box": "[x0, y0, x1, y1]",
    "caption": "text",
    "category_id": "a whole number",
    "detections": 'a list of objects with a "category" and a "box"',
    "height": "a number of pixels",
    "iscrowd": "0 or 1",
    "score": "a finite number",
    "segmentation": "polygons or RLE",
    "width": "a number of pixels",
}


class Image(Struct, gc=False):
    """An entry of COCO's "images". The references of some benchmarks list ids alone."""

    id: Id
    file_name: str | None = None
    height: Side | Literal[""] | None = None
    width: Side | Literal[""] | None = None
    domain: Any = None


class Category(Struct, gc=False):
    """An entry of COCO's "categories"."""

    id: int
    name: str
    supercategory: Any = None
    keypoints: Any = None


class CaptionEntry(Struct, gc=False):
    """An annotation of a COCO captions file, with VizWiz's flags."""

    image_id: Id
    caption: str | float | None
    is_rejected: bool | None = None
    is_precanned: bool | None = None


class Rle(Struct, gc=False):
    """A run-length encoded mask."""

    counts: str | list[int]
    size: tuple[int, int]


class BoxEntry(Struct, gc=False):
    """An annotation of a COCO instances file."""

    image_id: Id
    category_id: int
    bbox: Sides | None = None
    iscrowd: Annotated[int, Meta(ge=0, le=1)] | bool | None = None
    area: Any = None
    segmentation: list[float | list[float]] | Rle | Literal[""] | None = None
    keypoints: list[float] | None = None


class Sentence(Struct, gc=False):
    """A caption in Karpathy's files."""

    raw: str | None = None
    tokens: Any = None


class KarpathyImage(Struct, gc=False):
    """An entry of "images" in Karpathy's files."""

    filename: str
    sentences: list[Sentence]
    split: str
    filepath: str | None = None
    imgid: int | None = None
    cocoid: int | None = None


class SplitEntry(Struct, gc=False):
    """An image of NBT's robust split."""

    img_id: Id


class RecordedBox(Struct, gc=False):
    """One of the "detections" of a `detcap caption` record."""

    box: tuple[Number, Number, Number, Number]
    category: str | int
    score: Number = 1.0
    like: str | None = None


class DetectionEntry(Struct, gc=False):
    """A box in COCO's results format, or a `detcap caption` record with all of a photo's."""

    bbox: Sides | None = None
    score: Number | None = None
    category_id: int | None = None
    category_name: str | int | None = None
    label: str | int | None = None
    like: str | None = None
    detections: list[RecordedBox] | None = None
    width: Side | None = None
    height: Side | None = None
    sha256: str | None = None


def convert(entries: Sequence[Any], kind: type[Entry], place: Callable[[int], str]) -> list[Entry]:
    """Check and coerce JSON values into `kind`.

    Args:
        entries: values as the JSON parser gives them.
        kind: a `Struct` of this module.
        place: says where the entry at a position is, for the error.
    """
    try:
        return msgspec.convert(entries, list[kind], strict=False)  # type: ignore[valid-type]
    except msgspec.ValidationError as error:
        cause, _, path = str(error).rpartition(" - at ")
    location = re.match(r"`\$\[(\d+)\](?:\.(\w+))?", path)
    assert location is not None, path
    position, key = int(location[1]), location[2]
    if key is not None:
        raise wrong(place(position), key, entries[position][key], cause)
    if missing := re.search(r"required field `(\w+)`", cause):
        if missing[1] == "caption":
            raise missing_key(place(position), "caption", "caption", list(entries[position]))
        raise absent(place(position), missing[1])
    raise ValueError(f"{place(position)} is {reprlib.repr(entries[position])}: {cause}")


def listed(path: str, document: Any, key: str, kind: type[Entry]) -> Iterator[Entry]:
    """The entries of one of a JSON document's lists, converted a few at a time."""
    if not isinstance(document, dict) or not isinstance(document.get(key), list):
        raise ValueError(f'{path} has no list of "{key}"; is it the right file, in COCO format?')

    def place(start: int, offset: int) -> str:
        return place_of(path, document, key, start + offset)

    for start in range(0, len(document[key]), _CHUNK):
        chunk = document[key][start : start + _CHUNK]
        yield from convert(chunk, kind, functools.partial(place, start))


def place_of(path: str, document: Any, key: str, position: int) -> str:
    """An entry's place for a message, such as "captions.json: annotation 812"."""
    entry, noun = document[key][position], "category" if key == "categories" else key.rstrip("s")
    known = isinstance(entry, dict) and "id" in entry
    return f"{path}: {noun} {entry['id'] if known else f'at position {position}'}"


def wrong(where: str, key: str, value: Any, cause: str = "") -> ValueError:
    """The error for a value of the wrong form."""
    advice = f"it must be {_EXPECTED[key]}" if key in _EXPECTED else cause
    return ValueError(f'{where} has {reprlib.repr(value)} as "{key}"; {advice}')


def absent(where: str, key: str) -> ValueError:
    """The error for a missing key."""
    return ValueError(f'{where} has no "{key}"; is it the right file, in COCO format?')


def check_box_count(path: str, image: Any, count: int) -> None:
    """Refuse an image with more boxes than the limit."""
    if count > MAX_BOXES_PER_IMAGE:
        raise ValueError(
            f"{path}: image {image!r} has more boxes than the limit, {MAX_BOXES_PER_IMAGE:,}; "
            "keep the best ones, or cut it into tiles"
        )


def check_class_count(where: str, count: int) -> None:
    """Refuse more classes than the limit."""
    if count > MAX_CLASSES:
        raise ValueError(f"{where} has {count:,} classes, and the limit is {MAX_CLASSES:,}")


def check_pixels(where: str, boxes: Sequence[Sequence[float]]) -> None:
    """Refuse boxes that all run from 0 to 1. They are not scaled, since they may hold centres."""
    # Detectors overshoot the edge a little.
    if all(max(box) < 1.1 for box in boxes) and any(x % 1 for box in boxes for x in box):
        raise ValueError(
            f"{where}: the boxes, such as {list(boxes[0])}, look normalised to 0..1; give them in "
            "pixels, by multiplying with the image's width and height"
        )
