"""The CUDA side of graph capture: a stream, a memory pool, and recovery from a failed capture."""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

STREAMS = 32  # PyTorch hands out this many per device, in turn

_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process
_taken: set[Any] = set()  # streams that have live graphs
_retired: list[tuple[Any, list[Any]]] = []  # streams and their graphs, waiting to be freed
_broken: list[Any] = []  # failed graphs, which the allocator may still point to


class GraphPool:
    """CUDA graphs that share their working memory, since only one of them runs at a time.

    From PyTorch 2.12, freeing a graph frees the cuBLAS workspace of its stream, which the other
    graphs of that stream use. So each pool has a stream of its own, and its graphs go together.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._handle = torch.cuda.graph_pool_handle()
        self._graphs: list[Any] = []
        with _capturing:
            self._stream = _free_stream(device)
        weakref.finalize(self, _retire, self._stream, self._graphs).atexit = False

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Run eagerly on the capture's stream, so that lazy state is made outside the graph."""
        torch.cuda.synchronize(self.device)
        with _capturing:  # cached memory belongs to one stream, so the caller's would lie idle
            torch.cuda.empty_cache()
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self.device)

    def record(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """The outputs of `call`, and a function that refills them. On an error, drop the pool."""
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` does not restore the caller's stream after an error; these do.
        with _exclusive(), torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            try:
                with torch.cuda.graph(graph, self._handle, self._stream, "thread_local"):
                    outputs = call()
            except BaseException:
                self._recover(graph)
                raise
            self._graphs.append(graph)
        return outputs, functools.partial(self._replay, graph)

    def _replay(self, graph: Any) -> None:
        """A method, so that the pool lives as long as anyone can replay its graphs."""
        graph.replay()

    def _recover(self, graph: Any) -> None:
        """Undo what a capture leaves behind when CUDA refuses to end it."""
        try:
            graph.pool()  # raises unless the capture ended
            self._graphs.append(graph)
            return
        except RuntimeError:
            _broken.append(graph)
        # Up to PyTorch 2.12 the allocator still believes in the capture, and stops reclaiming
        # memory. No public function tells it otherwise.
        with suppress(AttributeError, RuntimeError):
            for name in "_cuda_endAllocateToPool", "_cuda_releasePool":
                getattr(torch._C, name)(self.device.index, self._handle)
        # The random generator refuses to work until some capture has ended well.
        self._graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(self._graphs[-1], None, self._stream, "thread_local"):
            torch.zeros(1, device=self.device)


@contextmanager
def _exclusive() -> Iterator[None]:
    """No other capture and no garbage collection: freeing a graph would spoil this capture."""
    with _capturing, ExitStack() as stack:
        stack.callback(_free_retired)
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


def _free_stream(device: torch.device) -> Any:
    for _ in range(2):
        _free_retired()
        for _ in range(STREAMS):
            if (stream := torch.cuda.Stream(device)) not in _taken:
                _taken.add(stream)
                return stream
        gc.collect()
    raise RuntimeError(f"{STREAMS} other models hold graphs on {device}, one on each stream")


def _retire(stream: Any, graphs: list[Any]) -> None:
    """Free a pool's graphs now, or after the capture that is under way."""
    _retired.append((stream, graphs))
    if _capturing.acquire(blocking=False):
        try:
            _free_retired()
        finally:
            _capturing.release()


def _free_retired() -> None:
    while _retired:
        stream, graphs = _retired.pop()
        while graphs:
            graphs.pop().reset()
        _taken.discard(stream)
