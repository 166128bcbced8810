"""Readers of annotation and result files."""

from .captions import match_results
from .detections import category_names, detections_for, detections_key, load_detections
from .rows import Keys
from .sources import load_dataset

__all__ = [
    "Keys",
    "category_names",
    "detections_for",
    "detections_key",
    "load_dataset",
    "load_detections",
    "match_results",
]
