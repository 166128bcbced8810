"""What a caption head is, and the registry of them."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from ...batching.scene import Scene
from ...config import one_of, within
from ...structures import Caption, CaptionTargets, Regions, Requests
from ...text.language import Language
from ..decoders.updown import DecoderSizes
from ..search.penalties import Leaning

CAPTION_HEADS_REGISTRY = Registry("CAPTION_HEADS")
CAPTION_HEADS_REGISTRY.__doc__ = "Called as `obj(cfg, input_shape, language)` for a `CaptionHead`."


class CaptionHead(nn.Module):
    """`forward` and `search` see only tensors, and must not read them back to the host."""

    accepts: tuple[str, ...] = ()
    """The input keys "guides" and "required", where this head acts on them."""
    needs_truth = False
    """Whether inference needs the inputs' ground-truth "instances"."""

    def forward(self, regions: Regions, targets: CaptionTargets) -> dict[str, Tensor]:
        """Losses by name."""
        raise NotImplementedError

    def search(self, regions: Regions, requests: Requests, early_stop: bool = False) -> Any:
        """A tuple of tensors, images first. Only `early_stop` permits reads from the device."""
        raise NotImplementedError

    def decode(self, ids: Any, scene: Scene) -> list[Caption]:
        """Captions from one image's rows of what `search` returned."""
        raise NotImplementedError

    def extras(self, ids: Any) -> dict[str, Any]:
        """Further entries for that image's output."""
        return {}


def search_arguments(cfg: CfgNode, language: Language) -> dict[str, Any]:
    return {
        "language": language,
        "beam_size": within("MODEL.CAPTION.BEAM_SIZE", cfg.MODEL.CAPTION.BEAM_SIZE, 1),
        "max_length": cfg.MODEL.CAPTION.MAX_LENGTH,
        "leaning": Leaning(cfg.MODEL.CAPTION.REPEAT_PENALTY, cfg.MODEL.CAPTION.WORD_BONUS),
    }


def common_arguments(cfg: CfgNode, input_shape: ShapeSpec, language: Language) -> dict[str, Any]:
    """The constructor arguments that all built-in heads take."""
    decoder = cfg.MODEL.CAPTION.DECODER
    sizes = DecoderSizes(
        input_shape.channels,
        decoder.EMBED_DIM,
        decoder.HIDDEN_DIM,
        decoder.ATTENTION_DIM,
        decoder.LOCATION_DIM,
        decoder.DROPOUT,
        decoder.FEATURE_DROPOUT,
    )
    return {**search_arguments(cfg, language), "sizes": sizes}


def build_caption_heads(
    cfg: CfgNode, input_shape: ShapeSpec, language: Language
) -> dict[str, CaptionHead]:
    names, known = cfg.MODEL.CAPTION.HEADS, [name for name, _ in CAPTION_HEADS_REGISTRY]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"MODEL.CAPTION.HEADS is {names}; list one or more of {known}, once each")
    builders = [CAPTION_HEADS_REGISTRY.get(one_of("MODEL.CAPTION.HEADS", n, known)) for n in names]
    return {n: build(cfg, input_shape, language) for n, build in zip(names, builders, strict=True)}
