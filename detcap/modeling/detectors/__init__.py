"""Sources of detections and feature maps. Importing them registers them."""

from ...data.declarations import DETECTOR_REGISTRY
from .base import Detector, GivenBoxes
from .detr import DetrOnDemand
from .function import FunctionDetector

__all__ = ["DETECTOR_REGISTRY", "Detector", "DetrOnDemand", "FunctionDetector", "GivenBoxes"]
