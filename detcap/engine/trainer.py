"""Training and evaluation with Detectron2's habits."""

import contextlib
import logging
import math
import warnings
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.evaluation import (
    inference_on_dataset,
)
from detectron2.modeling import build_model
from detectron2.utils import comm
from torch import nn

from ..checkpoint.checkpointer import CaptionCheckpointer
from ..checkpoint.loading import check_loaded, check_start, load_trained
from ..checkpoint.origin import with_seen
from ..config import overridden, within
from ..config.variants import check_variant
from ..data.build import (
    LAYOUT_FEATURES_REGISTRY,
    build_train_loader,
    input_source,
    largest_training_size,
    training_records,
)
from ..data.catalog import Records, records_of
from ..data.declarations import reads_photos
from ..data.seen import seen_in
from ..data.vocabulary import extended_language, new_language
from ..evaluation.leaks import find_leaks
from ..modeling.base import CaptionModel
from ..modeling.stored_language import stored_language, with_head_sizes
from ..runtime.memory import return_freed_memory
from ..structures import Record
from ..text.language import Language
from . import solver
from .caching import prepare_cache
from .checks import (
    check_batch_size,
    check_training,
    for_training,
)
from .folder import hold_folder
from .hooks import LATEST, ClearFolder, KeepBest, KeepLatest, SaveOnSigterm, StopEarly
from .loop import LOG_PERIOD, TrainingLoop, share, usual_sizes
from .monitor import LogRates, ShowTrainingBatch, SignalPrinter, show_validation
from .setup import reseed
from .step import TrainingStep
from .testing import Tester, box_evaluator, fit_thresholds, history_of

logger = logging.getLogger(__name__)


