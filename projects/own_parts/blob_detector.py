"""A detector from outside detcap, with no weights: every bright patch is an object."""

from collections.abc import Sequence
from typing import Any

import cv2
import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

from detcap import DETECTOR_REGISTRY, Detector

STRIDE = 4


@DETECTOR_REGISTRY.register()
class BlobDetector(Detector):
    """It calls each patch a square or a circle, by how much of its box it fills."""

    def __init__(self, cfg: CfgNode, class_names: Sequence[str]) -> None:
        super().__init__()
        self.square, self.circle = map(list(class_names).index, ["square", "circle"])
        self.device = cfg.MODEL.DEVICE

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {"colours": ShapeSpec(channels=3, stride=STRIDE)}

    def detect(
        self, inputs: Sequence[dict[str, Any]], shape: tuple[int, int]
    ) -> tuple[dict[str, Tensor], list[Instances]]:
        images = [item["image"] for item in inputs]
        padded = [F.pad(x, (0, shape[1] - x.shape[2], 0, shape[0] - x.shape[1])) for x in images]
        colours = F.avg_pool2d(torch.stack(padded).to(self.device) / 255, STRIDE, ceil_mode=True)
        return {"colours": colours}, [self._blobs(x).to(self.device) for x in images]

    def _blobs(self, image: Tensor) -> Instances:
        bright = (image.amax(0) > 120).byte().numpy()
        stats = torch.from_numpy(cv2.connectedComponentsWithStats(bright)[2][1:]).float()
        corner, sides, area = stats.split(2, 1)
        return Instances(
            tuple(image.shape[1:]),
            pred_boxes=Boxes(torch.cat([corner, corner + sides], 1)),
            scores=torch.ones(len(stats)),
            pred_classes=torch.where(area[:, 0] > 0.9 * sides.prod(1), self.square, self.circle),
        )
