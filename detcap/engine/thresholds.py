"""Fitting the per-class thresholds of CGO's classifier on a validation set."""

from collections.abc import Iterable

import numpy as np
import torch
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from ..modeling.base import CaptionModel
from ..structures import Record

# Classes with fewer validation mentions share one threshold, since their own would be noise.
MIN_POSITIVES = 10


def fit_thresholds(model: CaptionModel, loader: Iterable[list[Record]]) -> None:
    """Set each threshold to maximise F1 against what the reference captions mention."""
    lexicon, rows = model.language.lexicon, []
    with inference_context(model):
        for inputs in loader:
            for item, output in zip(inputs, model(inputs), strict=True):
                scores = output["object_scores"].numpy()
                named = [m.category for c in item["captions"] for m in lexicon.find(c)]
                if item["captions"]:
                    rows.append((scores, np.isin(np.arange(len(scores)), named)))
    scores, truth = map(
        np.stack, zip(*(r for part in comm.all_gather(rows) for r in part), strict=True)
    )
    thresholds = model.caption_heads["CGO"].classifier.thresholds
    thresholds.copy_(torch.from_numpy(best_thresholds(scores, truth)))


def best_thresholds(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(classes,) thresholds from (images, classes) scores and boolean labels."""
    rare = truth.sum(0) < MIN_POSITIVES
    shared = _best_threshold(scores[:, rare].ravel(), truth[:, rare].ravel())
    columns = zip(rare, scores.T, truth.T, strict=True)
    return np.array([shared if few else _best_threshold(s, t) for few, s, t in columns])


def _best_threshold(scores: np.ndarray, truth: np.ndarray) -> float:
    if not truth.any():
        return 0.5
    order = np.argsort(-scores)
    scores, hits = scores[order], truth[order].cumsum()
    below = np.append(scores[1:], 0)
    f1 = 2 * hits / (np.arange(1, len(hits) + 1) + hits[-1])
    best = np.argmax(np.where(scores > below, f1, -1))  # a cut cannot split equal scores
    return float((scores[best] + below[best]) / 2)
