"""What would make a replay differ from an eager run: reads from the device, or a changed model."""

import copy
import traceback
import weakref
from collections.abc import Iterable
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


def calling_line() -> str:
    """From inside a mode, the "file:line" that ran the operator, outside PyTorch and any mode."""
    stack = traceback.extract_stack()
    modes = {x.filename for x in stack if x.name in ("__torch_function__", "__torch_dispatch__")}
    outside = [x for x in stack[:-1] if "/torch/" not in x.filename and x.filename not in modes]
    caller = outside[-1] if outside else stack[0]
    return f"{caller.filename}:{caller.lineno}"


class HostReads(TorchDispatchMode):
    """Notes the first operation that makes the host wait for the device, or copies between them.

    It runs before a capture, whose own failure would name no line and cost every other graph.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._kind = device.type
        self.first: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.first is None and self._blocks(op, args, result):
            self.first = f"{op} at {calling_line()} waits for the device"
        return result

    def _blocks(self, op: Any, args: Any, result: Any) -> bool:
        if op.overloadpacket in (aten._to_copy, aten.copy_):
            return result.device.type != args[op.overloadpacket is aten.copy_].device.type
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        on_host = [x for x in tensors if x.device.type != self._kind]
        if len(on_host) == len(tensors):
            return False
        if op.overloadpacket in _INDEXING:
            # Indexing copies even a single index or value from the host.
            masks = [x for x in args[1] if x is not None and x.dtype == torch.bool]
            return bool(on_host or masks)
        if op.overloadpacket is aten.lift_fresh:  # `torch.tensor(values, device=...)`
            return True
        return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})


_PLAIN = Number, str, type(None)
_PARTS = "_modules", "_forward_hooks", "_forward_pre_hooks"


class Snapshot:
    """A record of the settings that a captured graph holds fixed, to notice when they change.

    They are the public numbers, flags and strings of some objects and of all modules in them, such
    as thresholds and top-k sizes; which children and hooks they have; and where their tensors lie.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._objects = []
        self._tensors: list[dict[str, Any]] = []
        for owner in _with_parts(roots):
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


def _with_parts(roots: Iterable[Any]) -> Iterable[Any]:
    found, waiting = {}, list(roots)
    while waiting:
        if (owner := waiting.pop()) is not None and id(owner) not in found:
            found[id(owner)] = owner
            waiting += vars(owner).get("_modules", {}).values()
            for name, value in vars(owner).items():
                if not name.startswith("_") and _is_part(value):
                    waiting += value if type(value) is list else [value]
    return found.values()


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
