"""Capturing a fixed-shape function as one CUDA graph per input shape."""

import functools
import gc
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .compare import first_difference
from .graph_checks import HostReads, Snapshot
from .memory import FOR_INFERENCE, FOR_TRAINING, is_out_of_memory
from .pool import GraphPool
from .precision import compute_dtype

logger = logging.getLogger(__name__)

MAX_GRAPHS = 256
LONG_JOB = 200  # calls of `run`, after which `patience` is at most LONG_PATIENCE
LONG_PATIENCE = 2  # most shapes that come once or twice never come again

Function = Callable[..., Any]
T = TypeVar("T")

# While a device captures, other work on it can fail or spoil the capture, whichever model's it is.
_device_locks: dict[torch.device | None, Any] = {}
_caches: "weakref.WeakSet[GraphCache]" = weakref.WeakSet()


class _Recording(NamedTuple):
    inputs: list[Tensor]
    outputs: Any
    replay: Callable[[], None]


class _NotCapturable(Exception):
    pass


def to_device(tree: Any, device: torch.device | str) -> Any:
    """Nested containers with their tensors moved to a device."""
    return tree_map_only(Tensor, lambda x: x.to(device), tree)


def making_room(device: torch.device, action: Callable[[], T]) -> T:
    """`action()`, and if that runs out of memory, once more without the device's graphs.

    Eager code cannot use the graphs' idle memory. They are captured again as they are needed.
    """
    had_graphs = any(_caches_on(device))
    try:
        return action()
    except torch.OutOfMemoryError:
        if not had_graphs:
            raise
    logger.info("Out of GPU memory; freeing the CUDA graphs, to be captured again as needed")
    _free_all(device)
    return action()