class CaptionTrainer(Tester):
    """A `DefaultTrainer` for detcap's models; its `build_*` methods can be overridden likewise."""

    def __init__(self, cfg: CfgNode, *, resume: bool = False) -> None:
        """Pass `resume` here too, so that the vocabulary comes from the checkpoint."""
        # DefaultTrainer's constructor offers no way to choose the checkpointer.
        TrainerBase.__init__(self)
        cfg = for_training(self.auto_scale_workers(cfg, comm.get_world_size()))
        self.start_iter, self.max_iter = 0, cfg.SOLVER.MAX_ITER
        self.start_ap: float | None = None  # the box AP before the first step, if it was measured
        self._started_trained = False  # whether MODEL.WEIGHTS gave the whole detector

        with hold_folder(cfg, fresh=False):  # fails early; `train` holds it for the run
            passes = check_batch_size(cfg)
        self.cfg = cfg = with_head_sizes(cfg, (resume and _last_checkpoint(cfg)) or None)
        self._model = model = self.prepare_model(resume)
        return_freed_memory()

        solver.freeze_stopped_heads(cfg, model)
        optimizer = self.build_optimizer(cfg, model)
        self._trainer = TrainingLoop(
            TrainingStep(model, optimizer, passes),
            _Later(weakref.proxy(self)),
            max_skipped=within("SOLVER.MAX_SKIPPED_STEPS", cfg.SOLVER.MAX_SKIPPED_STEPS, 1),
        )
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = CaptionCheckpointer(
            model, cfg.OUTPUT_DIR, cfg=cfg, trainer=weakref.proxy(self)
        )
        self._sigterm = SaveOnSigterm()
        self.register_hooks(self.build_hooks())

    def prepare_model(self, resume: bool) -> CaptionModel:
        """Build the model with its language, and check the data sets against it."""
        cfg = self.cfg
        resuming = resume and _last_checkpoint(cfg)
        stored = None if resuming else stored_language(cfg)
        model = self.build_model(
            with_last_checkpoint(cfg) if resuming else _with_language(cfg, stored)
        )
        model.language.base = stored
        self.check_evaluation(cfg, model)
        if not self._overrides("build_train_loader"):
            training_records(cfg)  # raises now what the loader would
        check_training(cfg, model)
        return model

    def training_batches(self) -> Iterable[list[Record]]:
        """`build_train_loader`'s batches, or the feature cache's. The weights are loaded by now."""
        cfg = self.cfg
        if not self._uses_cache(cfg, "build_train_loader"):
            return self.build_train_loader(cfg)
        cache, simulator = prepare_cache(cfg, self._model, cfg.DATASETS.TRAIN), None
        if cfg.DATASETS.TRAIN_LAYOUTS and (name := cfg.DATASETS.LAYOUT_FEATURES):
            simulator = LAYOUT_FEATURES_REGISTRY.get(name)(cfg, self._model, cache)
        return build_train_loader(cfg, cache, simulator)

    def training_images(self) -> list[Records]:
        """The records that the run learns from, which its checkpoints remember."""
        cfg = self.cfg
        fitted = [head.threshold_dataset for head in self._model.caption_heads.values()]
        # An own loader, or a run that began without such a record, may have had the test images.
        unrecorded = self.start_iter and "seen" not in self.checkpointer.provenance
        if unrecorded or self._overrides("build_train_loader"):
            sets = list(map(records_of, [*cfg.DATASETS.TRAIN, *cfg.DATASETS.TRAIN_LAYOUTS]))
        else:
            sets = training_records(cfg)
        return [*sets, *map(records_of, filter(None, fitted))]

    def resume_or_load(self, resume: bool = True) -> None:
        resuming = resume and self.checkpointer.has_checkpoint()
        super().resume_or_load(resume)
        weights = self.checkpointer.get_checkpoint_file() if resuming else self.cfg.MODEL.WEIGHTS
        unloaded = self.checkpointer.unloaded
        check_start(self._model.state_dict(), unloaded, weights)
        check_loaded(
            unloaded, weights, heads=resuming, detector=resuming or self._model.freeze_detector
        )
        if not resuming:
            if self._model.language.base and "seen" not in self.checkpointer.provenance:
                logger.warning(
                    "The starting weights have no record of their training images, so leaks from "
                    "those cannot be counted. tools/record_training_images.py adds one."
                )
            self._started_trained = all(key.startswith("caption") for key in unloaded)
            if self.cfg.SOLVER.DETECTOR_STOP_ITER and not self._started_trained:
                logger.warning(
                    "Part of the detector starts at random, so it trains to the end, whatever "
                    "SOLVER.DETECTOR_STOP_ITER says. Check that SOLVER.BASE_LR and STEPS suit that."
                )
        else:  # a schedule is a function of the iteration, so it needs no stored state
            self.scheduler.last_epoch = min(self.start_iter, self.max_iter)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch expects only `step` to ask for rates
                rates = self.scheduler.get_lr()
            for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

    def train(self) -> Any:
        with hold_folder(self.cfg, fresh=self.start_iter == 0), contextlib.suppress(StopEarly):
            return super().train()

    def before_train(self) -> None:
        tagger = self._model.branch.caption_tagger
        if tagger is not None and not tagger.prior.any():
            raise ValueError(
                "MODEL.CAPTION.TAGGER.WORDS is set, but the weights hold no tagger, and training "
                "fits none; start from `starter` or projects/starter/fit_tagger.py, or set it to 0"
            )
        reseed(self.cfg, self.start_iter)
        if comm.is_main_process():
            self.record_training_images()
        # Only a GPU has a limit that a rare large batch could hit days into a run.
        if self._model.device.type == "cuda" and reads_photos(self.cfg):
            outlines = [x for records in self.training_images() for x in records.outlines()]
            sizes = [(x["height"], x["width"]) for x in outlines if "height" in x]
            self._trainer.start(largest_training_size(self.cfg), usual_sizes(self.cfg, sizes))
        else:
            self._trainer.start()
        super().before_train()
        if self.start_iter == 0 and self._started_trained and not self._model.freeze_detector:
            self._measure_start_ap()

    def before_step(self) -> None:
        stop = self.cfg.SOLVER.DETECTOR_STOP_ITER
        if self._started_trained and 0 < stop <= self.iter and not self._model.freeze_detector:
            logger.info("The detector is frozen from here on; see SOLVER.DETECTOR_STOP_ITER")
            self._trainer.freeze_detector()
        super().before_step()

    def run_step(self) -> None:
        try:
            super().run_step()
        except RuntimeError as error:
            # The signal reached the loader's workers too. The step itself is done by then.
            if not (self._sigterm.requested and "DataLoader worker" in str(error)):
                raise
        if self.iter + 1 == self.max_iter:
            self._trainer.read_losses()

    def state_dict(self) -> dict[str, Any]:
        # Detectron2 0.6 leaves the optimiser out, and `main` nests it, so the layout is ours.
        return {
            "iteration": self.iter,
            "optimizer": self.optimizer.state_dict(),
            "start_ap": self.start_ap,
            "started_trained": self._started_trained,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.iter, self.start_ap = state_dict["iteration"], state_dict.get("start_ap")
        self._started_trained = state_dict.get("started_trained", False)
        self.optimizer.load_state_dict(state_dict["optimizer"])

    def build_hooks(self) -> list[HookBase]:
        cfg, tests = self.cfg, self.cfg.DATASETS.TEST
        keep_best = KeepBest(
            cfg.TEST.EVAL_PERIOD,
            self._validate,
            prefix=f"{tests[0]}/" if len(tests) > 1 else "",
            patience=cfg.SOLVER.PATIENCE,
            max_ap_drop=cfg.TEST.MAX_AP_DROP,
        )
        result = [ClearFolder()] if comm.is_main_process() else []
        result += [hooks.IterationTimer(), LogRates(), hooks.LRScheduler()]
        result += [self._sigterm, keep_best]
        if comm.is_main_process():
            kept = within("SOLVER.CHECKPOINTS_KEPT", cfg.SOLVER.CHECKPOINTS_KEPT, 0)
            result.append(KeepLatest(self.checkpointer, cfg.SOLVER.CHECKPOINT_PERIOD, kept))
            result += [ShowTrainingBatch(cfg.VIS_PERIOD)] if cfg.VIS_PERIOD > 0 else []
            result.append(hooks.PeriodicWriter(self.build_writers(), LOG_PERIOD))
        return result

    def build_writers(self) -> list[Any]:
        return [*super().build_writers(), SignalPrinter(LOG_PERIOD)]

    @property
    def last_inputs(self) -> list[Record]:
        """The batch of the step that was just taken."""
        return self._trainer.last_inputs

    @staticmethod
    def auto_scale_workers(cfg: CfgNode, num_workers: int) -> CfgNode:
        """As in Detectron2, and the heads' rates and schedules are scaled too."""
        reference = cfg.SOLVER.REFERENCE_WORLD_SIZE
        if reference in (0, num_workers):
            return cfg
        if cfg.SOLVER.IMS_PER_BATCH % reference:
            raise ValueError("SOLVER.IMS_PER_BATCH must be a multiple of REFERENCE_WORLD_SIZE")
        scaled = overridden(DefaultTrainer.auto_scale_workers(cfg, num_workers), [])
        solver.scale_schedule(scaled, num_workers / reference)
        if cfg.is_frozen():
            scaled.freeze()
        return scaled

    @classmethod
    def build_model(cls, cfg: CfgNode) -> CaptionModel:
        if cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN":
            raise ValueError('set MODEL.META_ARCHITECTURE to "CaptionRCNN"')
        input_source(cfg)  # names the project that a stored config needs
        check_variant(cfg)
        return build_model(cfg)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: CaptionModel) -> solver.JointOptimizer:
        return solver.build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: Any) -> Any:
        return solver.build_lr_scheduler(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[list[Record]]:
        return build_train_loader(cfg)

    @classmethod
    def load_trained(cls, cfg: CfgNode, *, resume: bool = False) -> CaptionModel:
        """The model of MODEL.WEIGHTS, or with `resume` of the last checkpoint, for inference."""
        cfg = with_last_checkpoint(cfg) if resume else cfg
        return load_trained(cfg, cls.build_model(cfg))

    def record_training_images(self) -> None:
        """Add them to what checkpoints say that they have seen, and warn now of any leak."""
        cfg, saver = self.cfg, self.checkpointer
        start = with_last_checkpoint(cfg) if self.start_iter else cfg
        history = history_of(start, self._model)
        saver.provenance = with_seen(history, seen_in(self.training_images()))
        for name in cfg.DATASETS.TEST:
            find_leaks(cfg, name, saver.provenance)

    def _measure_start_ap(self) -> None:
        cfg = self.cfg
        for name in cfg.DATASETS.TEST[:1]:
            if evaluator := box_evaluator(cfg, name, ""):
                loader = self._test_loader(cfg, self._model, name)
                results = inference_on_dataset(self._model, loader, evaluator)
                ap = float(results.get("bbox", {}).get("AP", math.nan))
                if math.isfinite(ap):  # only in the main process
                    logger.info("Box AP on %s before training: %.2f", name, ap)
                    self.start_ap = ap

    def _validate(self) -> dict[str, Any]:
        cfg, model = self.cfg, self._model
        share(model.buffers())  # batch norms' running means differ between processes
        for name, head in model.caption_heads.items():
            if head.threshold_dataset:
                fit_thresholds(model, name, self._test_loader(cfg, model, head.threshold_dataset))
        # Should the evaluation be killed, the steps before it are safe.
        self.checkpointer.save(LATEST, iteration=self.iter)
        with self._sigterm.saved():
            self._last_eval_results = self.test(with_last_checkpoint(cfg), model)
            for name in cfg.DATASETS.TEST[:1]:
                show_validation(model, self._test_loader(cfg, model, name, keep_truth=True))
        return self._last_eval_results


@dataclass
class _Later:
    """A loader that is built for the first step, once the weights and the seed are settled."""

    trainer: Any  # a weak proxy, so that a trainer is freed as soon as it is dropped

    def __iter__(self) -> Iterator[list[Record]]:
        return iter(self.trainer.training_batches())


def _with_language(cfg: CfgNode, stored: Language | None) -> CfgNode:
    """A copy that holds the language to train with: any stored one, and the training set's."""
    cfg = overridden(cfg, [])
    if not cfg.MODEL.CAPTION.LANGUAGE:
        language = new_language(cfg) if stored is None else extended_language(cfg, stored)
        cfg.MODEL.CAPTION.LANGUAGE = language.to_json()
    return cfg


def with_last_checkpoint(cfg: CfgNode) -> CfgNode:
    """A copy whose MODEL.WEIGHTS is the last checkpoint in OUTPUT_DIR, if there is one."""
    cfg = overridden(cfg, [])
    cfg.MODEL.WEIGHTS = _last_checkpoint(cfg) or cfg.MODEL.WEIGHTS
    return cfg


def _last_checkpoint(cfg: CfgNode) -> str:
    return CaptionCheckpointer(nn.Module(), cfg.OUTPUT_DIR).get_checkpoint_file()
