"""No detector: every input brings its boxes."""

from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.structures import Instances

from ...batching.detections import no_detections
from ...batching.images import Input, Size, image_sizes
from ...structures import Maps
from .base import DETECTOR_REGISTRY, Detector


@DETECTOR_REGISTRY.register()
class GivenBoxes(Detector):
    """Stands in for a detector where boxes come with the inputs. It has no weights and no maps.

    Unless MODEL.CAPTION.FEATURES is set, training and evaluation open no photo, and take the
    annotations' boxes where no detection file is named.
    """

    needs_boxes = True
    for_photos = "DetrOnDemand"

    def __init__(self, cfg: CfgNode | None = None, class_names: Sequence[str] = ()) -> None:
        super().__init__()

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        return {}, [no_detections(size) for size in image_sizes(inputs)]

    def needs_stock(self, training: bool, min_score: float) -> str:
        return "the boxes are given"
