"""BLEU, METEOR, ROUGE-L, CIDEr and SPICE through pycocoevalcap, times 100."""

import contextlib
import logging
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge

from .ptb import tokenize_approximately, tokenize_ptb
from .spice import spice_scores

logger = logging.getLogger(__name__)

DEFAULT_METRICS = ("BLEU", "METEOR", "ROUGE-L", "CIDEr")
METRICS = (*DEFAULT_METRICS, "SPICE")
Corpus = dict[Any, list[str]]


@dataclass
class Scores:
    totals: dict[str, float] = field(default_factory=dict)
    by_image: dict[str, dict[Any, float]] = field(default_factory=dict)
    """For the metrics whose total is the mean over images: ROUGE-L, CIDEr and SPICE."""


class Scorer:
    """Scores any number of systems against references that it tokenizes once."""

    def __init__(
        self,
        references: Mapping[Any, Sequence[str]],
        metrics: Sequence[str] = DEFAULT_METRICS,
        tokenize: Callable[[str], list[str]] | None = None,
    ) -> None:
        """`tokenize` replaces the PTB tokenizer, for scripts that it cannot split."""
        self.metrics = list(metrics)
        self.tokenizer = "PTB (Java)" if tokenize is None else f"the model's ({tokenize.__name__})"
        self._tokenize: Callable[[Sequence[str]], list[str]] = tokenize_ptb
        if tokenize is not None:
            self._tokenize = lambda texts: [" ".join(tokenize(text)) for text in texts]
        texts = [text for captions in references.values() for text in captions]
        try:
            lines = iter(self._tokenize(texts))
        except (OSError, subprocess.SubprocessError) as error:
            logger.warning("Scores are approximate: the PTB tokenizer needs Java (%s)", error)
            self.tokenizer, self._tokenize = "approximate PTB (Python)", tokenize_approximately
            lines = iter(self._tokenize(texts))
        self._references = {image: [next(lines) for _ in x] for image, x in references.items()}
        self._lines: dict[str, str] = {}
        self._meteor: _Meteor | None = None
        if "METEOR" in self.metrics and shutil.which("java") is None:
            logger.warning("METEOR is left out: it needs Java")
            self.metrics.remove("METEOR")

    def score(self, candidates: Mapping[Any, str], only: Sequence[str] = METRICS) -> Scores:
        """One candidate per image. A metric that fails is logged and left out."""
        truth = {image: self._references[image] for image in candidates}
        lines = self._tokenized(list(candidates.values()))
        written = {image: [line] for image, line in zip(candidates, lines, strict=True)}
        scores = Scores()
        for metric in [metric for metric in self.metrics if metric in only]:
            with self._failing_alone(metric):
                if metric == "BLEU":
                    values = Bleu(4).compute_score(truth, written, verbose=0)[0]
                    scores.totals |= {f"BLEU-{n}": 100 * x for n, x in enumerate(values, 1)}
                elif metric == "METEOR":
                    scores.totals |= self.meteor(list(candidates.items()))
                else:
                    values = 100 * np.asarray(_BY_IMAGE[metric](truth, written), dtype=float)
                    scores.by_image[metric] = dict(zip(truth, values.tolist(), strict=True))
                    scores.totals[metric] = float(values.mean())
        return scores

    def meteor(self, candidates: Sequence[tuple[Any, str]]) -> dict[str, float]:
        """{"METEOR": score} of any number of captions per image, or {} if it is not to be had."""
        if "METEOR" in self.metrics and candidates:
            with self._failing_alone("METEOR"):
                self._meteor = self._meteor or _Meteor()
                truth = dict(enumerate(self._references[image] for image, _ in candidates))
                lines = self._tokenized([text for _, text in candidates])
                written = {i: [line] for i, line in enumerate(lines)}
                return {"METEOR": 100 * self._meteor.compute_score(truth, written)[0]}
        return {}

    def close(self) -> None:
        if self._meteor is not None:
            self._meteor.meteor_p.kill()
            with contextlib.suppress(OSError, ValueError):
                self._meteor.meteor_p.communicate()
            self._meteor = None

    def _tokenized(self, texts: list[str]) -> list[str]:
        if new := list(set(texts) - set(self._lines)):  # each call starts Java
            self._lines |= zip(new, self._tokenize(new), strict=True)
        return [self._lines[text] for text in texts]

    @contextlib.contextmanager
    def _failing_alone(self, metric: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it is, the other scores and the run are worth more
            logger.error("%s failed and is left out: %r", metric, error)
            self.metrics.remove(metric)


class _Meteor(Meteor):
    def __del__(self) -> None:
        """The original waits for a lock that any error leaves held."""


_BY_IMAGE: dict[str, Callable[[Corpus, Corpus], Any]] = {
    "ROUGE-L": lambda *corpora: Rouge().compute_score(*corpora)[1],
    "CIDEr": lambda *corpora: Cider().compute_score(*corpora)[1],
    "SPICE": spice_scores,
}
