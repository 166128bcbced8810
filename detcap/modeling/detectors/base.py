"""What a detector is to detcap."""

from collections.abc import Sequence

import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn

from ...batching.detections import from_instances, stack_maps
from ...batching.images import Input, Padding, Size, image_sizes
from ...batching.training import TrainingBatch
from ...data.declarations import DETECTOR_REGISTRY as DETECTOR_REGISTRY
from ...data.declarations import Declarations
from ...structures import Losses, Maps, PaddedDetections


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
    frozen = False
    """Set by the model: whether only the heads train."""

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
            feature: the one map that the heads need, or "".
            min_score: the heads need no detection that scores less.
        """
        assert batch.stock is not None
        inputs = batch.stock.inputs
        with torch.no_grad():
            each = [self.detect([item], image_sizes([item])[0]) for item in inputs]
        maps = {feature: stack_maps([x[feature][0] for x, _ in each])} if feature else {}
        return {}, maps, from_instances([found for _, (found,) in each])

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        """Why it cannot run with fixed shapes, and so be captured; None if it can."""
        return f"{type(self).__name__} runs its own code"

    def detect_fixed(
        self, images: Tensor, sizes: Tensor, candidates: int
    ) -> tuple[Maps, PaddedDetections, Tensor]:
        """`detect` on a padded batch, with no read from the device.

        The (B,) result flags the images for which `candidates` boxes in the final NMS were too
        few. They are run again through `detect`.
        """
        raise NotImplementedError

    def refresh(self, device: torch.device) -> bool:
        """Update any copies of the weights before a batch. True if that outdates its graphs."""
        return False

    def prepare(self) -> None:
        """Download and build now whatever it would load for its first photo."""

    def parts(self) -> dict[str, nn.Module]:
        """The modules that hold its weights, by the names that they have in the model."""
        return {"detector": self}
