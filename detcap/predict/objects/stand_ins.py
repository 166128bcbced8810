"""Choosing what a decoder reads for a new name, by text embeddings."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ...text.language import Language
from ...text.nouns import learned_names, learned_nouns
from ...text.substitutes import StandIn

# Under this, the nearest word is seldom the same kind of thing, and may be no noun.
MIN_COSINE = 0.45
# Heads learned boxes by their classes, so from this cosine a class serves a box better than a noun.
NEAR_CLASS = 1 / 3


class StandIns:
    """Gives any name the nearest of the nouns that a model has learned.

    Args:
        embed: from names to their (names, D) unit vectors.
    """

    def __init__(self, language: Language, embed: Callable[[Sequence[str]], Tensor]) -> None:
        self._language = language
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
        self._of_classes = (own + F.normalize(same @ own, dim=1)) / 2
        # The decoder writes "a pair of" before such classes as "scissors".
        usual = [language.lexicon.lookup(language.trained_name(c) or "") for c in classes.tolist()]
        paired = [x is None or x.plural or _is_pair(language, x.name) for x in usual]
        self._paired = own.new_tensor(paired)

    def nearest(self, name: str, vector: Tensor, has_box: bool) -> StandIn:
        """The stand-in for a name with that embedding, as a detection's label or as a word."""
        language, count = self._language, len(self._names)
        words = language.tokenize(name)
        for mention in language.lexicon.mentions(words)[-1:]:  # a "racing bike" is a bike
            if mention.end == len(words) and not language.is_novel(mention.category):
                return StandIn(" ".join(words[mention.start :]))
        vector = F.normalize(vector - self._centre, dim=0)
        of_class = self._names[int((self._of_classes @ vector - self._paired).argmax())]
        cosines = self._vectors @ vector
        best = int(cosines.argmax())
        if has_box and cosines[:count].max() >= NEAR_CLASS:
            return StandIn(of_class)
        if len(words) == 1 and words[0] in language.vocabulary:
            return StandIn(of_class, words[0])
        is_near = best >= count and cosines[best] >= MIN_COSINE
        return StandIn(of_class, self._nouns[best] if is_near else None)


def _is_pair(language: Language, name: int) -> bool:
    _, singular, plural = language.lexicon.names[name]
    return singular == plural and plural.endswith("s")
