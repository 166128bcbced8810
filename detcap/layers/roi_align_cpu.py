"""Multi-level RoIAlign as weighted sums of rows: vectorised and threaded, unlike torchvision's."""

import torch
from torch import Tensor
from torch.nn import functional as F


def fill(
    maps: list[Tensor],
    pooled: Tensor,
    boxes: Tensor,
    levels: Tensor,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
) -> None:
    """Pool (B, H, W, C) maps into (B * N, rows, columns, C)."""
    _, rows, columns, channels = pooled.shape
    images = torch.arange(len(boxes), device="cpu").repeat_interleave(boxes.shape[1])
    boxes, levels = boxes.flatten(0, 1), levels.flatten()
    for level, (feature, scale) in enumerate(zip(maps, scales, strict=True)):
        members = (levels == level).nonzero()[:, 0]
        corners = boxes[members] * scale - 0.5 * aligned
        sides = corners[:, 2:] - corners[:, :2]
        steps = (sides if aligned else sides.clamp(min=1)) / boxes.new_tensor([columns, rows])
        counts = torch.full_like(steps, sampling_ratio) if sampling_ratio > 0 else steps.ceil()
        height, width = feature.shape[1:3]
        table = feature.view(-1, channels)
        # Boxes with the same numbers of samples share one call.
        kinds, kind_of = counts.clamp(min=0).long().unique(dim=0, return_inverse=True)
        for kind, (nx, ny) in enumerate(kinds.tolist()):
            mine = kind_of == kind
            if nx * ny == 0:
                pooled[members[mine]] = 0
                continue
            xs, x_weights = _taps(corners[mine, 0], steps[mine, 0], columns, nx, width)
            ys, y_weights = _taps(corners[mine, 1], steps[mine, 1], rows, ny, height)
            ys = ys + images[members[mine], None, None] * height
            cells = ys[:, :, None, :, None] * width + xs[:, None, :, None]
            weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None]
            cells, weights = (x.view(-1, 4 * nx * ny) for x in (cells, weights))
            weights = weights.to(table.dtype)  # the sum itself is in fp32
            sums = F.embedding_bag(cells, table, mode="sum", per_sample_weights=weights)
            pooled[members[mine]] = sums.view(-1, *pooled.shape[1:])


def _taps(start: Tensor, step: Tensor, bins: int, count: int, cells: int) -> tuple[Tensor, Tensor]:
    """(N, bins, 2 * count) cells along one axis, and their weights."""
    within = (torch.arange(bins * count, device="cpu").view(bins, count) + 0.5) / count
    position = start[:, None, None] + within * step[:, None, None]
    used = ((position >= -1) & (position <= cells)) / count
    position = position.clamp(0, cells - 1)
    low, share = position.long(), position.frac()
    index = torch.cat([low, (low + 1).clamp(max=cells - 1)], -1)
    return index, torch.cat([(1 - share) * used, share * used], -1)
