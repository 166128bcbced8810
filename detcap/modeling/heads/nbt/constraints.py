"""Which regions and words an NBT caption must hold."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ....layers.boxes import SAME_OBJECT, pairwise_iou
from ....layers.masks import first_true, front
from ....structures import Guides, Regions


def best_regions(regions: Regions, count: int, eligible: Tensor, distinct: bool) -> Tensor:
    """(B, count) indices of the best-scoring regions, padded with -1.

    Args:
        regions: (B, R), best first.
        count: how many to choose.
        eligible: (B, R) bool.
        distinct: choose at most one of each label.
    """
    if distinct:
        same = regions.labels[:, :, None] == regions.labels[:, None]
        eligible = eligible & ~(same & eligible[:, None]).tril(-1).any(-1)
    order = front(eligible)[:, :count]
    chosen = order.masked_fill(~eligible.gather(1, order), -1)
    return F.pad(chosen, (0, count - chosen.shape[1]), value=-1)


def requested_regions(regions: Regions, required: Guides) -> Tensor:
    """(B, Q) a different region for each request, or -1.

    A box takes the region that overlaps it most, and a word the best one of its class.
    """
    overlaps = pairwise_iou(required.boxes, regions.boxes)
    chosen = torch.zeros_like(overlaps, dtype=torch.bool)
    rows = torch.arange(chosen.shape[1], device=chosen.device)[:, None]
    # Boxes go first: a word can make do with another region of its class.
    for by_box in True, False:
        for q in range(chosen.shape[1]):
            free = regions.mask & ~chosen.any(1) & (required.has_box[:, q, None] == by_box)
            if by_box:
                overlap = overlaps[:, q] * free
                fits = (overlap > SAME_OBJECT) & (overlap == overlap.amax(1, keepdim=True))
            else:
                fits = free & (regions.labels == required.labels[:, q, None])
            chosen = chosen | ((rows == q) & first_true(fits)[:, None])
    return torch.where(chosen.any(-1), chosen.to(torch.uint8).argmax(-1), -1)
