"""Hooks that keep a run's work: its best checkpoint, its last step, and the run before it."""

import contextlib
import logging
import math
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from detectron2.engine import HookBase, PeriodicCheckpointer
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from torch import distributed
from tqdm import tqdm

from .folder import BEST_RESULTS, move_aside, remove_older, save_config
from .testing import inference_folder

logger = logging.getLogger(__name__)

LATEST = "model_latest"


class StopEarly(BaseException):
    """Leaves Detectron2's loop, which would log an `Exception` as a failure."""


class KeepBest(HookBase):
    """Evaluates, and saves `model_best` with its predictions when the metric rises.

    A model that has lost too much of the trainer's `start_ap` is never the best.
    """

    def __init__(
        self,
        period: int,
        evaluate: Callable[[], dict[str, Any]],
        *,
        prefix: str = "",
        patience: int = 0,
        max_ap_drop: float = math.inf,
    ) -> None:
        """
        Args:
            period: the steps between evaluations. 0: only after the last.
            evaluate: gives the results of `CaptionTrainer.test`.
            prefix: what comes before "caption/CIDEr" and "bbox/AP" in the flattened results.
            patience: stop after this many evaluations without a better CIDEr. 0: never.
            max_ap_drop: the points of box AP that the best model may have lost.
        """
        self._period = period
        self._evaluate = evaluate
        self._prefix = prefix
        self._metric = f"{prefix}caption/CIDEr"
        self._patience = patience
        self._max_ap_drop = max_ap_drop
        self._best: float | None = None
        self._best_at = 0

    def before_train(self) -> None:
        trainer, done = self.trainer, self.trainer.start_iter
        if done == 0:
            return
        # `model_best` may be newer than the checkpoint that is resumed, so it holds the record.
        self._best, self._best_at = trainer.checkpointer.stored_best("model_best")
        # This one is saved just before an evaluation, which may not have ended.
        if trainer.checkpointer.get_checkpoint_file().endswith(f"{LATEST}.pth") and self._due(done):
            trainer.iter = done - 1
            self._keep_best(done)
            if done == trainer.max_iter:
                trainer.checkpointer.save("model_final", iteration=trainer.iter)
        self._stop_if_stale(done)

    def after_step(self) -> None:
        if self._due(done := self.trainer.iter + 1):
            self._keep_best(done)
            self._stop_if_stale(done)

    def _due(self, done: int) -> bool:
        return done == self.trainer.max_iter or (self._period > 0 and done % self._period == 0)

    def _keep_best(self, done: int) -> None:
        results = self._evaluate()
        scores = {k: x for k, x in flatten_results_dict(results).items() if "recall" not in k}
        self.trainer.storage.put_scalars(**scores, smoothing_hint=False)
        score, kept_detector = scores.get(self._metric), self._check_detector(scores)
        if score is not None and kept_detector and (self._best is None or score > self._best):
            logger.info("Best %s so far: %.2f, at iteration %d", self._metric, score, done)
            self._best, self._best_at = float(score), done
            self._copy_predictions()  # first, since a run that is killed here evaluates again
            self.trainer.checkpointer.save(
                "model_best", resume_from=False, iteration=done - 1, score=self._best
            )
        elif not kept_detector and self._best is None:
            logger.warning(
                "No checkpoint qualifies as the best, so there is no model_best.pth: each has lost "
                "more than %g AP. Lower SOLVER.BASE_LR or MODEL.CAPTION.GRAD_SCALE, set "
                "MODEL.CAPTION.FREEZE_DETECTOR True, or raise TEST.MAX_AP_DROP.",
                self._max_ap_drop,
            )
        comm.synchronize()

    def _check_detector(self, scores: dict[str, float]) -> bool:
        """Report the change in box AP, and say whether it is acceptable."""
        before, now = self.trainer.start_ap, scores.get(f"{self._prefix}bbox/AP")
        if before is None or now is None:
            return True
        change = (0.0 if math.isnan(now) else now) - before  # NaN: nothing was detected
        self.trainer.storage.put_scalar("bbox/AP_change", change, smoothing_hint=False)
        kept = change >= -self._max_ap_drop
        logger.log(
            logging.INFO if kept else logging.WARNING,
            "Box AP is %.2f, %+.2f from the %.2f before training%s",
            *(now, change, before, "" if kept else ", so this checkpoint cannot be the best"),
        )
        return kept

    def _copy_predictions(self) -> None:
        cfg = self.trainer.cfg
        for name in cfg.DATASETS.TEST if cfg.OUTPUT_DIR else ():
            if os.path.isdir(results := inference_folder(cfg, name)):
                target = os.path.join(cfg.OUTPUT_DIR, BEST_RESULTS, name)
                shutil.copytree(results, target, dirs_exist_ok=True)

    def _stop_if_stale(self, done: int) -> None:
        if self._patience > 0 and self._period > 0 and done < self.trainer.max_iter:
            waited = (done - self._best_at) // self._period if self._best is not None else 0
            if comm.all_gather(waited >= self._patience)[0]:
                logger.info("Stopping: %d evaluations brought no better %s", waited, self._metric)
                raise StopEarly


