"""Capturing a fixed-shape function as one CUDA graph per input shape."""

import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

logger = logging.getLogger(__name__)

MAX_GRAPHS = 256


class _Recording(NamedTuple):
    inputs: list[Tensor]
    outputs: Any
    replay: Callable[[], None]


def to_device(tree: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), tree)


class GraphCache:
    """Graphs of one function, in one memory pool. They read its weights where they lie."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def __len__(self) -> int:
        return len(self._recordings)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy of a model has other weights, so it starts without graphs.
        return type(self), ()

    def clear(self) -> None:
        """Forget all graphs. Needed whenever weights move."""
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool: Any = None
        self._stream: Any = None
        self._failed = False

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)` without gradients. The arguments are nested tuples of tensors."""
        tensors = [x for x in tree_flatten(args)[0] if isinstance(x, Tensor)]
        kind = tensors[0].device.type
        precision = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        key = precision, tuple((x.shape, x.dtype) for x in tensors)
        # Buffers made in inference mode could not be refilled outside it. Weights that autocast
        # cached would be freed, or go stale, under the graph.
        autocast = torch.autocast(kind, precision[1], precision[0], cache_enabled=False)
        with self._lock, torch.inference_mode(False), torch.no_grad(), autocast:
            if key not in self._recordings and not self._failed and len(self) < MAX_GRAPHS:
                self._add(key, function, tree_map_only(Tensor, torch.clone, args))
            if key not in self._recordings:
                return function(*args)
            return self._replay(self._recordings[key], tensors)

    def _add(self, key: Hashable, function: Callable[..., Any], args: Any) -> None:
        inputs = [x for x in tree_flatten(args)[0] if isinstance(x, Tensor)]
        # Warms up kernels and workspaces, and lets an ordinary error surface as itself.
        function(*args)
        try:
            outputs, replay = self._record(function, args, inputs[0].device)
        except RuntimeError as error:
            self._failed = True
            logger.warning("CUDA graph capture failed, so new shapes run eagerly: %s", error)
            return
        self._recordings[key] = _Recording(inputs, outputs, replay)
        logger.info("Captured CUDA graph %d, for %s", len(self), tuple(inputs[0].shape))
        if len(self) == MAX_GRAPHS:
            logger.warning("Further shapes run eagerly; a larger INPUT.PAD_STEP makes fewer.")

    def _record(
        self, function: Callable[..., Any], args: Any, device: torch.device
    ) -> tuple[Any, Callable[[], None]]:
        with torch.cuda.device(device):
            if self._pool is None:
                self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
            graph = torch.cuda.CUDAGraph()
            # The outer context restores the caller's stream even if the capture fails.
            with torch.cuda.stream(self._stream):
                function(*args)  # cuBLAS keeps a workspace per stream
                with torch.cuda.graph(
                    graph, self._pool, self._stream, capture_error_mode="thread_local"
                ):
                    outputs = function(*args)
        return outputs, graph.replay

    @staticmethod
    def _replay(recording: _Recording, tensors: list[Tensor]) -> Any:
        torch._foreach_copy_(recording.inputs, tensors)
        recording.replay()
        # The next replay of any graph in the pool overwrites these, whichever stream it is on.
        outputs = tree_map_only(Tensor, torch.clone, recording.outputs)
        if tensors[0].is_cuda:
            torch.cuda.current_stream(tensors[0].device).synchronize()
        return outputs
