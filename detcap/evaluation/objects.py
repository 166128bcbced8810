"""Which objects captions name: hallucination and coverage."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from ..data.splits import boxed
from ..structures import Caption, Record
from ..text.lexicon import Lexicon

_ANIMALS = {"bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"}
# CHAIR's rules: before these, the word names nothing.
_MODIFIES = {
    "baby": _ANIMALS | {"animal", "cub"},
    "adult": _ANIMALS | {"animal", "cub"},
    "passenger": {"jet", "train"},
}


class Captioned(NamedTuple):
    """An image's annotations, and what one system wrote for it, best first."""

    truth: Record
    captions: Sequence[Caption]


@functools.lru_cache(maxsize=2**17)  # several metrics, for several heads, read each reference
def named(text: str, lexicon: Lexicon) -> tuple[int, ...]:
    """The class of each mention, repeats included."""
    words = lexicon.tokenize(text)
    classes = []
    for mention in lexicon.mentions(words):
        name = " ".join(words[mention.start : mention.end])
        before, after = words[: mention.start][-1:], "".join(words[mention.end :][:1])
        if not (
            after.removesuffix("s") in _MODIFIES.get(name, ())
            or (name == "plate" and before == ["home"])
            or (name in ("seat", "seats") and "toilet" in words)
        ):
            classes.append(mention.category)
    return tuple(classes)


def named_by_any(texts: Iterable[str], lexicon: Lexicon) -> set[int]:
    """The classes that any of the captions names."""
    return {category for text in texts for category in named(text, lexicon)}


def chair(images: Sequence[Captioned], lexicon: Lexicon) -> dict[str, float]:
    """The shares of first captions, and of their mentions, that name an absent object."""
    false = []
    for truth, captions in images:
        present = boxed(truth) | named_by_any(truth["captions"], lexicon)
        false.append([category not in present for category in named(captions[0].text, lexicon)])
    return {
        "CHAIRs": 100 * fmean(map(any, false)),
        "CHAIRi": 100 * sum(map(sum, false)) / max(sum(map(len, false)), 1),
    }


def coverage(
    images: Sequence[tuple[Record, Sequence[str]]], lexicon: Lexicon
) -> tuple[dict[str, float], dict[int, float]]:
    """Avg.Num and Avg.R of each image's set of captions, and the recall of each class."""
    present = Counter(category for truth, _ in images for category in boxed(truth))
    found = Counter(
        c for truth, texts in images for c in boxed(truth) & named_by_any(texts, lexicon)
    )
    recalls = {category: found[category] / count for category, count in sorted(present.items())}
    averages = {
        "Avg.Num": found.total() / len(images),
        "Avg.R": fmean(recalls.values()) if recalls else 0.0,
    }
    return averages, recalls


def uniqueness(images: Sequence[Captioned]) -> dict[str, float]:
    """Distinct captions per guide, over the guides that have the full number of variants."""
    groups = [
        [caption.text for caption in captions if caption.guide == guide]
        for _, captions in images
        for guide in {caption.guide for caption in captions} - {None}
    ]
    most = max(map(len, groups), default=0)
    return {"Uniq": fmean(len(set(x)) for x in groups if len(x) == most)} if most > 1 else {}
