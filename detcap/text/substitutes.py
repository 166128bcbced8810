"""Choosing a stand-in: the known word that a decoder reads for one that it never learned."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .language import Language
from .names import read_names
from .vectors import read_phrase_vectors

# Below this cosine, GloVe neighbours have nothing to do with each other.
MIN_VECTOR_COSINE = 0.25
# Below this one, the nearest noun by text embeddings is seldom the same kind of thing.
MIN_NOUN_COSINE = 0.45
# Heads learned boxes by their classes, so from this cosine a class serves a box better than a noun.
NEAR_CLASS_COSINE = 1 / 3
MAX_NOUNS = 2000


class StandIn(NamedTuple):
    """What a decoder reads for a name that is none of its classes."""

    name: str
    """The nearest name of a class. It decides the class of the thing's region."""
    noun: str | None = None
    """A word of the vocabulary, where one is nearer still."""


class Substitutes:
    """Chooses, for a word or class that a model never learned, one that it did.

    Args:
        language: the model's.
        pairs: (class, similar class) choices that override the automatic ones.
        vectors_path: word vectors, read only when a word outside the lexicon comes up.
    """

    def __init__(
        self, language: Language, pairs: Iterable[Sequence[str]] = (), vectors_path: str = ""
    ) -> None:
        self.language = language
        self._vectors_path = vectors_path
        self._by_vectors: dict[str, int | None] = {}
        classes = range(len(language.class_names))
        self._trained = [c for c in classes if not language.is_novel(c)]
        # Each class stands for itself if it was trained, or if nothing is similar.
        self.read_as = [c if c in self._trained else self._similar_class(c) for c in classes]
        key = "MODEL.CAPTION.SUBSTITUTES"
        for pair in pairs:
            if isinstance(pair, str) or len(pair) != 2:
                raise ValueError(f"{key}: {pair!r} is not a [class, similar class] pair")
            real, like = (language.class_index(name, key) for name in pair)
            if like not in self._trained:
                raise ValueError(f"{key}: training captions never named {pair[1]!r} either")
            self.read_as[real] = like

    def choose(
        self, phrase: str, nouns: "NounEmbeddings | None" = None, has_box: bool = False
    ) -> StandIn | None:
        """The name that a phrase ends in ("racing bike"), or else the most similar learned one.

        Args:
            phrase: a label or a guide.
            nouns: text embeddings to measure similarity by. Default: the word vectors.
            has_box: whether the phrase labels a box.

        Returns:
            None if nothing is similar, which with `nouns` never happens.
        """
        words = self.language.words(phrase)
        mentions = self.language.lexicon.mentions(words)
        last = mentions[-1] if mentions and mentions[-1].end == len(words) else None
        if last and self.read_as[last.category] in self._trained:
            return StandIn(" ".join(words[last.start :]))
        if nouns is not None:
            return nouns.nearest(phrase, has_box)
        category = self._class_by_vectors(" ".join(words))
        return None if category is None else StandIn(self._name(category))

    def class_for(self, phrase: str) -> int:
        """The trained class that the decoder reads for any label."""
        stand_in = self.choose(phrase)
        if stand_in is None or (mention := self.language.lexicon.lookup(stand_in.name)) is None:
            example = next(iter(self.language.trained_names), "dog")
            raise ValueError(
                f"the model knows nothing similar to {phrase!r}{self.close_words(phrase)}; name a "
                f"known object with `like`, such as {example!r}, list it in `objects`, or set "
                "MODEL.CAPTION.WORD_VECTORS"
            )
        return self.read_as[mention.category]

    def words_for(self, phrase: str, like: str | None = None) -> str:
        """What the decoder reads for a phrase: `like`, the phrase itself, or its stand-in."""
        if like is not None:
            if not self._in_vocabulary(like):
                raise ValueError(
                    f"{like!r} is not in the model's vocabulary{self.close_words(like)}; choose "
                    "another `like`"
                )
            return " ".join(self.language.tokenize(like))
        if self.knows(phrase):
            return " ".join(self.language.tokenize(phrase))
        mention = self.language.lexicon.lookup(phrase)
        name = self.language.trained_name(self.class_for(phrase), bool(mention and mention.plural))
        assert name is not None
        return name

    def knows(self, phrase: str) -> bool:
        """Whether the decoder reads a phrase as it is."""
        mention = self.language.lexicon.lookup(phrase)
        replaced = mention is not None and self.read_as[mention.category] != mention.category
        return self._in_vocabulary(phrase) and not replaced

    def close_words(self, phrase: str) -> str:
        """For a message: the known words that are spelled like a phrase's unknown ones, or ""."""
        vocabulary = self.language.vocabulary
        unknown = [word for word in self.language.tokenize(phrase) if word not in vocabulary]
        close = [
            x for word in unknown[:4] for x in difflib.get_close_matches(word, vocabulary.words[2:])
        ]
        return f" (close words: {', '.join(dict.fromkeys(close))})" if close else ""

    def _in_vocabulary(self, phrase: str) -> bool:
        words = self.language.tokenize(phrase)
        return bool(words) and all(word in self.language.vocabulary for word in words)

    def _similar_class(self, category: int) -> int:
        """The nearest of its super-category, or else the one of those that is named most."""
        groups = self.language.supercategories
        siblings = [c for c in self._trained if groups and groups[c] == groups[category] != ""]
        vector = self.language.name_vectors.get(self._name(category))
        if (nearest := self._nearest_class(vector, siblings or self._trained)) is not None:
            return nearest
        counts = self.language.trained_names
        return max(
            siblings, key=lambda c: counts[self.language.trained_name(c) or ""], default=category
        )

    def _class_by_vectors(self, phrase: str) -> int | None:
        stored = self.language.name_vectors
        if self._vectors_path and stored and phrase not in self._by_vectors:
            dim = len(next(iter(stored.values())))
            vector = read_phrase_vectors(self._vectors_path, [phrase], dim).get(phrase)
            self._by_vectors[phrase] = self._nearest_class(vector, self._trained)
        return self._by_vectors.get(phrase)

    def _nearest_class(self, vector: np.ndarray | None, classes: Sequence[int]) -> int | None:
        if vector is None:
            return None
        cosines = {
            c: float(vector @ other / (np.linalg.norm(vector) * np.linalg.norm(other) + 1e-12))
            for c in classes
            if (other := self.language.name_vectors.get(self._name(c))) is not None
        }
        close = [c for c, cosine in cosines.items() if cosine >= MIN_VECTOR_COSINE]
        return max(close, key=cosines.__getitem__, default=None)

    def _name(self, category: int) -> str:
        return self.language.lexicon.own_name(category).singular


