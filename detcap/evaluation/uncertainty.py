"""How much of a score, or of a difference between two, is the luck of the test images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

RESAMPLES = 2000


def bootstrap_means(values: Sequence[float], seed: int = 0) -> np.ndarray:
    """The means of images drawn with replacement. CIDEr's word weights stay those of all."""
    generator, array = np.random.default_rng(seed), np.asarray(values)
    return np.array([generator.choice(array, len(array)).mean() for _ in range(RESAMPLES)])


def interval(scores: Mapping[Any, float]) -> dict[str, float]:
    """The 95% percentile interval of the mean."""
    low, high = np.percentile(bootstrap_means(sorted(scores.values())), [2.5, 97.5])
    return {"low": float(low), "high": float(high)}


def f1_intervals(hits: np.ndarray, totals: np.ndarray, seed: int = 0) -> np.ndarray:
    """The 95% percentile intervals, (classes + 1, 2), of each class's F1 and of their mean.

    Args:
        hits: (images, classes) whether both the caption and a reference name the class.
        totals: (images, classes) how many of those two do.
    """
    # Most images have the same outcome, so outcomes are drawn in place of images.
    outcomes, counts = np.unique(np.hstack([hits, totals]), axis=0, return_counts=True)
    draws = np.random.default_rng(seed).multinomial(len(hits), counts / len(hits), RESAMPLES)
    found, named = np.hsplit(draws @ outcomes.astype(float), 2)
    f1 = 200 * found / np.maximum(named, 1)
    return np.percentile(np.column_stack([f1, f1.mean(1)]), [2.5, 97.5], axis=0).T


def compare(first: Mapping[Any, float], second: Mapping[Any, float]) -> dict[str, float]:
    """First minus second on the same images: the mean, its interval, and a two-sided p-value."""
    differences = {image: score - second[image] for image, score in first.items()}
    means = bootstrap_means(sorted(differences.values()))
    against = min((means <= 0).sum(), (means >= 0).sum())
    return {
        "difference": float(np.mean(list(differences.values()))),
        **interval(differences),
        "p": min(1.0, float(2 * (against + 1) / (RESAMPLES + 1))),
    }
