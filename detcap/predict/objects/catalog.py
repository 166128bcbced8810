"""A list of things, embedded for the two models that look for them."""

import torch
from torch import Tensor

from ...modeling.detectors.owl import Owl
from ...modeling.detectors.siglip import Siglip
from ...text.language import Language
from ...text.names import Names
from ...text.nouns import learned_names
from .rules import Evidence


class Catalog:
    """The listed things, and the model's own classes as their rivals.

    A thing that is one of the classes only lends its synonyms to that class.
    """

    def __init__(self, names: Names, language: Language, owl: Owl, classifier: Siglip) -> None:
        self.names, self._owl, self._classifier = names, owl, classifier
        self.things: list[tuple[str, ...]] = []
        self._classes, columns, lexicon = len(language.class_names), [], language.lexicon
        for thing in names:
            mentions = filter(None, map(lexicon.lookup, thing))
            own = [m.category for m in mentions if m.name == lexicon.by_category[m.category][0]]
            columns += [own[0] if own else self._classes + len(self.things)] * len(thing)
            self.things += [] if own else [thing]
        listed = [name for thing in names for name in thing]
        rivals = learned_names(language)
        categories = {name.singular: name.category for name in lexicon.names}
        self._columns = torch.tensor(columns + [categories[name] for name in rivals])
        self._queries = torch.cat([owl.embed(listed), owl.embed(rivals)])
        self._vectors = torch.cat([classifier.embed(listed), classifier.embed(rivals)])
        self.vectors = dict(zip(listed, self._queries, strict=False))
        """The detector's embedding of each listed name."""

    def look(self, image: Tensor) -> Evidence:
        """Run both models on a (3, H, W) RGB image."""
        boxes, scores = (x.cpu() for x in self._owl(image, self._queries))
        fits = self._classifier(image, self._vectors).cpu()
        return self.evidence(boxes / torch.tensor(image.shape[:0:-1] * 2), scores, fits)

    def evidence(self, boxes: Tensor, scores: Tensor, fits: Tensor) -> Evidence:
        fits, scores = self._best(fits[None], -torch.inf)[0], self._best(scores, 0)
        count = self._classes
        return Evidence(fits[count:], fits[:count], boxes, scores[:, count:], scores[:, :count])

    def _best(self, values: Tensor, empty: float) -> Tensor:
        """From a column for each name to one for each class and thing."""
        best = values.new_full((len(values), self._classes + len(self.things)), empty)
        return best.scatter_reduce(1, self._columns.expand_as(values), values, "amax")
