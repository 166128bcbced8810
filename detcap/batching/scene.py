"""From one image's ids to its captions' text and boxes, on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Instances
from torch import Tensor

from ..structures import Box, Caption, Grounding
from ..text.editing import DECODED_TOKEN
from ..text.inflection import is_plural, plural_of
from ..text.language import Language
from ..text.lexicon import singular_of
from ..text.tokenizer import article, detokenize
from .requests import Request

QUANTITIES = "couple", "few", "dozen", "hundred"


class Located(NamedTuple):
    """An object in the original image."""

    label: int
    category: str
    box: Box
    instance: int | None


@dataclass
class Scene:
    """What a head needs to decode one image's ids: its request and its detections."""

    request: Request
    instances: Instances
    """Detections in the original image: the output's "instances"."""
    regions: Sequence[Located | None]
    picked: Sequence[Located | None]
    """The detection under each guide's box."""

    @classmethod
    def build(cls, request: Request, found: Instances, regions: Tensor, picked: Tensor) -> "Scene":
        """Rescale an image's detections to its original size, and locate its regions among them.

        Args:
            request: the image's.
            found: its detections, which are changed in place.
            regions: (R,) each region's index in `found`, or -1.
            picked: (G,) likewise for the guides' boxes.
        """
        # Rescaling drops empty boxes, which would shift the indices.
        found.detcap_index = torch.arange(len(found), device=found.scores.device)
        instances = detector_postprocess(found, *request.size)
        fields = instances.detcap_index, instances.pred_classes, instances.pred_boxes.tensor
        instances.remove("detcap_index")
        rows = zip(*(x.tolist() for x in fields), strict=True)
        located = {
            index: Located(label, request.label_names[label], tuple(box), position)
            for position, (index, label, box) in enumerate(rows)
        }
        of_regions, of_guides = ([located.get(i) for i in x.tolist()] for x in (regions, picked))
        return cls(request, instances, of_regions, of_guides)

    def finish(self, caption: Caption, language: Language) -> Caption:
        """A head's caption as users get it."""
        return language.spell(self.complete(caption, language))

    def complete(self, caption: Caption, language: Language) -> Caption:
        """Add the boxes of plural words, the boxes' scores, and whether it is `supported`."""
        caption, scores = with_plural_boxes(caption, self, language), self.instances.scores.tolist()
        groundings = [
            x if x.instance is None else replace(x, score=scores[x.instance])
            for x in caption.groundings
        ]
        return replace(caption, groundings=groundings, supported=self.supports(caption, language))

    def supports(self, caption: Caption, language: Language) -> bool:
        """Whether a caption has a grounded word, or names the class of some region."""
        labels = {region.label for region in self.regions if region}
        named = {mention.category for mention in language.lexicon.find(caption.text)}
        return bool(caption.groundings or labels & named)


def compose(
    words: Sequence[str], inserted: dict[int, Located | None]
) -> tuple[str, list[Grounding]]:
    """Join words into a text, with the right articles, and say where the grounded ones lie.

    Args:
        words: a word or a whole name each.
        inserted: by position, the words that were put in and not written by the decoder, each with
            its object if it has one.
    """
    words = list(words)
    for position in inserted:
        if follows_article(words, position):
            words[position - 1] = article(words[position])
    dropped = {_wrong_article(words, position) for position in inserted} - set(inserted)
    kept = [position for position in range(len(words)) if position not in dropped]
    text, found = detokenize([words[position] for position in kept])
    spans = dict(zip(kept, found, strict=True))
    return text, [
        Grounding(words[position], spans[position], thing.category, thing.box, thing.instance)
        for position, thing in sorted(inserted.items())
        if thing is not None
    ]


def renamed(
    caption: Caption, forms: Sequence[str | None], name: str, thing: Located | None
) -> Caption:
    """Put a name in place of a word that has no box.

    Args:
        caption: as a head decodes it.
        forms: that word's singular, and its plural if it has one.
        name: in the singular.
        thing: the object that it refers to, if that has a box.
    """
    grounded, done = {word.span[0]: word for word in caption.groundings}, 0
    guide = caption.guide
    words: list[str] = []
    inserted: dict[int, Located | None] = {}
    read = dict(caption.substitutions)
    for match in DECODED_TOKEN.finditer(caption.text):
        if match.start() < done:
            continue
        word = match[0]
        if own := grounded.get(match.start()):
            word, done = own.word, own.span[1]
            inserted[len(words)] = Located(-1, own.category, own.box, own.instance)
        elif word in forms:
            # Captions have "three zebra" and "a herd of sheep".
            new = plural_of(name) if word == forms[1] or follows_count(words) else name
            read |= {} if new == word else {new: word}
            guide = new if guide == word else guide
            word, inserted[len(words)] = new, thing
        words.append(word)
    text, groundings = compose(words, inserted)
    return replace(caption, text=text, groundings=groundings, guide=guide, substitutions=read)


def _wrong_article(words: Sequence[str], position: int) -> int | None:
    """The position of the "a" in "a binoculars" and "a black binoculars"."""
    for start in position, position - 1:
        if follows_article(words, start):
            counts = start < position and words[start] in QUANTITIES
            return start - 1 if not counts and is_plural(words[position]) else None
    return None


def follows_article(words: Sequence[str], position: int) -> bool:
    """Whether the word before is "a" or "an"."""
    return position > 0 and words[position - 1] in ("a", "an")


_WORDS = "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"
_NUMBERS = {form: count for count, word in enumerate(_WORDS, 2) for form in (word, str(count))}
_NUMBERS |= {"couple": 2, "pair": 2}
COUNTS, GROUPS = (*_WORDS, "several", "many"), ("couple", "pair", "group", "herd", "flock")
# How many words before a noun its number may stand, as in "two large brown dogs".
_REACH = 3


def with_plural_boxes(caption: Caption, scene: Scene, language: Language) -> Caption:
    """Give each plural word the other regions of its class, surest first.

    A number before the word limits how many, and a region that another word names is left out.
    """
    taken, groundings, done = {word.box for word in caption.groundings}, [], 0
    for word in caption.groundings:
        same = [x.box for x in scene.regions if x and x.category == word.category]
        others = [box for box in same if box not in taken]
        before = language.words(caption.text[done : word.span[0]])[-_REACH:]
        if others and _is_plural(word, before, language):
            numbers = [_NUMBERS[x] for x in before if x in _NUMBERS]
            others = others[: numbers[-1] - 1] if numbers else others
            taken.update(others)
            word = replace(word, boxes=(word.box, *others))
        groundings.append(word)
        done = word.span[1]
    return replace(caption, groundings=groundings)


def follows_count(words: list[str]) -> bool:
    """Whether the next word must be a plural, as after "two" or "a herd of"."""
    if words[-1:] == ["of"]:
        return len(words) > 1 and words[-2] in GROUPS
    return bool(words) and words[-1] in COUNTS


def _is_plural(word: Grounding, before: list[str], language: Language) -> bool:
    mention = language.lexicon.lookup(word.word)
    if mention is None:
        text = word.word.lower()
        return text != word.category.lower() and singular_of(text) != text
    name = language.lexicon.names[mention.name]
    if name.singular == name.plural:  # "sheep"
        return not {"a", "an", "one"} & set(before) or "of" in before
    return mention.plural
