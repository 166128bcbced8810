"""Capturing a fixed-shape function as one CUDA graph per input shape."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from .host_reads import HostReads
from .precision import compute_dtype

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
        self._recordings: dict[tuple, _Recording] = {}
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

        device, key = inputs[0].device, _key(function, args)
        with self._warming_up(device, again=any(k[:2] == key[:2] for k in self._recordings)):
            call()  # creates lazy state, and lets an ordinary error surface as itself
            with HostReads(device) as reads:
                call()
        self.failure = reads.first
        if self.failure is None:
            try:
                recording = _Recording(inputs, *self._record(call, device))
            except RuntimeError as error:
                self.failure = str(error)
        if self.failure is not None:
            logger.warning("No CUDA graph; running eagerly, because %s", self.failure)
            return
        self._recordings[key] = recording
        self.capture_seconds += time.perf_counter() - started
        logger.info("Captured CUDA graph %d, for %s", len(self), tuple(inputs[0].shape))
        if len(self) == MAX_GRAPHS:
            logger.warning("Further shapes run eagerly; a larger INPUT.PAD_STEP makes fewer.")

    def replay(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, through its graph if there is one."""
        recording = self._recordings.get(_key(function, args))
        if recording is None:
            return function(*args)
        for static, value in zip(recording.inputs, _tensors(args), strict=True):
            static.copy_(value)
        recording.replay()
        # The next replay of any graph in the pool overwrites these.
        return tree_map_only(Tensor, torch.clone, recording.outputs)

    def _static(self, position: int, value: Tensor) -> Tensor:
        """A copy at a fixed address. Graphs share these, since only one runs at a time."""
        key = position, value.dtype
        if key not in self._storage or len(self._storage[key]) < value.numel():
            self._storage[key] = value.new_empty(2 ** (value.numel() - 1).bit_length())
        return self._storage[key][: value.numel()].view(value.shape).copy_(value)

    @contextmanager
    def _warming_up(self, device: torch.device, again: bool) -> Iterator[None]:
        """On the capture's stream, since cuBLAS keeps a workspace for each.

        A function's first warm-up makes lasting state, which must stay out of the pool. Later
        ones borrow the pool's idle memory, or they would double the peak.
        """
        if device.type != "cuda":
            yield
            return
        if self._pool is None:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        torch.cuda.synchronize(device)
        begin = getattr(torch._C, "_cuda_beginAllocateCurrentThreadToPool", None)
        with ExitStack() as stack:
            stack.callback(torch.cuda.synchronize, device)
            stack.enter_context(torch.cuda.stream(self._stream))
            if again and begin is not None and not torch.backends.cudnn.benchmark:
                # What `torch.cuda.use_mem_pool` does, for a pool that belongs to graphs.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                begin(device.index, self._pool)
                stack.callback(torch._C._cuda_releasePool, device.index, self._pool)
                stack.callback(torch._C._cuda_endAllocateToPool, device.index, self._pool)
            yield

    def _record(
        self, call: Callable[[], Any], device: torch.device
    ) -> tuple[Any, Callable[[], None]]:
        # The outer contexts restore the caller's stream even if the capture fails.
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                outputs = call()
        return outputs, graph.replay


def _tensors(args: Any) -> list[Tensor]:
    return [x for x in tree_flatten(args)[0] if isinstance(x, Tensor)]


def _key(function: Callable[..., Any], args: Any) -> tuple:
    tensors = _tensors(args)
    shapes = tuple((x.shape, x.dtype) for x in tensors)
    return function.__name__, compute_dtype(tensors[0].device), shapes
