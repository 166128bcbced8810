"""A CPU stand-in for CUDA graphs: it replays the same operations on the same memory.

As on a GPU, no Python runs in a replay, so whatever the host decided at capture stays decided.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from detcap.runtime.execution import Execution
from detcap.runtime.graphs import GraphCache


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # Aliases, since a tensor's own shape may be changed in place later on.
        inputs = tree_map_only(torch.Tensor, _alias, (args, kwargs or {}))
        result = op(*args, **(kwargs or {}))
        moves_no_data = op.is_view or torch.Tag.inplace_view in op.tags
        if not moves_no_data and op.namespace != "profiler":
            self.calls.append((op, *inputs, tree_map_only(torch.Tensor, _alias, result)))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _disable_current_modes():
            for op, args, kwargs, outputs in self.calls:
                results = tree_leaves(op(*args, **kwargs))
                for old, new in zip(tree_leaves(outputs), results, strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _alias(tensor):
    """The same memory with its own version counter, which a real replay does not advance."""
    storage = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(*storage)


def emulate_graphs(monkeypatch):
    def record(self, call, device):
        with Recorder() as recorder:
            outputs = call()
        return outputs, recorder.replay

    monkeypatch.setattr(GraphCache, "_record", record)
    monkeypatch.setattr(GraphCache, "patience", 0)
    monkeypatch.setattr(Execution, "uses_graphs", lambda self, device: self.cuda_graph)
