"""Tensors that pass between stages, and the plain objects that users give and get."""

from .captions import Box, Caption, Grounding, Guide, Record, SearchOptions, Word
from .tensors import (
    Bonuses,
    CaptionTargets,
    Guides,
    Losses,
    Maps,
    PaddedDetections,
    Precomputed,
    Regions,
    Requests,
    Tags,
)

__all__ = [
    "Bonuses",
    "Box",
    "Caption",
    "CaptionTargets",
    "Grounding",
    "Guide",
    "Guides",
    "Losses",
    "Maps",
    "PaddedDetections",
    "Precomputed",
    "Record",
    "Regions",
    "Requests",
    "SearchOptions",
    "Tags",
    "Word",
]
