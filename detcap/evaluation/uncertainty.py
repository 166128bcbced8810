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
