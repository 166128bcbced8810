"""The meta-architectures that a config can name. Each is a `Detector` and a `CaptionBranch`."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable, get_cfg
from detectron2.layers import ShapeSpec
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, GeneralizedRCNN
from torch import Tensor, nn

from ..batching.images import Padding, round_up
from ..config import add_detcap_config, merge_options, one_of, overridden
from ..runtime.execution import Execution
from ..text.language import Language
from .backbone.folding import feature_shapes
from .base import CaptionModel
from .branch import CaptionBranch
from .detectors import DETECTOR_REGISTRY, Detector, FunctionDetector
from .detectors.detr import Detr, HubDetr, names_detr
from .detectors.rcnn.detector import RCNN, Normaliser
from .detectors.wrapped import Wrapped
from .encoders.dinov2 import Dinov2, WithDinov2
from .stored_language import check_class_count, language_for

_WRAPPED = "detector."


@META_ARCH_REGISTRY.register()
class CaptionRCNN(CaptionModel):
    """Faster, Mask, Cascade or C4 R-CNN with caption heads, on one backbone pass.

    Checkpoints pass to and from `GeneralizedRCNN`, whose modules it has.
    """

    detection: RCNN
    backbone: Any
    proposal_generator: Any
    roi_heads: Any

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
            captioning: `branch`, the `CaptionBranch`; and optionally `input_format`,
                `freeze_detector`, `top_up_iters` and `execution`.
        """
        stages = backbone, proposal_generator, roi_heads
        normaliser = Normaliser(pixel_mean, pixel_std)
        super().__init__(RCNN(*stages, normaliser, padding or Padding()), **captioning)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        if cfg.MODEL.CAPTION.FEATURES:
            raise ValueError("MODEL.CAPTION.FEATURES needs the meta-architecture CaptionedDetector")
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
            **_captioning(cfg, feature_shapes(detector["backbone"]), language),
            "padding": Padding(usual_side, cfg.INPUT.PAD_STEP),
        }

    @property
    def pixel_mean(self) -> Tensor:
        return self.detection.normaliser.mean

    @property
    def pixel_std(self) -> Tensor:
        return self.detection.normaliser.std


@META_ARCH_REGISTRY.register()
class CaptionedDetector(CaptionModel):
    """Any other detector with caption heads. Its weights keep their own names in the state dict."""

    detector: Any
    takes_named_detector = True  # it builds MODEL.CAPTION.DETECTOR

    @configurable
    def __init__(self, *, detector: nn.Module, **captioning: Any) -> None:
        """
        Args:
            detector: a `Detector`, or a Detectron2 model with a `backbone` that returns
                "instances". The second runs as it is, and regions come from its backbone's pass.
            captioning: `branch`, the `CaptionBranch`; and optionally `input_format`,
                `freeze_detector`, `top_up_iters` and `execution`.
        """
        super().__init__(_as_detector(detector), **captioning)
        self._register_state_dict_hook(_unwrap_names)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        name, language = cfg.MODEL.CAPTION.DETECTOR, language_for(cfg)
        if name in DETECTOR_REGISTRY:
            return _around(cfg, DETECTOR_REGISTRY.get(name)(cfg, language.class_names), language)
        if names_detr(name):
            return _around(cfg, Detr(HubDetr(cfg, language.class_names)), language)
        ours = cls.__name__, CaptionRCNN.__name__
        known = [key for key, _ in (*META_ARCH_REGISTRY, *DETECTOR_REGISTRY) if key not in ours]
        one_of("MODEL.CAPTION.DETECTOR", name, [*known, "hf://owner/name"])
        return _around(cfg, META_ARCH_REGISTRY.get(name)(cfg), language)

    @property
    def backbone(self) -> Any:
        return self.detection.backbone

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in list(state):
            if key.startswith(prefix) and not key.startswith(f"{prefix}caption"):
                state[prefix + _WRAPPED + key.removeprefix(prefix)] = state.pop(key)
        super()._load_from_state_dict(state, prefix, *args)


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
    return CaptionedDetector(**_around(cfg, detector, language_for(cfg)))


def _as_detector(model: nn.Module) -> Detector:
    return model if isinstance(model, Detector) else Wrapped(model)


def _around(cfg: CfgNode, model: Any, language: Language) -> dict[str, Any]:
    """`CaptionedDetector`'s arguments for a detector that is built."""
    if callable(model) and not isinstance(model, nn.Module):
        model = FunctionDetector(model, language.class_names, cfg.INPUT.FORMAT)
    detector, options = _as_detector(model), cfg.MODEL.CAPTION
    count = getattr(getattr(model, "roi_heads", model), "num_classes", None)
    if count is not None:
        check_class_count(language, count, f"{type(model).__name__}'s number of classes")
    if options.FEATURES:
        if not options.FREEZE_DETECTOR:
            raise ValueError("MODEL.CAPTION.FEATURES needs MODEL.CAPTION.FREEZE_DETECTOR True")
        detector = WithDinov2(detector, Dinov2(options.FEATURES, cfg.INPUT.FORMAT))
    return {"detector": detector, **_captioning(cfg, detector.output_shape(), language)}


def _captioning(cfg: CfgNode, shapes: dict[str, ShapeSpec], language: Language) -> dict[str, Any]:
    """The constructor arguments that do not depend on the kind of detector."""
    return {
        "branch": CaptionBranch(cfg, shapes, language),
        "execution": Execution.from_config(cfg),
        "input_format": cfg.INPUT.FORMAT,
        "freeze_detector": cfg.MODEL.CAPTION.FREEZE_DETECTOR,
        "top_up_iters": cfg.MODEL.CAPTION.GT_TOP_UP_ITERS,
    }


def _unwrap_names(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in [key for key in state if key.startswith(prefix + _WRAPPED)]:
        state[prefix + key.removeprefix(prefix + _WRAPPED)] = state.pop(key)
