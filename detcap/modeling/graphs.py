"""Capturing a fixed-shape function as one CUDA graph per input shape."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from .backbone import compute_dtype
from .host_reads import HostReads

logger = logging.getLogger(__name__)

MAX_GRAPHS = 256


class _Recording(NamedTuple):
    inputs: list[Tensor]
    outputs: Any
    replay: Callable[[], None]


def to_device(tree: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), tree)


class GraphCache:
    """Graphs in one memory pool. They use the tensors that their functions name where those lie.

    The functions' arguments are nested tuples of tensors.
    """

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
        self._storage: dict[Hashable, Tensor] = {}
        self._pool: Any = None
        self._stream: Any = None
        self.failure: str | None = None
        self.capture_seconds = 0.0

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)` for a function without side effects; safe from several threads."""
        # Buffers made in inference mode could not be refilled outside it.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self.capture(function, *args)
            outputs = self.replay(function, *args)
            # The next replay may come from another thread's stream.
            if (device := _tensors(args)[0].device).type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            return outputs

    def lacks(self, function: Callable[..., Any], *args: Any) -> bool:
        """Whether `capture` has anything to do."""
        known = _key(function, args) in self._recordings
        return not known and self.failure is None and len(self) < MAX_GRAPHS

    def capture(self, function: Callable[..., Any], *args: Any) -> None:
        """Record the function for these shapes. That runs it a few times, side effects and all."""
        if not self.lacks(function, *args):
            return
        started, positions = time.perf_counter(), iter(range(len(_tensors(args))))
        args = tree_map_only(Tensor, lambda x: self._static(next(positions), x), args)
        inputs = _tensors(args)

        def call() -> Any:
            # Autocast's weight copies must be made inside the graph, and must not outlive it.
            torch.clear_autocast_cache()
            try:
                return function(*args)
            finally:
                torch.clear_autocast_cache()

        call()  # creates lazy state, and lets an ordinary error surface as itself
        with HostReads(inputs[0].device) as reads:
            call()
        self.failure = reads.first
        if self.failure is None:
            try:
                recording = _Recording(inputs, *self._record(call, inputs[0].device))
            except RuntimeError as error:
                self.failure = str(error)
        if self.failure is not None:
            logger.warning("No CUDA graph; running eagerly, because %s", self.failure)
            return
        self._recordings[_key(function, args)] = recording
        self.capture_seconds += time.perf_counter() - started
        logger.info("Captured CUDA graph %d, for %s", len(self), tuple(inputs[0].shape))
        if len(self) == MAX_GRAPHS:
            logger.warning("Further shapes run eagerly; a larger INPUT.PAD_STEP makes fewer.")

    def replay(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, through its graph if there is one."""
        recording = self._recordings.get(_key(function, args))
        if recording is None:
            return function(*args)
        torch._foreach_copy_(recording.inputs, _tensors(args))
        recording.replay()
        # The next replay of any graph in the pool overwrites these.
        return tree_map_only(Tensor, torch.clone, recording.outputs)

    def _static(self, position: int, value: Tensor) -> Tensor:
        """A copy at a fixed address. Graphs share these, since only one runs at a time."""
        key = position, value.dtype
        if key not in self._storage or len(self._storage[key]) < value.numel():
            self._storage[key] = value.new_empty(2 ** (value.numel() - 1).bit_length())
        return self._storage[key][: value.numel()].view(value.shape).copy_(value)

    def _record(
        self, call: Callable[[], Any], device: torch.device
    ) -> tuple[Any, Callable[[], None]]:
        with torch.cuda.device(device):
            if self._pool is None:
                self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            # Blocks that the warm-up cached are of no use on another stream.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            graph = torch.cuda.CUDAGraph()
            # The outer context restores the caller's stream even if the capture fails.
            with torch.cuda.stream(self._stream):
                call()  # cuBLAS keeps a workspace per stream
                with torch.cuda.graph(
                    graph, self._pool, self._stream, capture_error_mode="thread_local"
                ):
                    outputs = call()
        return outputs, graph.replay


def _tensors(args: Any) -> list[Tensor]:
    return [x for x in tree_flatten(args)[0] if isinstance(x, Tensor)]


def _key(function: Callable[..., Any], args: Any) -> Hashable:
    tensors = _tensors(args)
    shapes = tuple((x.shape, x.dtype) for x in tensors)
    return function.__name__, compute_dtype(tensors[0].device), shapes
