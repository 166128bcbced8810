"""DINOv2's features as one more map beside a detector's own."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from ...batching.images import Input, Size
from ...structures import Maps
from .base import Detector
from .hub_model import HubModel

MAP = "dinov2"
STRIDE = 32
_KEY = "MODEL.CAPTION.FEATURES"
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class Dinov2(HubModel):
    """A frozen DINOv2. Each cell of its map is a patch's token beside the whole image's."""

    def __init__(self, reference: str, input_format: str) -> None:
        super().__init__(reference, _KEY)
        if self.config.get("model_type") != "dinov2":
            raise ValueError(f"{_KEY}: {self.folder} must hold a DINOv2")
        self.channels = 2 * self.config["hidden_size"]
        self._reversed = input_format == "BGR"
        # With a CPU's fused attention, a photo takes five times as long in bf16.
        self.model = self.load_pretrained("Dinov2Model", attn_implementation="eager")

    def forward(self, image: Tensor, shape: Size) -> Tensor:
        """The (channels, h, w) map of a (3, H, W) image that is padded to `shape`."""
        image = image.to(self.model.device).float()
        image = image.flip(0) if self._reversed else image
        image = (image - image.new_tensor(_MEAN)[:, None, None]) / image.new_tensor(_STD)[
            :, None, None
        ]
        rows, columns = (-(-side // STRIDE) for side in shape)
        spare = 0, columns * STRIDE - image.shape[2], 0, rows * STRIDE - image.shape[1]
        # Scaled so that one patch covers one cell.
        size = rows * self.config["patch_size"], columns * self.config["patch_size"]
        pixels = F.interpolate(F.pad(image[None], spare), size, mode="bilinear", antialias=True)
        tokens = self.model(pixel_values=pixels).last_hidden_state[0]
        cells = torch.cat([tokens[1:], tokens[:1].expand(rows * columns, -1)], 1)
        return cells.view(rows, columns, -1).permute(2, 0, 1)


class WithDinov2(Detector):
    """A frozen detector whose maps include "dinov2"."""

    def __init__(self, inner: Detector, encoder: Dinov2) -> None:
        super().__init__()
        self.inner, self.encoder = inner, encoder
        self.padding, self.stride = inner.padding, inner.stride
        self.needs_boxes = inner.needs_boxes

    @property
    def backbone(self) -> Any:
        return self.inner.backbone

    def output_shape(self) -> dict[str, ShapeSpec]:
        own = ShapeSpec(channels=self.encoder.channels, stride=STRIDE)
        return self.inner.output_shape() | {MAP: own}

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        maps, instances = self.inner.detect(inputs, self.padding.shape(shape))
        cells = torch.stack([self.encoder(item["image"], shape) for item in inputs])
        return maps | {MAP: cells}, instances

    def needs_stock(self, training: bool, min_score: float) -> str:
        return f"{_KEY} runs its own code"

    def refresh(self, device: torch.device) -> bool:
        return self.inner.refresh(device)

    def parts(self) -> dict[str, nn.Module]:
        return self.inner.parts() | {"caption_features": self.encoder}
