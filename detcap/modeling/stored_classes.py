"""Giving stored heads other classes, each of which starts from the nearest that they know."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ..text.language import STATE_KEY, Language
from ..text.lexicon import Lexicon, Name, build_lexicon
from ..text.substitutes import NounEmbeddings, Substitutes
from ..text.vocabulary import Vocabulary
from .stored_language import StoredLanguage

logger = logging.getLogger(__name__)

State = dict[str, Tensor]
_Sources = list[list[int]]  # for each new row, the stored rows whose mean it starts as
# A new word reads as its stand-in does. It starts less likely, or it would take that one's place.
_NEW_WORD_COST = 4.0


def with_classes(
    state: State,
    build: Callable[[Language], State],
    class_names: Sequence[str],
    like: Mapping[str, str | None],
    synonyms: str = "",
) -> State:
    """A state dict for other classes. Those that it has already keep their weights and names.

    Args:
        state: a branch's, or a model's.
        build: gives the state dict of new heads of the same kind in a language.
        class_names: in the detector's order.
        like: for some of them, the stored class to start from, or None for their mean.
        synonyms: a file of names, one class a line.
    """
    if isinstance(class_names, str) or not len(class_names):
        raise ValueError("class_names must be a list of the detector's classes, in its order")
    if strangers := [name for name in like if name not in class_names]:
        raise ValueError(f"{strangers[0]!r} is given a class to start from, but is no class itself")
    old = Language.from_state_dict(state)
    axes = _axes(old, build)
    fresh = build_lexicon(class_names, synonyms, old.lexicon.tokenizer)
    own = {old.lexicon.own_name(c).singular: c for c in range(len(old.class_names))}
    same = [own.get(fresh.own_name(c).singular) for c in range(len(class_names))]
    nearest = _NearestClass(old, state, axes)
    sources = list(same)
    for c, name in enumerate(class_names):
        if name in like:
            sources[c], same[c] = nearest.named(like[name]), None
        elif same[c] is None:
            sources[c] = nearest([fresh.names[i].singular for i in fresh.by_category[c]])
    _report(old, class_names, same, sources)

    every = list(range(len(old.class_names)))
    classes = [every if source is None else [source] for source in sources]
    lexicon = _lexicon(old.lexicon, fresh, same, bool(synonyms))
    language, words, names = _language(old, class_names, lexicon, same, classes)
    state = state | {STATE_KEY: StoredLanguage(language).get_extra_state()}
    for (key, axis), counts in axes.items():
        sizes = len(old.vocabulary), len(old.class_names), len(old.lexicon.names)
        blocks = [kind for kind, count in enumerate(counts) for _ in range(count)]
        rows = state[key].movedim(axis, 0)
        if len(rows) != sum(sizes[kind] for kind in blocks):
            raise ValueError(f"{key} is not made of rows for words, classes and names alone")
        parts = []
        for kind, block in zip(blocks, rows.split([sizes[x] for x in blocks]), strict=True):
            cost = _NEW_WORD_COST * (kind == 0 and key.endswith("bias"))
            parts += [block] if kind == 0 else []
            for group in (words, classes, names)[kind]:
                parts.append((block[group].float().mean(0, keepdim=True) - cost).to(block.dtype))
        state[key] = torch.cat(parts).movedim(0, axis)
    return state


def _axes(
    language: Language, build: Callable[[Language], State]
) -> dict[tuple[str, int], tuple[int, int, int]]:
    """How many blocks of words, classes and names, in this order, lie along each tensor's axes.

    Sizes alone cannot tell, since 80 may be a width too. So heads are built with 100 more words,
    one more class and 10 more names, and each digit of an axis's growth is one count.
    """
    spare, count = [f"<spare{i}>" for i in range(100)], len(language.class_names)
    names = [*language.lexicon.names, *(Name(count, x, x) for x in spare[:10])]
    larger = replace(
        language,
        class_names=[*language.class_names, spare[0]],
        vocabulary=Vocabulary([*language.vocabulary.words, *spare]),
        lexicon=Lexicon(names, language.lexicon.tokenizer),
        supercategories=[],
    )
    before, after = build(language), build(larger)
    return {
        (key, axis): (growth // 100, growth % 10, growth // 10 % 10)
        for key, value in before.items()
        for axis, size in enumerate(value.shape)
        if key != STATE_KEY and (growth := after[key].shape[axis] - size)
    }


class _NearestClass:
    """Finds a stored class by the stand-in of a name, with the heads' own word embeddings."""

    def __init__(self, language: Language, state: State, axes: Mapping) -> None:
        self._language, self._substitutes = language, Substitutes(language)
        keys = (key for (key, axis), counts in axes.items() if counts[0] and "embed" in key)
        self._table = next((state[key].float() for key in keys), None)
        self._nouns: NounEmbeddings | None = None

    def __call__(self, names: Sequence[str]) -> int | None:
        """For the names of one class. None if no word of theirs is known."""
        found = next(filter(None, map(self._substitutes.choose, names)), None)
        known = [x for x in names if x.split()[-1] in self._language.vocabulary]
        if found is None and known and self._table is not None and self._language.trained_names:
            self._nouns = self._nouns or NounEmbeddings(self._language, self._embed)
            found = self._substitutes.choose(known[0].split()[-1], self._nouns, has_box=True)
        return None if found is None else self.named(found.name)

    def named(self, name: str | None) -> int | None:
        """The class that has this name."""
        if name is None:
            return None
        mention = self._language.lexicon.lookup(name)
        where = "the class to start from"
        return mention.category if mention else self._language.class_index(name, where)

    def _embed(self, phrases: Sequence[str]) -> Tensor:
        assert self._table is not None
        ids = (self._language.vocabulary.encode(phrase.split()) for phrase in phrases)
        return F.normalize(torch.stack([self._table[x].mean(0) for x in ids]), dim=1)


