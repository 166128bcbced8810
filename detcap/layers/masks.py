"""Fixed-shape stand-ins for boolean indexing."""

import torch
from torch import Tensor


def front(mask: Tensor) -> Tensor:
    """Indices along the last axis that bring the True entries to the front, in their order."""
    return (~mask).to(torch.uint8).argsort(dim=-1, stable=True)


def compact(ids: Tensor) -> Tensor:
    """Close the gaps (-1) along the last axis."""
    return ids.gather(-1, front(ids >= 0))


def first_true(mask: Tensor) -> Tensor:
    """Keep only the first True along the last axis."""
    return mask & (mask.cumsum(-1) == 1)


def one_hot(ids: Tensor, size: int) -> Tensor:
    """(..., size) bool, all False for ids out of range. `F.one_hot` checks them on the host."""
    return ids[..., None] == torch.arange(size, device=ids.device)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Mean over the True entries; zero when there are none."""
    return values.masked_fill(~mask, 0).sum() / mask.sum().clamp(min=1)
