"""RoIAlign over padded batches of boxes."""

from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from detectron2.modeling.poolers import ROIPooler
from torch import Tensor

from . import roi_align_cpu
from .backend import fused, has_triton, product_dtype
from .boxes import area


def dense_roi_align(feature: Tensor, boxes: Tensor, size: int, scale: float) -> Tensor:
    """Aligned, adaptively sampled RoIAlign as one matrix product: quick for a few large boxes.

    A (B, C, H, W) map and (B, N, 4) boxes inside it give (B, N, size * size, C).
    """
    if torch.compiler.is_exporting():  # one operator, which serves maps of any size
        pooled = torchvision.ops.roi_align(feature, list(boxes), size, scale, 0, aligned=True)
        return pooled.flatten(2).mT.unflatten(0, boxes.shape[:2])
    height, width = feature.shape[2:]
    pooled = bin_weights(boxes, size, scale, height, width) @ feature.flatten(2).transpose(1, 2)
    return pooled.unflatten(1, (boxes.shape[1], size * size))


@fused()
def bin_weights(boxes: Tensor, size: int, scale: float, height: int, width: int) -> Tensor:
    """(B, N * size * size, height * width) share of each cell of a map in each bin of each box."""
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
    """What a Detectron2 pooler computes for (B, N, 4) boxes, as (B * N, C, *size)."""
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
    """torchvision's RoIAlign of each box on its own level, as (B * N, C, *size)."""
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
        roi_align_cpu.fill(*args)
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
