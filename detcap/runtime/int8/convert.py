"""From a network and the ranges of its activations to an ONNX model that computes in int8.

Unlike ONNX Runtime's `quantize_static`, it scales each channel of a map and corrects the biases,
which about halves the error of 7-bit weights.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .network import Layer, Network
from .sessions import INPUT, WEIGHT_LEVELS, GraphWriter

_ONE = np.float32(1)


class _Quantisation(NamedTuple):
    """An integer q of channel c stands for (q - zero) * step * scales[c]."""

    step: np.float32
    zero: np.uint8
    scales: Tensor


def convert(network: Network, ranges: list[Tensor]) -> bytes:
    """The serialised ONNX model. Its input and outputs are fp32, and channels last.

    Args:
        network: gives the layers, and the order of the outputs.
        ranges: for each layer, (3, channels) least, greatest and mean activations.
    """
    graph, grids = GraphWriter(), _quantisations(network, ranges)
    read = {i for layer in network.layers for i in layer.inputs}
    values: list[str] = []
    exact = set()
    for index, (layer, grid) in enumerate(zip(network.layers, grids, strict=True)):
        sources = [(values[i], grids[i].step, grids[i].zero) for i in layer.inputs]
        x = sources[0][0] if sources else INPUT
        if layer.kind == "input":
            x = graph.node("QuantizeLinear", x, grid.step, grid.zero)
        elif layer.kind == "conv":
            # The RPN's logits would tie if they were rounded to 256 levels.
            if index not in read and _is_matrix_product(layer):
                exact.add(index)
            source, mean = grids[layer.inputs[0]], ranges[layer.inputs[0]][2]
            x = _conv(graph, layer, x, source, mean, None if index in exact else grid)
        elif layer.kind == "add":
            x = graph.node("QLinearAdd", *sources[0], *sources[1], *grid[:2], contributed=True)
        elif layer.kind == "relu":
            x = graph.node("Clip", x, grid.zero)
        elif layer.kind == "pool":
            size, stride, padding = layer.options.values()
            geometry = {"kernel_shape": size, "strides": stride, "pads": padding * 2}
            x = graph.node("NhwcMaxPool", x, contributed=True, **geometry)
        else:
            x = _upsampled(graph, x)
        values.append(x)

    def output(index: int) -> str:
        if index in exact:
            return graph.node("Identity", values[index])
        step, zero, scales = grids[index]
        return graph.node("Mul", graph.node("DequantizeLinear", values[index], step, zero), scales)

    return graph.finish({INPUT: np.float32}, [output(i) for i in network.outputs.values()])


def _upsampled(graph: GraphWriter, x: str) -> str:
    """Each cell repeated 2x2 times. Copying whole rows is ten times as fast as `Resize`."""
    shape = graph.node("Mul", graph.node("Shape", x), np.array([1, 2, 2, 1]))
    for axis in 3, 2:
        x = graph.node("Concat", x, x, axis=axis)
    return graph.node("Reshape", x, shape)


def _is_matrix_product(conv: Layer) -> bool:
    geometry = [conv.options[key] for key in ("stride", "padding", "groups")]
    pointwise = conv.tensors["weight"].shape[2:] == (1, 1)
    return pointwise and not conv.relu and geometry == [[1, 1], [0, 0], 1]


def _quantisations(network: Network, ranges: list[Tensor]) -> list[_Quantisation]:
    """How each layer's result is quantised.

    ONNX Runtime gives a map one step, so the channels' scales go into the weights of the
    convolutions around it. Maps that any other layer joins must therefore share those scales.
    """
    group = list(range(len(ranges)))
    for index, layer in enumerate(network.layers):
        if layer.kind != "conv":
            joined = {index, *(group[i] for i in layer.inputs)}
            group = [min(joined) if x in joined else x for x in group]
    grids: list[_Quantisation] = []
    for index, layer in enumerate(network.layers):
        if layer.kind in ("relu", "pool", "upsample"):
            grids.append(grids[layer.inputs[0]])
            continue
        members = [x[:2] for x, own in zip(ranges, group, strict=True) if own == group[index]]
        reach = torch.cat(members).abs().amax(0).clamp(min=1e-12)
        # The root leaves weak channels room to be strong in other photos.
        scales = (reach / reach.max()).clamp(min=0.01).sqrt()
        scales = scales if group[index] else torch.ones_like(scales)  # the input has none
        low = min(float((ranges[index][0] / scales).min()), 0)
        high = max(float((ranges[index][1] / scales).max()), 0)
        step = (high - low) / 255 or 1
        # After a ReLU the zero is 0, so rounding to uint8 does the ReLU.
        grids.append(_Quantisation(np.float32(step), np.uint8(round(-low / step)), scales))
    return grids


def _conv(
    graph: GraphWriter,
    layer: Layer,
    x: str,
    source: _Quantisation,
    mean: Tensor,
    target: _Quantisation | None,
) -> str:
    """Add a convolution whose input has this mean by channel. With no `target` it gives fp32."""
    (weight, bias), groups = layer.folded(), layer.options["groups"]

    def by_output(values: Tensor) -> Tensor:
        return values.view(groups, -1).repeat_interleave(len(weight) // groups, 0)

    steps = source.scales * float(source.step)
    weight = weight * by_output(steps)[..., None, None]
    # The second term keeps the bias within int32 where a channel's weights have died.
    scale = torch.maximum(weight.abs().amax((1, 2, 3)) / WEIGHT_LEVELS, bias.abs() / 2**29)
    scale = scale.clamp(min=1e-30)
    weight = weight / scale.view(-1, 1, 1, 1)
    rounded = _rounded(weight)
    # What rounding the weights adds on average is taken from the bias.
    drift = ((rounded - weight).sum((2, 3)) * by_output(mean / steps)).sum(1)
    bias, rounded = bias / scale - drift, rounded.to(torch.int8)
    if target is None:
        operands = x, rounded.flatten(1).T, _ONE, scale, source.zero, "", bias * scale
        return graph.node("MatMulIntegerToFloat", *operands, contributed=True)
    return graph.node(
        "QLinearConv",
        *(x, _ONE, source.zero),
        *(rounded, scale / target.scales, np.int8(0)),
        *(target.step, target.zero, bias.round().int()),
        contributed=True,
        channels_last=1,
        strides=layer.options["stride"],
        pads=layer.options["padding"] * 2,
        dilations=layer.options["dilation"],
        group=groups,
    )


def _rounded(weight: Tensor) -> Tensor:
    """Rounded so that each kernel keeps its sum, since neighbouring pixels are alike."""
    nearest = weight.round()
    if weight.shape[2:] == (1, 1):
        return nearest
    error = (weight - nearest).flatten(2)
    lacking = error.sum(2, keepdim=True).round()
    rank = (error * lacking.sign()).argsort(dim=2, descending=True, stable=True).argsort(2)
    return nearest + (lacking.sign() * (rank < lacking.abs())).view_as(weight)
