"""Running a Detectron2 backbone: all of its feature maps, with frozen norms folded away."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import Backbone, ResNet
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from torch import Tensor, nn
from torch.nn import functional as F

from ...layers.conv import Geometry, breaks_channels_last, conv_relu
from ...layers.copies import scaled_filters
from ...runtime.int8.engine import run_in_int8
from ...runtime.precision import compute_dtype


def trunk_of(backbone: Backbone) -> Backbone:
    """The network under an FPN, or else the backbone itself."""
    return getattr(backbone, "bottom_up", backbone)


def feature_shapes(backbone: Backbone) -> dict[str, ShapeSpec]:
    """The shapes of a backbone's maps, and of those under its FPN."""
    return {**trunk_of(backbone).output_shape(), **backbone.output_shape()}


class Head(NamedTuple):
    """A module that makes more maps out of a backbone's, and a function that calls it so."""

    module: nn.Module
    run: Callable[[dict[str, Tensor]], dict[str, Tensor]]


class BackboneRunner:
    """Gives a backbone's outputs and those of the network under its FPN, from one pass.

    The backbone is not changed. It runs unfolded until `refresh`, and whenever its weights have
    changed since.
    """

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self._trunk = trunk = trunk_of(backbone)
        blocks = [m for m in trunk.modules() if _can_fold(m)] if type(trunk) is ResNet else []
        self._convs = {conv: _FoldedConv(conv) for block in blocks for conv in block.children()}
        self._modules = [module for block in blocks for module in block.modules()]
        self._parents = list(backbone.modules())
        self._needs_channels_first = any(map(breaks_channels_last, self._parents))
        self._built_for = self._structure()
        self._fresh_for: tuple[torch.dtype, int] | None = None

    def serves(self, backbone: Backbone) -> bool:
        """Whether it was built for this backbone, and no module in that has been replaced since."""
        return backbone is self.backbone and self._structure() == self._built_for

    def refresh(self, device: torch.device) -> None:
        """Bring the folded weights up to date, in place, since CUDA graphs point at them."""
        dtype, stamp = compute_dtype(device), self._stamp()
        if self._fresh_for != (dtype, stamp):
            with torch.inference_mode(False), torch.no_grad():
                for conv in self._convs.values():
                    conv.refresh(dtype)
            # Only this type's copies are fresh: the others' may have missed silent updates.
            self._fresh_for = dtype, stamp

    def __call__(self, images: Tensor, head: Head | None = None) -> dict[str, Tensor]:
        """The maps of (B, 3, H, W) normalised images. In int8 they include those of `head`."""

        def unfolded(x: Tensor) -> dict[str, Tensor]:
            maps = self._with_pyramid(self._trunk(x), x)
            return maps | head.run(maps) if head else maps

        modules = [self.backbone, head.module] if head else [self.backbone]
        if (maps := run_in_int8(modules, unfolded, images)) is not None:
            return maps
        # A pyramid with group norm, say, has no int8 form, but most of the work is under it.
        trunk = self._trunk
        if trunk is not self.backbone and (maps := run_in_int8([trunk], trunk, images)):
            return self._with_pyramid(maps, images)
        if self._needs_channels_first and images.is_cpu and torch.is_grad_enabled():
            images = images.contiguous()  # and unfolded, since folded filters are channels last
            return self._with_pyramid(self._trunk(images), images)
        if isinstance(self._trunk, ResNet):
            images = images.contiguous(memory_format=torch.channels_last)
        dtype = compute_dtype(images.device)
        hooked = any(m._forward_hooks or m._forward_pre_hooks for m in self._modules)
        if self._convs and not hooked and self._fresh_for == (dtype, self._stamp()):
            stages = [functools.partial(self._stage, stage, dtype) for stage in self._trunk.stages]
            stem = functools.partial(self._block, self._trunk.stem, dtype, False)
            maps = _replaced(self._trunk, stem=stem, stages=stages)(images)
        else:
            maps = self._trunk(images)
        return self._with_pyramid(maps, images)

    def _with_pyramid(self, maps: dict[str, Tensor], images: Tensor) -> dict[str, Tensor]:
        if self._trunk is self.backbone:
            return maps
        return {**maps, **_replaced(self.backbone, bottom_up=lambda _: maps)(images)}

    def _structure(self) -> list[nn.Module | None]:
        return [child for parent in self._parents for child in parent._modules.values()]

    def _stamp(self) -> int:
        """A number that changes with the mode, and with any tensor whose copy is in use."""
        training = self._trunk.training
        return training + 2 * sum(
            id(tensor) + tensor._version
            for module in self._modules
            for tensors in (module._parameters, module._buffers)
            for tensor in tensors.values()
            if tensor is not None and not (training and tensor.requires_grad)
        )

    def _stage(self, stage: nn.Sequential, dtype: torch.dtype, x: Tensor) -> Tensor:
        for index, block in enumerate(stage):
            x = self._block(block, dtype, index > 0, x)
        return x

    def _block(self, block: nn.Module, dtype: torch.dtype, owns_input: bool, x: Tensor) -> Tensor:
        convs = {name: self._convs.get(conv) for name, conv in block.named_children()}
        if not convs or None in convs.values():
            return block(x)
        x = x.to(dtype)
        if type(block) is BasicStem:
            return F.max_pool2d(conv_relu(x, *self._convs[block.conv1].arguments(dtype)), 3, 2, 1)
        if block.shortcut is not None:
            weight, bias, geometry = self._convs[block.shortcut].arguments(dtype)
            residual = F.conv2d(x, weight, bias, *geometry)
        else:
            residual = x if owns_input else x.clone()
        *inner, last = (conv for name, conv in block.named_children() if name != "shortcut")
        for conv in inner:
            x = conv_relu(x, *self._convs[conv].arguments(dtype))
        return conv_relu(x, *self._convs[last].arguments(dtype), residual)


class _FoldedConv:
    def __init__(self, conv: Conv2d) -> None:
        self._conv = conv
        self._geometry = Geometry(conv.stride, conv.padding, conv.dilation, conv.groups)
        self._copies: dict[torch.dtype, list[Tensor]] = {}

    def refresh(self, dtype: torch.dtype) -> None:
        norm = self._conv.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = norm.bias - norm.running_mean * scale
        scale = scale.view(-1, 1, 1, 1)
        fresh = [self._fold(scale, dtype), bias.to(dtype), scale]
        if dtype in self._copies and self._copies[dtype][0].device == scale.device:
            for old, new in zip(self._copies[dtype], fresh, strict=True):
                old.copy_(new)
        else:
            self._copies[dtype] = fresh

    def arguments(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Geometry]:
        weight, bias, scale = self._copies[dtype]
        if self._conv.weight.requires_grad and (self._conv.training or torch.is_grad_enabled()):
            weight = self._fold(scale, dtype)
        return weight, bias, self._geometry

    def _fold(self, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return scaled_filters(self._conv.weight, scale, dtype)


def _can_fold(block: nn.Module) -> bool:
    return type(block) in (BasicStem, BasicBlock, BottleneckBlock) and all(
        type(getattr(conv, "norm", None)) is FrozenBatchNorm2d
        and conv.bias is None
        and conv.activation is None
        for conv in block.children()
    )


def _replaced(module: nn.Module, **parts: object) -> Callable[[Tensor], dict[str, Tensor]]:
    """A shallow copy with other parts. Unlike a hook, it leaves nothing for another thread."""
    module = copy.copy(module)
    module.__dict__.update(parts)
    return module
