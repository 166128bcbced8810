"""The plain objects that users give and get."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]
"""One image of a data set: Detectron2's dict, with "captions"."""
Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Grounding:
    """The link from a word of a caption to a box."""

    word: str
    span: tuple[int, int]
    """The word is `text[start:end]`."""
    category: str
    box: Box
    """(x0, y0, x1, y1) in pixels of the original, upright image."""
    instance: int | None
    """Index into the output's "instances"; None for a guide's box that matches none of them."""
    boxes: tuple[Box, ...] = ()
    """`box`, and for a plural word the other boxes that it covers."""

    def __post_init__(self) -> None:
        if self.box not in self.boxes[:1]:
            object.__setattr__(self, "boxes", (self.box,))


@dataclass(frozen=True)
class Word:
    """What a head makes of one word of a caption."""

    word: str
    span: tuple[int, int]
    probability: float
    """Given the image and the words before it. A slot's name has it all on its first word."""
    attention: tuple[tuple[Box, float], ...] = ()
    """The weight that the decoder gave each region as it chose the word, largest first."""


@dataclass(frozen=True)
class Caption:
    """A sentence about an image, and the boxes that its object words refer to."""

    text: str
    score: float
    """Log-probability under the head that wrote it."""
    head: str
    groundings: list[Grounding] = field(default_factory=list)
    guide: str | None = None
    """The word that CGO grew this caption from."""
    substitutions: dict[str, str] = field(default_factory=dict)
    """Printed word -> the similar word that the decoder read in its place."""
    unmet: list[str] = field(default_factory=list)
    """Requests that this caption does not fulfil."""
    words: list[Word] = field(default_factory=list)
    """Each word's probability and attention, where they were asked for."""
    supported: bool = True
    """False if it names nothing that was detected, and so is a guess."""


@dataclass(frozen=True)
class Guide:
    """Something that a caption must mention: a word, a box, or a word for a box."""

    word: str | None = None
    box: Sequence[float] | None = None
    """(x0, y0, x1, y1) in pixels of the original image."""
    like: str | None = None
    """A word from the training captions for the decoder to read in place of `word`."""
    before: Sequence[str] = ()
    """CGO's sequence S: objects assumed to come later in the sentence, in reading order."""