class GraphCache:
    """The CUDA graphs of some functions, one for each function and kind of arguments.

    Arguments are nested tuples of tensors and hashable values. The tensors' shapes and types and
    all the other values select the graph. Tensors that a function finds elsewhere, such as
    weights, are read where they lay at the capture. So are attributes, such as thresholds; `watch`
    notices when either changes.

    Attributes:
        patience: how often `run` meets a shape before it captures it.
        replays: how many graphs it has launched for callers.
        failure: why capturing has stopped, if it has.
    """

    patience = 24
    _pool: GraphPool | None

    def __init__(self) -> None:
        self._seen: Counter[Hashable] = Counter()
        self._calls = self.replays = 0
        self._watched: list[weakref.ref] = []
        self._device: torch.device | None = None
        self.clear()

    def __len__(self) -> int:
        return len(self._recordings)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy of a model has other weights, so it starts without graphs.
        return type(self), ()

    def clear(self) -> None:
        """Forget all graphs, and all that was learned in capturing them."""
        self.free()
        self._snapshot: Snapshot | None = None
        self._tried: set[Hashable] = set()  # functions that `capture` was called for
        self._inspected: set[Hashable] = set()  # kinds of call that read nothing from the device
        self._checked: set[Hashable] = set()  # functions whose replay equalled their eager result
        self._warm: set[Hashable] = set()
        self._too_large: set[Hashable] = set()
        self.failure: str | None = None
        self.capture_seconds = 0.0

    def free(self) -> None:
        """Give the graphs' memory back. Capturing a shape again takes no eager run."""
        self._recordings: dict[Hashable, _Recording] = {}
        self._storage: dict[Hashable, Tensor] = {}
        self._pool = None

    def watch(self, *owners: Any) -> None:
        """Forget the graphs if these objects have changed since a capture. Call it before use."""
        self._watched = list(map(weakref.ref, owners))
        if (snapshot := self._snapshot) is not None and (changed := snapshot.difference()):
            logger.info("CUDA graphs will be captured anew, since %s has changed", changed)
            with _lock(self._device):
                self.clear()

    def expect(self, calls: int) -> None:
        """Announce calls of `run`, so that a long job runs as graphs early."""
        if calls >= LONG_JOB:
            self._calls += calls

    def run(self, function: Function, *args: Any, eager: Callable[[], Any] | None = None) -> Any:
        """`function(*args)` for a function without side effects; safe from several threads.

        Until a shape has come up often enough to repay its capture, the result comes from
        `eager()` if that is given.
        """
        key, tensors = _key_and_tensors(function, args)
        device = tensors[0].device
        # Buffers made in inference mode could not be refilled outside it.
        with _lock(device), torch.inference_mode(False), torch.no_grad():
            self._calls += 1
            if self._needs_capture(key):
                self._seen[key] += 1
                patience = LONG_PATIENCE if self._calls > LONG_JOB else self.patience
                if self._seen[key] > min(patience, self.patience):
                    self.capture(function, *args)
            if (recording := self._recordings.get(key)) is None:
                return making_room(device, eager or functools.partial(function, *args))
            self.replays += 1
            outputs = _play(recording, tensors)
            # The next replay may come from another thread's stream.
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            return outputs

    def needs_capture(self, function: Function, *args: Any) -> bool:
        """Whether `capture` has anything to do."""
        return self._needs_capture(_key_and_tensors(function, args)[0])

    def capture(self, function: Function, *args: Any, undo: Callable[[], Any] = tuple) -> None:
        """Record the function for these arguments, or log why it must run eagerly.

        Args:
            function, args: it is run a few times. The random generator is left as it was.
            undo: called after each of those runs, to reverse its side effects.
        """
        key, tensors = _key_and_tensors(function, args)
        with _lock(device := tensors[0].device):
            if not self._needs_capture(key):
                return
            self._device = device
            self._tried.add(_identity(function))
            _caches.add(self)
            started = time.perf_counter()
            try:
                making_room(device, lambda: self._capture(key, function, args, undo))
            except _NotCapturable as error:
                self.failure = str(error)
                logger.warning("No CUDA graph; running eagerly, because %s", error)
                return
            except torch.OutOfMemoryError:
                if _in_this_thread(key) not in self._warm:
                    raise  # it does not fit eagerly either
                self._too_large.add(key)
                logger.warning(
                    "Out of GPU memory for the graph of shape %s, which runs eagerly instead. "
                    "For training, %s; for inference, %s.",
                    *(tuple(tensors[0].shape), FOR_TRAINING, FOR_INFERENCE),
                )
                return
            self._snapshot = Snapshot(owner() for owner in self._watched)
            self.capture_seconds += time.perf_counter() - started
            logger.info("Captured CUDA graph %d, for %s", len(self), tuple(tensors[0].shape))
            if len(self) == MAX_GRAPHS:
                logger.warning("Further shapes run eagerly; a larger INPUT.PAD_STEP makes fewer.")

    def replay(self, function: Function, *args: Any) -> Any:
        """`function(*args)`, through its graph if there is one. It may have side effects."""
        # The arguments of a function that is never captured need not be hashable.
        if _identity(function) in self._tried:
            key, tensors = _key_and_tensors(function, args)
            with _lock(tensors[0].device):
                if (recording := self._recordings.get(key)) is not None:
                    self.replays += 1
                    return _play(recording, tensors)
                if key in self._too_large or len(self) >= MAX_GRAPHS:
                    # Side effects rule out a second try, so room is made before the first.
                    _free_all(tensors[0].device)
        return function(*args)

    def _needs_capture(self, key: tuple) -> bool:
        settled = key in self._recordings or key in self._too_large
        return not settled and self.failure is None and len(self) < MAX_GRAPHS

    def _capture(self, key: tuple, function: Function, args: Any, undo: Callable[[], Any]) -> None:
        positions = iter(range(len(tree_leaves(args))))
        args = tree_map_only(Tensor, lambda x: self._static(next(positions), x), args)
        inputs = _key_and_tensors(function, args)[1]
        device = inputs[0].device
        trial = functools.partial(_trial, device, undo)

        def call() -> Any:
            # Autocast's weight copies must be made inside the graph, and must not outlive it.
            torch.clear_autocast_cache()
            try:
                return function(*args)
            finally:
                torch.clear_autocast_cache()

        if self._pool is None and device.type == "cuda":
            with self._freeing_on_error():
                self._pool = GraphPool(device)
        checked, expected = _identity(function) in self._checked, None
        if not checked or _in_this_thread(key) not in self._warm:
            with nullcontext() if self._pool is None else self._pool.warming_up():
                with trial():  # creates lazy state, and lets an ordinary error surface as itself
                    expected = _copy(call())
                if (kind := _without_sizes(function, args)) not in self._inspected:
                    with trial(), HostReads(device) as reads:
                        call()
                    if reads.first:
                        raise _NotCapturable(reads.first)
                    self._inspected.add(kind)
            self._warm.add(_in_this_thread(key))

        with self._freeing_on_error():
            with trial():
                recording = _Recording(inputs, *self._record(call, device))
            if not checked:
                with trial():
                    recording.replay()
                    difference = first_difference(recording.outputs, expected)
                if difference:
                    name = function.__name__
                    raise RuntimeError(f"replaying {name} differs from running it: {difference}")
        self._checked.add(_identity(function))
        self._recordings[key] = recording

    def _record(self, call: Callable[[], Any], device: torch.device) -> tuple[Any, Any]:
        assert self._pool is not None, f"{device} has no CUDA graphs"
        return self._pool.record(call)

    @contextmanager
    def _freeing_on_error(self) -> Iterator[None]:
        """An error inside spoils the pool, so all graphs are freed, and the error is classified."""
        try:
            yield
        except BaseException as error:
            self.free()
            cause = _first_cause(error)
            if is_out_of_memory(cause):
                raise torch.OutOfMemoryError(str(cause)) from None
            if isinstance(cause, RuntimeError):
                raise _NotCapturable(str(cause)) from None
            raise

    def _static(self, position: int, value: Tensor) -> Tensor:
        """A copy at a fixed address. Graphs share these, since only one runs at a time."""
        key = position, value.dtype
        if key not in self._storage or len(self._storage[key]) < value.numel():
            self._storage[key] = value.new_empty(2 ** (value.numel() - 1).bit_length())
        return self._storage[key][: value.numel()].view(value.shape).copy_(value)


