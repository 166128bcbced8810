"""What a head needs on the host to turn one image's ids into captions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Instances
from torch import Tensor

from ..structures import Box, Caption, Grounding
from ..text.inflection import article_of, is_plural
from ..text.language import Language
from ..text.tokenizer import article, detokenize
from .requests import Request

QUANTITIES = "couple", "few", "dozen", "hundred"


class Located(NamedTuple):
    """An object in the original image."""

    label: int
    category: str
    box: Box
    instance: int | None


@dataclass
class Scene:
    """One image's request and detections, by which its ids become words and boxes."""

    request: Request
    instances: Instances
    """Detections in the original image: the output's "instances"."""
    regions: list[Located | None]
    picked: list[Located | None]
    """The detection under each guide's box."""

    @classmethod
    def build(cls, request: Request, found: Instances, regions: Tensor, picked: Tensor) -> "Scene":
        """`regions` and `picked` index `found`, with -1 for none."""
        # Rescaling drops empty boxes, which would shift the indices.
        found.detcap_index = torch.arange(len(found), device=found.scores.device)
        instances = detector_postprocess(found, *request.size)
        fields = instances.detcap_index, instances.pred_classes, instances.pred_boxes.tensor
        instances.remove("detcap_index")
        rows = zip(*(x.tolist() for x in fields), strict=True)
        located = {
            index: Located(label, request.label_names[label], tuple(box), position)
            for position, (index, label, box) in enumerate(rows)
        }
        return cls(
            request,
            instances,
            [located.get(index) for index in regions.tolist()],
            [located.get(index) for index in picked.tolist()],
        )

    def supports(self, caption: Caption, language: Language) -> bool:
        """Whether a caption has a grounded word, or names the class of some region."""
        labels = {region.label for region in self.regions if region}
        named = {mention.category for mention in language.lexicon.find(caption.text)}
        return bool(caption.groundings or labels & named)


def compose(
    words: Sequence[str], inserted: dict[int, Located | None], language: Language | None = None
) -> tuple[str, list[Grounding]]:
    """Join words, given which of them were put in rather than written by the decoder."""
    words = list(words)
    for position in inserted:
        if follows_article(words, position):
            # The model's own names are plain, and spare the import of the library.
            is_known = language is None or language.lexicon.lookup(words[position]) is not None
            words[position - 1] = (article if is_known else article_of)(words[position])
    dropped = {_wrong_article(words, position) for position in inserted} - set(inserted)
    kept = [position for position in range(len(words)) if position not in dropped]
    text, found = detokenize([words[position] for position in kept])
    spans = dict(zip(kept, found, strict=True))
    return text, [
        Grounding(words[position], spans[position], thing.category, thing.box, thing.instance)
        for position, thing in sorted(inserted.items())
        if thing is not None
    ]


def _wrong_article(words: Sequence[str], position: int) -> int | None:
    """The position of the "a" in "a binoculars" and "a black binoculars"."""
    for start in position, position - 1:
        if follows_article(words, start):
            counts = start < position and words[start] in QUANTITIES
            return start - 1 if not counts and is_plural(words[position]) else None
    return None


def follows_article(words: Sequence[str], position: int) -> bool:
    """Whether the word before is "a" or "an"."""
    return position > 0 and words[position - 1] in ("a", "an")
