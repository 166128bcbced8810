"""DINOv2's features as one more map beside a detector's own."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from ...batching.images import Input, Size, normalise, pad_images
from ...layers.casts import cast_together
from ...structures import Maps, PaddedDetections
from ..detectors.base import Detector
from .hub_model import HubModel

MAP = "dinov2"
STRIDE = 32
_KEY = "MODEL.CAPTION.FEATURES"
_ATTENTION = "detcap"
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """Fused, except in a CPU's half precision, where that takes twenty times as long."""
    if query.is_cpu and query.dtype != torch.float32:
        attended = (query * scaling @ key.mT).softmax(-1) @ value
    else:
        attended = F.scaled_dot_product_attention(query, key, value, scale=scaling)
    return attended.transpose(1, 2).contiguous(), None


class Dinov2(HubModel):
    """A frozen DINOv2. Each cell of its map is a patch's token beside the whole image's."""

    mean: Tensor
    std: Tensor

    def __init__(self, reference: str, input_format: str) -> None:
        super().__init__(reference, _KEY)
        if self.config.get("model_type") != "dinov2":
            raise ValueError(f"{_KEY}: {self.folder} must hold a DINOv2")
        self.channels = 2 * self.config["hidden_size"]
        self._reversed = input_format == "BGR"
        for key, values in ("mean", _MEAN), ("std", _STD):
            self.register_buffer(key, torch.tensor(values).view(-1, 1, 1), persistent=False)
        from transformers import AttentionInterface  # takes seconds

        AttentionInterface.register(_ATTENTION, _attention)
        self.model = self.load_pretrained("Dinov2Model", attn_implementation=_ATTENTION)

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
        """The (B, channels, h, w) map of a padded batch with (B, 2) heights and widths."""
        images = normalise(images.flip(1) if self._reversed else images, sizes, self.mean, self.std)
        height, width = images.shape[2:]
        rows, columns = (height + STRIDE - 1) // STRIDE, (width + STRIDE - 1) // STRIDE
        images = F.pad(images, (0, columns * STRIDE - width, 0, rows * STRIDE - height))
        # Scaled so that one patch covers one cell.
        size = rows * self.config["patch_size"], columns * self.config["patch_size"]
        tokens = self.tokens(F.interpolate(images, size, mode="bilinear", antialias=True))
        cells = torch.cat([tokens[:, 1:], tokens[:, :1].expand(-1, rows * columns, -1)], 2)
        return cells.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)

    def tokens(self, pixels: Tensor) -> Tensor:
        """(B, 1 + patches, channels / 2): the whole image's token, and then the patches'."""
        with cast_together([self.model], pixels):
            return self.model(pixel_values=pixels).last_hidden_state


class WithDinov2(Detector):
    """A frozen detector whose maps include "dinov2"."""

    def __init__(self, inner: Detector, encoder: Dinov2) -> None:
        super().__init__()
        self.inner, self.encoder = inner, encoder
        self.padding, self.stride = inner.padding, inner.stride
        self.needs_boxes, self.on_demand = inner.needs_boxes, inner.on_demand

    @property
    def backbone(self) -> Any:
        return self.inner.backbone

    def output_shape(self) -> dict[str, ShapeSpec]:
        own = ShapeSpec(channels=self.encoder.channels, stride=STRIDE)
        return self.inner.output_shape() | {MAP: own}

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        maps, instances = self.inner.detect(inputs, self.padding.shape(shape))
        cells = self.encoder(*pad_images(inputs, shape, self.encoder.mean.device))
        return maps | {MAP: cells}, instances

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        if training:
            return f"{_KEY} is frozen, and in training sees each image alone"
        return self.inner.needs_stock(training, min_score)

    def detect_fixed(
        self, images: Tensor, sizes: Tensor, candidates: int
    ) -> tuple[Maps, PaddedDetections, Tensor]:
        maps, found, crowded = self.inner.detect_fixed(images, sizes, candidates)
        return maps | {MAP: self.encoder(images, sizes)}, found, crowded

    def refresh(self, device: torch.device) -> bool:
        return self.inner.refresh(device)

    def prepare(self) -> None:
        self.inner.prepare()

    def parts(self) -> dict[str, nn.Module]:
        return self.inner.parts() | {"caption_features": self.encoder}
