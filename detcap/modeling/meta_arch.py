"""The meta-architectures that a config can name: a detector with a `CaptionBranch` each."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from detectron2.config import CfgNode, configurable, get_cfg
from detectron2.layers import ShapeSpec
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, GeneralizedRCNN
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from ..batching.detections import from_instances
from ..batching.images import Input, Padding, Size, image_sizes, normalise, pad_images, round_up
from ..batching.training import TrainingBatch
from ..config import add_detcap_config, merge_options, one_of, overridden
from ..layers.copies import cast_together
from ..runtime.execution import Execution
from ..structures import Losses, Maps, PaddedDetections
from ..text.language import Language
from .backbone.folding import BackboneRunner, feature_shapes, trunk_of
from .base import CaptionModel
from .branch import CaptionBranch
from .detectors import DETECTOR_REGISTRY, Detector, FunctionDetector
from .detectors.base import FoldedBackbone
from .detectors.detr import Detr, names_detr
from .detectors.rcnn import fixed, fixed_losses, stock
from .detectors.wrapped import Wrapped
from .encoders.build import build_encoder
from .stored_language import check_class_count, language_for, load_heads, with_head_sizes


@META_ARCH_REGISTRY.register()
class CaptionRCNN(CaptionModel):
    """Faster, Mask, Cascade or C4 R-CNN with caption heads, on one backbone pass.

    Checkpoints pass to and from `GeneralizedRCNN`, whose modules it has.
    """

    backbone: Any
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
        padding: Padding | None = None,
        **captioning: Any,
    ) -> None:
        """
        Args:
            backbone, proposal_generator, roi_heads, pixel_mean, pixel_std: as in `GeneralizedRCNN`.
            padding: the shapes that images are padded to.
            captioning: `branch`, and the other arguments of `CaptionModel`.
        """
        stages = {"proposal_generator": proposal_generator, "roi_heads": roi_heads}
        super().__init__({"backbone": backbone, **stages}, **captioning)
        for name, values in ("pixel_mean", pixel_mean), ("pixel_std", pixel_std):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)
        self.padding, self.stride = padding or Padding(), max(backbone.size_divisibility, 1)
        self._folded = FoldedBackbone()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        cfg = with_head_sizes(cfg)
        language = language_for(cfg)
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
            **_head_arguments(cfg, feature_shapes(detector["backbone"]), language),
            "padding": Padding(usual_side, cfg.INPUT.PAD_STEP),
        }

    def features(self, images: Tensor, sizes: Tensor) -> Maps:
        """All feature maps of (B, 3, H, W) padded images, with (B, 2) heights and widths."""
        pixels = normalise(images, sizes, self.pixel_mean, self.pixel_std)
        return self.run_backbone(pixels, stock.rpn_head(self.proposal_generator))

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        images, sizes = pad_images(inputs, shape, self.device)
        features, batch = self.features(images, sizes), ImageList(images, image_sizes(inputs))
        return features, stock.detect(*self._stages, batch, features)

    def detect_fixed(self, images: Tensor, sizes: Tensor) -> tuple[Maps, PaddedDetections, Tensor]:
        trunk, candidates = trunk_of(self.backbone), self.execution.nms_candidates
        pyramid = [x for x in self.backbone.children() if trunk not in (x, self.backbone)]
        with cast_together([*pyramid, *self._stages], images):
            features = self.features(images, sizes)
            return features, *fixed.detect(*self._stages, features, sizes, candidates)

    def detector_losses(self, batch: TrainingBatch) -> tuple[Losses, Maps, PaddedDetections]:
        assert batch.images is not None
        features, targets = self.features(batch.images, batch.sizes), batch.targets
        if batch.stock is None:
            truth = fixed_losses.TrueBoxes(batch.boxes, targets.box_labels, targets.has_boxes)
            losses, found = fixed_losses.train_step(
                *self._stages,
                features,
                batch.sizes,
                truth if self.trains_detector else None,
                self.region_pooler.score_thresh,
            )
            return losses, features, found
        inputs = batch.stock.inputs
        images = ImageList(batch.images, image_sizes(inputs))
        if not self.trains_detector:
            return {}, features, from_instances(stock.detect(*self._stages, images, features))
        boxes = [x["instances"].to(self.device) if "instances" in x else None for x in inputs]
        losses, instances = stock.train_step(*self._stages, images, features, boxes)
        return losses, features, from_instances(instances)

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        if training:
            return fixed_losses.unsupported(*self._stages, min_score, self.freeze_detector)
        return fixed.unsupported(*self._stages)

    def refresh(self, device: torch.device) -> bool:
        return self._folded.refresh(self.backbone, device)

    @property
    def run_backbone(self) -> BackboneRunner:
        """The backbone, with its frozen norms folded into the convolutions."""
        return self._folded.runner(self.backbone)

    @property
    def _stages(self) -> tuple[Any, Any]:
        return self.proposal_generator, self.roi_heads


@META_ARCH_REGISTRY.register()
class CaptionedDetector(CaptionModel):
    """Any other detector with caption heads. Its weights keep their own names in the state dict."""

    detector: Any
    takes_named_detector = True  # it builds MODEL.CAPTION.DETECTOR
    padding: Any = property(attrgetter("_detector.padding"))
    stride: Any = property(attrgetter("_detector.stride"))
    needs_boxes: Any = property(attrgetter("_detector.needs_boxes"))
    on_demand: Any = property(attrgetter("_detector.on_demand"))
    origin: Any = property(attrgetter("_detector.origin"))

    @configurable
    def __init__(self, *, detector: nn.Module, **captioning: Any) -> None:
        """
        Args:
            detector: a `Detector`, or a Detectron2 model with a `backbone` that returns
                "instances". The second runs as it is, and regions come from its backbone's pass.
            captioning: `branch`, and the other arguments of `CaptionModel`.
        """
        self._folded = FoldedBackbone()
        super().__init__({"detector": detector}, **captioning)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        cfg = with_head_sizes(cfg)
        name, language = cfg.MODEL.CAPTION.DETECTOR, language_for(cfg)
        if name in DETECTOR_REGISTRY:
            return _arguments(cfg, DETECTOR_REGISTRY.get(name)(cfg, language.class_names), language)
        if names_detr(name):
            return _arguments(cfg, Detr(cfg, language.class_names), language)
        ours = cls.__name__, CaptionRCNN.__name__
        known = [key for key, _ in (*META_ARCH_REGISTRY, *DETECTOR_REGISTRY) if key not in ours]
        one_of("MODEL.CAPTION.DETECTOR", name, [*known, "hf://owner/name"])
        return _arguments(cfg, META_ARCH_REGISTRY.get(name)(cfg), language)

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        return self._detector.detect(inputs, shape)

    def detect_fixed(self, images: Tensor, sizes: Tensor) -> tuple[Maps, PaddedDetections, Tensor]:
        return self._detector.detect_fixed(images, sizes, self.execution.nms_candidates)

    def detector_losses(self, batch: TrainingBatch) -> tuple[Losses, Maps, PaddedDetections]:
        detector, needs = self._detector, (self.detector_feature, self.region_pooler.score_thresh)
        if self.trains_detector or batch.stock is None:
            losses, maps, found = detector.losses(batch, *needs)
        else:  # the base class's, which only detects
            losses, maps, found = Detector.losses(detector, batch, *needs)
        return losses if self.trains_detector else {}, maps, found

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        return self._detector.needs_stock(training, min_score)

    def refresh(self, device: torch.device) -> bool:
        return self._detector.refresh(device)

    def prepare(self) -> None:
        self._detector.prepare()

    @property
    def _detector(self) -> Detector:
        return _as_detector(self.detector, self._folded)


def attach_caption_heads(
    detector: Any, *, train: Sequence[str] = (), weights: str = "", **options: Any
) -> CaptionedDetector:
    """Add heads to a detector that is built already, as it is with LazyConfig.

    Args:
        detector: a Detectron2 model, or a function from a photo to boxes, labels and scores.
        train: registered data sets, whose captions make the vocabulary.
        weights: a checkpoint whose vocabulary, if it has one, is used instead. It is not loaded.
        options: keys of MODEL.CAPTION, as in `HEADS=["NBT"], REGIONS={"GRID_SIZE": 7}`.
    """
    cfg = get_cfg()
    add_detcap_config(cfg)
    merge_options(cfg.MODEL.CAPTION, options, "MODEL.CAPTION")
    cfg.DATASETS.TRAIN = (train,) if isinstance(train, str) else tuple(train)
    cfg.MODEL.WEIGHTS = weights
    cfg.INPUT.FORMAT = getattr(detector, "input_format", None) or cfg.INPUT.FORMAT
    cfg = with_head_sizes(cfg)
    return CaptionedDetector(**_arguments(cfg, detector, language_for(cfg)))


def _as_detector(model: nn.Module, folded: FoldedBackbone) -> Detector:
    return model if isinstance(model, Detector) else Wrapped(model, folded)


def _arguments(cfg: CfgNode, model: Any, language: Language) -> dict[str, Any]:
    """`CaptionedDetector`'s arguments for a detector that is built."""
    if callable(model) and not isinstance(model, nn.Module):
        model = FunctionDetector(model, language.class_names, cfg.INPUT.FORMAT)
    shapes = _as_detector(model, FoldedBackbone()).output_shape()
    count = getattr(getattr(model, "roi_heads", model), "num_classes", None)
    if count is not None:
        check_class_count(language, count, f"{type(model).__name__}'s number of classes")
    return {"detector": model, **_head_arguments(cfg, shapes, language)}


def _head_arguments(cfg: CfgNode, shapes: dict[str, ShapeSpec], language: Language) -> dict:
    """The constructor arguments that do not depend on the kind of detector."""
    if encoder := build_encoder(cfg):
        shapes = shapes | {encoder.map_name: encoder.shape}
    branch = CaptionBranch(cfg, shapes, language)
    return {
        "encoder": encoder,
        "branch": branch,
        "trained_heads": load_heads(branch, cfg),
        "execution": Execution.from_config(cfg),
        "input_format": cfg.INPUT.FORMAT,
        "freeze_detector": cfg.MODEL.CAPTION.FREEZE_DETECTOR,
        "top_up_iters": cfg.MODEL.CAPTION.GT_TOP_UP_ITERS,
    }
