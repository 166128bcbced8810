"""Building a trained model for inference."""

from detectron2.config import CfgNode
from detectron2.modeling import build_model

from ..modeling.base import CaptionModel
from .checkpointer import CaptionCheckpointer


def load_trained(cfg: CfgNode, model: CaptionModel | None = None) -> CaptionModel:
    """The config's model, or the given one, with all of its weights loaded, in eval mode."""
    model = build_model(cfg) if model is None else model
    checkpointer = CaptionCheckpointer(model)
    checkpointer.load(cfg.MODEL.WEIGHTS)
    check_loaded(checkpointer.unloaded, cfg.MODEL.WEIGHTS, heads=True, detector=True)
    return model.eval()


def check_loaded(unloaded: list[str], weights: str, *, heads: bool, detector: bool) -> None:
    """Refuse weights that leave a part at random when nothing is going to train it."""
    for wanted, is_caption, part in (detector, False, "detector"), (heads, True, "caption heads"):
        missing = [key for key in unloaded if key.startswith("caption") == is_caption]
        if wanted and missing:
            raise ValueError(
                f"MODEL.WEIGHTS {weights!r} lacks {len(missing)} weights of the {part}, or has "
                f"them in other sizes, such as {missing[-1]}; use a checkpoint of this config"
            )
