"""What a detector is to detcap, and the simplest one, which takes the inputs' boxes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn

from ...batching.detections import from_instances, no_detections, stack_maps
from ...batching.images import Input, Padding, Size, image_sizes
from ...batching.training import TrainingBatch
from ...data.declarations import DETECTOR_REGISTRY, Declarations
from ...structures import Losses, Maps, PaddedDetections
from ..backbone.folding import BackboneRunner


class Detector(nn.Module, Declarations):
    """Finds objects in images, and gives the feature maps that regions are pooled from.

    A frozen detector writes `detect`, and `output_shape` if it has maps. One that trains writes
    `losses` too. One with fixed shapes writes `detect_fixed` and `needs_stock`, and then shares
    one CUDA graph with the heads.
    """

    padding = Padding(1, 1)
    """How images are padded. At inference, a batch holds those of one padded shape."""
    stride = 1
    """What the sides of a training batch must be multiples of, on the stock path."""
    on_demand = False
    """Whether `detect` passes over the inputs that bring boxes, which `detect_fixed` cannot."""
    origin = ""
    """The hub reference or folder of any weights that it loads by itself."""

    def output_shape(self) -> dict[str, ShapeSpec]:
        """The channels and stride of each feature map, by name."""
        return {}

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        """Feature maps of the images padded to `shape`, and detections in resized pixels."""
        raise NotImplementedError

    def losses(
        self, batch: TrainingBatch, feature: str, min_score: float
    ) -> tuple[Losses, Maps, PaddedDetections]:
        """The detector's losses, and what it finds for the heads to train on.

        By default it has no losses, and sees each image alone, padded as at inference.

        Args:
            batch: its `stock.inputs` are Detectron2's dicts.
            feature: the one map that the heads need, or "".
            min_score: the heads need no detection that scores less.
        """
        assert batch.stock is not None
        inputs = batch.stock.inputs
        with torch.no_grad():
            each = [self.detect([item], self.padding.batch_shape([item])) for item in inputs]
        maps = {feature: stack_maps([x[feature][0] for x, _ in each])} if feature else {}
        return {}, maps, from_instances([found for _, (found,) in each])

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        """Why it cannot run with fixed shapes, and so be captured; None if it can."""
        return f"{type(self).__name__} runs its own code"

    def detect_fixed(
        self, images: Tensor, sizes: Tensor, candidates: int
    ) -> tuple[Maps, PaddedDetections, Tensor]:
        """`detect` on a padded batch, with no read from the device.

        Args:
            images: (B, 3, H, W) not yet normalised.
            sizes: (B, 2) heights and widths without the padding.
            candidates: how many boxes may enter the final NMS.

        Returns:
            Maps, detections, and (B,) for which images the candidates were too few. Those are run
            again through `detect`.
        """
        raise NotImplementedError

    def refresh(self, device: torch.device) -> bool:
        """Update any copies of the weights before a batch. True if that outdates its graphs."""
        return False

    def prepare(self) -> None:
        """Download and build now whatever it would load for its first photo."""


class FoldedBackbone:
    """Keeps the `BackboneRunner` of a backbone, and makes another if that is replaced."""

    _runner: BackboneRunner | None = None
    _refreshed: BackboneRunner | None = None

    def runner(self, backbone: Any) -> BackboneRunner:
        """What to call in place of the backbone."""
        if self._runner is None or not self._runner.serves(backbone):
            self._runner = BackboneRunner(backbone)
        return self._runner

    def refresh(self, backbone: Any, device: torch.device) -> bool:
        """`Detector.refresh` for a detector with this backbone."""
        before, self._refreshed = self._refreshed, self.runner(backbone)
        self._refreshed.refresh(device)
        return before not in (None, self._refreshed)


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Put modules in eval mode for a while, and then each back in its own."""
    training = [part for module in modules for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


@DETECTOR_REGISTRY.register()
class GivenBoxes(Detector):
    """Stands in for a detector where boxes come with the inputs. It has no weights and no maps.

    Unless MODEL.CAPTION.FEATURES is set, training and evaluation open no photo, and take the
    annotations' boxes where no detection file is named.
    """

    needs_boxes = True
    for_photos = "DetrOnDemand"

    def __init__(self, cfg: CfgNode | None = None, class_names: Sequence[str] = ()) -> None:
        super().__init__()

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        return {}, [no_detections(size) for size in image_sizes(inputs)]

    def needs_stock(self, training: bool, min_score: float) -> str:
        return "the boxes are given"
