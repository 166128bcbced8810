"""Where weights came from, and which images they learned from."""

import os
import re
from typing import Any

from detectron2.config import CfgNode

from ..data.seen import SeenImages
from ..modeling.stored_language import NEW_HEADS, heads_file, start_mark
from ..utils.stored import read_pickle, read_stored, weights_file

# The zoo's COCO and LVIS models, by their folder or file name, and the hub's DETR.
_SAW_TRAIN2017 = re.compile(r"(COCO|LVISv[\d.]+)-\w+/|model_final_[0-9a-f]{6}\.pkl|detr-resnet")


def provenance(cfg: CfgNode, weights: str) -> dict[str, Any]:
    """The history of a model that loads `weights`, as checkpoints and exports store it.

    Returns:
        "origin": the weights that the detector first started from.
        "train2017": whether those learned from COCO train2017.
        "seen": the `SeenImages` of all later training, if it was recorded.
        "heads_start": a hash of the MODEL.CAPTION.WEIGHTS that the heads started from, if any.
    """
    stored = read_stored(weights).get("detcap")
    origin = weights or cfg.MODEL.CAPTION.DETECTOR if stored is None else _origin(stored)
    found = {key: stored[key] for key in ("seen", "heads_start") if stored and key in stored}
    found["origin"] = origin
    found["train2017"] = (
        (stored or {}).get("train2017") or saw_train2017(origin) or _is_from_zoo(weights)
    )
    if (heads := heads_file(cfg, weights)) != weights:
        found["heads_start"] = start_mark(heads)
        about = {} if heads == NEW_HEADS else read_stored(heads).get("detcap", {})
        if "seen" in about:
            found = with_seen(found, SeenImages.from_json(about["seen"]))
    return found


def with_seen(history: dict[str, Any], images: SeenImages) -> dict[str, Any]:
    """A `provenance` to which more images are added."""
    if "seen" in history:
        images |= SeenImages.from_json(history["seen"])
    return history | {"seen": images.to_json()}


def saw_train2017(name: str) -> bool:
    """Whether this is the name of published weights that learned from COCO train2017."""
    return bool(_SAW_TRAIN2017.search(name))


def _origin(stored: dict[str, Any]) -> str:
    if "origin" in stored:
        return stored["origin"]
    return CfgNode.load_cfg(stored["config"]).MODEL.WEIGHTS if stored.get("config") else ""


def _is_from_zoo(weights: str) -> bool:
    """Recognises a zoo's model that was renamed."""
    path = weights_file(weights)
    is_pickle = path.endswith(".pkl") and os.path.isfile(path)
    return is_pickle and read_pickle(path).get("__author__") == "Detectron2 Model Zoo"