class NounEmbeddings:
    """Text embeddings of the nouns that a model has learned, for `Substitutes.choose`.

    Args:
        language: the model's.
        embed: from names to their (names, D) unit vectors.
    """

    def __init__(self, language: Language, embed: Callable[[Sequence[str]], Tensor]) -> None:
        self._language, self._embed = language, embed
        self._embedded: dict[str, Tensor] = {}
        self._names = learned_names(language)
        if not self._names:
            raise ValueError("the model's captions named none of its classes, so it can name none")
        self._nouns = [*self._names, *learned_nouns(language)]
        vectors = embed(self._nouns)
        # All prompts share much. Without that, a vague word is no longer near to every name.
        self._centre = vectors.mean(0)
        self._vectors = F.normalize(vectors - self._centre, dim=1)
        # A name counts together with its class's other names: a daisy is near "bride", but not
        # near people.
        categories = {name.singular: name.category for name in language.lexicon.names}
        classes = torch.tensor([categories[name] for name in self._names])
        own = self._vectors[: len(classes)]
        same = (classes[:, None] == classes).to(own)
        self._with_class = (own + F.normalize(same @ own, dim=1)) / 2
        self._penalties = own.new_tensor([_comes_in_pairs(language, c) for c in classes.tolist()])

    def preload(self, vectors: Mapping[str, Tensor]) -> None:
        """Take these names' embeddings, in place of those that were kept so far."""
        self._embedded = dict(vectors)

    def nearest(self, name: str, has_box: bool) -> StandIn:
        """The nearest name of a class, and the nearest other noun if that serves better."""
        if name not in self._embedded:
            self._embedded[name] = self._embed([name])[0]
        vector, count = F.normalize(self._embedded[name] - self._centre, dim=0), len(self._names)
        of_class = self._names[int((self._with_class @ vector - self._penalties).argmax())]
        cosines = self._vectors @ vector
        if has_box and cosines[:count].max() >= NEAR_CLASS_COSINE:
            return StandIn(of_class)
        words = self._language.words(name)
        if len(words) == 1 and words[0] in self._language.vocabulary:
            return StandIn(of_class, words[0])
        best = int(cosines.argmax())
        is_near = best >= count and cosines[best] >= MIN_NOUN_COSINE
        return StandIn(of_class, self._nouns[best] if is_near else None)


def learned_names(language: Language) -> list[str]:
    """The singular of each name of a class that the model learned, most used first."""
    counts = {
        name.singular: sum(language.trained_names.get(form, 0) for form in set(name[1:]))
        for name in language.lexicon.names
    }
    return sorted((name for name in counts if counts[name]), key=lambda name: -counts[name])


def learned_nouns(language: Language) -> list[str]:
    """The vocabulary's other words for things, most used first.

    There is no tagger, so a noun is a word that LVIS lists, or one that is also used with "s" at
    its end and not with "ing".
    """
    vocabulary, things = language.vocabulary, {x for names in read_names("lvis") for x in names}

    def is_noun(word: str) -> bool:
        is_verb = any(f"{stem}ing" in vocabulary for stem in (word, word[:-1], word + word[-1]))
        has_plural = len(word) > 2 and (f"{word}s" in vocabulary or f"{word}es" in vocabulary)
        return word in things or (has_plural and not is_verb)

    nouns = (x for x in vocabulary.words if is_noun(x) and language.lexicon.lookup(x) is None)
    return list(nouns)[:MAX_NOUNS]


def _comes_in_pairs(language: Language, category: int) -> bool:
    """Whether the decoder would write "a pair of" before the class, as it does for scissors."""
    mention = language.lexicon.lookup(language.trained_name(category) or "")
    if mention is None or mention.plural:
        return True
    _, singular, plural = language.lexicon.names[mention.name]
    return singular == plural and plural.endswith("s")
