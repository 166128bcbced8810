"""The classifier's per-class thresholds, chosen for the best F1."""

import numpy as np

# Classes with fewer validation mentions share one threshold, since their own would be noise.
MIN_POSITIVES = 10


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
