"""What an evaluation leaves behind: one table in the log, and `metrics.json`."""

import logging
import os
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from ..checkpoint.origin import origin_of
from ..data.build import detection_file
from ..evaluation.table import by_head, format_table
from ..modeling.base import CaptionModel
from ..utils.files import write_json
from .leaks import count_leaks

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def inference_folder(cfg: CfgNode, name: str) -> str:
    """Where the results on a data set go."""
    return os.path.join(cfg.OUTPUT_DIR, "inference", name)


def report(
    cfg: CfgNode, model: CaptionModel, name: str, results: dict[str, Any], **facts: Any
) -> None:
    """Log a data set's results, and write them with how they came about."""
    options = cfg.MODEL.CAPTION
    logger.info("Results on %s:\n%s", name, format_table(by_head(results, options.HEADS[0])))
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
            "detector from": origin_of(cfg, cfg.MODEL.WEIGHTS),
            "precision": model.execution.inference_type(model.device),
        },
        **facts,
        "leaks": count_leaks(cfg, name),
        "results": results,
    }
    write_json(os.path.join(inference_folder(cfg, name), "metrics.json"), record)
