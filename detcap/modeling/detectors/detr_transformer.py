"""DETR's transformer (Carion et al., 2020), with the weight names of its files on the hub."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..encoders.attention import Attention

# What config.json means where it says nothing, and the choices that all published DETRs share.
_SIZES = {"d_model": 256, "num_queries": 100, "encoder_layers": 6, "decoder_layers": 6}
_FIXED = {"activation_function": "relu", "position_embedding_type": "sine", "dilation": False}


class _Layer(nn.Module):
    def __init__(self, config: dict[str, Any], side: str) -> None:
        super().__init__()
        width, heads = config["d_model"], config.get(f"{side}_attention_heads", 8)
        inner = config.get(f"{side}_ffn_dim", 2048)
        self.self_attn, self.self_attn_layer_norm = Attention(width, heads), nn.LayerNorm(width)
        if side == "decoder":
            self.encoder_attn = Attention(width, heads)
            self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, places: Tensor, *image: Tensor) -> Tensor:
        """A decoder's layer also gets the image's keys and values."""
        placed = x + places
        x = self.self_attn_layer_norm(x + self.self_attn(placed, placed, x))
        if image:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x + places, *image))
        return self.final_layer_norm(x + self.fc2(self.fc1(x).relu_()))


class Transformer(nn.Module):
    """From a map without padding to each query's logits, and its box's centre and size.

    Args:
        config: the content of config.json.
        channels: of the map.
    """

    def __init__(self, config: dict[str, Any], channels: int) -> None:
        super().__init__()
        config = _SIZES | config
        width = config["d_model"]
        self.input_projection = nn.Conv2d(channels, width, 1)
        self.query_position_embeddings = nn.Embedding(config["num_queries"], width)
        self.encoder, self.decoder = (
            nn.ModuleList(_Layer(config, side) for _ in range(config[f"{side}_layers"]))
            for side in ("encoder", "decoder")
        )
        self.layernorm = nn.LayerNorm(width)
        self.class_labels_classifier = nn.Linear(width, len(config["id2label"]) + 1)
        self.bbox_predictor = nn.ModuleList(nn.Linear(width, x) for x in (width, width, 4))

    def forward(self, feature: Tensor) -> tuple[Tensor, Tensor]:
        # As a product it is faster on a CPU. Detached, the weight is no parameter, and so no int8.
        weight, bias = self.input_projection.weight.flatten(1).detach(), self.input_projection.bias
        cells = F.linear(feature.flatten(2).mT, weight, bias)
        places = _sines(feature, len(weight))
        for layer in self.encoder:
            cells = layer(cells, places)
        queries = self.query_position_embeddings.weight.expand(feature.shape[0], -1, -1)
        objects, keys = torch.zeros_like(queries), cells + places
        for layer in self.decoder:
            objects = layer(objects, queries, keys, cells)
        objects = self.layernorm(objects)
        first, second, last = self.bbox_predictor
        boxes = last(second(first(objects).relu()).relu()).sigmoid()
        return self.class_labels_classifier(objects), boxes


def unsupported(config: dict[str, Any]) -> str | None:
    """A setting that this transformer lacks, if the config has one."""
    other = (f"{key} {config[key]}" for key, x in _FIXED.items() if config.get(key, x) != x)
    return next(other, None)


def weight_name(stored: str) -> str:
    """The name here of a file's tensor. `transformers` 5 has `o_proj` and `mlp` for some."""
    name = re.sub(r"^model\.(decoder\.(?=layernorm))?|(?<=\.)(layers|mlp)\.", "", stored)
    return name.replace(".o_proj.", ".out_proj.")


def _sines(like: Tensor, channels: int) -> Tensor:
    """(h * w, channels) the positions of the cells of a (B, C, h, w) map."""
    height, width = like.shape[2:]
    periods = 10000 ** (torch.arange(channels // 4, device=like.device) / (channels // 4))

    def along(length: int) -> Tensor:
        steps = torch.arange(1, length + 1, device=like.device).float()
        angles = (steps / (steps[-1] + 1e-6) * math.tau)[:, None] / periods
        return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

    rows, columns = along(height)[:, None], along(width)[None]
    return torch.cat([rows.expand(-1, width, -1), columns.expand(height, -1, -1)], 2).flatten(0, 1)
