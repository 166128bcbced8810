"""A list of things, embedded for the models that look for them."""

import torch
from torch import Tensor

from ...modeling.detectors.owl import Owl
from ...modeling.encoders.siglip import SiglipImages, SiglipTexts
from ...text.language import Language
from ...text.names import Names
from ...text.substitutes import learned_names
from .rules import Evidence

# The most used names of classes, which the classifier gets as rivals.
_COMMON = 64
# The detector's share of its own image side. Either way the models take less time than the starter.
_SCALE_ALONE, _SCALE_WITH_CLASSIFIER = 2 / 3, 1 / 2


class Catalog:
    """The listed things, and the names of the model's own classes as their rivals.

    A thing that is one of the classes only lends its synonyms to that class.

    Args:
        names: the things, each with its synonyms.
        language: the captioning model's.
        owl: says where a thing is.
        classifier: says what the whole photo is of; None does without.
    """

    def __init__(
        self,
        names: Names,
        language: Language,
        owl: Owl,
        classifier: tuple[SiglipImages, SiglipTexts] | None,
    ) -> None:
        self.names, self._owl, self._classifier = names, owl, classifier
        self.things: list[str] = []
        """The name that is printed for each thing."""
        self._classes, lexicon = len(language.class_names), language.lexicon
        listed, columns = [name for thing in names for name in thing], []
        for thing in names:
            mentions = filter(None, map(lexicon.lookup, thing))
            own = [m.category for m in mentions if m.name == lexicon.by_category[m.category][0]]
            columns += [own[0] if own else self._classes + len(self.things)] * len(thing)
            self.things += [] if own else thing[:1]
        rivals = learned_names(language)
        # A listed "penguin" is no rival of itself, though it is a name of the class "bird" too.
        column_of = {name.singular: name.category for name in lexicon.names}
        for name, column in zip(listed, columns, strict=True):
            if mention := lexicon.lookup(name):
                column_of[lexicon.names[mention.name].singular] = column
        self._columns = torch.tensor(columns + [column_of[name] for name in rivals])
        self._queries = torch.cat([owl.embed(x) for x in (listed, rivals) if x])
        if classifier is not None:
            # A name takes it twenty times as long to embed, so it gets no synonyms or rare rivals.
            usual = list(dict.fromkeys([*rivals[:_COMMON], *_one_of_each_class(rivals, language)]))
            self._vectors = torch.cat([classifier[1].embed(x) for x in (self.things, usual) if x])
            own_columns = range(self._classes, self._classes + len(self.things))
            self._fit_columns = torch.tensor([*own_columns, *(column_of[x] for x in usual)])
        self.vectors = dict(zip(listed, self._queries, strict=False))
        """The detector's embedding of each listed name."""

    def look(self, image: Tensor) -> Evidence:
        """What the models make of a (3, H, W) RGB image."""
        scale = _SCALE_ALONE if self._classifier is None else _SCALE_WITH_CLASSIFIER
        boxes, scores = (x.cpu() for x in self._owl(image, self._queries, scale))
        boxes, count = boxes / torch.tensor(image.shape[:0:-1] * 2), self._classes
        scores = self._best(scores, self._columns, 0)
        seen = Evidence(boxes, scores[:, count:], scores[:, :count])
        if self._classifier is None:
            return seen
        images, texts = self._classifier
        with torch.autocast(texts.device.type, texts.dtype, texts.dtype.itemsize == 2):
            vector = images.embed(image)
        logits = images.logits(vector, self._vectors).cpu()
        fits = self._best(logits[None], self._fit_columns, -torch.inf)[0]
        return seen._replace(fits=fits[count:], class_fit=float(fits[:count].max()))

    def _best(self, values: Tensor, columns: Tensor, empty: float) -> Tensor:
        """From a column for each name to one for each class and thing."""
        best = values.new_full((len(values), self._classes + len(self.things)), empty)
        return best.scatter_reduce(1, columns.expand_as(values), values, "amax")


def _one_of_each_class(names: list[str], language: Language) -> list[str]:
    """The first of each class's names."""
    categories = {name.singular: name.category for name in language.lexicon.names}
    return list({categories[name]: name for name in reversed(names)}.values())
