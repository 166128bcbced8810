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
from ...layers.copies import base_tensor, stamp
from ...layers.cpu_kernels import CpuKernels
from ...structures import Maps
from ...utils.store import cached
from .attention import attention
from .calibration import MAX_PHOTOS, OPTION, Calibration, load_ranges, measure, shipped_path
from .convert import convert
from .linear import int8_linear
from .network import Network, Unsupported, trace
from .sessions import INPUT, start_session

logger = logging.getLogger(__name__)

# Half of this would take in the projections of DETR's attention, which costs 3 AP.
MIN_WEIGHTS = 2**17
# Part of the store's key. Raise it when a conversion would give other results.
VERSION = 1

Function = Callable[[Tensor], Maps]
_Runner = Callable[[Sequence[nn.Module], Function, Tensor], Maps | None]

_runner: ContextVar[_Runner | None] = ContextVar("runner", default=None)


def run_in_int8(modules: Sequence[nn.Module], function: Function, images: Tensor) -> Maps | None:
    """`function(images)` in int8; None where int8 is off, or cannot run it.

    Args:
        modules: all that the function runs, the backbone first.
        function: a convolutional network, from images to named (B, C, h, w) maps.
        images: (B, 3, H, W), normalised.
    """
    runner = None if torch.compiler.is_compiling() else _runner.get()
    return runner(modules, function, images) if runner else None


@contextmanager
def int8_backbone(runner: _Runner | None) -> Iterator[None]:
    """A context in which `run_in_int8` calls this runner. None switches all of int8 off."""
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


class _Converted(NamedTuple):
    stamp: list[Any]
    session: Any = None
    names: Sequence[str] = ()
    awaits_photos: bool = False


class _Reached(Exception):
    """Stops a detector at its backbone, and carries the backbone's input."""


class Int8:
    """A model's int8 copies of its backbone and its large linear layers.

    Args:
        detect: runs the model's detector on an input.
        calibration: the photos whose activations fix the backbone's scales.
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
        with int8_backbone(self._run), CpuKernels(self._linear, attention):
            yield

    def samples(self, backbone: nn.Module) -> list[Tensor]:
        """What the detector hands to its backbone for each calibration photo."""

        def stop(modules: Sequence[nn.Module], function: Function, images: Tensor) -> None:
            if modules[0] is backbone:
                raise _Reached(images)

        samples = []
        for image in self.calibration.images():
            try:
                with int8_backbone(stop):
                    self._detect({"image": image})
            except _Reached as reached:
                samples.append(reached.args[0].contiguous(memory_format=torch.channels_last))
        return samples

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        # A weight that is no parameter is made anew for each call, and so would its copy be.
        fits = isinstance(base_tensor(weight), nn.Parameter) and _runner.get() == self._run
        return int8_linear(x, weight, bias) if fits and weight.numel() >= MIN_WEIGHTS else None

    def _run(self, modules: Sequence[nn.Module], function: Function, images: Tensor) -> Maps | None:
        with self._lock:
            converted = self._up_to_date(modules, function, images)
        if converted.session is None:
            return None
        pixels = images.detach().permute(0, 2, 3, 1).contiguous().numpy()
        maps = zip(converted.names, converted.session.run(None, {INPUT: pixels}), strict=True)
        return {name: torch.from_numpy(x).permute(0, 3, 1, 2) for name, x in maps}

    def _up_to_date(
        self, modules: Sequence[nn.Module], function: Function, images: Tensor
    ) -> _Converted:
        """The modules' conversion, made anew if they have changed or the photos have come."""
        backbone, parts = modules[0], [part for module in modules for part in module.modules()]
        now, known = list(map(_module_stamp, parts)), self._converted.get(backbone)
        if known and known.stamp == now and not (known.awaits_photos and self.calibration.is_ready):
            return known
        try:
            if any(map(_is_hooked, parts)):
                raise Unsupported("a forward hook")
            network = trace(function, images)
            if (model := self._onnx_model(network, backbone)) is None:
                if not any(x.awaits_photos for x in self._converted.values()):
                    message = "The backbone runs in fp32 until int8 has seen %d photos (or see %s)"
                    logger.warning(message, MAX_PHOTOS, OPTION)
                known = _Converted(now, awaits_photos=True)
            else:
                session = start_session(model, torch.get_num_threads())
                known = _Converted(now, session, list(network.outputs))
        except Unsupported as cause:
            name = type(backbone).__name__
            logger.warning("The %s's convolutions stay in fp32, because of %s", name, cause)
            known = _Converted(now)
        self._converted[backbone] = known
        return known

    def _onnx_model(self, network: Network, backbone: nn.Module) -> bytes | None:
        """The converted network, from the store if it is there; None until it can be calibrated."""
        digest = network.digest()
        key, shipped = ["int8", VERSION, digest, network.outputs], shipped_path(digest)
        if shipped.exists() and not self.calibration.photos:
            key.append(hashlib.sha256(shipped.read_bytes()).hexdigest())
            return cached(lambda: key, lambda: convert(network, load_ranges(shipped)))
        if not self.calibration.is_ready:
            return None
        if not (samples := self.samples(backbone)):
            raise Unsupported(f"a lack of photos to calibrate on ({OPTION})")
        key += [(*x.shape, hashlib.sha256(x.numpy().tobytes()).hexdigest()) for x in samples]

        def calibrate() -> bytes:
            bar = tqdm(samples, "Calibrating", unit="photo", leave=False, disable=None)
            return convert(network, measure(network, bar))

        return cached(lambda: key, calibrate)


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _module_stamp(module: nn.Module) -> tuple[Any, ...]:
    tensors = *module._parameters.values(), *module._buffers.values()
    stamps = [stamp(tensor) for tensor in tensors if tensor is not None]
    return id(module), module.training, _is_hooked(module), stamps
