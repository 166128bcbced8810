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

from ..config import one_of
from ..data.readers import load_dataset
from ..text.cider import CiderD
from .java import Candidate, Meteor, spice_command, spice_scores
from .tokenization import Tokenizer

logger = logging.getLogger(__name__)

DEFAULT_METRICS = ("BLEU", "METEOR", "ROUGE-L", "CIDEr")
METRICS = (*DEFAULT_METRICS, "SPICE")
FEW_IMAGES = 50
_OTHER_WEIGHTS = (
    "Take the weights from a larger captions file with --document-frequencies or "
    "TEST.DOCUMENT_FREQUENCIES."
)


@dataclass
class Scores:
    """One system's scores."""

    totals: dict[str, float] = field(default_factory=dict)
    by_image: dict[str, dict[Any, float]] = field(default_factory=dict)
    """For the metrics whose total is the mean over images: ROUGE-L, CIDEr and SPICE."""


class Scorer:
    """Scores any number of systems, on all images or some. No caption is scored twice.

    Args:
        references: each image's captions.
        metrics: some of `METRICS`. One that cannot be computed is logged and left out.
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
        self.metrics = list(dict.fromkeys(metrics))
        self._references = references
        self._documents = documents or list(references.values())
        self._words = Tokenizer([x for texts in references.values() for x in texts], tokenize)
        # Both are by tokenizer, which changes if Java fails.
        self._ciders: dict[str, CiderD] = {}
        self._known: dict[tuple[str, str], dict[tuple[Any, str], float]] = {}
        self._meteor: Meteor | None = None
        if "METEOR" in self.metrics and shutil.which("java") is None:
            logger.warning("METEOR is left out: it needs Java")
            self.metrics.remove("METEOR")
        if "CIDEr" in self.metrics:
            self._check_documents()

    @property
    def tokenizer(self) -> str:
        """The name of what has split the captions so far."""
        return self._words.name

    def tokenized(self, texts: Iterable[str]) -> list[str]:
        """Each caption as it is scored: its words, joined by spaces."""
        self._words.add(texts := list(texts))
        return [self._words.lines[text] for text in texts]

    def score(self, written: Mapping[Any, str], only: Sequence[str] = METRICS) -> Scores:
        """Score one caption for each of some images, by `only` those of the metrics."""
        metrics = [metric for metric in self.metrics if metric in only]
        texts, items, scores = list(written.values()), list(written.items()), Scores()
        if "CIDEr" in metrics and self.tokenizer not in self._ciders:
            texts += [text for captions in self._documents for text in captions]
        self._words.add(texts)  # all at once, since each call starts Java
        for metric in metrics:
            with self._leaving_out_on_error(metric):
                if metric == "BLEU":
                    scores.totals |= _bleu(self._candidates(items))
                elif metric == "METEOR":
                    scores.totals |= self.meteor(items)
                else:
                    scores.by_image[metric] = self._by_image(metric, items)
                    scores.totals[metric] = fmean(scores.by_image[metric].values())
        return scores

    def meteor(self, items: Sequence[tuple[Any, str]]) -> dict[str, float]:
        """{"METEOR": score} of (image, caption) pairs, or {} if METEOR is left out."""
        if "METEOR" in self.metrics and items:
            with self._leaving_out_on_error("METEOR"):
                self._meteor = self._meteor or Meteor()
                return {"METEOR": 100 * self._meteor.score(self._candidates(items))}
        return {}

    def close(self) -> None:
        """End METEOR's Java process."""
        if self._meteor is not None:
            self._meteor.close()
            self._meteor = None

    def _check_documents(self) -> None:
        if len(set(map(frozenset, self._documents))) == 1:
            logger.warning(
                "CIDEr is left out: it weighs words by their rarity among the images, so with the "
                "references of one image alone even a perfect caption would score 0. %s",
                _OTHER_WEIGHTS,
            )
            self.metrics.remove("CIDEr")
        elif len(self._documents) < FEW_IMAGES:
            logger.warning(
                "CIDEr weighs words by their rarity among the images, which is unreliable under "
                "%d images, and here there are %d. %s",
                *(FEW_IMAGES, len(self._documents), _OTHER_WEIGHTS),
            )

    def _candidates(self, items: Sequence[tuple[Any, str]]) -> list[Candidate]:
        lines = self.tokenized(text for _, text in items)
        truth = ([self._words.lines[x] for x in self._references[image]] for image, _ in items)
        return list(zip(lines, truth, strict=True))

    def _by_image(self, metric: str, items: Sequence[tuple[Any, str]]) -> dict[Any, float]:
        known = self._known.setdefault((metric, self.tokenizer), {})
        if new := [item for item in items if item not in known]:
            function = {"ROUGE-L": _rouge, "CIDEr": self._cider, "SPICE": spice_scores}[metric]
            known.update(zip(new, function(self._candidates(new)), strict=True))
        return {image: 100 * float(known[image, text]) for image, text in items}

    def _cider(self, candidates: Sequence[Candidate]) -> list[float]:
        if self.tokenizer not in self._ciders:
            documents = ([self._words.lines[x].split() for x in texts] for texts in self._documents)
            self._ciders[self.tokenizer] = CiderD(documents)
        scores = self._ciders[self.tokenizer].scores
        return [scores([line.split()], [x.split() for x in truth])[0] for line, truth in candidates]

    @contextlib.contextmanager
    def _leaving_out_on_error(self, metric: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it is, the other scores and the run are worth more
            logger.error("%s failed and is left out: %r", metric, error)
            self.metrics.remove(metric)


def _bleu(candidates: Sequence[Candidate]) -> dict[str, float]:
    truth = {i: references for i, (_, references) in enumerate(candidates)}
    written = {i: [line] for i, (line, _) in enumerate(candidates)}
    values = Bleu(4).compute_score(truth, written, verbose=0)[0]
    return {f"BLEU-{n}": 100 * x for n, x in enumerate(values, 1)}


def _rouge(candidates: Sequence[Candidate]) -> list[float]:
    return [Rouge().calc_score([line], references) for line, references in candidates]


def check_metrics(option: str, metrics: Sequence[str]) -> None:
    """Refuse an unknown metric, or SPICE without what it needs. `option` is where they were set."""
    for metric in metrics:
        one_of(option, metric, METRICS)
    if "SPICE" in metrics:
        spice_command()


def read_documents(path: str | None) -> list[list[str]]:
    """Each image's captions in a file of any format, for `Scorer`; none without a path."""
    if not path:
        return []
    documents = [x["captions"] for x in load_dataset(path, None).records if x["captions"]]
    if not documents:
        raise ValueError(f"{path} has no captions to count CIDEr's document frequencies in")
    return documents
