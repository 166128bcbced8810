"""Choosing what a decoder reads for a new name, by text embeddings."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional as F

from ...text.language import Language
from ...text.nouns import learned_names, learned_nouns
from ...text.substitutes import StandIn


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

    def nearest(self, name: str, vector: Tensor) -> StandIn:
        """The stand-in for a name with that embedding."""
        language, count = self._language, len(self._names)
        words = language.tokenize(name)
        for mention in language.lexicon.mentions(words)[-1:]:  # a "racing bike" is a bike
            if mention.end == len(words) and not language.is_novel(mention.category):
                return StandIn(" ".join(words[mention.start :]))
        cosines = self._vectors @ (vector - self._centre)
        of_class, best = self._names[int(cosines[:count].argmax())], int(cosines.argmax())
        if len(words) == 1 and words[0] in language.vocabulary:
            return StandIn(of_class, words[0])
        return StandIn(of_class, self._nouns[best] if best >= count else None)
