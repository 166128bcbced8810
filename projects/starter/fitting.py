"""What fit_tagger.py and fit_namer.py share."""

import argparse

import torch
from torch import Tensor
from torch.nn import functional as F

from detcap import CaptionTrainer
from detcap.data.cache import FeatureCache
from detcap.engine.caching import prepare_cache
from detcap.engine.setup import load_config, start_process


def start(args: argparse.Namespace) -> tuple[CaptionTrainer, FeatureCache]:
    """A trainer that holds MODEL.WEIGHTS on the CPU, and the cache of all its photos."""
    cfg = load_config(args.config_file, [*args.opts, "MODEL.DEVICE", "cpu"])
    start_process(cfg, training=False)
    trainer = CaptionTrainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.record_training_images()
    cache = prepare_cache(cfg, trainer.model, [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST])
    if cache is None:
        raise ValueError("set MODEL.CAPTION.FEATURE_CACHE")
    return trainer, cache


def logistic_regression(inputs: Tensor, labels: Tensor) -> Tensor:
    """The (columns,) weights for (rows, columns) inputs and (rows,) boolean labels."""
    weights = torch.zeros(inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.binary_cross_entropy_with_logits(inputs @ weights, labels.float())
        value.backward()
        return value

    optimizer.step(loss)
    return weights.detach()
