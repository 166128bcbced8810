"""Caption heads on any detector that has a `backbone` and returns `Instances`."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor, nn

from ..batching import detections as given
from ..batching.images import Input, Padding, Size, image_sizes
from ..batching.training import TrainingBatch
from ..config import add_detcap_config, merge_options, one_of
from ..structures import Detections
from ..text.language import Language
from .backbone.folding import BackboneRunner, feature_shapes
from .base import CaptionModel, Losses, Maps, caption_arguments
from .detectors.detr import HubDetr, names_detr
from .detectors.rcnn import stock
from .language import build_language, check_class_count

_WRAPPED = "detector."


@META_ARCH_REGISTRY.register()
class CaptionedDetector(CaptionModel):
    """Runs the detector as it is, and pools regions from its one backbone pass.

    The state dict has the detector's weights under their own names.
    """

    detector: Any

    @configurable
    def __init__(self, *, detector: nn.Module, **captioning: Any) -> None:
        """The other arguments are `CaptionModel`'s."""
        step = max(_backbone_of(detector).size_divisibility, 1)
        super().__init__({"detector": detector}, padding=Padding(step, step), **captioning)
        self._register_state_dict_hook(_unwrap_names)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        name, language = cfg.MODEL.CAPTION.DETECTOR, build_language(cfg)
        if names_detr(name):
            return _arguments(cfg, HubDetr(cfg, language.class_names), language)
        known = [key for key, _ in META_ARCH_REGISTRY if key not in (cls.__name__, "CaptionRCNN")]
        one_of("MODEL.CAPTION.DETECTOR", name, [*known, "hf://owner/name"])
        return _arguments(cfg, META_ARCH_REGISTRY.get(name)(cfg), language)

    @property
    def backbone(self) -> Any:
        return self.detector.backbone

    def needs_stock(self, training: bool) -> str:
        return f"{type(self.detector).__name__} runs its own code"

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        shared = _OnePass(self.run_backbone)
        instances = self._detect(shared, inputs)
        return shared.maps, instances

    def detection_losses(self, batch: TrainingBatch) -> tuple[Losses, Maps, Detections]:
        assert batch.stock is not None
        inputs, level = batch.stock.inputs, self.region_pooler.in_feature
        if self.freeze_detector:  # image by image, so that padding is as at inference
            each = [self.detect([item], image_sizes([item])[0]) for item in inputs]
            maps = given.stack_maps([features[level][0] for features, _ in each])
            return {}, {level: maps}, given.from_instances([found for _, (found,) in each])

        shared = _OnePass(self.run_backbone)
        rows = [i for i, item in enumerate(inputs) if "instances" in item]
        if len(rows) == len(inputs):
            losses = shared.within(self.detector)(inputs)
        else:
            # The labelled images take a pass of their own. With none, one runs at weight zero,
            # so that every process reports the same losses.
            empty = stock.no_objects(image_sizes(inputs)[0], self.device)
            labelled = [inputs[i] for i in rows] or [{**inputs[0], "instances": empty}]
            losses = {name: x * bool(rows) for name, x in self.detector(labelled).items()}
            shared.with_gradients = True
        found = given.from_instances(self._detect(shared, inputs))
        return losses, shared.maps, found

    def _detect(self, shared: "_OnePass", inputs: Sequence[Input]) -> list[Instances]:
        # Without "height" and "width", boxes stay in pixels of the resized image.
        plain = [{"image": item["image"]} for item in inputs]
        heads = [part for part in self.detector.children() if part is not self.backbone]
        detector = shared.within(self.detector)
        detector.training = False
        with torch.no_grad(), stock.evaluating(*heads):
            return [output["instances"] for output in detector(plain)]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in list(state):
            if key.startswith(prefix) and not key.startswith(f"{prefix}caption"):
                state[prefix + _WRAPPED + key.removeprefix(prefix)] = state.pop(key)
        super()._load_from_state_dict(state, prefix, *args)


def attach_caption_heads(
    detector: nn.Module, *, train: Sequence[str] = (), weights: str = "", **options: Any
) -> CaptionedDetector:
    """Add heads to a detector that is built already, as it is with LazyConfig.

    Args:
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
    return CaptionedDetector(**_arguments(cfg, detector, build_language(cfg)))


def _arguments(cfg: CfgNode, detector: nn.Module, language: Language) -> dict[str, Any]:
    shapes = feature_shapes(_backbone_of(detector))
    count = getattr(getattr(detector, "roi_heads", detector), "num_classes", None)
    if count is not None:
        check_class_count(language, count, f"{type(detector).__name__}'s number of classes")
    return {"detector": detector, **caption_arguments(cfg, shapes, language)}


def _backbone_of(detector: Any) -> Any:
    if not hasattr(getattr(detector, "backbone", None), "output_shape"):
        raise ValueError(f"{type(detector).__name__} needs a Detectron2 `Backbone` as `.backbone`")
    return detector.backbone


def _unwrap_names(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in [key for key in state if key.startswith(prefix + _WRAPPED)]:
        state[prefix + key.removeprefix(prefix + _WRAPPED)] = state.pop(key)


class _OnePass:
    """Stands in for a backbone: runs it on the first call, and answers later ones from memory."""

    def __init__(self, runner: BackboneRunner) -> None:
        self.maps: Maps = {}
        self.with_gradients = False
        self._runner = runner

    def __call__(self, images: Tensor) -> Maps:
        if not self.maps:
            with torch.set_grad_enabled(self.with_gradients or torch.is_grad_enabled()):
                self.maps = self._runner(images)
        return {name: self.maps[name] for name in self._runner.backbone.output_shape()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner.backbone, name)

    def within(self, detector: nn.Module) -> Any:
        """A shallow copy of the detector with this for its backbone."""
        stand_in = copy.copy(detector)
        vars(stand_in)["backbone"] = self
        return stand_in
