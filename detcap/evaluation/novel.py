"""Novel-object captioning, scored as in Hendricks et al., 2016."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ..text.lexicon import Lexicon
from .scores import Scorer, Scores

# The benchmark's own lists, kept as they are: "buses" is not on them.
_WORDS = {
    "bottle": "bottle bottles",
    "bus": "bus busses",
    "couch": "couch couches sofa sofas",
    "microwave": "microwave microwaves",
    "pizza": "pizza pizzas",
    "suitcase": "suitcase suitcases luggage luggages",
    "tennis racket": "racket rackets racquet racquets",
    "zebra": "zebra zebras",
}
PAPERS_CLASSES = tuple(_WORDS)


def mentions(text: str, name: str, category: int, lexicon: Lexicon) -> bool:
    """By the benchmark's word list for its eight classes, and by the lexicon for any other."""
    if name in _WORDS:
        return not set(_WORDS[name].split()).isdisjoint(
            re.sub(r"[^\w\s]", "", text.lower()).split()
        )
    return any(mention.category == category for mention in lexicon.find(text))


def novel_f1(
    references: Mapping[Any, Sequence[str]],
    written: Mapping[Any, str],
    held_out: Mapping[str, int],
    lexicon: Lexicon,
) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """Each class's F1 with its counts and their mean, and each class's out-of-domain images."""
    scores: dict[str, float] = {}
    domains = {}
    for name, category in held_out.items():
        domains[name] = [
            image
            for image in written
            if any(mentions(text, name, category, lexicon) for text in references[image])
        ]
        said = {image for image, text in written.items() if mentions(text, name, category, lexicon)}
        hits, true = len(said.intersection(domains[name])), len(domains[name])
        scores[f"F1 {name}"] = 200 * hits / (len(said) + true) if hits else 0.0
        scores |= {f"TP {name}": hits, f"FP {name}": len(said) - hits, f"FN {name}": true - hits}
    return {"F1": fmean(scores[f"F1 {name}"] for name in held_out), **scores}, domains


def domain_scores(
    scorer: Scorer, written: Mapping[Any, str], scores: Scores, domains: Mapping[str, list[Any]]
) -> dict[str, float]:
    """Out-of-domain scores average the classes. CIDEr's word weights are the whole set's."""

    def on(images: Sequence[Any]) -> dict[str, float]:
        means = {
            metric: fmean(values[image] for image in images)
            for metric, values in scores.by_image.items()
            if metric != "ROUGE-L"
        }
        return means | scorer.meteor([(image, written[image]) for image in images])

    outside = {image for images in domains.values() for image in images}
    inside = [image for image in written if image not in outside]
    parts = {
        "out-of-domain": [on(images) for images in domains.values() if images],
        "in-domain": [on(inside)] if inside else [],
    }
    return {
        f"{part} {metric}": fmean(x[metric] for x in each)
        for part, each in parts.items()
        for metric in (each[-1] if each else ())
    }


def appended_cider(
    scorer: Scorer, written: Mapping[Any, str], domains: Mapping[str, list[Any]]
) -> dict[str, float]:
    """Out-of-domain CIDEr when the right name is simply put at the end: the score to beat."""
    means = []
    for name, images in domains.items():
        longer = {**written, **{image: f"{written[image]} {name}" for image in images}}
        if images and (scores := scorer.score(longer, ["CIDEr"]).by_image.get("CIDEr")):
            means.append(fmean(scores[image] for image in images))
    return {"out-of-domain CIDEr, name appended": fmean(means)} if means else {}
