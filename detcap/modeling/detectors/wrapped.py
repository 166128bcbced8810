"""Any Detectron2 model that has a `backbone` and returns `Instances`, as a `Detector`."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn

from ...batching.detections import from_instances
from ...batching.images import Input, Padding, Size, image_sizes
from ...batching.training import TrainingBatch
from ...structures import Losses, Maps, PaddedDetections
from ..backbone.folding import BackboneRunner, feature_shapes
from .base import Detector, FoldedBackbone, evaluating
from .rcnn.stock import no_objects


class Wrapped(Detector):
    """Runs a model as it is, and keeps the maps of its one backbone pass.

    It keeps no state, so that its owner can make one for each call, around its current detector.
    """

    def __init__(self, detector: Any, folded: FoldedBackbone) -> None:
        super().__init__()
        if not hasattr(getattr(detector, "backbone", None), "output_shape"):
            name = type(detector).__name__
            raise ValueError(f"{name} needs a Detectron2 `Backbone` as `.backbone`")
        self.detector, self._folded = detector, folded
        self.stride = max(detector.backbone.size_divisibility, 1)
        self.padding = Padding(self.stride, self.stride)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return feature_shapes(self.detector.backbone)

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        shared = _OnePass(self._folded.runner(self.detector.backbone))
        instances = self._detect(shared, inputs)
        return shared.maps, instances

    def losses(
        self, batch: TrainingBatch, feature: str, min_score: float
    ) -> tuple[Losses, Maps, PaddedDetections]:
        assert batch.stock is not None
        inputs, shared = batch.stock.inputs, _OnePass(self._folded.runner(self.detector.backbone))
        rows = [i for i, item in enumerate(inputs) if "instances" in item]
        if len(rows) == len(inputs):
            losses = shared.within(self.detector)(inputs)
        else:
            # The labelled images take a pass of their own. With none, one runs at weight zero,
            # so that every process reports the same losses.
            empty = no_objects(image_sizes(inputs)[0], batch.sizes.device)
            labelled = [inputs[i] for i in rows] or [{**inputs[0], "instances": empty}]
            losses = {name: x * bool(rows) for name, x in self.detector(labelled).items()}
            shared.with_gradients = True
        found = from_instances(self._detect(shared, inputs))
        return losses, shared.maps, found

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        return f"{type(self.detector).__name__} runs its own code"

    def refresh(self, device: torch.device) -> bool:
        return self._folded.refresh(self.detector.backbone, device)

    def _detect(self, shared: "_OnePass", inputs: Sequence[Input]) -> list[Instances]:
        # Without "height" and "width", boxes stay in pixels of the resized image.
        plain = [{"image": item["image"]} for item in inputs]
        heads = [part for part in self.detector.children() if part is not self.detector.backbone]
        detector = shared.within(self.detector)
        detector.training = False
        with torch.no_grad(), evaluating(*heads):
            return [output["instances"] for output in detector(plain)]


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
