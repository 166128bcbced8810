"""Evaluating a model on DATASETS.TEST, and what that leaves in the log and in `metrics.json`."""

import functools
import logging
import os
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import (
    DatasetEvaluator,
    inference_context,
    inference_on_dataset,
    print_csv_format,
)
from detectron2.utils import comm
from detectron2.utils.logger import log_first_n

from ..checkpoint.origin import provenance, saw_train2017
from ..data.build import (
    build_test_loader,
    detection_file,
)
from ..data.declarations import declared, reads_photos
from ..evaluation.boxes import BoxEvaluator
from ..evaluation.captions import CaptionEvaluator, JointEvaluators
from ..evaluation.leaks import Leaks, find_leaks
from ..evaluation.table import UNSEEN, by_head, format_table, split_task
from ..modeling.base import CaptionModel
from ..modeling.heads import CAPTION_HEADS_REGISTRY
from ..structures import Record, SearchOptions
from ..utils.files import write_json
from .caching import prepare_cache
from .checks import check_test_set, warn_of_unused_keys

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# The tasks that Detectron2's "copypaste" lines repeat.
_COPIED = ("bbox", "segm", "keypoints", "caption")


class Tester(DefaultTrainer):
    """The half of `CaptionTrainer` that evaluates, which needs no instance."""

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable[list[Record]]:
        return build_test_loader(cfg, dataset_name, keep_truth=_needs_truth(cfg))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        folder, options = inference_folder(cfg, dataset_name), cfg.MODEL.CAPTION
        captions = CaptionEvaluator(
            output_dir=folder,
            metrics=cfg.TEST.CAPTION_METRICS,
            dataset_name=dataset_name,
            lexicon=cfg.TEST.LEXICON,
            held_out=options.HELD_OUT,
            document_frequencies=cfg.TEST.DOCUMENT_FREQUENCIES,
            gallery=cfg.TEST.GALLERY,
        )
        boxes = box_evaluator(cfg, dataset_name, folder)
        return JointEvaluators([captions] if boxes is None else [boxes, captions])

    @classmethod
    def check_evaluation(cls, cfg: CfgNode, model: CaptionModel) -> None:
        """Fail now on whatever would make evaluation fail later."""
        warn_of_unused_keys(cfg)
        for name in cfg.DATASETS.TEST:
            check_test_set(cfg, model, name)
            cls.build_test_loader(cfg, name)
            cls.build_evaluator(cfg, name)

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
            if comm.is_main_process():  # it alone computes scores
                leaks = find_leaks(cfg, name, history_of(cfg, core))
                for part in parts:
                    if isinstance(part, BoxEvaluator | CaptionEvaluator):
                        part.unseen = leaks.unseen
            loader = cls._test_loader(cfg, core, name)
            core.graphs.expect(len(loader) if isinstance(loader, Sized) else 0)
            results[name] = found = inference_on_dataset(model, loader, evaluator)
            if comm.is_main_process():
                _report(cfg, core, name, found, leaks, ours[0].tokenizer if ours else None)
                print_csv_format({k: x for k, x in found.items() if split_task(k)[0] in _COPIED})
        counts = core.path_counts
        if tried := counts["fixed"] + counts["fallback"]:
            logger.info("%d of %d batches fell back to the stock path", counts["fallback"], tried)
        return results[names[0]] if len(results) == 1 else results

    @classmethod
    def _test_loader(
        cls, cfg: CfgNode, model: CaptionModel, name: str, keep_truth: bool = False
    ) -> Iterable[list[Record]]:
        boxes_only = not (cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON)  # the cache has no more
        if boxes_only and cls._uses_cache(cfg, "build_test_loader"):
            cache = prepare_cache(cfg, model, [name])
            return build_test_loader(cfg, name, cache, keep_truth or _needs_truth(cfg))
        if keep_truth and not cls._overrides("build_test_loader"):
            return build_test_loader(cfg, name, keep_truth=True)
        return cls.build_test_loader(cfg, name)

    @classmethod
    def _overrides(cls, method: str) -> bool:
        """Whether a user's subclass has its own version of a method."""
        return not getattr(cls, method).__module__.startswith(__package__)

    @classmethod
    def _uses_cache(cls, cfg: CfgNode, builder: str) -> bool:
        """A subclass's own loader is never replaced by one that reads the feature cache."""
        if not cfg.MODEL.CAPTION.FEATURE_CACHE or not reads_photos(cfg):
            return False
        if own := cls._overrides(builder):
            message = f"MODEL.CAPTION.FEATURE_CACHE is not used by {cls.__name__}.{builder}"
            log_first_n(logging.WARNING, message, name=__name__, key="message")
        return not own


