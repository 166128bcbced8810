"""Tensors that pass between stages, and the plain objects that users give and get."""

from .captions import Box, Caption, Grounding, Guide, Record
from .tensors import CaptionTargets, Detected, Detections, Guides, Regions, Requests

__all__ = [
    "Box",
    "Caption",
    "CaptionTargets",
    "Detected",
    "Detections",
    "Grounding",
    "Guide",
    "Guides",
    "Record",
    "Regions",
    "Requests",
]
