"""Fine-tuning in rounds, each of which must prove itself on photos that are held back."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage
from torch import nn
from tqdm import trange

from ..batching.images import Input
from ..config import overridden
from ..engine import solver
from ..engine.loop import TrainingLoop
from ..engine.step import TrainingStep
from ..modeling.base import CaptionModel
from ..text.cider import CiderD
from .replay import write_captions
from .style import Style

# A new word starts from nothing, and has only a round to catch up.
_WORD_RATE = 30


class Scores(NamedTuple):
    """How good the caption of each held-back photo is: 100 times its CIDEr, and 0 to 100."""

    cider: list[float]
    style: list[float]

    def means(self) -> tuple[float, float]:
        """CIDEr and style, over all photos."""
        return float(np.mean(self.cider)), float(np.mean(self.style))

    def beats(self, other: "Scores", errors: float) -> bool:
        """Whether the mean gain is more than so many of its standard errors.

        Style counts by itself, since CIDEr gives no weight to words that all captions share. All
        of it is worth as much as all of the other's CIDEr, or 100 if that is less.
        """
        cider, style = np.subtract(self, other)
        gains = cider + style * max(1, other.means()[0] / 100)
        return bool(gains.mean() > errors * gains.std() / math.sqrt(max(len(gains) - 1, 1)))


def score(model: CaptionModel, photos: Sequence[Input], cider: CiderD, style: Style) -> Scores:
    """Caption photos, and compare with their "captions"."""
    scores = Scores([], [])
    for words, item in zip(write_captions(model, photos), photos, strict=True):
        references = list(map(model.language.tokenize, item["captions"]))
        scores.cider.append(100 * cider.scores([words], references)[0])
        scores.style.append(100 * style.followed(words))
    return scores


def train_round(
    cfg: CfgNode,
    model: CaptionModel,
    batches: Iterator[list[Input]],
    words: Collection[str],
    steps: int,
    pace: float = 1,
) -> None:
    """Steps over which the learning rate rises and falls.

    The vectors of `words` learn fast, and those of all other words stay as they are. The other
    weights learn at `pace` times the config's rate.
    """
    layers = _word_layers(model)
    cfg = overridden(cfg, ["SOLVER.MAX_ITER", steps])
    options = cfg.SOLVER.CAPTION
    fast = [{"NAME": name, "BASE_LR": _WORD_RATE * options.BASE_LR} for name in layers]
    options.PARTS = [*fast, *options.PARTS]
    options.BASE_LR *= pace
    optimizer = solver.build_optimizer(cfg, model)
    scheduler = solver.build_lr_scheduler(cfg, optimizer)
    step = TrainingStep(model.train(), optimizer)
    loop = TrainingLoop(step, batches, max_skipped=cfg.SOLVER.MAX_SKIPPED_STEPS)
    with EventStorage(), ExitStack() as hooks:
        for weight in (x for layer in layers.values() for x in layer.parameters()):
            rows = torch.zeros_like(weight)
            rows[model.language.vocabulary.encode(words)] = 1
            hooks.enter_context(weight.register_hook(rows.mul))
        for loop.iter in trange(steps, desc="Training", unit="step", leave=False, disable=None):
            loop.run_step()
            scheduler.step()


def round_length(captions: int, per_step: float) -> int:
    """Steps for two passes over the user's captions; over a few, up to eight."""
    one_pass = captions / per_step
    return round(max(30, min(100, 8 * one_pass), 2 * one_pass))


def draw_batches(
    photos: Sequence[Input], replay: Sequence[Input], size: int, share: float
) -> Iterator[list[Input]]:
    """Endless batches, of which `share` is drawn from `replay`."""
    count = min(round(size * share), size - 1) if replay else 0
    theirs, own = _shuffled(photos), _shuffled(replay)
    while True:
        yield [next(own if i < count else theirs) for i in range(size)]


def _shuffled(items: Sequence[Input]) -> Iterator[Input]:
    while True:
        yield from (items[i] for i in torch.randperm(len(items)).tolist())


def _word_layers(model: CaptionModel) -> dict[str, nn.Module]:
    """The layers that have a row for each word, and in NBT one for each class too."""
    words, classes = len(model.language.vocabulary), len(model.language.class_names)
    return {
        name: layer
        for name, layer in model.caption_heads.named_modules()
        if isinstance(layer, nn.Embedding | nn.Linear)
        and len(layer.weight) in (words, words + classes)
    }
