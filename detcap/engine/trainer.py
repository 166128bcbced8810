"""Training and evaluation with Detectron2's habits."""

import contextlib
import functools
import logging
import warnings
import weakref
from collections.abc import Iterable, Sized
from inspect import getattr_static
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, hooks
from detectron2.evaluation import (
    DatasetEvaluator,
    DatasetEvaluators,
    inference_on_dataset,
    print_csv_format,
)
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.logger import log_first_n
from torch import nn

from ..checkpoint.checkpointer import CaptionCheckpointer
from ..checkpoint.loading import check_loaded, load_trained
from ..config import overridden, within
from ..config.variants import check_variant
from ..data.build import (
    build_test_loader,
    build_train_loader,
    detection_file,
    largest_training_size,
)
from ..data.declarations import declared, reads_photos
from ..data.vocabulary import extended_language, new_language
from ..evaluation.boxes import BoxEvaluator
from ..evaluation.captions import CaptionEvaluator
from ..evaluation.table import split_task
from ..modeling.base import CaptionModel
from ..modeling.heads import CAPTION_HEADS_REGISTRY
from ..modeling.stored_language import stored_language
from ..structures import Record
from ..text.language import Language
from . import solver
from .caching import prepare_cache
from .checks import (
    check_batch_size,
    check_captions,
    check_classes,
    check_labels,
    check_readable,
    check_test_set,
    for_training,
    warn_of_unused_keys,
)
from .folder import hold_folder
from .hooks import LATEST, ClearFolder, KeepBest, KeepLatest, SaveOnSigterm, StopEarly
from .leaks import count_leaks
from .loop import LOG_PERIOD, TrainingLoop, share
from .reports import inference_folder, report
from .setup import reseed, return_freed_memory
from .step import TrainingStep
from .thresholds import fit_thresholds

logger = logging.getLogger(__name__)

# The tasks that Detectron2's "copypaste" lines repeat.
_COPIED = ("bbox", "segm", "keypoints", "caption")


