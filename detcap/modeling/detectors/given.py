"""No detector: every input brings its boxes."""

from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.structures import Instances

from ...batching.images import Input, Size
from ...structures import Maps
from .base import DETECTOR_REGISTRY, Detector


@DETECTOR_REGISTRY.register()
class GivenBoxes(Detector):
    """Stands in for the detector of heads that see no pixels. It has no weights and no maps.

    Training and evaluation read their boxes from the annotations, and open no photo.
    """

    def __init__(self, cfg: CfgNode | None = None, class_names: Sequence[str] = ()) -> None:
        super().__init__()

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        # A batch in which all inputs have boxes never comes here.
        item = next((x for x in inputs if x.get("detections") is None), inputs[0])
        raise ValueError(
            f'{item.get("file_name", "an input")} brings no "detections", and this model has no '
            "detector; give it boxes, or set MODEL.CAPTION.DETECTOR"
        )

    def needs_stock(self, training: bool, min_score: float) -> str:
        return "the boxes are given"
