"""Building a trained model for inference."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_model

from ..modeling.base import CaptionModel
from ..utils.stored import read_stored
from .checkpointer import CaptionCheckpointer


def load_trained(cfg: CfgNode, model: CaptionModel | None = None) -> CaptionModel:
    """The config's model, or the given one, with all of its weights loaded, in eval mode."""
    model = build_model(cfg) if model is None else model
    checkpointer = CaptionCheckpointer(model)
    checkpointer.load(cfg.MODEL.WEIGHTS)
    check_loaded(checkpointer.unloaded, cfg.MODEL.WEIGHTS, heads=True, detector=True)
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
    """Refuse weights that leave a part at random when nothing is going to train it."""
    for wanted, is_caption, part in (detector, False, "detector"), (heads, True, "caption heads"):
        missing = [key for key in unloaded if key.startswith("caption") == is_caption]
        if wanted and missing:
            raise ValueError(
                f"MODEL.WEIGHTS {weights!r} lacks {len(missing)} weights of the {part}, or has "
                f"them in other sizes, such as {missing[-1]}; use a checkpoint of this config"
            )