def box_evaluator(cfg: CfgNode, name: str, folder: str) -> BoxEvaluator | None:
    """None without box labels, or when other boxes take the place of the detector's."""
    detects = cfg.MODEL.CAPTION.SOURCE == "detector" and not detection_file(cfg, name)
    if not detects or not reads_photos(cfg) or declared(cfg).needs_boxes:
        return None
    records = DatasetCatalog.get(name)
    has_classes = MetadataCatalog.get(name).get("thing_classes")
    if has_classes and any(record.get("annotations") for record in records):
        return BoxEvaluator(name, records, folder)
    return None


def fit_thresholds(model: CaptionModel, head: str, loader: Iterable[list[Record]]) -> None:
    """Hand a head its "object_scores", and the classes that the reference captions mention."""
    # The captions are thrown away, so the shortest search will do.
    searches = model.branch.searches(SearchOptions(beam_size=1, max_length=2), [head])
    lexicon, rows = model.language.lexicon, []
    with inference_context(model):
        for inputs in loader:
            for item, output in zip(inputs, model.caption(inputs, searches), strict=True):
                scores = output["object_scores"].numpy()
                named = [m.category for c in item["captions"] for m in lexicon.find(c)]
                if item["captions"]:
                    rows.append((scores, np.isin(np.arange(len(scores)), named)))
    gathered = zip(*(row for part in comm.all_gather(rows) for row in part), strict=True)
    model.caption_heads[head].fit_thresholds(*map(np.stack, gathered))


def _needs_truth(cfg: CfgNode) -> bool:
    heads = dict(CAPTION_HEADS_REGISTRY)
    return any(getattr(heads.get(x), "needs_truth", False) for x in cfg.MODEL.CAPTION.HEADS)


def inference_folder(cfg: CfgNode, name: str) -> str:
    """Where the results on a data set go."""
    return os.path.join(cfg.OUTPUT_DIR, "inference", name)


def history_of(cfg: CfgNode, model: CaptionModel) -> dict[str, Any]:
    """The `provenance` of MODEL.WEIGHTS, and of the weights that the detector loads by itself."""
    history = provenance(cfg, cfg.MODEL.WEIGHTS)
    if origin := model.origin:
        history |= {"origin": origin, "train2017": history["train2017"] or saw_train2017(origin)}
    return history


def columns_of(results: dict[str, Any], first: str) -> dict[str, dict[str, Any]]:
    """A table's columns for one evaluation; `first` names its first head."""
    return by_head(results, first, mark=", leaked" if UNSEEN in results else "")


def _report(
    cfg: CfgNode,
    model: CaptionModel,
    name: str,
    results: dict[str, Any],
    leaks: Leaks,
    tokenizer: str | None,
) -> None:
    """Log a data set's results, and write them with how they came about.

    Args:
        name: the data set.
        results: what its evaluators returned.
        leaks: its images that the model has seen.
        tokenizer: what split the captions for the scores.
    """
    options = cfg.MODEL.CAPTION
    logger.info("Results on %s:\n%s", name, format_table(columns_of(results, options.HEADS[0])))
    source, part = MetadataCatalog.get(name).get("caption_sources", (None, None))
    keys = "HEADS", "BEAM_SIZE", "TOP_BEAMS", "MAX_LENGTH", "SOURCE", "SUBSTITUTES", "REGIONS"
    record = {
        "version": FORMAT_VERSION,
        "split": {
            "name": name,
            "file": source and source.split,
            "part": part,
            "held out": options.HELD_OUT,
            "detections": detection_file(cfg, name) or None,
        },
        "search": {key: options[key] for key in (*keys, *options.HEADS) if key in options},
        "weights": {
            "file": cfg.MODEL.WEIGHTS,
            "steps": int(model.caption_steps),
            "detector from": history_of(cfg, model)["origin"],
            "precision": model.execution.inference_type(model.device),
        },
        "tokenizer": tokenizer,
        "leaks": leaks.counts,
        "leaked": leaks.unseen is not None,
        "unseen images": None if leaks.unseen is None else len(leaks.unseen),
        "results": results,
    }
    write_json(os.path.join(inference_folder(cfg, name), "metrics.json"), record)
