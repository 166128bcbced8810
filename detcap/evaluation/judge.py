"""Every caption metric that a data set's annotations allow, for one system."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from detectron2.data import MetadataCatalog

from ..config import one_of
from ..data.catalog import robust_training_part
from ..data.splits import Pair, pairs_of
from ..structures import Caption, Record
from ..text.lexicon import Lexicon
from . import grounding, novel, objects
from .objects import Captioned
from .scores import Scorer, Scores
from .uncertainty import interval

logger = logging.getLogger(__name__)

Results = dict[str, dict[str, float]]


@dataclass
class ObjectTruth:
    """What the metrics about objects need besides each image's annotations."""

    classes: Sequence[str]
    lexicon: Lexicon
    held_out: Sequence[str] = ()
    training_pairs: set[Pair] | None = field(default=None, repr=False)
    """On a robust split, the pairs of classes that training showed together."""

    def __post_init__(self) -> None:
        for name in self.held_out:
            one_of("a held-out class", name, self.classes)

    @classmethod
    def of_dataset(cls, name: str, lexicon: Lexicon, held_out: Sequence[str]) -> "ObjectTruth":
        train = robust_training_part(name)
        pairs = None if train is None else {p for x in train for p in pairs_of(x, lexicon)}
        return cls(MetadataCatalog.get(name).thing_classes, lexicon, held_out, pairs)


def judge(
    scorer: Scorer,
    records: Mapping[Any, Record],
    written: Mapping[Any, Sequence[Caption]],
    truth: ObjectTruth | None,
) -> tuple[Results, Scores]:
    """Scores by family, and those of each image. Most are of each image's first caption."""
    if len(written) == 1 and "CIDEr" in scorer.metrics:
        logger.warning("CIDEr is meaningless on a single image: it weighs words by their rarity")
    first = {image: captions[0].text for image, captions in written.items()}
    scores = scorer.score(first)
    results = {"caption": scores.totals}
    if "CIDEr" in scores.by_image and len(written) > 1:
        results["interval"] = {
            f"CIDEr {k}": x for k, x in interval(scores.by_image["CIDEr"]).items()
        }
    if truth is not None:
        images = [Captioned(records[image], captions) for image, captions in written.items()]
        if labelled := [image for image in images if "annotations" in image.truth]:
            results |= _about_objects(scorer, labelled, truth)
        if truth.held_out:
            held_out = {name: truth.classes.index(name) for name in truth.held_out}
            references = {image: records[image]["captions"] for image in written}
            results["novel"], domains = novel.novel_f1(references, first, held_out, truth.lexicon)
            results["novel"] |= novel.domain_scores(scorer, first, scores, domains)
            if images[0].captions[0].head == "UpDown":
                results["novel"] |= novel.appended_cider(scorer, first, domains)
    return {family: values for family, values in results.items() if values}, scores


def _about_objects(scorer: Scorer, images: list[Captioned], truth: ObjectTruth) -> Results:
    lexicon, classes = truth.lexicon, truth.classes
    sets = [(record, [caption.text for caption in captions]) for record, captions in images]
    averages, recalls = objects.coverage(sets, lexicon)
    of_references = objects.coverage([(x, x["captions"]) for x, _ in images], lexicon)[0]
    results = {
        "hallucination": objects.chair(images, lexicon),
        "grounding": grounding.slot_accuracy(images, classes),
        "coverage": averages | objects.uniqueness(images),
        "recall": {classes[category]: recall for category, recall in recalls.items()},
    }
    results["coverage"] |= {f"references' {key}": x for key, x in of_references.items()}
    if results["grounding"] and all("phrases" in image.truth for image in images):
        results["grounding"] |= grounding.phrase_f1(images, classes, lexicon)
    if truth.training_pairs is not None:
        results["robust"] = objects.robust_accuracy(images, truth.training_pairs, lexicon)
    if any(len(texts) > 1 for _, texts in sets):
        every = [(record["image_id"], text) for record, texts in sets for text in texts]
        wanted = {x["image_id"]: objects.named_by_any(x["captions"], lexicon) for x, _ in sets}
        on_topic = [x for x in every if wanted[x[0]].intersection(objects.named(x[1], lexicon))]
        for label, captions in ("all", every), ("on topic", on_topic):
            results["coverage"] |= {f"{k}, {label}": x for k, x in scorer.meteor(captions).items()}
    return results
