"""A reward that charges for what a caption claims and its references do not.

CIDEr pays for "in a" and "a white" whether they are true or not, and a word tagger cannot tell
"in a tree" from "by a tree". The word lists are model-labelled, and suit COCO's captions.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from detcap.modeling.self_critical import Sample, truthful_cider
from detcap.text.lexicon import build_lexicon
from detcap.text.tokenizer import article

# On CIDEr's scale of 0 to 10.
COSTS = {
    "place": 0.6,
    "on top": 0.08,
    "colour": 0.35,
    "true colour": -0.15,
    "posture": 0.3,
    "count": 0.7,
    "repeat": 0.6,
    "article": 1.0,
    "odd": 0.5,
}
_SELDOM = 0.1

_CLASSES = [x["name"] for x in COCO_CATEGORIES if x["isthing"]]
_LEXICON = build_lexicon(_CLASSES)
_LIVING = {"person", *_CLASSES[_CLASSES.index("bird") : _CLASSES.index("giraffe") + 1]}
_NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5}
_COLOURS = {"red", "yellow", "green", "blue", "purple", "pink", "brown", "black", "white", "gray"}
_POSTURES = (
    {"sitting", "sits", "sit", "seated", "perched"},
    {"standing", "stands", "walking", "walks", "walk", "running", "runs", "grazing"},
    {"lying", "laying", "lays", "lies", "lay", "sleeping", "sleeps", "asleep"},
)
_WITHIN = {"in", "on", "inside", "into", "onto", "atop", "down", "across", "through", "along"}
_BESIDE = {"with", "and", "near", "to", "by", "beside", "behind", "under", "over", "from"}
_BREAKS = {*_WITHIN, *_BESIDE, "at", "is", "are", "that", "while", "next"}
_NO_VERBS = {"building", "living", "cutting", "parking", "dining", "ceiling", "wedding"}
_SKIPPED = {"a", "an", "the", "of", "top", "side", "middle"}  # "on the side of a road"
# A search writes one gender at most, so "a man and a woman" would be printed with one word twice.
_ALIKE = {"man": "person", "woman": "person", "lady": "person", "boy": "child", "girl": "child"}


class Sentence(NamedTuple):
    """A caption or a reference."""

    words: list[str]  # each object's name is its class's
    phrases: list[tuple[bool, list[str]]]  # after each preposition: is it a place, and its words
    names: list[str]  # of single objects, as they were written


@functools.lru_cache(4096)
def parse(text: str) -> Sentence:
    """Find a text's objects and prepositional phrases."""
    words, names = _LEXICON.words(text.replace("in front of", "by")), []
    for mention in reversed(_LEXICON.mentions(words)):
        words[mention.start : mention.end] = [_CLASSES[mention.category]]
        names += [] if mention.plural else [_LEXICON.names[mention.name].singular]
    phrases = [
        (word in _WITHIN, [x.removesuffix("s") for x in _noun_phrase(words[i + 1 :])])
        for i, word in enumerate(words)
        if word in _WITHIN | _BESIDE
    ]
    return Sentence(words, [x for x in phrases if x[1]], names)


