"""RoIAlign over padded batches of boxes."""

from collections.abc import Sequence

import torch
import torchvision
from detectron2.modeling.poolers import ROIPooler
from torch import Tensor

from .boxes import area


def roi_align(
    feature: Tensor,
    boxes: Tensor,
    size: tuple[int, int],
    scale: float,
    sampling_ratio: int = 0,
    aligned: bool = True,
) -> Tensor:
    """Pool (B, N, 4) boxes from one (B, C, H, W) map into (B, N, C, *size)."""
    batch, count = boxes.shape[:2]
    image = torch.arange(batch, dtype=boxes.dtype, device=boxes.device)
    rois = torch.cat([image[:, None, None].expand(-1, count, 1), boxes], -1).flatten(0, 1)
    # The kernel takes boxes in the map's type, and half precision would round them.
    pooled = torchvision.ops.roi_align(feature.float(), rois, size, scale, sampling_ratio, aligned)
    return pooled.unflatten(0, (batch, count))


def multilevel_roi_align(pooler: ROIPooler, features: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """What a Detectron2 pooler computes, without splitting the boxes by level."""
    relative = area(boxes).sqrt() / pooler.canonical_box_size
    levels = (pooler.canonical_level + torch.log2(relative + 1e-8)).floor()
    levels = levels.clamp(pooler.min_level, pooler.max_level) - pooler.min_level
    result = None
    for level, (feature, spec) in enumerate(zip(features, pooler.level_poolers, strict=True)):
        here = (levels == level)[..., None]
        # Boxes of other levels shrink to a point, which takes no time to sample.
        pooled = roi_align(
            feature,
            boxes * here,
            pooler.output_size,
            spec.spatial_scale,
            spec.sampling_ratio,
            spec.aligned,
        )
        result = pooled if result is None else torch.where(here[..., None, None], pooled, result)
    assert result is not None
    return result
