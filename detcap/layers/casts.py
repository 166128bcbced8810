"""Half precision on a GPU with fewer casts than autocast makes."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .backend import fuses, product_dtype


def cast_together(modules: Iterable[nn.Module], like: Tensor) -> AbstractContextManager:
    """A context for inference on `like`'s device that casts these modules' weights all at once.

    The copies are made anew each time, inside a graph too, so they cannot go stale.
    """
    if torch.is_grad_enabled() or not (fuses(like) and torch.is_autocast_enabled(like.device.type)):
        return nullcontext()
    layers = [x for m in modules for x in m.modules() if isinstance(x, nn.Linear | nn.Conv2d)]
    return _Copies([p for x in layers for p in x.parameters(False)], product_dtype(like))


class _Copies(TorchFunctionMode):
    def __init__(self, weights: list[Any], dtype: torch.dtype) -> None:
        super().__init__()
        weights = [x for x in weights if x.dtype == torch.float32]
        copies = [torch.empty_like(x, dtype=dtype) for x in weights]
        if weights:
            torch._foreach_copy_(copies, weights)
        self._dtype, self._copies = dtype, dict(zip(weights, copies, strict=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("mode") == "nearest":
            # It only copies values, but autocast would do that in fp32, with a cast each way.
            with torch.autocast(args[0].device.type, enabled=False):
                return func(*args, **kwargs)
        if func in (F.linear, F.conv2d) and args and product_dtype(args[0]) == self._dtype:
            args = args[0], *map(self._copy_of, args[1:3]), *args[3:]
        return func(*args, **kwargs)

    def _copy_of(self, x: Tensor | None) -> Tensor | None:
        if x is None or x.dtype != torch.float32 or not isinstance(x._base, nn.Parameter):
            return self._copies.get(x, x)
        # Autocast would cast a slice of a weight again at each use.
        if x._base not in self._copies:
            self._copies[x._base] = x._base.to(self._dtype)
        offset = x.storage_offset() - x._base.storage_offset()
        return self._copies[x._base].as_strided(x.shape, x.stride(), offset)


def scaled_filters(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight * scale` in channels-last `dtype`; on a GPU one kernel, and one for its gradient."""
    if fuses(weight):
        return _ScaledFilters.apply(weight, scale, dtype)
    return (weight * scale).to(dtype, memory_format=torch.channels_last)


class _ScaledFilters(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(weight, scale)
        result = torch.empty_like(weight, dtype=dtype, memory_format=torch.channels_last)
        return torch.mul(weight, scale, out=result)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, scale = ctx.saved_tensors
        return torch.mul(grad, scale, out=torch.empty_like(weight)), None, None