class CaptionTrainer(DefaultTrainer):
    """A `DefaultTrainer` for detcap's models; its `build_*` methods can be overridden likewise."""

    def __init__(self, cfg: CfgNode, *, resume: bool = False) -> None:
        """Pass `resume` here too, so that the vocabulary comes from the checkpoint."""
        # DefaultTrainer's constructor offers no way to choose the checkpointer.
        TrainerBase.__init__(self)
        self.cfg = cfg = for_training(self.auto_scale_workers(cfg, comm.get_world_size()))
        self.start_iter, self.max_iter = 0, cfg.SOLVER.MAX_ITER

        with hold_folder(cfg, fresh=False):  # fails early; `train` holds it for the run
            passes = check_batch_size(cfg)
        resuming = resume and _last_checkpoint(cfg)
        stored = None if resuming else stored_language(cfg)
        start = with_last_checkpoint(cfg) if resuming else _with_language(cfg, stored)
        self._model = model = self.build_model(start)
        model.language.base = stored
        self.check_evaluation(cfg, model)
        for name in self._threshold_sets().values():
            check_test_set(cfg, model, name, needs_captions=True)
        check_labels(cfg, model)
        loader = self.build_train_loader(cfg)
        for name in *cfg.DATASETS.TRAIN, *cfg.DATASETS.TRAIN_LAYOUTS:
            check_classes(model, name)
        check_captions(cfg, model)
        for name in cfg.DATASETS.TEST:
            if reads_photos(cfg):
                check_readable(name)
            count_leaks(cfg, name)
        return_freed_memory()

        optimizer = self.build_optimizer(cfg, model)
        self._trainer = TrainingLoop(
            TrainingStep(model, optimizer, passes),
            loader,
            max_skipped=within("SOLVER.MAX_SKIPPED_STEPS", cfg.SOLVER.MAX_SKIPPED_STEPS, 1),
        )
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = CaptionCheckpointer(
            model, cfg.OUTPUT_DIR, cfg=cfg, trainer=weakref.proxy(self)
        )
        self._sigterm = SaveOnSigterm()
        self.register_hooks(self.build_hooks())

    def resume_or_load(self, resume: bool = True) -> None:
        resuming = resume and self.checkpointer.has_checkpoint()
        super().resume_or_load(resume)
        check_loaded(
            self.checkpointer.unloaded,
            self.checkpointer.get_checkpoint_file() if resuming else self.cfg.MODEL.WEIGHTS,
            heads=resuming,
            detector=resuming or self._model.freeze_detector,
        )
        if resuming:  # a schedule is a function of the iteration, so it needs no stored state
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
        reshuffle = reseed(self.cfg, self.start_iter)
        # Not before now, since the cache depends on the weights.
        if self._uses_cache(self.cfg, "build_train_loader"):
            cache = prepare_cache(self.cfg, self._model, self.cfg.DATASETS.TRAIN)
            self._trainer.data_loader = build_train_loader(self.cfg, cache)
        elif reshuffle:  # a sampler draws its seed when it is built
            self._trainer.data_loader = self.build_train_loader(self.cfg)
        # Only a GPU has a limit that a rare large batch could hit days into a run.
        on_gpu = self._model.device.type == "cuda" and reads_photos(self.cfg)
        self._trainer.start(largest_training_size(self.cfg) if on_gpu else None)
        super().before_train()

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
        return {"iteration": self.iter, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.iter = state_dict["iteration"]
        self.optimizer.load_state_dict(state_dict["optimizer"])

    def build_hooks(self) -> list[HookBase]:
        cfg, tests = self.cfg, self.cfg.DATASETS.TEST
        metric = f"{tests[0]}/caption/CIDEr" if len(tests) > 1 else "caption/CIDEr"
        result = [ClearFolder()] if comm.is_main_process() else []
        result += [hooks.IterationTimer(), hooks.LRScheduler(), self._sigterm]
        result.append(KeepBest(cfg.TEST.EVAL_PERIOD, self._validate, metric, cfg.SOLVER.PATIENCE))
        if comm.is_main_process():
            kept = within("SOLVER.CHECKPOINTS_KEPT", cfg.SOLVER.CHECKPOINTS_KEPT, 0)
            result.append(KeepLatest(self.checkpointer, cfg.SOLVER.CHECKPOINT_PERIOD, kept))
            result.append(hooks.PeriodicWriter(self.build_writers(), LOG_PERIOD))
        return result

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
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable[list[Record]]:
        return build_test_loader(cfg, dataset_name, keep_truth=_needs_truth(cfg))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        folder, options = inference_folder(cfg, dataset_name), cfg.MODEL.CAPTION
        evaluators: list[DatasetEvaluator] = []
        # Box AP is the detector's, so it is left out when other boxes take its place.
        detects = options.SOURCE == "detector" and not detection_file(cfg, dataset_name)
        detects = detects and reads_photos(cfg) and not declared(cfg).needs_boxes
        records = DatasetCatalog.get(dataset_name)
        classes = MetadataCatalog.get(dataset_name).get("thing_classes")
        if detects and classes and any(record.get("annotations") for record in records):
            evaluators.append(BoxEvaluator(dataset_name, records, folder))
        captions = CaptionEvaluator(
            output_dir=folder,
            metrics=cfg.TEST.CAPTION_METRICS,
            dataset_name=dataset_name,
            lexicon=cfg.TEST.LEXICON,
            held_out=options.HELD_OUT,
            document_frequencies=cfg.TEST.DOCUMENT_FREQUENCIES,
            gallery=cfg.TEST.GALLERY,
        )
        return DatasetEvaluators([*evaluators, captions])

    @classmethod
    def check_evaluation(cls, cfg: CfgNode, model: CaptionModel) -> None:
        """Fail now on whatever would make evaluation fail later."""
        warn_of_unused_keys(cfg)
        for name in cfg.DATASETS.TEST:
            check_test_set(cfg, model, name)
            cls.build_test_loader(cfg, name)
            cls.build_evaluator(cfg, name)

    @classmethod
    def load_trained(cls, cfg: CfgNode, *, resume: bool = False) -> CaptionModel:
        """The model of MODEL.WEIGHTS, or with `resume` of the last checkpoint, for inference."""
        cfg = with_last_checkpoint(cfg) if resume else cfg
        return load_trained(cfg, cls.build_model(cfg))

    @classmethod
    def test(cls, cfg: CfgNode, model: Any, evaluators: Any = None) -> dict[str, Any]:
        """As in Detectron2, and it leaves a `metrics.json` for each data set."""
        names, core = cfg.DATASETS.TEST, getattr(model, "module", model)
        if evaluators is None:
            evaluators = map(functools.partial(cls.build_evaluator, cfg), names)
        elif isinstance(evaluators, DatasetEvaluator):
            evaluators = [evaluators]
        core.path_counts.clear()
        results = {}
        for name, evaluator in zip(names, evaluators, strict=True):
            parts = getattr(evaluator, "_evaluators", [evaluator])
            ours = [part for part in parts if isinstance(part, CaptionEvaluator)]
            for part in ours:
                part.language = core.language
            loader = cls._test_loader(cfg, core, name)
            core.graphs.expect(len(loader) if isinstance(loader, Sized) else 0)
            found = inference_on_dataset(model, loader, evaluator)
            results[name] = found
            if comm.is_main_process():
                report(cfg, core, name, found, tokenizer=ours[0].tokenizer if ours else None)
                print_csv_format({k: x for k, x in found.items() if split_task(k)[0] in _COPIED})
        counts = core.path_counts
        if tried := counts["fixed"] + counts["fallback"]:
            logger.info("%d of %d batches fell back to the stock path", counts["fallback"], tried)
        return results[names[0]] if len(results) == 1 else results

    @classmethod
    def _test_loader(cls, cfg: CfgNode, model: CaptionModel, name: str) -> Iterable[list[Record]]:
        boxes_only = not (cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON)  # the cache has no more
        if boxes_only and cls._uses_cache(cfg, "build_test_loader"):
            cache = prepare_cache(cfg, model, [name])
            return build_test_loader(cfg, name, cache, _needs_truth(cfg))
        return cls.build_test_loader(cfg, name)

    @classmethod
    def _uses_cache(cls, cfg: CfgNode, builder: str) -> bool:
        """A subclass's own loader is never replaced by one that reads the feature cache."""
        if not cfg.MODEL.CAPTION.FEATURE_CACHE or not reads_photos(cfg):
            return False
        if own := getattr_static(cls, builder) is not getattr_static(CaptionTrainer, builder):
            message = f"MODEL.CAPTION.FEATURE_CACHE is not used by {cls.__name__}.{builder}"
            log_first_n(logging.WARNING, message, name=__name__, key="message")
        return not own

    def _threshold_sets(self) -> dict[str, str]:
        """The data set on which each head wants its thresholds fitted."""
        heads = self._model.caption_heads.items()
        return {name: head.threshold_dataset for name, head in heads if head.threshold_dataset}

    def _validate(self) -> dict[str, Any]:
        share(self._model.buffers())  # batch norms' running means differ between processes
        for head, name in self._threshold_sets().items():
            fit_thresholds(self._model, head, self._test_loader(self.cfg, self._model, name))
        # Should the evaluation be killed, the steps before it are safe.
        self.checkpointer.save(LATEST, iteration=self.iter)
        with self._sigterm.saved():
            self._last_eval_results = self.test(with_last_checkpoint(self.cfg), self._model)
        return self._last_eval_results


def _with_language(cfg: CfgNode, stored: Language | None) -> CfgNode:
    """A copy that holds the language to train with: any stored one, and the training set's."""
    cfg = overridden(cfg, [])
    if not cfg.MODEL.CAPTION.LANGUAGE:
        language = new_language(cfg) if stored is None else extended_language(cfg, stored)
        cfg.MODEL.CAPTION.LANGUAGE = language.to_json()
    return cfg


def _needs_truth(cfg: CfgNode) -> bool:
    heads = dict(CAPTION_HEADS_REGISTRY)
    return any(getattr(heads.get(x), "needs_truth", False) for x in cfg.MODEL.CAPTION.HEADS)


def with_last_checkpoint(cfg: CfgNode) -> CfgNode:
    """A copy whose MODEL.WEIGHTS is the last checkpoint in OUTPUT_DIR, if there is one."""
    cfg = overridden(cfg, [])
    cfg.MODEL.WEIGHTS = _last_checkpoint(cfg) or cfg.MODEL.WEIGHTS
    return cfg


def _last_checkpoint(cfg: CfgNode) -> str:
    return CaptionCheckpointer(nn.Module(), cfg.OUTPUT_DIR).get_checkpoint_file()