def faults(
    text: str, references: Sequence[str], true: Counter[str], found: Counter[str]
) -> Counter[str]:
    """How often a caption has each entry of `COSTS`.

    Args:
        text, references: the caption, and people's.
        true, found: how many boxes of each class there are, and how many the head saw.
    """
    own, theirs = parse(text), list(map(parse, references))
    said, counted = {word for x in theirs for word in x.words}, Counter[str]()

    def together(*words: str) -> bool:
        return any(set(words) <= set(x.words) for x in theirs)

    # "In a tree" where people have it "by a tree"; and the reverse, as in "with a street".
    for is_place, (*_, noun) in own.phrases:
        uses = [kind for x in theirs for kind, phrase in x.phrases if noun in phrase]
        if uses and is_place not in uses and (is_place or noun not in _CLASSES):
            counted["place"] += 1
    counted["on top"] += "top" in own.words and said.isdisjoint({"top", "atop"})

    for i, word in enumerate(own.words):
        if word in _COLOURS or word in _NUMBERS:
            noun = (_noun_phrase(own.words[i + 1 :]) or [word])[-1]
            if word in _COLOURS:
                counted["true colour" if together(word, noun) else "colour"] += 1
            elif noun in _CLASSES:
                is_right = true[noun] == _NUMBERS[word] or together(word, noun)
                counted["count"] += found[noun] < _NUMBERS[word] or not is_right
    for mention in _LEXICON.find(text):  # or a head would learn to write "a couple of"
        name = _CLASSES[mention.category]
        counted["count"] += mention.plural and name in _LIVING and true[name] == 1

    ours, others = ([x for x in _POSTURES if not x.isdisjoint(y)] for y in (own.words, said))
    if others and not _LIVING.isdisjoint(own.words):
        counted["posture"] += any(x not in others for x in ours)
    names = [_ALIKE.get(x, x) for x in own.names]
    counted["repeat"] += len(names) - len(set(names))
    written = _LEXICON.words(text)
    triples = zip(written, written[1:], written[2:], strict=False)
    counted["repeat"] += sum(x == z and y == "and" for x, y, z in triples)
    # CIDEr prefers the commoner "a" before any word.
    pairs = itertools.pairwise(written)
    counted["article"] += sum(x in ("a", "an") and x != article(y) for x, y in pairs)
    return +counted


class CarefulCider:
    """The default reward, less the `COSTS` of a caption's `faults` and odd words.

    Args:
        references: each training image's captions, which say what is odd.
        class_names: the model's.
    """

    def __init__(self, references: Iterable[Sequence[str]], class_names: Sequence[str]) -> None:
        self._class_names, self._counts = class_names, Counter[tuple[str, ...]]()
        for text in itertools.chain.from_iterable(references):
            words = _padded(text)
            for n in 1, 2, 3:
                self._counts.update(words[i : i + n] for i in range(len(words) - n + 1))
        self._total = sum(count for gram, count in self._counts.items() if len(gram) == 1)

    def __call__(self, sample: Sample) -> float:
        item, found, text = sample.item, sample.item["precomputed"].instances, sample.caption.text
        true, seen = (
            Counter(self._class_names[x] for x in labels.tolist())
            for labels in (item["instances"].gt_classes, found.pred_classes[found.scores >= 0.5])
        )
        counted = faults(text, [*item["captions"], *item.get("source_captions", [])], true, seen)
        counted.update(odd=self.odd_words(text), article=self.false_plurals(text))
        reward = truthful_cider(sample, absent=0.35, ungrounded=0.25, doubt=0.1)
        return reward - sum(COSTS[kind] * count for kind, count in counted.items())

    def odd_words(self, text: str) -> int:
        """How many words, as in "a balloons", people write there far more seldom than by chance."""
        words, counts = _padded(text), self._counts

        def is_odd(gram: tuple[str, ...]) -> bool:
            return (
                counts[gram] + 0.5 < _SELDOM * counts[gram[:-1]] * counts[gram[-1:]] / self._total
            )

        ends = range(2, len(words) + 1)
        return sum(is_odd(words[i - 2 : i]) or is_odd(words[max(0, i - 3) : i]) for i in ends)

    def false_plurals(self, text: str) -> int:
        """How many phrases are like "a street signs", which is too common a slip to be odd."""
        words, counts = _padded(text), self._counts

        def is_plural(word: str) -> bool:
            return word.endswith("s") and min(counts["two", word], counts["a", word[:-1]]) >= 3

        return sum(
            a in ("a", "an") and x not in _BREAKS and is_plural(noun) and y in {*_BREAKS, "<end>"}
            for a, x, noun, y in zip(words, words[1:], words[2:], words[3:], strict=False)
        )


def _padded(text: str) -> tuple[str, ...]:
    return "<start>", *_LEXICON.words(text), "<end>"


def _noun_phrase(words: Sequence[str]) -> list[str]:
    """The adjectives and nouns that some words begin with."""

    def goes_on(word: str) -> bool:
        return word not in _BREAKS and (word in _NO_VERBS or not word.endswith("ing"))

    return [x for x in itertools.takewhile(goes_on, words) if x not in _SKIPPED]
