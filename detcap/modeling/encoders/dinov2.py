"""DINOv2's features as one more map beside a detector's own."""

from typing import Any

import torch
from detectron2.layers import ShapeSpec
from torch import Tensor, nn
from torch.nn import functional as F

from ...batching.images import normalise
from ...layers.copies import cast_together
from .attention import attend
from .base import KEY, Encoder

STRIDE = 32
_ATTENTION = "detcap"
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    return attend(query, key, value).transpose(1, 2).contiguous(), None


class Dinov2(Encoder):
    """A frozen DINOv2. Each cell of its map is a patch's token beside the whole image's."""

    map_name = "dinov2"
    mean: Tensor
    std: Tensor

    def __init__(self, reference: str, input_format: str) -> None:
        super().__init__(reference, KEY)
        self.shape = ShapeSpec(channels=2 * self.config["hidden_size"], stride=STRIDE)
        self._reversed = input_format == "BGR"
        for key, values in ("mean", _MEAN), ("std", _STD):
            self.register_buffer(key, torch.tensor(values).view(-1, 1, 1), persistent=False)
        from transformers import AttentionInterface  # takes seconds

        AttentionInterface.register(_ATTENTION, _attention)
        self.model = self.load_pretrained("Dinov2Model", attn_implementation=_ATTENTION)

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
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
