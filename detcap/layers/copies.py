"""Copies of weights in the type and layout that a kernel reads, which never go stale."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .backend import fuses, product_dtype

T = TypeVar("T")

_stamped: ContextVar[dict[Tensor, Any] | None] = ContextVar("stamped", default=None)


def stamp(tensor: Tensor) -> tuple[int, int, bytes]:
    """A cheap fingerprint that changes when the tensor does.

    Fused optimisers and `.data` leave the version alone, so it also holds a value of each row.
    """
    with torch._C.DisableTorchFunction():
        values = tensor.detach()
        version = 0 if tensor.is_inference() else tensor._version
        if values.ndim > 1 and values.numel():
            values = values.as_strided(values.shape[:1], values.stride()[:1])
        return id(tensor), version, values.float().numpy().tobytes()


@contextmanager
def one_batch() -> Iterator[None]:
    """A context in which a weight is stamped once, and not at each step of a search."""
    token = _stamped.set({})
    try:
        yield
    finally:
        _stamped.reset(token)


def _recent_stamp(tensor: Tensor) -> Any:
    if (known := _stamped.get()) is None:
        return stamp(tensor)
    if tensor not in known:  # by identity, and it keeps the tensor alive
        known[tensor] = stamp(tensor)
    return known[tensor]


def base_tensor(weight: Tensor) -> Tensor:
    """The tensor of which a weight is a slice, or else the weight."""
    return weight if weight._base is None else weight._base


class WeightCopies(Generic[T]):
    """Keeps `make(weight, *options)` for as long as the weight lives and stays the same.

    The result must not share the weight's memory. A slice is known by its place in its base.
    """

    def __init__(self, make: Callable[..., T]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._copies = WeakIdKeyDictionary()

    def __call__(self, weight: Tensor, *options: Any) -> T:
        owner = base_tensor(weight)
        now = _recent_stamp(owner)
        key = weight.storage_offset(), weight.shape, weight.stride(), *options
        with self._lock:
            then, copies = self._copies.get(owner, (None, {}))
            if then != now:
                self._copies[owner] = now, (copies := {})
            if key not in copies:
                with torch.autocast("cpu", enabled=False):
                    copies[key] = self._make(weight.detach(), *options)
            return copies[key]


def cast_together(modules: Iterable[nn.Module], like: Tensor) -> AbstractContextManager:
    """A context for inference on `like`'s device that casts these modules' weights all at once.

    The copies are made anew each time, inside a graph too, so they cannot go stale.
    """
    if torch.is_grad_enabled() or not (fuses(like) and torch.is_autocast_enabled(like.device.type)):
        return nullcontext()
    layers = [x for m in modules for x in m.modules() if isinstance(x, nn.Linear | nn.Conv2d)]
    return _CastWeights([p for x in layers for p in x.parameters(False)], product_dtype(like))


class _CastWeights(TorchFunctionMode):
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
    """`weight * scale`, channels last; on a GPU one kernel, and one for its gradient.

    Args:
        weight: (outputs, inputs, h, w).
        scale: (outputs, 1, 1, 1), which gets no gradient.
        dtype: of the result.
    """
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
