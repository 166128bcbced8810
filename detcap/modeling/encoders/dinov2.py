"""DINOv2's features as one more map beside a detector's own."""

from typing import Any

import torch
from detectron2.layers import ShapeSpec
from torch import Tensor, nn
from torch.nn import functional as F

from ...batching.images import normalise
from ...layers.copies import cast_together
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
        self.shape = ShapeSpec(channels=2 * self.config["hidden_size"], stride=STRIDE)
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
