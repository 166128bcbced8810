"""RoIAlign over padded batches of boxes."""

from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from detectron2.modeling.poolers import ROIPooler
from torch import Tensor
from torch.nn import functional as F

from .backend import fused, has_triton, product_dtype
from .boxes import area


def dense_roi_align(feature: Tensor, boxes: Tensor, size: int, scale: float) -> Tensor:
    """Aligned, adaptively sampled RoIAlign as one matrix product: quick for a few large boxes.

    Args:
        feature: (B, C, H, W).
        boxes: (B, N, 4) corners in the image's pixels, inside the map.
        size: bins along each side of a box.
        scale: the map's cells per pixel.

    Returns:
        (B, N, size * size, C).
    """
    if torch.compiler.is_exporting():  # one operator, which serves maps of any size
        pooled = torchvision.ops.roi_align(feature, list(boxes), size, scale, 0, aligned=True)
        return pooled.flatten(2).mT.unflatten(0, boxes.shape[:2])
    height, width = feature.shape[2:]
    pooled = bin_weights(boxes, size, scale, height, width) @ feature.flatten(2).transpose(1, 2)
    return pooled.unflatten(1, (boxes.shape[1], size * size))


@fused()
def bin_weights(boxes: Tensor, size: int, scale: float, height: int, width: int) -> Tensor:
    """The share of each cell of a map in each bin of each box.

    Args:
        boxes, size, scale: as for `dense_roi_align`.
        height, width: of the map.

    Returns:
        (B, N * size * size, height * width).
    """
    corners = boxes * scale - 0.5
    rows = _axis_weights(corners[..., 1], corners[..., 3], size, height)
    columns = _axis_weights(corners[..., 0], corners[..., 2], size, width)
    weights = rows[:, :, :, None, :, None] * columns[:, :, None, :, None, :]
    return weights.flatten(4).flatten(1, 3).to(product_dtype(weights))


def _axis_weights(start: Tensor, end: Tensor, bins: int, cells: int) -> Tensor:
    """(B, N, bins, cells) share of each cell in each bin, along one axis."""
    step = ((end - start) / bins)[..., None, None]
    count = step.ceil().clamp(min=1)
    cell = torch.arange(cells + 1, device=start.device)
    sample = cell[: -(-cells // bins) + 1]
    within = torch.arange(bins, device=start.device)[:, None] + (sample + 0.5) / count
    position = start[..., None, None] + within * step
    used = (sample < count) & (step > 0) & (position >= -1) & (position <= cells)
    nearness = (1 - (position.clamp(0, cells - 1)[..., None] - cell[:-1]).abs()).clamp(min=0)
    return (nearness * (used / count)[..., None]).sum(-2)


def multilevel_roi_align(pooler: ROIPooler, features: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """What a Detectron2 pooler computes, with fixed shapes.

    Args:
        pooler: gives the size of the result, and the rule for choosing a level.
        features: a (B, C, H, W) map for each of its levels.
        boxes: (B, N, 4) corners in pixels.

    Returns:
        (B * N, C, *size).
    """
    relative = area(boxes).sqrt() / pooler.canonical_box_size
    levels = (pooler.canonical_level + torch.log2(relative + 1e-8)).floor()
    levels = (levels.clamp(pooler.min_level, pooler.max_level) - pooler.min_level).long()
    specs = pooler.level_poolers
    scales = [spec.spatial_scale for spec in specs]
    options = scales, list(pooler.output_size), specs[0].sampling_ratio, specs[0].aligned
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in features)
    if has_triton(boxes.device) or (boxes.is_cpu and not needs_grad):
        return pyramid_pool(list(features), boxes, levels, *options).permute(0, 3, 1, 2)
    return pyramid_pool_reference(features, boxes, levels, *options)


def pyramid_pool_reference(
    features: Sequence[Tensor],
    boxes: Tensor,
    levels: Tensor,
    scales: list[float],
    size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """torchvision's RoIAlign of each box on its own level.

    Args:
        features: a (B, C, H, W) map for each level.
        boxes: (B, N, 4) corners in pixels.
        levels: (B, N) each box's index into `features`.
        scales: each level's cells per pixel.
        size, sampling_ratio, aligned: as for `torchvision.ops.roi_align`.

    Returns:
        (B * N, C, *size).
    """
    image = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    image = image[:, None, None].expand(-1, boxes.shape[1], 1)
    result = None
    for level, (feature, scale) in enumerate(zip(features, scales, strict=True)):
        here = (levels == level)[..., None]
        # Boxes of other levels shrink to a point, which takes no time to sample.
        rois = torch.cat([image, boxes * here], -1).flatten(0, 1)
        # The kernel takes boxes in the map's type, and half precision would round them.
        pooled = torchvision.ops.roi_align(
            feature.float(), rois, size, scale, sampling_ratio, aligned
        )
        result = pooled if result is None else torch.where(here.view(-1, 1, 1, 1), pooled, result)
    assert result is not None
    return result


@torch.library.custom_op("detcap::pyramid_pool", mutates_args=())
def pyramid_pool(
    features: list[Tensor],
    boxes: Tensor,
    levels: Tensor,
    scales: list[float],
    size: list[int],
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """`pyramid_pool_reference` but fast, and channels last: (B * N, *size, C)."""
    maps = [feature.permute(0, 2, 3, 1).contiguous() for feature in features]
    pooled = maps[0].new_empty(levels.numel(), *size, maps[0].shape[-1])
    args = maps, pooled, boxes, levels, scales, sampling_ratio, aligned
    if has_triton(boxes.device):
        from .roi_align_triton import transfer

        transfer(*args, backward=False)
    else:
        _pool_on_cpu(*args)
    return pooled


@torch.library.custom_op("detcap::pyramid_pool_backward", mutates_args=("sums",))
def _pyramid_pool_backward(
    sums: list[Tensor],
    grad: Tensor,
    boxes: Tensor,
    levels: Tensor,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
) -> None:
    from .roi_align_triton import transfer

    transfer(sums, grad.contiguous(), boxes, levels, scales, sampling_ratio, aligned, backward=True)


@pyramid_pool.register_fake
def _pyramid_pool_fake(features: list[Tensor], boxes: Tensor, levels: Tensor, *args: Any) -> Tensor:
    return features[0].new_empty(levels.numel(), *args[1], features[0].shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, boxes, levels, scales, _, sampling_ratio, aligned = inputs
    ctx.save_for_backward(boxes, levels)
    ctx.shapes = [feature.permute(0, 2, 3, 1).shape for feature in features]
    ctx.options = scales, sampling_ratio, aligned


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    sums = [grad.new_zeros(shape, dtype=torch.float32) for shape in ctx.shapes]
    _pyramid_pool_backward(sums, grad, *ctx.saved_tensors, *ctx.options)
    return [x.permute(0, 3, 1, 2).to(grad.dtype) for x in sums], *[None] * 6


pyramid_pool.register_autograd(_backward, setup_context=_save)


def _pool_on_cpu(
    maps: list[Tensor],
    pooled: Tensor,
    boxes: Tensor,
    levels: Tensor,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
) -> None:
    """Pool (B, H, W, C) maps into (B * N, rows, columns, C), as weighted sums of their cells.

    Unlike torchvision's kernel, that is vectorised and threaded.
    """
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
