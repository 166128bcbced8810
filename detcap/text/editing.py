"""Changing the words of a finished caption while its groundings stay on them."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from ..structures import Caption
from .spelling import Spelling
from .tokenizer import CLOSING, UNSPACED, article

Edit = tuple[int, int, str]
DECODED_TOKEN = re.compile(r"\S+?(?='s(?!\S))|\S+")
"""A token of a head's text, in which only "'s" has no space before it."""

# Both lists are model-labelled.
_PEOPLE = (
    "man/men woman/women boy/boys girl/girls child/children kid/kids guy/guys lady/ladies "
    "gentleman/gentlemen baby/babies toddler/toddlers infant/infants teenager/teenagers "
    "teen/teens youth/youths youngster/youngsters adult/adults male/males female/females "
    "dude/dudes gal/gals fellow/fellows lad/lads mother/mothers father/fathers mom/moms dad/dads "
    "parent/parents son/sons daughter/daughters brother/brothers sister/sisters wife/wives "
    "husband/husbands girlfriend/girlfriends boyfriend/boyfriends bride/brides groom/grooms "
    "grandmother/grandmothers grandfather/grandfathers grandma/grandmas grandpa/grandpas "
    "businessman/businessmen businesswoman/businesswomen cowboy/cowboys cowgirl/cowgirls "
    "policeman/policemen policewoman/policewomen fireman/firemen fisherman/fishermen "
    "waiter/waiters waitress/waitresses schoolboy/schoolboys schoolgirl/schoolgirls"
)
_TRAITS = "young younger old older elderly aged middle-aged little small teenage teenaged pretty"
_NEUTRAL = {
    form: neutral
    for pair in _PEOPLE.split()
    for form, neutral in zip(pair.split("/"), ("person", "people"), strict=True)
} | {"mans": "person's", "womans": "person's", "childs": "person's", "mens": "people's"}
_PRONOUNS = {"he": "the person", "she": "the person", "him": "them", "his": "their"}
_PRONOUNS |= {"hers": "theirs", "himself": "themself", "herself": "themself"}
# Before an animal, these are not people.
_ALSO_OF_ANIMALS = {"baby", "adult", "male", "female", "mother", "father", "infant", "parent"}
_ANIMALS = (
    "animal bear bird bull calf cat cow cub dog duck elephant giraffe goat horse kitten lamb "
    "lion sheep zebra"
)
_OTHER_NOUNS = "carrot doll toy"
_AFTER_OBJECT = "and as at by down for from in of off on out over to up while with"


def respell(caption: Caption, spelling: Spelling) -> Caption:
    """Write a head's text, which is tokens with spaces between them, as captions are written."""
    found = list(DECODED_TOKEN.finditer(caption.text))
    while found and found[-1][0] in CLOSING:  # where the length limit cut a sentence
        found.pop()
    spaces, forms, closing = spelling.write([match[0] for match in found])
    text, starts, ends = "", {}, {}
    for match, space, form in zip(found, spaces, forms, strict=True):
        starts[match.start()] = len(text + space)
        text += space + form
        ends[match.end()] = len(text)

    def moved(start: int, end: int) -> tuple[int, int]:
        if not ends or start >= max(ends):
            return 0, 0
        first = max((new for old, new in starts.items() if old <= start), default=0)
        return first, min((new for old, new in ends.items() if old >= end), default=len(text))

    return _with_text(caption, text + closing, [moved(*x.span) for x in caption.groundings])


def close_up(caption: Caption) -> Caption:
    """Take out the spaces that a tokenizer put into a script that has none."""
    gaps = re.finditer(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])", caption.text)
    return _apply(caption, [(gap.start(), gap.end(), "") for gap in gaps])


def neutralise(caption: Caption, roles: Collection[str], keep: Collection[str] = ()) -> Caption:
    """Say "person" in place of words for a gender or an age.

    Args:
        caption: its groundings move with their words.
        roles: other words for people, such as "skier", which lose words like "young" too.
        keep: words that the user asked for.
    """
    kept = {word.lower() for word in keep}
    caption = _apply(caption, list(_neutral_edits(caption.text, set(roles), kept)))
    second = re.finditer(r"(?<=person and )a(?= (person)\b)", caption.text, re.IGNORECASE)
    return _apply(caption, [(*x.span(), _cased("another", x[1])) for x in second])


