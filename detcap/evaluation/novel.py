"""Novel-object captioning, scored as in Hendricks et al., 2016."""

import itertools
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ..text.lexicon import Lexicon
from .scores import Scorer
from .uncertainty import f1_intervals

logger = logging.getLogger(__name__)

# The benchmark's own lists for a system's captions, kept as they are: "buses" is not on them.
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
# It chose its true images by other words. These reproduce its published lists of them.
_REFERENCE_WORDS = _WORDS | {"bus": "bus buses busses", "tennis racket": "racket rackets rackett"}
PAPERS_CLASSES = tuple(_WORDS)
_PUNCTUATION = re.compile(r"[^\w\s]")


def _names_class(
    images: Iterable[Sequence[str]], held_out: Mapping[str, int], lexicon: Lexicon, truth: bool
) -> np.ndarray:
    """(images, classes): whether any of an image's captions names the class.

    By the benchmark's words for its eight classes, and by the lexicon for any other.
    """
    lists = {name: set(x.split()) for name, x in (_REFERENCE_WORDS if truth else _WORDS).items()}
    needs_lexicon, rows = not lists.keys() >= held_out.keys(), []
    for texts in images:
        words = set(_PUNCTUATION.sub(" " if truth else "", " ".join(texts).lower()).split())
        found = {x.category for text in texts for x in lexicon.find(text)} if needs_lexicon else ()
        rows.append(
            [
                bool(words & lists[name]) if name in lists else category in found
                for name, category in held_out.items()
            ]
        )
    return np.array(rows)


def novel_f1(
    references: Mapping[Any, Sequence[str]],
    written: Mapping[Any, str],
    held_out: Mapping[str, int],
    lexicon: Lexicon,
) -> tuple[dict[str, float], dict[str, float], dict[str, list[Any]]]:
    """How well the captions name each held-out class.

    Args:
        references: each image's true captions.
        written: each image's caption.
        held_out: each class's name and label.
        lexicon: the words for classes other than the benchmark's eight.

    Returns:
        Each class's F1 and counts, and the mean F1; their intervals; and for each class, the
        images whose references name it.
    """
    true = _names_class((references[image] for image in written), held_out, lexicon, truth=True)
    said = _names_class(([text] for text in written.values()), held_out, lexicon, truth=False)
    scores: dict[str, float] = {}
    domains = {}
    for name, wanted, named in zip(held_out, true.T, said.T, strict=True):
        domains[name] = list(itertools.compress(written, wanted))
        hits, false, missed = (
            int(x.sum()) for x in (wanted & named, named > wanted, wanted > named)
        )
        if hits or false or missed:
            scores[f"F1 {name}"] = 200 * hits / (2 * hits + false + missed)
        scores |= {f"TP {name}": hits, f"FP {name}": false, f"FN {name}": missed}
    occurs = (true | said).any(0)
    if absent := list(itertools.compress(held_out, ~occurs)):
        logger.warning("Novel-object F1 leaves out %s, which no caption or reference names", absent)
    if not (keys := [f"F1 {name}" for name in itertools.compress(held_out, occurs)]):
        return scores, {}, domains
    true, said = true[:, occurs], said[:, occurs]
    *each, mean = f1_intervals(true & said, true.astype(int) + said).tolist()
    intervals = {
        f"{key} {end}": value
        for key, ends in zip(["F1", *keys], [mean, *each], strict=True)
        for end, value in zip(("low", "high"), ends, strict=True)
    }
    return {"F1": fmean(scores[key] for key in keys), **scores}, intervals, domains


def domain_scores(
    scorer: Scorer, written: Mapping[Any, str], domains: Mapping[str, list[Any]]
) -> dict[str, float]:
    """The scores on the images that name a held-out class, and on the others.

    Args:
        scorer: CIDEr's word weights stay those of all its images.
        written: each image's caption.
        domains: each class's images, from `novel_f1`. Out-of-domain scores average the classes.
    """

    def on(images: Sequence[Any]) -> dict[str, float]:
        return scorer.score({i: written[i] for i in images}, ["METEOR", "CIDEr", "SPICE"]).totals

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
    """Out-of-domain CIDEr of a baseline that appends the right class's name to each caption."""
    parts = [{i: f"{written[i]} {name}" for i in images} for name, images in domains.items()]
    scorer.tokenized(text for part in parts for text in part.values())  # starts Java only once
    means = [x for part in parts if part for x in scorer.score(part, ["CIDEr"]).totals.values()]
    return {"out-of-domain CIDEr, name appended": fmean(means)} if means else {}
