"""Fine-tuning in rounds, each of which is kept only if it gains on the validation photos."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from detectron2.engine import HookBase
from tqdm import tqdm

from ..batching.images import Input
from ..checkpoint.checkpointer import CaptionCheckpointer
from ..engine.hooks import LATEST, StopEarly
from ..modeling.base import CaptionModel
from ..text.cider import CiderD
from ..utils.stored import read_stored
from .replay import caption_texts
from .style import Style

logger = logging.getLogger(__name__)

BEST = "model_best"


class Scores(NamedTuple):
    """For each validation photo, 100 times its CIDEr, and the percentage of the style it has."""

    cider: list[float]
    style: list[float]

    def means(self) -> tuple[float, float]:
        """CIDEr and style, over all photos."""
        return float(np.mean(self.cider)), float(np.mean(self.style))

    def beats(self, other: "Scores", errors: float) -> bool:
        """Whether the mean gain is more than so many of its standard errors.

        Style is added to CIDEr, which gives no weight to words that all captions share. The whole
        style is worth the other's mean CIDEr, and at least 100.
        """
        cider, style = np.subtract(self, other)
        gains = cider + style * max(1, other.means()[0] / 100)
        return bool(gains.mean() > errors * gains.std() / math.sqrt(max(len(gains) - 1, 1)))


def score(model: CaptionModel, photos: Sequence[Input], cider: CiderD, style: Style) -> Scores:
    """Caption photos, and compare the result with their "captions".

    Args:
        model: its first head writes the captions.
        photos: the validation photos.
        cider: has the word weights of all the user's captions.
        style: the user's.
    """
    scores = Scores([], [])
    for text, item in zip(caption_texts(model, photos), photos, strict=True):
        words, *references = map(model.language.tokenize, [text, *item["captions"]])
        scores.cider.append(100 * cider.scores([words], references)[0])
        scores.style.append(100 * style.followed(tuple(words), text))
    return scores


class Rounds(HookBase):
    """Ends each round with a validation, keeps the best model, and stops when none gains.

    The first round is kept for any gain. Later ones have the user's captions alone, which a few
    photos cannot carry, so they must gain more than chance would.

    Args:
        validate: scores a model.
        start: holds the model that the run starts from, which is the best until a round gains.
    """

    def __init__(
        self, validate: Callable[[CaptionModel], Scores], start: CaptionCheckpointer
    ) -> None:
        self._validate, self._start = validate, start
        self.before = self.best = self.last = validate(start.model)
        self.best_at = 0
        """The steps behind the best model; 0 if that is the one that the run started from."""
        self._stale = 0  # later rounds in a row that gained nothing

    def before_train(self) -> None:
        logger.info("Before training: %s", self.before)
        if self.trainer.start_iter == 0:
            self._save_best(self._start)
        else:
            self._measure_stored()
        self._begin(self.trainer.start_iter)

    def after_step(self) -> None:
        self._bar.update()
        if (done := self.trainer.iter + 1) < self._end:
            return
        self._bar.close()
        self.last, saver = self._validate(self.trainer.model), self.trainer.checkpointer
        logger.info("After %d steps: %s", done, self.last)
        if self.last.beats(self.best, errors=0 if self._is_first else 2):
            self.best, self.best_at, self._stale = self.last, done, 0
            self._save_best(saver)
        elif not self._is_first:
            self._stale += 1
        saver.save(LATEST, iteration=done - 1, stale=self._stale)
        self._begin(done)

    def _begin(self, done: int) -> None:
        if 0 < self.trainer.cfg.SOLVER.PATIENCE <= self._stale:
            raise StopEarly
        if done < self.trainer.max_iter:
            self._is_first, self._end = done == 0, done + self.trainer.begin_round(done)
            self._bar = tqdm(None, "Training", self._end - done, False, unit="step", disable=None)

    def _save_best(self, saver: CaptionCheckpointer) -> None:
        saver.save(BEST, resume_from=False, iteration=self.best_at - 1, score=self.best.means()[0])

    def _measure_stored(self) -> None:
        """Score a resumed run's models again, so that the gain it reports is of today's photos."""
        model, folder = self.trainer.model, self.trainer.cfg.OUTPUT_DIR
        best, last = (
            os.path.join(folder, f"{BEST}.pth"),
            self.trainer.checkpointer.get_checkpoint_file(),
        )
        self.best_at, self._stale = read_stored(best)["iteration"] + 1, read_stored(last)["stale"]
        if self.best_at:
            CaptionCheckpointer(model).load(best)
            self.best = self._validate(model)
            CaptionCheckpointer(model).load(last)
        self.last = self._validate(model)
