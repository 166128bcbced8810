"""What MODEL.CAPTION.FEATURES names."""

from detectron2.layers import ShapeSpec
from torch import Tensor

from .hub_model import HubModel

KEY = "MODEL.CAPTION.FEATURES"


class Encoder(HubModel):
    """A frozen hub model that gives one more feature map beside a detector's own."""

    map_name: str
    shape: ShapeSpec

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
        """The (B, channels, h, w) map of a padded batch with (B, 2) heights and widths."""
        raise NotImplementedError
