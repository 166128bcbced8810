"""The heads that a branch is given: by a config, by name, or built already."""

from collections.abc import Mapping, Sequence

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec

from ..config import one_of
from ..text.language import Language
from .decoders import Decoder
from .heads import CAPTION_HEADS_REGISTRY, CaptionHead, build_caption_heads
from .regions import RegionPooler
from .stored_export import default_config

Heads = Sequence[str | CaptionHead] | Mapping[str, CaptionHead]


def heads_of_config(cfg: CfgNode, shape: ShapeSpec, language: Language) -> dict[str, CaptionHead]:
    """Those of MODEL.CAPTION.HEADS, each with its entry of HEAD_ARGUMENTS if it has one.

    Args:
        cfg: the model's.
        shape: of the map that they read.
        language: their classes and words.
    """
    names, known = cfg.MODEL.CAPTION.HEADS, dict(CAPTION_HEADS_REGISTRY)
    entries = {x["NAME"]: x for x in cfg.MODEL.CAPTION.get("HEAD_ARGUMENTS", ())}
    usual, heads = [name for name in names if name not in entries], {}
    if usual or not names:
        heads = build_caption_heads(cfg, shape, language, usual)
    for name in (name for name in names if name in entries):
        kind = one_of(f"the registered class of the head {name}", entries[name]["TYPE"], known)
        heads[name] = known[kind](cfg, shape, language, **entries[name]["ARGUMENTS"])
    return {name: heads[name] for name in names}


def named_heads(
    heads: Heads, language: Language, pooler: RegionPooler, max_length: int
) -> Mapping[str, CaptionHead]:
    """Built and checked heads by their names.

    Args:
        heads: as `CaptionBranch` takes them.
        language, pooler, max_length: the branch's.
    """

    def built(head: str | CaptionHead) -> CaptionHead:
        if not isinstance(head, str):
            return head
        cfg = default_config()
        cfg.MODEL.CAPTION.MAX_LENGTH = max_length
        if not pooler.shape.channels:
            cfg.MODEL.CAPTION.DECODER.NAME = "TransformerDecoder"
        return build_caption_heads(cfg, pooler.shape, language, [head])[head]

    if not isinstance(heads, Mapping):
        listed = [heads] if isinstance(heads, str | CaptionHead) else list(heads)
        names = [x if isinstance(x, str) else type(x).__name__ for x in listed]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"heads is {names}; give one or more, or a dict to name twins")
        heads = dict(zip(names, map(built, listed), strict=True))
    for name, head in heads.items():
        own = getattr(head, "language", language)
        if own is not language and (difference := language.difference(own)):
            raise ValueError(f"the head {name} has another language: {difference}")
        for part in head.modules():
            if isinstance(part, Decoder) and part.sizes.channels not in (0, pooler.shape.channels):
                raise ValueError(
                    f"the head {name} reads {part.sizes.channels} channels, but the map "
                    f"{pooler.in_feature!r} has {pooler.shape.channels}; build it with that many"
                )
    return heads
