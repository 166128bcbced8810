"""Sources of detections and feature maps. Importing them registers them."""

from .base import DETECTOR_REGISTRY, Detector
from .given import GivenBoxes
from .on_demand import DetrOnDemand

__all__ = ["DETECTOR_REGISTRY", "Detector", "DetrOnDemand", "GivenBoxes"]
