"""The plain objects that users give and get."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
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
    score: float | None = None
    """The detector's score of `box`; None where `instance` is."""

    def __post_init__(self) -> None:
        if self.box not in self.boxes[:1]:
            object.__setattr__(self, "boxes", (self.box,))


@dataclass(frozen=True)
class Word:
    """One word of a caption, with its probability and the attention that went into it."""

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
    """False for a guess: its `confidence` is under a half or, without one, it names nothing that
    was detected."""
    confidence: float | None = None
    """From 0 to 1, how well the photo bears the sentence out. None: the model cannot tell."""
    region: Box | None = None
    """The part of the photo that it describes, where one was asked for."""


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


# The smallest and largest value of each option.
_WHOLE = {
    "beam_size": (1, 10_000),
    "max_length": (1, 1000),
    "n_best": (1, 10_000),
    "samples": (0, 1024),
    "seed": (0, 2**63 - 1),
    "each_object": (0, 100),
}
_REAL = {
    "repetition_penalty": (-1000, 1000),
    "length_bonus": (-1000, 1000),
    "temperature": (0.01, 100),
    "top_p": (1e-6, 1),
}


@dataclass(frozen=True)
class SearchOptions:
    """How heads search for captions. It is an argument of a call, and part of a graph's key."""

    beam_size: int = 3
    """1 is greedy search."""
    max_length: int = 20
    """Words in a caption; an NBT slot counts as one."""
    repetition_penalty: float = 0.0
    """Taken from the log-probability of a word that the sentence has already, bar words like
    "a". It changes which caption is found, but not the score that is reported."""
    length_bonus: float = 0.0
    """Added to the log-probability of every word, likewise."""
    n_best: int = 1
    """Return this many of the beam's captions, best first."""
    samples: int = 0
    """Draw this many captions at random, in place of the beam search."""
    temperature: float = 1.0
    """Divides the log-probabilities that samples are drawn from."""
    top_p: float = 1.0
    """Samples are drawn from the likeliest words that together have this probability."""
    seed: int | None = None
    """Makes an image's samples repeatable, whatever its batch. None: PyTorch's generator."""
    each_object: int = 0
    """A guided head writes one caption for each of this many detected classes."""

    def __post_init__(self) -> None:
        for name, (low, high) in (_WHOLE | _REAL).items():
            value, whole = getattr(self, name), name in _WHOLE
            if name == "seed" and value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
                raise ValueError(f"{name} is {value!r}; it must be a {'whole ' * whole}number")
            kind: type = int if whole else float  # not NumPy's, which hash and print otherwise
            object.__setattr__(self, name, value := kind(value))
            if not low <= value <= high:
                raise ValueError(f"{name} is {value}; it must be from {low} to {high}")
        if self.n_best > 1 and self.samples:
            raise ValueError("n_best is for the beam search and samples replaces it; give one")
        if self.n_best > self.beam_size:
            raise ValueError(f"n_best is {self.n_best}; beam_size must be at least that")

    @property
    def count(self) -> int:
        """The number of captions that one search returns."""
        return self.samples or self.n_best
