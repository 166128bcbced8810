"""Where the weights of a detector came from."""

import os

from detectron2.config import CfgNode

from ..utils.stored import read_stored, weights_file


def origin_of(cfg: CfgNode, weights: str) -> str:
    """The weights that the detector first started from, however many checkpoints lie between."""
    stored = read_stored(weights).get("detcap") if os.path.isfile(weights_file(weights)) else None
    if stored is None:
        return weights or cfg.MODEL.CAPTION.DETECTOR
    if "origin" in stored:
        return stored["origin"]
    return CfgNode.load_cfg(stored["config"]).MODEL.WEIGHTS if stored.get("config") else ""
