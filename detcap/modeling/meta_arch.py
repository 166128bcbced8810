"""Faster R-CNN and caption heads on one backbone pass."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, GeneralizedRCNN
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from ..batching import detections as given
from ..batching.images import Input, Padding, Size, image_sizes, normalise, pad_images, round_up
from ..batching.training import TrainingBatch
from ..config import overridden
from ..structures import Detections, Requests
from .backbone.folding import feature_shapes
from .base import CaptionModel, Losses, Maps, caption_arguments
from .detectors.rcnn import fixed, fixed_losses, stock
from .inference import CaptionIds
from .language import build_language, check_class_count


@META_ARCH_REGISTRY.register()
class CaptionRCNN(CaptionModel):
    """Checkpoints pass to and from `GeneralizedRCNN`, whose modules these are."""

    proposal_generator: Any
    roi_heads: Any
    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        proposal_generator: nn.Module,
        roi_heads: nn.Module,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        **captioning: Any,
    ) -> None:
        """The other arguments are `CaptionModel`'s."""
        parts = {"proposal_generator": proposal_generator, "roi_heads": roi_heads}
        super().__init__({"backbone": backbone, **parts}, **captioning)
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(-1, 1, 1), False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(-1, 1, 1), False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        language = build_language(cfg)
        if cfg.MODEL.ROI_HEADS.NUM_CLASSES == 0:
            cfg = overridden(cfg, ["MODEL.ROI_HEADS.NUM_CLASSES", len(language.class_names)])
        check_class_count(language, cfg.MODEL.ROI_HEADS.NUM_CLASSES, "MODEL.ROI_HEADS.NUM_CLASSES")
        detector = GeneralizedRCNN.from_config(cfg)
        del detector["vis_period"]
        if detector["proposal_generator"] is None:
            raise ValueError("CaptionRCNN needs an RPN; set MODEL.PROPOSAL_GENERATOR.NAME")
        stride = max(detector["backbone"].size_divisibility, 1)
        if cfg.INPUT.PAD_STEP < 1 or cfg.INPUT.PAD_STEP % stride:
            raise ValueError(f"INPUT.PAD_STEP must be a multiple of the backbone's {stride}")
        usual_side = round_up(cfg.INPUT.MIN_SIZE_TEST, max(stride, 32))
        return {
            **detector,
            **caption_arguments(cfg, feature_shapes(detector["backbone"]), language),
            "padding": Padding(usual_side, cfg.INPUT.PAD_STEP),
        }

    def forward_fixed(
        self, images: Tensor, sizes: Tensor, requests: Requests, eager: bool = False
    ) -> tuple[Detections, CaptionIds, Tensor]:
        """The function that one CUDA graph holds: padded pixels to detections and caption ids.

        The last result flags the images that need the stock path. `eager` gives the same
        captions with less work, but reads from the device.
        """
        features = self.features(images, sizes)
        found, overflow = fixed.detect(
            self.proposal_generator, self.roi_heads, features, sizes, self.execution.nms_candidates
        )
        found = given.choose(requests.use_detector, found, requests.given)
        ids = self.search(features, found, sizes, requests, eager)
        return found, ids, overflow & requests.use_detector

    def features(self, images: Tensor, sizes: Tensor) -> Maps:
        return self.run_backbone(normalise(images, sizes, self.pixel_mean, self.pixel_std))

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        images, sizes = pad_images(inputs, shape, self.device)
        features, batch = self.features(images, sizes), ImageList(images, image_sizes(inputs))
        return features, stock.detect(self.proposal_generator, self.roi_heads, batch, features)

    def detection_losses(self, batch: TrainingBatch) -> tuple[Losses, Maps, Detections]:
        assert batch.images is not None
        features = self.features(batch.images, batch.sizes)
        detector = self.proposal_generator, self.roi_heads
        if batch.stock is None:
            truth = fixed_losses.TrueBoxes(
                batch.boxes, batch.targets.box_labels, batch.targets.has_boxes
            )
            min_score = self.region_pooler.score_thresh
            losses, found = fixed_losses.train_step(
                *detector, features, batch.sizes, None if self.freeze_detector else truth, min_score
            )
            return losses, features, found
        images = ImageList(batch.images, image_sizes(batch.stock.inputs))
        if self.freeze_detector:
            return {}, features, given.from_instances(stock.detect(*detector, images, features))
        boxes = [
            x["instances"].to(self.device) if "instances" in x else None for x in batch.stock.inputs
        ]
        losses, instances = stock.train_step(*detector, images, features, boxes)
        return losses, features, given.from_instances(instances)

    def needs_stock(self, training: bool) -> str | None:
        detector = self.proposal_generator, self.roi_heads
        if not training:
            return fixed.unsupported(*detector)
        min_score = self.region_pooler.score_thresh
        return fixed_losses.unsupported(*detector, min_score, self.freeze_detector)