def _lexicon(old: Lexicon, fresh: Lexicon, same: list[int | None], is_listed: bool) -> Lexicon:
    """A stored class keeps its names, bar those that another class now has."""
    names = [x for x in fresh.names if is_listed or same[x.category] is None]
    names = [*map(fresh.own_name, range(len(same))), *names]
    for c, source in enumerate(same):
        stored = [] if source is None else old.by_category[source]
        names += [old.names[i]._replace(category=c) for i in stored]
    first = {name.singular: name for name in reversed(names)}
    return Lexicon([x for x in dict.fromkeys(names) if first[x.singular] == x], fresh.tokenizer)


def _language(
    old: Language,
    class_names: Sequence[str],
    lexicon: Lexicon,
    same: list[int | None],
    classes: _Sources,
) -> tuple[Language, _Sources, _Sources]:
    """The new language, and the sources of its added words and of all its names."""
    trained = {x: n for x, n in old.trained_names.items() if lexicon.lookup(x)}
    words: dict[str, list[int]] = {}
    for c in (c for c, source in enumerate(same) if source is None):
        for plural, form in enumerate(lexicon.own_name(c)[1:]):
            trained.setdefault(form, 1)
            # The last word of a name reads as that of its source's.
            theirs = (old.trained_name(source, bool(plural)) for source in classes[c])
            nouns = old.vocabulary.encode(x.split()[-1] for x in theirs if x)
            for word in form.split()[::-1]:
                if word not in old.vocabulary:
                    words.setdefault(word, nouns or list(range(len(old.vocabulary))))
                nouns = []

    rows = {(x.category, x.singular): i for i, x in enumerate(old.lexicon.names)}
    names, vectors = [], {}
    for name in lexicon.names:
        row = rows.get((same[name.category], name.singular))  # type: ignore[arg-type]
        own = [old.lexicon.by_category[source][0] for source in classes[name.category]]
        names.append(own if row is None else [row])
        known = [old.name_vectors.get(old.lexicon.names[i].singular) for i in names[-1]]
        if found := [x for x in known if x is not None]:
            vectors[name.singular] = sum(found[1:], found[0]) / len(found)
    groups = old.supercategories
    language = replace(
        old,
        class_names=list(class_names),
        vocabulary=Vocabulary([*old.vocabulary.words, *words]),
        lexicon=lexicon,
        trained_names=trained,
        supercategories=[groups[x[0]] * (len(x) == 1) for x in classes] if groups else [],
        name_vectors=vectors,
        category_ids=[],
    )
    return language, list(words.values()), names


def _report(
    old: Language, class_names: Sequence[str], same: list[int | None], sources: list[int | None]
) -> None:
    rows = zip(class_names, same, sources, strict=True)
    new = {name: source for name, kept, source in rows if kept is None}
    if pairs := [f"{x} from {old.class_names[c]}" for x, c in new.items() if c is not None]:
        logger.warning("New classes start from the nearest known: %s", ", ".join(pairs))
    if unknown := [name for name, source in new.items() if source is None]:
        logger.warning(
            "These classes start from the mean of all, since none is near: %s. `like`, or "
            "MODEL.CAPTION.SUBSTITUTES for `detcap fit`, names one to start from.",
            ", ".join(unknown),
        )
