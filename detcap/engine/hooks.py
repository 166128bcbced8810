"""Periodic evaluation that keeps the best checkpoint."""

import logging
from collections.abc import Callable
from typing import Any

from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm

logger = logging.getLogger(__name__)


class KeepBest(HookBase):
    """Evaluates, and saves `model_best` when the metric rises. The record survives a resume."""

    def __init__(self, period: int, evaluate: Callable[[], dict[str, Any]], metric: str) -> None:
        self._period = period
        self._evaluate = evaluate
        self._metric = metric
        self._best: float | None = None

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        if done != self.trainer.max_iter and (self._period <= 0 or done % self._period):
            return
        scores = flatten_results_dict(self._evaluate())
        self.trainer.storage.put_scalars(**scores, smoothing_hint=False)
        score = scores.get(self._metric)
        if score is not None and (self._best is None or score > self._best):
            logger.info("Best %s so far: %.2f, at iteration %d", self._metric, score, done)
            self._best = float(score)
            self.trainer.checkpointer.save(
                "model_best", resume_from=False, iteration=self.trainer.iter, score=self._best
            )
        comm.synchronize()

    def before_train(self) -> None:
        # `model_best` may be newer than the checkpoint that is resumed, so it holds the record.
        if self.trainer.start_iter > 0:
            self._best = self.trainer.checkpointer.stored_score("model_best")
