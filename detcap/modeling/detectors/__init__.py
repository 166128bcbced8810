"""Sources of detections and feature maps. Importing them registers them."""

from .base import DETECTOR_REGISTRY, Detector
from .function import FunctionDetector
from .given import GivenBoxes
from .given_regions import GivenRegions
from .on_demand import DetrOnDemand

__all__ = [
    "DETECTOR_REGISTRY",
    "Detector",
    "DetrOnDemand",
    "FunctionDetector",
    "GivenBoxes",
    "GivenRegions",
]
