"""What was found in one photo, and the forms in which users get it."""

import dataclasses
import io
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from ..data.photos import read_photo
from ..structures import Box, Caption, Grounding
from ..visualization.drawings import draw_attention, draw_captions


@dataclass(frozen=True)
class Detection:
    """One detected object: its class name, score and box."""

    category: str
    score: float
    box: Box


@dataclass
class Result:
    """One photo's captions and detections, or its error. A notebook shows it as a picture.

    Sizes and boxes are in pixels of the upright photo.
    """

    file: str | None
    width: int = 0
    height: int = 0
    captions: list[Caption] = field(default_factory=list)
    detections: list[Detection] = field(default_factory=list)
    error: str | None = None
    preview: bytes = field(default=b"", repr=False, compare=False)
    """A small JPEG of the photo."""
    sha256: str | None = field(default=None, repr=False)
    """The hash of the photo's file, by which a record finds its photo under any name."""
    keywords: list[str] = field(default_factory=list)
    """The words that say most about the photo, best first; none if the model cannot tell."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"keywords": []} | state)  # older pickles have none

    @property
    def text(self) -> str:
        """The first caption, or "" if `each_object` found no object."""
        if self.error is not None:
            raise ValueError(self.error)
        return self.captions[0].text if self.captions else ""

    @property
    def supported(self) -> bool:
        """Whether there are captions, and none is a guess."""
        return bool(self.captions) and all(caption.supported for caption in self.captions)

    def draw(self) -> Image.Image:
        """The photo, with each grounded word coloured like its box."""
        photo, size = self._photo()
        return draw_captions(photo, self.captions, size)

    def draw_attention(self, index: int = 0) -> Image.Image:
        """The photo once for each word of a caption, lit where the decoder looked."""
        photo, size = self._photo()
        if not (words := self.captions[index].words):
            raise ValueError("the caption has no `words`; ask for `details=True`")
        return draw_attention(photo, words, size)

    def _photo(self) -> tuple[Image.Image, tuple[int, int]]:
        """The preview or else the file's photo, and the size that the boxes refer to."""
        if self.error is not None:
            raise ValueError(self.error)
        if not (self.preview or self.file):
            raise ValueError("the result has no photo to draw on; give it the photo's `file`")
        file = self.file or ""
        photo = Image.open(io.BytesIO(self.preview)) if self.preview else read_photo(file)
        return photo, (self.width or photo.width, self.height or photo.height)

    def to_dict(self) -> dict[str, Any]:
        """The record that `detcap caption --jsonl` writes."""
        if self.error is not None:
            return {"file": self.file, "error": self.error}
        return {
            "file": self.file,
            "width": self.width,
            "height": self.height,
            "captions": list(map(_caption_record, self.captions)),
            "detections": [
                {"category": x.category, "score": round(x.score, 4), "box": _rounded(x.box)}
                for x in self.detections
            ],
            "keywords": list(self.keywords),
            "supported": self.supported,
            **({"sha256": self.sha256} if self.sha256 else {}),
        }

    def _repr_png_(self) -> bytes | None:
        if self.error is not None or not (self.preview or self.file):
            return None
        self.draw().save(file := io.BytesIO(), "PNG")
        return file.getvalue()


def read_caption(record: dict[str, Any]) -> Caption:
    """A caption from a record of `to_dict` or of `grounded_captions.json`."""
    groundings = [
        Grounding(
            *(x["word"], (x["span"][0], x["span"][1]), x["category"], _box(x["box"]), None),
            boxes=tuple(map(_box, x.get("boxes", ()))),
            score=x.get("score"),
        )
        for x in record.get("groundings", ())
    ]
    known = {key.name for key in dataclasses.fields(Caption)} - {"groundings", "words"}
    defaults: dict[str, Any] = {"score": 0.0, "head": "", "groundings": groundings}
    values = defaults | {k: x for k, x in record.items() if k in known}
    for key, kind in ("region", _box), ("confidence", float):
        values[key] = None if values.get(key) is None else kind(values[key])
    return Caption(**values)


def _caption_record(caption: Caption) -> dict[str, Any]:
    groundings = [
        {"word": x.word, "span": list(x.span), "category": x.category, "box": _rounded(x.box)}
        | {"boxes": list(map(_rounded, x.boxes)), "score": _share(x.score)}
        for x in caption.groundings
    ]
    record = {"text": caption.text, "score": round(caption.score, 4)}
    record |= {"confidence": _share(caption.confidence), "head": caption.head}
    record |= {"region": _rounded(caption.region)} if caption.region else {}
    record |= {} if caption.supported else {"supported": False}
    if caption.words:
        record["words"] = [
            {"word": x.word, "span": list(x.span), "probability": float(f"{x.probability:.4g}")}
            | {"attention": [{"box": _rounded(b), "weight": round(y, 4)} for b, y in x.attention]}
            for x in caption.words
        ]
    return record | {"groundings": groundings} | ({"unmet": caption.unmet} if caption.unmet else {})


def _share(value: float | None) -> float | None:
    return None if value is None else round(value, 4)


def _rounded(box: Box) -> list[float]:
    return [round(side, 2) for side in box]


def _box(sides: Any) -> Box:
    x0, y0, x1, y1 = map(float, sides)
    return x0, y0, x1, y1
