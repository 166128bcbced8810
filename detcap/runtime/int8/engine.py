"""Running a model's dense layers in int8, converting each when it is first needed."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ...batching.images import Input
from ...layers.copies import stamp, whole
from ...layers.cpu_kernels import CpuKernels
from ...structures import Maps
from .cache import cached
from .calibration import Calibration, measure, read_ranges, shipped_path
from .convert import convert
from .linear import int8_linear
from .network import Network, Unsupported, trace
from .sessions import INPUT, start_session

logger = logging.getLogger(__name__)

# Half of this would take in the projections of DETR's attention, which costs 3 AP.
MIN_WEIGHTS = 2**17

Function = Callable[[Tensor], Maps]
_Runner = Callable[[Sequence[nn.Module], Function, Tensor], Maps | None]

_runner: ContextVar[_Runner | None] = ContextVar("runner", default=None)


def run_in_int8(modules: Sequence[nn.Module], function: Function, images: Tensor) -> Maps | None:
    """`function(images)`, if int8 is switched on and can express it.

    Args:
        modules: all that the function runs, the backbone first.
    """
    runner = None if torch.compiler.is_compiling() else _runner.get()
    return runner(modules, function, images) if runner else None


@contextmanager
def without_int8(instead: _Runner | None = None) -> Iterator[None]:
    """Switch int8 off for a while."""
    token = _runner.set(instead)
    try:
        yield
    finally:
        _runner.reset(token)


class _Converted(NamedTuple):
    stamp: list[Any]
    session: Any = None
    names: Sequence[str] = ()


class _Reached(Exception):
    """Stops a detector at its backbone, and carries that one's input."""


class Int8:
    """A model's int8 copies of its backbone and its large linear layers.

    Args:
        detect: runs the model's detector on an input.
    """

    def __init__(self, detect: Callable[[Input], object], calibration: Calibration) -> None:
        self._detect, self.calibration = detect, calibration
        self._converted: WeakKeyDictionary[nn.Module, _Converted] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Int8, (self._detect, self.calibration)  # sessions cannot be copied

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """A context in which this thread's inference runs in int8."""
        with without_int8(instead=self._run), CpuKernels(self._linear):
            yield

    def samples(self, backbone: nn.Module) -> list[Tensor]:
        """What the detector hands to its backbone for each calibration photo."""

        def stop(modules: Sequence[nn.Module], function: Function, images: Tensor) -> None:
            if modules[0] is backbone:
                raise _Reached(images)

        samples = []
        for item in self.calibration.inputs():
            try:
                with without_int8(instead=stop):
                    self._detect(item)
            except _Reached as reached:
                samples.append(reached.args[0].contiguous(memory_format=torch.channels_last))
        return samples

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        # Any other weight is made anew for each call, and so would its copy be.
        fits = isinstance(whole(weight), nn.Parameter) and _runner.get() == self._run
        return int8_linear(x, weight, bias) if fits and weight.numel() >= MIN_WEIGHTS else None

    def _run(self, modules: Sequence[nn.Module], function: Function, images: Tensor) -> Maps | None:
        parts = [part for module in modules for part in module.modules()]
        now = [_module_stamp(part) for part in parts]
        with self._lock:
            known = self._converted.get(modules[0])
            if known is None or known.stamp != now:
                try:
                    if any(map(_is_hooked, parts)):
                        raise Unsupported("a forward hook")
                    network = trace(function, images)
                    session = start_session(
                        self._model(network, modules[0]), torch.get_num_threads()
                    )
                    known = _Converted(now, session, list(network.outputs))
                except Unsupported as step:
                    name = type(modules[0]).__name__
                    logger.warning("The %s's convolutions stay in fp32, because of %s", name, step)
                    known = _Converted(now)
                self._converted[modules[0]] = known
        if known.session is None:
            return None
        pixels = images.detach().permute(0, 2, 3, 1).contiguous().numpy()
        maps = zip(known.names, known.session.run(None, {INPUT: pixels}), strict=True)
        return {name: torch.from_numpy(x).permute(0, 3, 1, 2) for name, x in maps}

    def _model(self, network: Network, backbone: nn.Module) -> bytes:
        digest = network.digest()
        key, shipped = hashlib.sha256(f"{digest}{network.outputs}".encode()), shipped_path(digest)
        if shipped.exists() and not self.calibration.photos:
            key.update(shipped.read_bytes())
            return cached(key.hexdigest(), lambda: convert(network, read_ranges(shipped)))
        samples = self.samples(backbone)
        if not samples:
            raise Unsupported("a detector that does not run it on the calibration photos")
        for images in samples:
            key.update(repr(tuple(images.shape)).encode() + images.numpy().tobytes())

        def make() -> bytes:
            bar = tqdm(samples, "Calibrating (once)", unit="photo", leave=False, disable=None)
            return convert(network, measure(network, bar))

        return cached(key.hexdigest(), make)


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _module_stamp(module: nn.Module) -> tuple[Any, ...]:
    tensors = *module._parameters.values(), *module._buffers.values()
    stamps = [stamp(tensor) for tensor in tensors if tensor is not None]
    return id(module), module.training, _is_hooked(module), stamps
