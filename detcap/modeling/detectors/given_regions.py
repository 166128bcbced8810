"""No detector: every input brings regions that were extracted beforehand, with their features."""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F

from ...batching.images import Input, Size
from ...config import within
from ...layers.boxes import area, pairwise_iou, take
from ...structures import Maps
from .base import DETECTOR_REGISTRY, Detector

LISTED = "regions"


@DETECTOR_REGISTRY.register()
class GivenRegions(Detector):
    """Stands in for the detector behind DATASETS.REGION_FEATURES. Its one map is "regions"."""

    def __init__(self, cfg: CfgNode, class_names: Sequence[str] = ()) -> None:
        super().__init__()
        options, key = cfg.MODEL.CAPTION, "MODEL.CAPTION"
        if options.FEATURES or options.REGIONS.IN_FEATURE != LISTED:
            raise ValueError(f'GivenRegions needs {key}.REGIONS.IN_FEATURE "{LISTED}" alone')
        self._channels = within(f"{key}.REGIONS.CHANNELS", options.REGIONS.CHANNELS, 1)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {LISTED: ShapeSpec(channels=self._channels, stride=0)}  # a list has no stride

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        raise ValueError(
            "this model reads region features, not photos; evaluate it with "
            "`detcap train --eval-only` and DATASETS.REGION_FEATURES"
        )


def pool_listed(listed: Tensor, boxes: Tensor, size: int, grid: bool) -> Tensor:
    """RoIAlign's counterpart for a list of regions: (B, N, size * size, channels).

    Args:
        listed: (B, channels + 4, regions, 1) features and boxes, padded by repeating the last.
        boxes: (B, N, 4). Each gets the features of the region that it overlaps most.
        grid: cut the one box into cells instead. Each is the mean of the regions, weighted by the
            share of them that lies in it.
    """
    rows = listed[..., 0].mT
    features, own = rows[..., :-4], rows[..., -4:]
    if not grid:
        return take(features, pairwise_iou(boxes, own).argmax(-1))[:, :, None]
    edges = torch.linspace(0, 1, size + 1, device=boxes.device)[:, None] * boxes[:, :, None, 2:]
    clipped = edges.clamp(own[:, :, None, :2], own[:, :, None, 2:])  # (B, regions, size + 1, 2)
    widths, heights = clipped.diff(dim=2).unbind(-1)
    real = F.pad((rows[:, 1:] != rows[:, :-1]).any(-1), (1, 0), value=True)
    weights = (heights[..., None] * widths[:, :, None]).flatten(2).mT
    weights = weights * (real / area(own).clamp(min=1e-6))[:, None]
    return (F.normalize(weights, p=1, dim=-1) @ features)[:, None]
