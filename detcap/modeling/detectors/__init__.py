"""Sources of detections and feature maps. Importing them registers them."""

from .base import DETECTOR_REGISTRY, Detector
from .given import GivenBoxes

__all__ = ["DETECTOR_REGISTRY", "Detector", "GivenBoxes"]
