"""Every family of caption metrics that a data set's annotations allow, for one system."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..config import one_of
from ..structures import Caption, Record
from ..text.lexicon import Lexicon
from . import mentions, novel
from .mentions import Captioned, TrainingPairs
from .scores import Scorer, Scores
from .tokenization import wording
from .uncertainty import interval

Results = dict[str, dict[str, float]]


class ObjectSettings:
    """What the metrics about objects need besides each image's annotations.

    Args:
        classes: the names that the annotations' labels index.
        lexicon: the words for each class.
        chosen: whether the user gave those words. CHAIR then reads them as its own script does.
        held_out: the classes to give novel-object scores for.
        training_pairs: on a robust split, the pairs of classes that training showed together.
    """

    def __init__(
        self,
        classes: Sequence[str],
        lexicon: Lexicon,
        chosen: bool = False,
        held_out: Sequence[str] = (),
        training_pairs: TrainingPairs | None = None,
    ) -> None:
        self.classes, self.lexicon, self.training_pairs = classes, lexicon, training_pairs
        self.chair_lexicon = mentions.as_chair_reads(lexicon) if chosen else lexicon
        self.held_out = {x: classes.index(one_of("a held-out class", x, classes)) for x in held_out}


def score_system(
    scorer: Scorer,
    records: Mapping[Any, Record],
    written: Mapping[Any, Sequence[Caption]],
    objects: ObjectSettings | None,
) -> tuple[Results, Scores]:
    """Score one system. Most metrics are of each image's first caption.

    Args:
        scorer: has the references of these images.
        records: each image's annotations.
        written: the system's captions of the images to score, best first.
        objects: None for a data set without classes.

    Returns:
        The scores by family, and those of each image.
    """
    first = {image: captions[0].text for image, captions in written.items()}
    scores = scorer.score(first)
    results = {"caption": scores.totals, "interval": {}}
    if "CIDEr" in scores.by_image and len(written) > 1:
        ends = interval(scores.by_image["CIDEr"])
        results["interval"] = {f"CIDEr {end}": x for end, x in ends.items()}
    results["wording"] = wording(scorer.tokenized(first.values()))
    results["domain"] = _by_domain(scorer, records, first)
    images = [Captioned(records[image], captions) for image, captions in written.items()]
    if objects and (labelled := [image for image in images if "annotations" in image.truth]):
        results |= _against_boxes(scorer, labelled, objects)
    if objects and objects.held_out:
        references = {image: records[image]["captions"] for image in written}
        f1, ends, domains = novel.novel_f1(references, first, objects.held_out, objects.lexicon)
        results["interval"] |= ends
        results["novel"] = f1 | novel.domain_scores(scorer, first, domains)
        # The baseline is for a system that takes no words from a detector or a guide.
        if not any(x.groundings or x.guide for image in images for x in image.captions):
            results["novel"] |= novel.appended_cider(scorer, first, domains)
    return {family: values for family, values in results.items() if values}, scores


def _by_domain(
    scorer: Scorer, records: Mapping[Any, Record], first: Mapping[Any, str]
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
        for metric, value in {"images": len(part), **scorer.score(part).totals}.items()
    }


def _against_boxes(scorer: Scorer, images: list[Captioned], objects: ObjectSettings) -> Results:
    lexicon, classes = objects.lexicon, objects.classes
    sets = [(record, [caption.text for caption in captions]) for record, captions in images]
    averages, recalls = mentions.coverage(sets, lexicon)
    of_references = mentions.coverage([(x, x["captions"]) for x, _ in images], lexicon)[0]
    results = {
        "hallucination": mentions.chair(images, objects.chair_lexicon),
        "grounding": mentions.slot_accuracy(images, classes),
        "coverage": averages | mentions.uniqueness(images),
        "recall": {classes[category]: recall for category, recall in recalls.items()},
    }
    results["coverage"] |= {f"references' {key}": x for key, x in of_references.items()}
    if results["grounding"] and all("phrases" in image.truth for image in images):
        results["grounding"] |= mentions.phrase_f1(images, classes, lexicon)
    if objects.training_pairs is not None:
        results["robust"] = mentions.robust_accuracy(images, objects.training_pairs)
    if any(len(texts) > 1 for _, texts in sets):
        every = [(record["image_id"], text) for record, texts in sets for text in texts]
        wanted = {x["image_id"]: mentions.named_by_any(x["captions"], lexicon) for x, _ in sets}
        on_topic = [x for x in every if wanted[x[0]].intersection(mentions.named(x[1], lexicon))]
        for label, captions in ("all", every), ("on topic", on_topic):
            results["coverage"] |= {f"{k}, {label}": x for k, x in scorer.meteor(captions).items()}
    return results
