"""Resizing the photos of a padded batch, with shapes that do not depend on their sizes."""

import torch
from torch import Tensor


def squash(images: Tensor, sizes: Tensor, side: int, cubic: bool = True) -> Tensor:
    """Each photo without its padding as a square, antialiased as by PIL, but not rounded.

    Args:
        images: (B, C, H, W) from 0 to 255.
        sizes: (B, 2) heights and widths without the padding.
        side: of the square.
        cubic: bicubic, or else bilinear.
    """
    rows, columns = (_weights(sizes[:, i], images.shape[2 + i], side, cubic) for i in (0, 1))
    narrow = (images.float().flatten(1, 2) @ columns.mT).clamp(0, 255)
    return (rows[:, None] @ narrow.unflatten(1, images.shape[1:3])).clamp(0, 255)


def _weights(lengths: Tensor, padded: int, side: int, cubic: bool) -> Tensor:
    """(B, side, padded) what each old pixel adds to each new one."""
    lengths = lengths[:, None, None].float()
    old, new = (torch.arange(n, device=lengths.device) + 0.5 for n in (padded, side))
    scale = lengths / side
    x = ((old - new[:, None] * scale) / scale.clamp(min=1)).abs()
    weights = (1 - x).clamp(min=0)
    if cubic:  # Keys' kernel with a = -0.5, as a sum of its two truncated pieces
        far = (2 - x).clamp(min=0)
        weights = far * far * (0.5 * far - 0.5) - weights * weights * (2 * weights - 1)
    weights = weights * (old < lengths)
    return weights / weights.sum(2, keepdim=True)
