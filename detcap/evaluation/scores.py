"""BLEU, METEOR, ROUGE-L, CIDEr and SPICE as pycocoevalcap gives them, times 100."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.rouge.rouge import Rouge

from ..data.readers.sources import load_dataset
from ..text.cider import CiderD
from .meteor import Meteor
from .spice import spice_scores
from .words import Tokenizer

logger = logging.getLogger(__name__)

DEFAULT_METRICS = ("BLEU", "METEOR", "ROUGE-L", "CIDEr")
METRICS = (*DEFAULT_METRICS, "SPICE")
FEW_IMAGES = 50
Corpus = dict[Any, list[str]]


@dataclass
class Scores:
    """One system's scores."""

    totals: dict[str, float] = field(default_factory=dict)
    by_image: dict[str, dict[Any, float]] = field(default_factory=dict)
    """For the metrics whose total is the mean over images: ROUGE-L, CIDEr and SPICE."""


class Scorer:
    """Scores any number of systems against references that it tokenizes once.

    Args:
        references: each image's captions.
        tokenize: replaces the tokenizer that `Tokenizer` would choose.
        documents: each image's captions in the set that gives CIDEr its document frequencies.
            Default: all of `references`, also when only some of them are scored.
    """

    def __init__(
        self,
        references: Mapping[Any, Sequence[str]],
        metrics: Sequence[str] = DEFAULT_METRICS,
        tokenize: Callable[[str], list[str]] | None = None,
        documents: Sequence[Sequence[str]] = (),
    ) -> None:
        self.metrics = list(metrics)
        self._references = references
        self._documents = documents or list(references.values())
        self._words = Tokenizer([x for texts in references.values() for x in texts], tokenize)
        self._ciders: dict[str, CiderD] = {}  # by tokenizer, which changes if Java fails
        self._known: dict[tuple[str, str, Any, str], float] = {}
        self._meteor: Meteor | None = None
        if "METEOR" in self.metrics and shutil.which("java") is None:
            logger.warning("METEOR is left out: it needs Java")
            self.metrics.remove("METEOR")
        if "CIDEr" in self.metrics and len(self._documents) < FEW_IMAGES:
            logger.warning(
                "CIDEr weighs words by their rarity among the images. It is meaningless on one "
                "(always 0) and unreliable under %d, and here there are %d. Take the weights from "
                "a larger captions file with --document-frequencies or TEST.DOCUMENT_FREQUENCIES.",
                FEW_IMAGES,
                len(self._documents),
            )

    @property
    def tokenizer(self) -> str:
        """The name of what has split the captions so far."""
        return self._words.name

    def tokenized(self, texts: Iterable[str]) -> list[str]:
        """Each caption as it is scored: its words, joined by spaces."""
        self._words.add(texts := list(texts))
        return [self._words.lines[text] for text in texts]

    def score(self, candidates: Mapping[Any, str], only: Sequence[str] = METRICS) -> Scores:
        """One candidate per image. A metric that fails is logged and left out."""
        metrics = [metric for metric in self.metrics if metric in only]
        texts = list(candidates.values())
        if "CIDEr" in metrics and self.tokenizer not in self._ciders:
            texts += [text for captions in self._documents for text in captions]
        self._words.add(texts)
        truth = {image: self._lines(self._references[image]) for image in candidates}
        written = {image: self._lines([text]) for image, text in candidates.items()}
        by_image: dict[str, Callable[[Corpus, Corpus], Any]] = {
            "ROUGE-L": lambda *corpora: Rouge().compute_score(*corpora)[1],
            "CIDEr": self._cider,
            "SPICE": spice_scores,
        }
        scores = Scores()
        for metric in metrics:
            with self._failing_alone(metric):
                if metric == "BLEU":
                    values = Bleu(4).compute_score(truth, written, verbose=0)[0]
                    scores.totals |= {f"BLEU-{n}": 100 * x for n, x in enumerate(values, 1)}
                elif metric == "METEOR":
                    scores.totals |= self.meteor(list(candidates.items()))
                else:
                    keys = {i: (metric, self.tokenizer, i, candidates[i]) for i in truth}
                    if new := [i for i in truth if keys[i] not in self._known]:
                        found = by_image[metric](
                            {i: truth[i] for i in new}, {i: written[i] for i in new}
                        )
                        for image, value in zip(new, found, strict=True):
                            self._known[keys[image]] = 100 * float(value)
                    scores.by_image[metric] = {i: self._known[keys[i]] for i in truth}
                    scores.totals[metric] = fmean(scores.by_image[metric].values())
        return scores

    def score_part(
        self, candidates: Mapping[Any, str], whole: Scores, only: Sequence[str] = METRICS
    ) -> dict[str, float]:
        """The totals on some of the images that `whole` was scored on."""
        again = self.score(candidates, [x for x in only if x not in whole.by_image]).totals
        return again | {
            metric: fmean(values[image] for image in candidates)
            for metric, values in whole.by_image.items()
            if metric in only
        }

    def meteor(self, candidates: Sequence[tuple[Any, str]]) -> dict[str, float]:
        """{"METEOR": score} of any number of captions per image, or {} if it is not to be had."""
        if "METEOR" in self.metrics and candidates:
            with self._failing_alone("METEOR"):
                lines = self.tokenized(text for _, text in candidates)
                truth = [self._lines(self._references[image]) for image, _ in candidates]
                self._meteor = self._meteor or Meteor()
                return {"METEOR": 100 * self._meteor.score(list(zip(lines, truth, strict=True)))}
        return {}

    def close(self) -> None:
        """End METEOR's Java process."""
        if self._meteor is not None:
            self._meteor.close()
            self._meteor = None

    def _lines(self, texts: Sequence[str]) -> list[str]:
        return [self._words.lines[text] for text in texts]

    def _cider(self, truth: Corpus, written: Corpus) -> list[float]:
        if self.tokenizer not in self._ciders:
            documents = ([x.split() for x in self._lines(texts)] for texts in self._documents)
            self._ciders[self.tokenizer] = CiderD(documents)
        scores = self._ciders[self.tokenizer].scores
        return [scores([written[i][0].split()], [x.split() for x in truth[i]])[0] for i in truth]

    @contextlib.contextmanager
    def _failing_alone(self, metric: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it is, the other scores and the run are worth more
            logger.error("%s failed and is left out: %r", metric, error)
            self.metrics.remove(metric)


def read_documents(path: str | None) -> list[list[str]]:
    """Each image's captions in a file of any format, for `Scorer`; none without a path."""
    if not path:
        return []
    documents = [x["captions"] for x in load_dataset(path, None).records if x["captions"]]
    if not documents:
        raise ValueError(f"{path} has no captions to count CIDEr's document frequencies in")
    return documents
