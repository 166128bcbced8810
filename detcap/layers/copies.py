"""Copies of weights in the form that a kernel reads, which follow changes to the weights."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")

_stamped: ContextVar[dict[Tensor, Any] | None] = ContextVar("stamped", default=None)


def stamp(tensor: Tensor) -> tuple[int, int, bytes]:
    """Changes with the tensor, and is cheap.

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
    """Inside, a weight is stamped once, and not at each step of a search."""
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

    The result must not share the weight's memory. Slices are known by their place in the whole.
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
