"""Tensors that pass between stages, and the plain objects that users give and get."""

from .captions import Box, Caption, Grounding, Guide, Record, Word
from .search import SearchOptions
from .tensors import CaptionTargets, Detected, Detections, Guides, Losses, Maps, Regions, Requests

__all__ = [
    "Box",
    "Caption",
    "CaptionTargets",
    "Detected",
    "Detections",
    "Grounding",
    "Guide",
    "Guides",
    "Losses",
    "Maps",
    "Record",
    "Regions",
    "Requests",
    "SearchOptions",
    "Word",
]