class KeepLatest(PeriodicCheckpointer):
    """Saves numbered checkpoints, and keeps the last `count`, or with 0 all.

    Detectron2's own limit forgets those from before a resume.
    """

    def __init__(self, checkpointer: Any, period: int, count: int) -> None:
        super().__init__(checkpointer, period)
        self._count = count

    def after_step(self) -> None:
        self.step(self.trainer.iter, **({"expendable": True} if self._count else {}))
        if self._count and (self.trainer.iter + 1) % self.period == 0:
            remove_older(self.trainer.cfg, self.trainer.iter, self._count)


class SaveOnSigterm(HookBase):
    """Finishes the step, saves, and exits as a process that was terminated does."""

    def __init__(self) -> None:
        self.requested = False
        self._saved = False
        self._before: Any = None

    def before_train(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._before = signal.signal(signal.SIGTERM, self._handle)

    def after_train(self) -> None:
        if self._before is not None:
            signal.signal(signal.SIGTERM, self._before)

    def after_step(self) -> None:
        requested = torch.tensor(int(self.requested))
        if comm.get_world_size() > 1:  # or one process would leave while another waits for it
            distributed.all_reduce(requested, group=comm._get_global_gloo_group())
        if requested:
            self.trainer.checkpointer.save(LATEST, iteration=self.trainer.iter)
            comm.synchronize()
            self._leave()

    @contextlib.contextmanager
    def saved(self) -> Iterator[None]:
        """For long work after a save, during which there is nothing to wait for."""
        self._saved = comm.get_world_size() == 1
        try:
            if self._saved and self.requested:
                self._leave()
            yield
        finally:
            self._saved = False

    def _handle(self, *_: Any) -> None:
        self.requested = True
        if self._saved:
            self._leave()

    def _leave(self) -> None:
        logger.warning("Terminated, with every step saved; continue with --resume")
        raise SystemExit(128 + signal.SIGTERM)


class ProgressBar(HookBase):
    """Shows the steps on a terminal."""

    def before_train(self) -> None:
        first, total = self.trainer.start_iter, self.trainer.max_iter
        self._bar = tqdm(None, "Training", total, False, initial=first, unit="step", disable=None)

    def after_step(self) -> None:
        self._bar.update()

    def after_train(self) -> None:
        if hasattr(self, "_bar"):  # an earlier hook may have ended the run
            self._bar.close()


class ClearFolder(HookBase):
    """Moves an earlier run out of the way of a fresh one, and then saves the config."""

    def before_train(self) -> None:
        if self.trainer.cfg.OUTPUT_DIR:
            if self.trainer.start_iter == 0:
                move_aside(self.trainer.cfg)
            save_config(self.trainer.cfg)
