"""Finding what a CUDA graph cannot hold, without trying a capture."""

import traceback
from typing import Any

import torch
from torch import Tensor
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
