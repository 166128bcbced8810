"""A convolutional network as a list of layers, read off the PyTorch code that runs it."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ...structures import Maps

# What code may read of a map. Its size is not among these, since the layers must serve any size.
_ATTRIBUTES = {"dim", "ndim", "numel", "dtype", "device", "requires_grad"}


class Unsupported(Exception):
    """The network does something that has no int8 form here."""


@dataclass
class Layer:
    """One step, which reads the results of the layers whose indices are `inputs`."""

    kind: str  # input, conv, norm, relu, add, pool or upsample
    inputs: list[int]
    options: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    relu: bool = False

    def folded(self) -> tuple[Tensor, Tensor]:
        """A convolution's weight and bias, with its batch norm folded in."""
        own = {name: tensor.detach().float() for name, tensor in self.tensors.items()}
        weight = own["weight"]
        bias = own.get("bias", weight.new_zeros(len(weight)))
        if "mean" not in own:
            return weight, bias
        scale = own.get("gain", 1) * (own["variance"] + self.options["eps"]).rsqrt()
        return weight * scale.view(-1, 1, 1, 1), (bias - own["mean"]) * scale + own.get("shift", 0)


@dataclass
class Network:
    """Layers in the order in which they run, the input first, and the indices of the results."""

    layers: list[Layer]
    outputs: dict[str, int]

    def digest(self) -> str:
        """The SHA-256 of the layers and their weights."""
        digest = hashlib.sha256()
        for layer in self.layers:
            shapes = {name: list(tensor.shape) for name, tensor in layer.tensors.items()}
            described = layer.kind, layer.inputs, layer.options, layer.relu, shapes
            digest.update(repr(described).encode())
            for tensor in layer.tensors.values():
                digest.update(tensor.detach().float().contiguous().numpy().data)
        return digest.hexdigest()

    def activations(self, images: Tensor) -> Iterator[Tensor]:
        """Each layer's result, in fp32."""
        last_use = {i: index for index, layer in enumerate(self.layers) for i in layer.inputs}
        kept: dict[int, Tensor] = {}
        for index, layer in enumerate(self.layers):
            x, *others = [kept[i] for i in layer.inputs] or [images]
            if layer.kind == "conv":
                geometry = {
                    k: layer.options[k] for k in ("stride", "padding", "dilation", "groups")
                }
                x = F.conv2d(x, *layer.folded(), **geometry)
            elif layer.kind == "add":
                x = x + others[0]
            elif layer.kind == "pool":
                x = F.max_pool2d(x, **layer.options)
            elif layer.kind == "upsample":
                x = F.interpolate(x, scale_factor=2.0)
            kept[index] = x.relu() if layer.relu else x
            yield kept[index]
            kept = {i: value for i, value in kept.items() if last_use.get(i, 0) > index}


def trace(function: Callable[[Tensor], Maps], images: Tensor) -> Network:
    """The network that `function` runs on such images. An empty batch makes this quick."""
    empty = images[:0]
    with torch.no_grad(), _Tracer(empty) as tracer:
        results = function(empty)
    return _fused(tracer.layers, {name: tracer.index(x) for name, x in results.items()})


class _Tracer(TorchFunctionMode):
    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.layers = [Layer("input", [])]
        self._made = {id(images): (0, images)}  # the tensors are kept, so that ids stay theirs

    def index(self, x: Any) -> int:
        if id(x) not in self._made:
            raise Unsupported("a step that is not PyTorch's, or a sum with a constant")
        return self._made[id(x)][0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if name in _ATTRIBUTES or not any(id(x) in self._made for x in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        read = _READERS.get(name.strip("_"))
        layer = read(*args, **kwargs) if read else None
        if layer is None:
            raise Unsupported(f"`{name}`")
        layer.inputs = [self.index(x) for x in layer.inputs]
        result = func(*args, **kwargs)
        self._made[id(result)] = len(self.layers), result
        self.layers.append(layer)
        return result


def _pair(value: Any) -> list[int]:
    return [value] * 2 if isinstance(value, int) else list(value)


def _present(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _conv(
    x: Any,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Layer | None:
    if isinstance(padding, str):
        return None
    options = {"stride": _pair(stride), "padding": _pair(padding), "dilation": _pair(dilation)}
    return Layer("conv", [x], options | {"groups": groups}, _present(weight=weight, bias=bias))


def _norm(
    x: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    eps: float,
    **_: Any,
) -> Layer | None:
    tensors = _present(mean=running_mean, variance=running_var, gain=weight, shift=bias)
    return None if training else Layer("norm", [x], {"eps": eps}, tensors)


def _pool(
    x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **rest: Any
) -> Layer | None:
    if _pair(dilation) != [1, 1] or any(rest.values()):
        return None
    options = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return Layer("pool", [x], {key: _pair(value) for key, value in options.items()})


def _upsample(x: Any, scale_factor: Any, mode: str, **_: Any) -> Layer | None:
    return Layer("upsample", [x]) if (scale_factor, mode) == (2, "nearest") else None


def _add(x: Any, other: Any, alpha: float = 1) -> Layer | None:
    return Layer("add", [x, other]) if alpha == 1 else None


_READERS: dict[str, Callable[..., Layer | None]] = {
    "conv2d": _conv,
    "batch_norm": _norm,
    "max_pool2d": _pool,
    "interpolate": _upsample,
    "add": _add,
    "iadd": _add,
    "relu": lambda x, inplace=False: Layer("relu", [x], relu=True),
}


def _fused(layers: list[Layer], outputs: dict[str, int]) -> Network:
    """Merge each batch norm and ReLU into the layer before it, if nothing else reads that."""
    readers = Counter([*outputs.values(), *(i for layer in layers for i in layer.inputs)])
    kept: list[Layer] = []
    place: list[int] = []
    for layer in layers:
        alone = bool(layer.inputs) and readers[layer.inputs[0]] == 1
        layer.inputs = [place[i] for i in layer.inputs]
        before = kept[layer.inputs[0]] if alone else Layer("", [])
        if layer.kind == "norm":
            if before.kind != "conv" or before.relu or "mean" in before.tensors:
                raise Unsupported("a batch norm that does not follow a convolution")
            before.options |= layer.options
            before.tensors |= layer.tensors
        elif layer.kind == "relu" and before.kind in ("conv", "add"):
            before.relu = True
        else:
            place.append(len(kept))
            kept.append(layer)
            continue
        place.append(layer.inputs[0])
    return Network(kept, {name: place[i] for name, i in outputs.items()})
