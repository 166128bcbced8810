"""A list of things, embedded for the models that look for them."""

import torch
from torch import Tensor
from torchvision.ops import box_area

from ...modeling.detectors.owl import Owl
from ...modeling.encoders.siglip import SiglipImages, SiglipTexts
from ...text.language import Language
from ...text.names import Names
from ...text.substitutes import learned_names
from .rules import Evidence

# These bound the time: the detector's share of its own image side, and its boxes that are kept.
_SCALE, _BOXES = 2 / 3, 64


class Catalog:
    """The listed things, and the names of the model's own classes as their rivals.

    A thing that is one of the classes only lends its synonyms to that class.

    Args:
        names: the things, each with its synonyms.
        language: the captioning model's.
        owl: says where a thing is.
        classifier: says what the photo and each box are of; None does without.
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
        of_rivals = [column_of[name] for name in rivals]
        self._columns = torch.tensor(columns + of_rivals)
        self._queries = torch.cat([owl.embed(x) for x in (listed, rivals) if x])
        if classifier is not None:  # a name takes it much longer to embed, so it gets no synonyms
            self._vectors = torch.cat([classifier[1].embed(x) for x in (self.things, rivals) if x])
            of_things = range(self._classes, self._classes + len(self.things))
            self._fit_columns = torch.tensor([*of_things, *of_rivals])
        self.vectors = dict(zip(listed, self._queries, strict=False))
        """The detector's embedding of each listed name."""

    def look(self, image: Tensor, feature: Tensor | None = None) -> Evidence:
        """What the models make of a (3, H, W) RGB image, given its classifier's map or not."""
        boxes, scores = (x.cpu() for x in self._owl(image, self._queries, _SCALE))
        kept = (scores.amax(1) * (box_area(boxes) > 0)).argsort(descending=True)[:_BOXES]
        boxes = boxes[kept] / torch.tensor(image.shape[:0:-1] * 2)
        seen = Evidence(self._classes, boxes, self._best(scores[kept], self._columns))
        if self._classifier is None:
            return seen
        images, texts = self._classifier
        if feature is None:
            pixels, size = image[None].to(texts.device), torch.tensor([image.shape[1:]])
            with torch.autocast(texts.device.type, texts.dtype, texts.dtype.itemsize == 2):
                feature = images(pixels, size.to(texts.device))[0]
        maps = feature[None]
        vectors = torch.cat([images.pool(maps), images.pool(maps, boxes[None].to(maps.device))[0]])
        logits = images.logits(vectors, self._vectors).cpu()
        return seen._replace(fits=self._best(logits, self._fit_columns))

    def _best(self, values: Tensor, columns: Tensor) -> Tensor:
        """From a column for each name to one for each class and thing. A nameless class is last."""
        best = values.amin(1, keepdim=True).repeat(1, self._classes + len(self.things))
        return best.scatter_reduce(1, columns.expand_as(values), values, "amax")