def neutral_keywords(keywords: Iterable[str]) -> list[str]:
    """With "person" for "girl", and without words like "her" and "young"."""

    def neutral(text: str) -> str:
        return neutralise(Caption(text, 0, ""), {"person"}).text.lower()

    words = (neutral(x) if neutral(x) in ("person", "people") else x for x in keywords)
    return list(dict.fromkeys(x for x in words if neutral(f"{x} person") == f"{x} person".lower()))


def _cased(word: str, like: str) -> str:
    if like.isupper() and len(like) > 1:
        return word.upper()
    return word[:1].upper() + word[1:] if like[0].isupper() else word


def _neutral_edits(text: str, roles: set[str], keep: Collection[str]) -> Iterator[Edit]:
    found = list(re.finditer(r"[\w-]+", text))
    # A capital within a sentence marks a name, as in "Iron Man", unless all words have one.
    starts = {match.end() for match in re.finditer(r"(?:^|[.!?:|])\W*", text)}
    is_plain = not any(match[0].islower() for match in found)
    words = [x[0].lower() if is_plain or x.start() in starts else x[0] for x in found]
    things = {noun + s for noun in f"{_ANIMALS} {_OTHER_NOUNS}".split() for s in ("", "s")}
    new = list(words)
    describes_person = False  # whether the words to the right name a person
    for i in reversed(range(len(words))):
        word, following = words[i], words[i + 1 : i + 3]
        adjacent = bool(following) and text[found[i].end() : found[i + 1].start()] == " "
        if word.lower() in keep:
            describes_person = True
        elif word in _ALSO_OF_ANIMALS and adjacent and following[0] in things:
            describes_person = False
        elif describes_person and adjacent and word in {*_TRAITS.split(), *_ALSO_OF_ANIMALS}:
            new[i] = ""
        elif word in _NEUTRAL:
            new[i], describes_person = _NEUTRAL[word], True
        elif word == "her":
            is_object = not adjacent or following[0] in (*_AFTER_OBJECT.split(), "a", "the")
            new[i], describes_person = "them" if is_object else "their", False
        else:
            new[i] = _PRONOUNS.get(word, word)
            # One word may stand between, as in "young blond woman".
            between = describes_person and word not in _AFTER_OBJECT.split() and new[i + 1 : i + 2]
            describes_person = word in roles or bool(between and word not in ("a", "an", "the"))
            describes_person = describes_person and word not in things
    dropped = ""  # a word that went, which hands its capital on
    for i, match in enumerate(found):
        rest = next(filter(None, new[i + 1 :]), "")
        if words[i] in ("a", "an") and rest and new[i + 1] != words[i + 1]:
            new[i] = article(rest)
        like = dropped or match[0]
        if new[i] != words[i] or dropped:
            form = new[i].upper() if text.isupper() else _cased(new[i], like)
            yield match.start(), match.end() + (not new[i]), form
        dropped = "" if new[i] else like


def _apply(caption: Caption, edits: Sequence[Edit]) -> Caption:
    """`edits` are in order, and do not overlap."""
    text = caption.text
    for start, end, new in reversed(edits):
        text = text[:start] + new + text[end:]

    def moved(position: int) -> int:
        shift = sum(len(new) - (end - start) for start, end, new in edits if end <= position)
        inside = next((position - start for start, end, _ in edits if start < position < end), 0)
        return position + shift - inside

    spans = [(moved(g.span[0]), moved(g.span[1])) for g in caption.groundings]
    return _with_text(caption, text, spans)


def _with_text(caption: Caption, text: str, spans: Sequence[tuple[int, int]]) -> Caption:
    groundings = [
        dataclasses.replace(grounding, word=text[start:end], span=(start, end))
        for grounding, (start, end) in zip(caption.groundings, spans, strict=True)
        if start < end
    ]
    return dataclasses.replace(caption, text=text, groundings=groundings)