def _play(recording: _Recording, tensors: list[Tensor]) -> Any:
    for static, value in zip(recording.inputs, tensors, strict=True):
        static.copy_(value)
    recording.replay()
    return _copy(recording.outputs)  # the next replay of any graph in the pool overwrites them


def _copy(tree: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, tree)


@contextmanager
def _trial(device: torch.device, undo: Callable[[], Any]) -> Iterator[None]:
    """A run that leaves no trace, so that each draws the same random numbers."""
    cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
    state = generator.get_state()
    try:
        yield
    finally:
        generator.set_state(state)
        undo()


def _key_and_tensors(function: Function, args: Any) -> tuple[tuple, list[Tensor]]:
    """The key of a call's graph, and its tensors."""
    leaves = tree_leaves(args)
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    kinds = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
    return (_identity(function), compute_dtype(tensors[0].device), kinds), tensors


def _without_sizes(function: Function, args: Any) -> Hashable:
    """A key without the tensors' sizes. Calls that share it run the same lines of Python."""
    leaves = (bool(x.numel()) if isinstance(x, Tensor) else x for x in tree_leaves(args))
    return _identity(function), tuple(leaves)


def _identity(function: Function) -> Hashable:
    """A key for a function. It holds no reference to a method's object, which owns the cache."""
    return function.__qualname__, id(getattr(function, "__self__", None))


def _in_this_thread(key: tuple) -> Hashable:
    """Each thread must warm up, since cuBLAS and cuDNN keep handles by thread."""
    return key, threading.get_ident()


def _caches_on(device: torch.device) -> list[GraphCache]:
    return [cache for cache in list(_caches) if cache._device == device]


def _free_all(device: torch.device) -> None:
    with _lock(device):
        if holding := list(filter(len, _caches_on(device))):
            for cache in holding:
                cache.free()
            gc.collect()


def _lock(device: torch.device | None) -> Any:
    return _device_locks.setdefault(device, threading.RLock())


def _first_cause(error: BaseException) -> BaseException:
    """Ending a spoilt capture raises an error of its own, which hides the one that matters."""
    hidden = error.__context__
    return hidden if hidden is not None and "previous error during capture" in str(error) else error
