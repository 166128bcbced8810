"""Choosing a known word for the decoder to read in place of one that it never learned."""

import difflib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .language import Language
from .vectors import read_phrase_vectors

# Below this cosine, GloVe neighbours have nothing to do with each other.
MIN_SIMILARITY = 0.25


class StandIn(NamedTuple):
    """What a decoder reads for a name that is none of its classes."""

    name: str
    """The nearest name of a class. It decides the class of the thing's region."""
    noun: str | None = None
    """A word of the vocabulary, where one is nearer still."""


class Substitutes:
    """Chooses, for a word or class that a model never learned, one that it did."""

    def __init__(
        self, language: Language, pairs: Iterable[Sequence[str]] = (), vectors_path: str = ""
    ) -> None:
        """
        Args:
            pairs: (class, similar class) choices that override the automatic ones.
            vectors_path: word vectors, read only when a word outside the lexicon comes up.
        """
        self.language = language
        self._vectors_path = vectors_path
        self._similar: dict[str, int | None] = {}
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

    def knows(self, phrase: str) -> bool:
        """Whether the decoder reads a phrase as it is."""
        mention = self.language.lexicon.lookup(phrase)
        replaced = mention is not None and self.read_as[mention.category] != mention.category
        return self._is_known(phrase) and not replaced

    def close_words(self, phrase: str) -> str:
        """For a message: the known words that are spelled like a phrase's unknown ones, or ""."""
        vocabulary = self.language.vocabulary
        unknown = [word for word in self.language.tokenize(phrase) if word not in vocabulary]
        close = [
            x for word in unknown[:4] for x in difflib.get_close_matches(word, vocabulary.words[2:])
        ]
        return f" (close words: {', '.join(dict.fromkeys(close))})" if close else ""

    def words_for(self, phrase: str, like: str | None = None) -> str:
        """What the decoder reads for a phrase: the phrase itself, if it can."""
        if like is not None:
            if not self._is_known(like):
                raise ValueError(
                    f"{like!r} is not in the model's vocabulary{self.close_words(like)}; choose "
                    "another `like`"
                )
            return " ".join(self.language.tokenize(like))
        mention = self.language.lexicon.lookup(phrase)
        if self.knows(phrase):
            return " ".join(self.language.tokenize(phrase))
        plural = mention is not None and mention.plural
        name = self.language.trained_name(self.class_for(phrase), plural)
        assert name is not None
        return name

    def class_for(self, phrase: str) -> int:
        """The trained class that the decoder reads for any label."""
        words = self.language.tokenize(phrase)
        mentions = self.language.lexicon.mentions(words)
        found: int | None
        if mentions and mentions[-1].end == len(words):  # a "racing bike" is a bike
            found = self.read_as[mentions[-1].category]
        else:
            found = self._by_vectors(" ".join(words))
        if found is None or found not in self._trained:
            example = next(iter(self.language.trained_names), "dog")
            raise ValueError(
                f"the model knows nothing similar to {phrase!r}{self.close_words(phrase)}; name a "
                f"known object with `like`, such as {example!r}, list it in `objects`, or set "
                "MODEL.CAPTION.WORD_VECTORS"
            )
        return found

    def _is_known(self, phrase: str) -> bool:
        words = self.language.tokenize(phrase)
        return bool(words) and all(word in self.language.vocabulary for word in words)

    def _similar_class(self, category: int) -> int:
        groups = self.language.supercategories
        siblings = [c for c in self._trained if groups and groups[c] == groups[category] != ""]
        vector = self.language.name_vectors.get(self._name(category))
        vectors = {c: self.language.name_vectors.get(self._name(c)) for c in self._trained}
        nearest = _nearest(vector, {c: vectors[c] for c in siblings or self._trained})
        if nearest is not None:
            return nearest
        counts = self.language.trained_names
        return max(
            siblings, key=lambda c: counts[self.language.trained_name(c) or ""], default=category
        )

    def _by_vectors(self, phrase: str) -> int | None:
        stored = self.language.name_vectors
        if self._vectors_path and stored and phrase not in self._similar:
            dim = len(next(iter(stored.values())))
            vector = read_phrase_vectors(self._vectors_path, [phrase], dim).get(phrase)
            vectors = {c: stored.get(self._name(c)) for c in self._trained}
            self._similar[phrase] = _nearest(vector, vectors)
        return self._similar.get(phrase)

    def _name(self, category: int) -> str:
        return self.language.lexicon.own_name(category).singular


def _nearest(vector: np.ndarray | None, candidates: dict[int, np.ndarray | None]) -> int | None:
    if vector is None:
        return None
    cosines = {
        key: float(vector @ other / (np.linalg.norm(vector) * np.linalg.norm(other) + 1e-12))
        for key, other in candidates.items()
        if other is not None
    }
    close = [key for key, cosine in cosines.items() if cosine >= MIN_SIMILARITY]
    return max(close, key=cosines.__getitem__, default=None)
