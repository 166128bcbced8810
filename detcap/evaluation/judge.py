"""Every caption metric that a data set's annotations allow, for one system."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config import one_of
from ..structures import Caption, Record
from ..text.lexicon import Lexicon
from . import grounding, novel, objects
from .objects import Captioned
from .robust import TrainingPairs, robust_accuracy
from .scores import Scorer, Scores
from .uncertainty import interval
from .words import wording

Results = dict[str, dict[str, float]]


@dataclass
class ObjectTruth:
    """What the metrics about objects need besides each image's annotations."""

    classes: Sequence[str]
    lexicon: Lexicon
    held_out: Sequence[str] = ()
    training_pairs: TrainingPairs | None = field(default=None, repr=False)
    """On a robust split, the pairs of classes that training showed together."""

    def __post_init__(self) -> None:
        for name in self.held_out:
            one_of("a held-out class", name, self.classes)


def judge(
    scorer: Scorer,
    records: Mapping[Any, Record],
    written: Mapping[Any, Sequence[Caption]],
    truth: ObjectTruth | None,
) -> tuple[Results, Scores]:
    """Scores by family, and those of each image. Most are of each image's first caption."""
    first = {image: captions[0].text for image, captions in written.items()}
    scores = scorer.score(first)
    results = {"caption": scores.totals, "interval": {}}
    if "CIDEr" in scores.by_image and len(written) > 1:
        results["interval"] = {
            f"CIDEr {k}": x for k, x in interval(scores.by_image["CIDEr"]).items()
        }
    results["wording"] = wording(scorer.tokenized(first.values()))
    results["domain"] = _by_domain(scorer, records, first, scores)
    if truth is not None:
        images = [Captioned(records[image], captions) for image, captions in written.items()]
        if labelled := [image for image in images if "annotations" in image.truth]:
            results |= _about_objects(scorer, labelled, truth)
        if truth.held_out:
            held_out = {name: truth.classes.index(name) for name in truth.held_out}
            references = {image: records[image]["captions"] for image in written}
            f1, intervals, domains = novel.novel_f1(references, first, held_out, truth.lexicon)
            results["interval"] |= intervals
            results["novel"] = f1 | novel.domain_scores(scorer, first, scores, domains)
            if images[0].captions[0].head == "UpDown":
                results["novel"] |= novel.appended_cider(scorer, first, domains)
    return {family: values for family, values in results.items() if values}, scores


def _by_domain(
    scorer: Scorer, records: Mapping[Any, Record], first: Mapping[Any, str], scores: Scores
) -> dict[str, float]:
    """The scores on each "domain" that the images state, as nocaps' do."""
    parts: dict[str, dict[Any, str]] = {}
    for image, text in first.items():
        if domain := records[image].get("domain"):
            name = "out-of-domain" if domain == "out-domain" else str(domain)
            parts.setdefault(name, {})[image] = text
    return {
        f"{name} {metric}": value
        for name, part in sorted(parts.items())
        for metric, value in {"images": len(part), **scorer.score_part(part, scores)}.items()
    }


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
        results["robust"] = robust_accuracy(images, truth.training_pairs)
    if any(len(texts) > 1 for _, texts in sets):
        every = [(record["image_id"], text) for record, texts in sets for text in texts]
        wanted = {x["image_id"]: objects.named_by_any(x["captions"], lexicon) for x, _ in sets}
        on_topic = [x for x in every if wanted[x[0]].intersection(objects.named(x[1], lexicon))]
        for label, captions in ("all", every), ("on topic", on_topic):
            results["coverage"] |= {f"{k}, {label}": x for k, x in scorer.meteor(captions).items()}
    return results
