"""The networks that read an image and write words. Importing them registers them."""

from .base import DECODER_REGISTRY, Decoded, Decoder, DecoderSizes, Memory, build_decoder
from .transformer import TransformerDecoder
from .updown import UpDownDecoder

__all__ = [
    "DECODER_REGISTRY",
    "Decoded",
    "Decoder",
    "DecoderSizes",
    "Memory",
    "TransformerDecoder",
    "UpDownDecoder",
    "build_decoder",
]
