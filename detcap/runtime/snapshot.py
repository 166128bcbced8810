"""Noticing that a model is no longer the one that a graph was captured from."""

import copy
import weakref
from collections.abc import Iterable, Iterator
from numbers import Number
from typing import Any

from torch import nn

_PLAIN = Number, str, type(None)
_PARTS = "_modules", "_forward_hooks", "_forward_pre_hooks"


class Snapshot:
    """What Python decides in a run, and a graph therefore holds fixed.

    That is the public numbers, flags and strings of some objects and of all modules in them, such
    as thresholds and top-k sizes; which children and hooks they have; and where their tensors lie.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._objects = []
        self._tensors: list[dict[str, Any]] = []
        for owner in {id(x): x for root in roots for x in _within(root)}.values():
            names = [name for name, x in vars(owner).items() if _is_setting(name, x)]
            values = {name: _copied(vars(owner)[name]) for name in names}
            # Weak, since a model owns its graphs.
            self._objects.append((weakref.ref(owner), len(vars(owner)), values))
            if isinstance(owner, nn.Module):
                self._tensors += filter(None, (owner._parameters, owner._buffers))
        self._places = self._tensor_places()

    def difference(self) -> str | None:
        """What has changed since, in words; None if nothing has."""
        for reference, count, values in self._objects:
            if (owner := reference()) is None:
                return "a module"
            now = vars(owner)
            if len(now) != count or not values.items() <= now.items():
                changed = [x for x, value in values.items() if now.get(x) != value]
                return ".".join([type(owner).__name__, *changed[:1]])
        return None if self._places == self._tensor_places() else "a weight"

    def _tensor_places(self) -> list[tuple[int, bool]]:
        tensors = (x for named in self._tensors for x in named.values() if x is not None)
        return [(x.data_ptr(), x.requires_grad) for x in tensors]


def _within(root: Any) -> Iterator[Any]:
    yield root
    for name, value in vars(root).items():
        if name == "_modules" or (not name.startswith("_") and _is_part(value)):
            parts = value.values() if isinstance(value, dict) else value
            for part in parts if isinstance(value, dict | list) else [value]:
                yield from () if part is None else _within(part)


def _is_part(value: Any) -> bool:
    """Modules in a list, and Detectron2's helpers, such as its box transforms and matchers."""
    if type(value) is list:
        return all(isinstance(x, nn.Module) for x in value)
    return type(value).__module__.startswith("detectron2.modeling") and hasattr(value, "__dict__")


def _is_setting(name: str, value: Any) -> bool:
    return name in _PARTS or (not name.startswith("_") and (_is_plain(value) or _is_part(value)))


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, dict | list) else value
