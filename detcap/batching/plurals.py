"""Grounding a plural word in all the boxes that it covers."""

from dataclasses import replace

from ..structures import Caption, Grounding
from ..text.language import Language
from ..text.lexicon import singular_of
from .scene import Scene

_WORDS = "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"
_NUMBERS = {form: count for count, word in enumerate(_WORDS, 2) for form in (word, str(count))}
_NUMBERS |= {"couple": 2, "pair": 2}
# "two large brown dogs", "a couple of dogs"
_REACH = 3


def with_plural_boxes(caption: Caption, scene: Scene, language: Language) -> Caption:
    """Give each plural word the other regions of its class, surest first.

    A number before the word limits how many, and a region that another word names is left out.
    """
    taken, groundings, done = {word.box for word in caption.groundings}, [], 0
    for word in caption.groundings:
        same = [x.box for x in scene.regions if x and x.category == word.category]
        others = [box for box in same if box not in taken]
        before = language.tokenize(caption.text[done : word.span[0]])[-_REACH:]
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
        return len(words) > 1 and words[-2] in ("couple", "pair", "group", "herd", "flock")
    return bool(words) and words[-1] in (*_WORDS, "several", "many")


def _is_plural(word: Grounding, before: list[str], language: Language) -> bool:
    mention = language.lexicon.lookup(word.word)
    if mention is None:
        text = word.word.lower()
        return text != word.category.lower() and singular_of(text) != text
    name = language.lexicon.names[mention.name]
    if name.singular == name.plural:  # "sheep"
        return not {"a", "an", "one"} & set(before) or "of" in before
    return mention.plural
