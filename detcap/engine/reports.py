"""What an evaluation leaves behind: one table in the log, and `metrics.json`."""

import logging
import os
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from ..checkpoint.origin import provenance, saw_train2017
from ..data.build import detection_file
from ..evaluation.leaks import Leaks
from ..evaluation.table import UNSEEN, by_head, format_table
from ..modeling.base import CaptionModel
from ..utils.files import write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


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


def report(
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
