"""From detections and feature maps to the regions that heads see."""

from typing import Any

import torch
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ..batching.detections import widen
from ..config import one_of, within
from ..layers.boxes import (
    SAME_OBJECT,
    extents,
    nms_mask,
    nms_mask_cpu,
    nonempty,
    pairwise_iou,
    take,
)
from ..layers.masks import front
from ..layers.roi_align import dense_roi_align
from ..structures import Maps, PaddedDetections, Regions

_KEY = "MODEL.CAPTION.REGIONS"


class OwnPooling(ShapeSpec):
    """The shape of a feature map that has no stride, and so says how it is pooled."""

    def pool(self, feature: Tensor, boxes: Tensor, frame: Tensor, size: int, grid: bool) -> Tensor:
        """What takes the place of RoIAlign.

        Args:
            feature: (B, channels, h, w) the inputs' maps, padded by repeating their edges.
            boxes: (B, N, 4) in pixels.
            frame: (B, 1, 4) each image's width, height, width and height.
            size: the cells along each side of a box.
            grid: whether the one box is the whole image.

        Returns:
            (B, N, size * size, channels)
        """
        raise NotImplementedError


def shape_of(in_feature: str, input_shape: dict[str, ShapeSpec]) -> ShapeSpec:
    """The shape of the map that regions are pooled from. The map "" has no channels."""
    shapes = {**input_shape, "": ShapeSpec(channels=0, stride=1)}
    return shapes[one_of(f"{_KEY}.IN_FEATURE", in_feature, shapes)]


class RegionPooler(nn.Module):
    """Chooses an image's regions among its detections, and pools their features by RoIAlign.

    Its arguments are the keys under MODEL.CAPTION.REGIONS, and GRAD_SCALE. With `in_feature` "",
    regions have no features.
    """

    def __init__(
        self,
        in_feature: str,
        input_shape: dict[str, ShapeSpec],
        max_regions: int = 100,
        score_thresh: float = 0.5,
        test_score_thresh: float = 0.0,
        nms_thresh: float = 0.3,
        grid_size: int = 16,
        grad_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.in_feature, self.shape = in_feature, shape_of(in_feature, input_shape)
        self.max_regions = within(f"{_KEY}.MAX_PER_IMAGE", max_regions, 1)
        self.score_thresh = score_thresh
        self.test_score_thresh = max(score_thresh, test_score_thresh)
        self.nms_thresh = nms_thresh
        self.grid_size = within(f"{_KEY}.GRID_SIZE", grid_size, 1)
        self.grad_scale = grad_scale

    def forward(
        self,
        features: Maps,
        found: PaddedDetections,
        sizes: Tensor,
        trim: bool = False,
        min_scores: Tensor | None = None,
    ) -> Regions:
        """Choose regions and pool their features.

        Args:
            features: (B, channels, h, w) maps by name.
            found: (B, D) detections.
            sizes: (B, 2) heights and widths without the padding.
            trim: drop the padding that all images share, which reads from the device.
            min_scores: (B,) each image's own threshold, or NaN for the usual one.
        """
        found = found if trim else widen(found, self.max_regions)
        threshold: Any = self.score_thresh if self.training else self.test_score_thresh
        if min_scores is not None:
            threshold = min_scores.nan_to_num(threshold)[:, None]
        valid = found.mask & (found.scores >= threshold) & nonempty(found.boxes)
        order = found.scores.masked_fill(~valid, -1).argsort(dim=1, descending=True, stable=True)
        boxes, labels, valid = (take(x, order) for x in (found.boxes, found.labels, valid))
        # The operator's first call imports PyTorch's compiler, which takes half a second.
        suppress = nms_mask_cpu if trim and boxes.is_cpu else nms_mask
        keep = suppress(boxes, labels, valid, self.nms_thresh)
        count = min(self.max_regions, max(1, int(keep.sum(1).max()))) if trim else self.max_regions
        chosen = front(keep)[:, :count]
        index, mask = order.gather(1, chosen), keep.gather(1, chosen)

        boxes = take(found.boxes, index).masked_fill(~mask[..., None], 0)
        frame = extents(sizes)
        whole = torch.cat([torch.zeros_like(frame[..., 2:]), frame[..., 2:]], -1)
        return Regions(
            features=self._pool(features, boxes, frame, 1)[:, :, 0],
            boxes=boxes / frame,
            scores=found.scores.gather(1, index).masked_fill(~mask, 0),
            labels=found.labels.gather(1, index) * mask,
            mask=mask,
            detection=index,
            grid=self._pool(features, whole, frame, self.grid_size, grid=True)[:, 0],
        )

    def pick(
        self, features: Maps, found: PaddedDetections, sizes: Tensor, boxes: Tensor
    ) -> Regions:
        """Regions at a user's boxes. Their mask says which of them match a detection.

        Args:
            features, found, sizes: as in `forward`.
            boxes: (B, G, 4) as fractions of the image.
        """
        frame = extents(sizes)
        pixels = boxes * frame
        matches = (pairwise_iou(pixels, found.boxes) > SAME_OBJECT) & found.mask[:, None]
        # One object often has several detections of different classes, so the surest decides.
        scores, index = torch.where(matches, found.scores[:, None], -1).max(-1)
        mask = scores >= 0
        pooled = self._pool(features, pixels, frame, 1)[:, :, 0]
        labels = found.labels.gather(1, index) * mask
        return Regions(
            pooled, boxes, torch.where(mask, scores, 1), labels, mask, index, pooled[:, :0]
        )

    def _pool(
        self, features: Maps, boxes: Tensor, frame: Tensor, size: int, grid: bool = False
    ) -> Tensor:
        if not self.in_feature or not features:  # layouts have no pixels
            return boxes.new_zeros(*boxes.shape[:2], size * size, self.shape.channels)
        feature = features[self.in_feature]
        if isinstance(self.shape, OwnPooling):
            return self.shape.pool(feature, boxes, frame, size, grid)
        feature = feature if self.grad_scale else feature.detach()
        pooled = dense_roi_align(feature, boxes, size, 1 / self.shape.stride)
        if pooled.requires_grad:
            return pooled.detach() + self.grad_scale * (pooled - pooled.detach())
        return pooled
