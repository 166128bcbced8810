"""Building a trained model for inference, and refusing weights that leave a part random."""

import re
from collections.abc import Collection
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_model

from ..modeling.base import CaptionModel
from ..modeling.stored_language import NEW_HEADS, heads_file
from ..utils.stored import read_stored
from .checkpointer import CaptionCheckpointer


def load_trained(cfg: CfgNode, model: CaptionModel | None = None) -> CaptionModel:
    """The config's model, or the given one, with all of its weights loaded, in eval mode."""
    model = build_model(cfg) if model is None else model
    checkpointer, weights = CaptionCheckpointer(model, cfg=cfg), cfg.MODEL.WEIGHTS
    checkpointer.load(weights)
    # Heads from another file were loaded, and checked, when the model was built.
    heads = heads_file(cfg, weights) in (weights, NEW_HEADS)
    check_loaded(checkpointer.unloaded, weights, heads=heads, detector=True)
    return model.eval()


def load_with_detector(cfg: CfgNode, detector_weights: str) -> CaptionModel:
    """Like `load_trained`, with the heads from MODEL.WEIGHTS and the detector from another file."""
    model = build_model(cfg)
    checkpointer = _UnderHeads(model)
    checkpointer.heads = read_stored(cfg.MODEL.WEIGHTS, mapped=False)["model"]
    checkpointer.load(detector_weights)
    check_loaded(checkpointer.unloaded, detector_weights, heads=False, detector=True)
    check_loaded(checkpointer.unloaded, cfg.MODEL.WEIGHTS, heads=True, detector=False)
    return model.eval()


class _UnderHeads(CaptionCheckpointer):
    heads: dict[str, Any]

    def _load_model(self, checkpoint: dict[str, Any]) -> Any:
        unused = ["caption"]
        if not getattr(getattr(self.model, "roi_heads", None), "mask_on", True):
            unused += ["roi_heads.mask_head.", "roi_heads.keypoint_head."]
        state = {k: x for k, x in checkpoint["model"].items() if not k.startswith(tuple(unused))}
        return super()._load_model(checkpoint | {"model": state | self.heads})


def check_loaded(unloaded: list[str], weights: str, *, heads: bool, detector: bool) -> None:
    """Refuse weights that leave a part at random when nothing is going to train it.

    Args:
        unloaded: the model's keys that the weights did not fill.
        weights: their name, for the message.
        heads, detector: whether that part must be whole.
    """
    for wanted, is_caption, part in (detector, False, "detector"), (heads, True, "caption heads"):
        missing = [key for key in unloaded if key.startswith("caption") == is_caption]
        if wanted and missing:
            raise ValueError(
                f"MODEL.WEIGHTS {weights!r} lacks {len(missing)} weights of the {part}, or has "
                f"them in other sizes, such as {missing[-1]}; use a checkpoint of this config"
            )


def check_start(keys: Collection[str], unloaded: Collection[str], weights: str) -> None:
    """Refuse weights to train from that are not meant for this detector.

    Args:
        keys: those of the model's state dict.
        unloaded: those that the weights did not fill.
        weights: their name. With "", starting at random is meant.
    """
    layers = {key for key in keys if key.endswith("weight") and not key.startswith("caption")}
    loaded = layers - set(unloaded)
    if weights and layers and not loaded:
        raise ValueError(
            f"MODEL.WEIGHTS {weights} gives the detector nothing. Name a detector's or a "
            'backbone\'s weights, or "" to start at random; caption heads go in '
            "MODEL.CAPTION.WEIGHTS. If the names lack a prefix, add ?matching_heuristics=True."
        )
    blocks, filled = (_resnet_blocks(x) for x in (layers, loaded))
    stages = {stage for stage, _ in filled}
    if empty := sorted(block for block in blocks - filled if block[0] in stages):
        raise ValueError(
            f"MODEL.WEIGHTS {weights} holds a shallower ResNet, and leaves {len(empty)} blocks "
            f"random, such as {'.'.join(empty[0])}; check MODEL.RESNETS.DEPTH"
        )


def _resnet_blocks(keys: Collection[str]) -> set[tuple[str, str]]:
    matches = (re.match(r"(.*\bres\d)\.(\d+)\.", key) for key in keys)
    return {(match[1], match[2]) for match in matches if match}
