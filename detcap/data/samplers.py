"""Detectron2's training samplers, built for the records that detcap trains on.

Detectron2's own builder reads the data sets again with another filter, and on `main` it seeds
with SEED, which would repeat the same order at each resume.
"""

from collections.abc import Sequence
from typing import Any

import detectron2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.samplers import (
    RandomSubsetTrainingSampler,
    RepeatFactorTrainingSampler,
    TrainingSampler,
)

from ..config import one_of
from ..utils.store import cached
from .catalog import Records
from .splits import boxed

_SAMPLERS = (
    "TrainingSampler",
    "RandomSubsetTrainingSampler",
    "RepeatFactorTrainingSampler",
    "WeightedTrainingSampler",
    "WeightedCategoryTrainingSampler",
)


def build_sampler(cfg: CfgNode, names: Sequence[str], sets: Sequence[Records]) -> Any:
    """DATALOADER.SAMPLER_TRAIN. Its order is drawn from NumPy's global generator.

    Args:
        cfg: the run's config.
        names: the data sets that it samples from.
        sets: the records of each. The sampler numbers them through.
    """
    name = one_of("DATALOADER.SAMPLER_TRAIN", cfg.DATALOADER.SAMPLER_TRAIN, _SAMPLERS)
    size = sum(map(len, sets))
    if name == "TrainingSampler":
        return TrainingSampler(size)
    if name == "RandomSubsetTrainingSampler":
        # The subset must outlast a resume. This is the seed that a new Detectron2 run draws for it.
        seed = np.random.RandomState(max(cfg.SEED, 0)).randint(2**31, size=2)[1]
        if (ratio := cfg.DATALOADER.get("RANDOM_SUBSET_RATIO")) is None:
            raise ValueError(f"{name} needs the key DATALOADER.RANDOM_SUBSET_RATIO; add it to cfg")
        return RandomSubsetTrainingSampler(size, ratio, seed_subset=seed)
    if name == "RepeatFactorTrainingSampler":
        return RepeatFactorTrainingSampler(_class_factors(cfg, sets))
    weights = dict(cfg.DATASETS.get("TRAIN_REPEAT_FACTOR", ()))  # only `main` has the key
    for dataset in weights:
        one_of(
            "DATASETS.TRAIN_REPEAT_FACTOR",
            dataset,
            [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TRAIN_LAYOUTS],
        )
    pairs = zip(names, sets, strict=True)
    factors = torch.cat([torch.full([len(x)], float(weights.get(key, 1))) for key, x in pairs])
    if name == "WeightedCategoryTrainingSampler":
        factors *= torch.cat([_class_factors(cfg, [records]) for records in sets])
        factors /= factors.min()
    return RepeatFactorTrainingSampler(factors)


def _class_factors(cfg: CfgNode, sets: Sequence[Records]) -> torch.Tensor:
    """How often to repeat each image, by the rarity of its classes."""
    options = [cfg.DATALOADER.REPEAT_THRESHOLD]
    if "REPEAT_SQRT" in cfg.DATALOADER:  # only on `main`
        options.append(cfg.DATALOADER.REPEAT_SQRT)

    def count() -> list[float]:
        classes = [boxed(record) for records in sets for record in records]
        boxes = [{"annotations": [{"category_id": c} for c in found]} for found in classes]
        factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency
        return factors(boxes, *options).tolist()

    key = ["repeat factors", *options, detectron2.__version__, *(x.digest for x in sets)]
    return torch.tensor(cached(lambda: key, count))
