"""Caption heads. Importing them registers them."""

from .base import CAPTION_HEADS_REGISTRY, CaptionHead, build_caption_heads
from .cgo.head import CGO
from .nbt.head import NBT
from .sequence import SequenceHead, UpDown

__all__ = [
    "CAPTION_HEADS_REGISTRY",
    "CGO",
    "NBT",
    "CaptionHead",
    "SequenceHead",
    "UpDown",
    "build_caption_heads",
]
