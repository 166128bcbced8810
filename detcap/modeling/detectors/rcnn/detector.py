"""Detectron2's two-stage detectors, by either path on the same weights."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from ....batching.detections import from_instances
from ....batching.images import Input, Padding, Size, image_sizes, normalise, pad_images
from ....batching.training import TrainingBatch
from ....layers.casts import cast_together
from ....structures import Losses, Maps, PaddedDetections
from ...backbone.folding import feature_shapes, trunk_of
from ..folded import FoldedDetector
from . import fixed, fixed_losses, stock
from .rpn_maps import rpn_head


class Normaliser(nn.Module):
    """Subtracts the pixels' mean and divides by their spread. Checkpoints hold neither."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
        return normalise(images, sizes, self.mean, self.std)


class RCNN(FoldedDetector):
    """A backbone, an RPN and ROI heads: the modules of a `GeneralizedRCNN`, under its names."""

    def __init__(
        self,
        backbone: Any,
        proposal_generator: Any,
        roi_heads: Any,
        normaliser: Normaliser,
        padding: Padding,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.proposal_generator = proposal_generator
        self.roi_heads = roi_heads
        self.normaliser = normaliser
        self.padding = padding
        self.stride = max(backbone.size_divisibility, 1)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return feature_shapes(self.backbone)

    def features(self, images: Tensor, sizes: Tensor) -> Maps:
        """All feature maps of a padded batch."""
        return self.run_backbone(self.normaliser(images, sizes), rpn_head(self.proposal_generator))

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        images, sizes = pad_images(inputs, shape, self.normaliser.mean.device)
        features, batch = self.features(images, sizes), ImageList(images, image_sizes(inputs))
        return features, stock.detect(self.proposal_generator, self.roi_heads, batch, features)

    def detect_fixed(
        self, images: Tensor, sizes: Tensor, candidates: int
    ) -> tuple[Maps, PaddedDetections, Tensor]:
        stages, trunk = (self.proposal_generator, self.roi_heads), trunk_of(self.backbone)
        pyramid = [x for x in self.backbone.children() if trunk not in (x, self.backbone)]
        with cast_together([*pyramid, *stages], images):
            features = self.features(images, sizes)
            return features, *fixed.detect(*stages, features, sizes, candidates)

    def losses(
        self, batch: TrainingBatch, feature: str, min_score: float
    ) -> tuple[Losses, Maps, PaddedDetections]:
        assert batch.images is not None
        features = self.features(batch.images, batch.sizes)
        stages, targets = (self.proposal_generator, self.roi_heads), batch.targets
        if batch.stock is None:
            truth = fixed_losses.TrueBoxes(batch.boxes, targets.box_labels, targets.has_boxes)
            losses, found = fixed_losses.train_step(
                *stages, features, batch.sizes, None if self.frozen else truth, min_score
            )
            return losses, features, found
        inputs = batch.stock.inputs
        images = ImageList(batch.images, image_sizes(inputs))
        if self.frozen:
            return {}, features, from_instances(stock.detect(*stages, images, features))
        boxes = [x["instances"].to(images.device) if "instances" in x else None for x in inputs]
        losses, instances = stock.train_step(*stages, images, features, boxes)
        return losses, features, from_instances(instances)

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        stages = self.proposal_generator, self.roi_heads
        if training:
            return fixed_losses.unsupported(*stages, min_score, self.frozen)
        return fixed.unsupported(*stages)

    def parts(self) -> dict[str, nn.Module]:
        return dict(self.named_children())
