"""BLEU, METEOR, ROUGE-L and CIDEr through pycocoevalcap, times 100."""

import contextlib
import logging
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge

from .ptb import tokenize_approximately, tokenize_ptb

logger = logging.getLogger(__name__)

Corpus = dict[Any, list[str]]


class _Meteor(Meteor):
    def __del__(self) -> None:
        """The original waits for a lock that any error leaves held."""


def _meteor(references: Corpus, candidates: Corpus) -> dict[str, float]:
    scorer = _Meteor()
    try:
        return {"METEOR": scorer.compute_score(references, candidates)[0]}
    finally:
        scorer.meteor_p.kill()
        with contextlib.suppress(OSError):
            scorer.meteor_p.communicate()


def _bleu(references: Corpus, candidates: Corpus) -> dict[str, float]:
    scores = Bleu(4).compute_score(references, candidates, verbose=0)[0]
    return {f"BLEU-{n}": score for n, score in enumerate(scores, 1)}


METRICS: dict[str, Callable[[Corpus, Corpus], dict[str, float]]] = {
    "BLEU": _bleu,
    "METEOR": _meteor,
    "ROUGE-L": lambda *corpora: {"ROUGE-L": Rouge().compute_score(*corpora)[0]},
    "CIDEr": lambda *corpora: {"CIDEr": Cider().compute_score(*corpora)[0]},
}


def score_captions(
    references: Mapping[Any, Sequence[str]],
    candidates: Mapping[Any, str],
    metrics: Sequence[str] = tuple(METRICS),
) -> dict[str, float]:
    """Score one candidate per image. A metric that fails is logged and left out."""
    truth = [text for image in candidates for text in references[image]]
    try:
        truth, written = tokenize_ptb(truth), tokenize_ptb(list(candidates.values()))
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("Scores are approximate: the PTB tokenizer needs a working Java (%s)", error)
        truth, written = map(tokenize_approximately, (truth, list(candidates.values())))
    lines = iter(truth)
    corpora = (
        {image: [next(lines) for _ in references[image]] for image in candidates},
        {image: [text] for image, text in zip(candidates, written, strict=True)},
    )
    scores: dict[str, float] = {}
    for metric in metrics:
        try:
            scores |= {key: 100 * float(value) for key, value in METRICS[metric](*corpora).items()}
        except Exception as error:  # whatever it is, the other scores and the run are worth more
            logger.error("%s failed and is left out: %r", metric, error)
    return scores
