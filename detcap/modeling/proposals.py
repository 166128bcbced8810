"""Detections for caption heads while an R-CNN trains."""

from collections.abc import Sequence

import torch
from detectron2.structures import ImageList, Instances
from torch import nn

from ..structures import Maps
from .detectors.base import evaluating


def detect_proposals(
    roi_heads: nn.Module, images: ImageList, features: Maps, proposals: Sequence[Instances]
) -> list[Instances]:
    """What an R-CNN detects among its proposals, in training too, where it gives only losses.

    The ROI heads run once more, in eval mode and without gradients, and are left as they were.

    Args:
        roi_heads: Detectron2's `ROIHeads`.
        images, features, proposals: what they are called with.
    """
    # In half precision, Detectron2's RoIAlign rounds the boxes.
    with torch.no_grad(), evaluating(roi_heads), torch.autocast(images.device.type, enabled=False):
        maps = {name: feature.float() for name, feature in features.items()}
        return roi_heads(images, maps, list(proposals))[0]
