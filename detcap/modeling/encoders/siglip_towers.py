"""SigLIP's two transformers (Zhai et al., 2023), with the weight names of its files."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...layers.cpu_kernels import gelu_tanh
from .attention import Attention


class Sizes(NamedTuple):
    """A tower's config. A file lists only what differs from these."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"
    image_size: int = 224
    patch_size: int = 16
    vocab_size: int = 32000
    max_position_embeddings: int = 64
    projection_size: int | None = None
    pad_token_id: int = 1

    @classmethod
    def read(cls, config: dict[str, Any]) -> "Sizes":
        sizes = cls(**{key: x for key, x in config.items() if key in cls._fields})
        if sizes.hidden_act != cls().hidden_act:
            raise ValueError(f"a SigLIP with the hidden_act {sizes.hidden_act} is not supported")
        return sizes

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.hidden_size, self.layer_norm_eps)


class _Mlp(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.fc1 = nn.Linear(sizes.hidden_size, sizes.intermediate_size)
        self.fc2 = nn.Linear(sizes.intermediate_size, sizes.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(gelu_tanh(self.fc1(x)))


class _Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.layer_norm1, self.layer_norm2 = sizes.norm(), sizes.norm()
        self.self_attn = Attention(sizes.hidden_size, sizes.num_attention_heads)
        self.mlp = _Mlp(sizes)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.layer_norm1(x)
        x = x + self.self_attn(normed, normed, normed)
        return x + self.mlp(self.layer_norm2(x))


def _encoder(sizes: Sizes) -> Any:
    layers = nn.Sequential(*(_Layer(sizes) for _ in range(sizes.num_hidden_layers)))
    return nn.ModuleDict({"layers": layers})


class PoolingHead(nn.Module):
    """Attention from one learned query, which turns patch tokens into an embedding."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads = sizes.hidden_size, sizes.num_attention_heads
        self.probe = nn.Parameter(torch.empty(1, 1, width))
        self.attention: Any = nn.ModuleDict({"out_proj": nn.Linear(width, width)})
        self.attention.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.attention.in_proj_bias = nn.Parameter(torch.empty(3 * width))
        self.layernorm, self.mlp = sizes.norm(), _Mlp(sizes)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, 1, width) unit vectors of (B, patches, width) tokens."""
        to_queries, to_keys, to_values = self.attention.in_proj_weight.chunk(3)
        query_bias, _, value_bias = self.attention.in_proj_bias.chunk(3)
        query = (self.probe @ to_queries.T + query_bias).view(self.heads, 1, -1)
        # With one query, it is cheaper to project that than the keys, and the mean than the values.
        probes = (query @ to_keys.unflatten(0, (self.heads, -1)))[:, 0] * query.shape[2] ** -0.5
        means = (probes @ tokens.mT).softmax(-1) @ tokens
        values = means.transpose(0, 1) @ to_values.unflatten(0, (self.heads, -1)).mT
        return self._finish(values.transpose(0, 1).flatten(1)[:, None] + value_bias)

    def each_alone(self, tokens: Tensor) -> Tensor:
        """(B, N, width) unit vectors, as if each of the tokens were a picture's only one."""
        weight, bias = self.attention.in_proj_weight, self.attention.in_proj_bias
        return self._finish(F.linear(tokens, weight.chunk(3)[2], bias.chunk(3)[2]))

    def _finish(self, values: Tensor) -> Tensor:
        x = self.attention.out_proj(values)
        return F.normalize(x + self.mlp(self.layernorm(x)), dim=-1)


class ImageTower(nn.Module):
    """From (B, 3, side, side) normalised pixels to (B, patches, width) tokens."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, patch = sizes.hidden_size, sizes.patch_size
        self.embeddings: Any = nn.Module()
        self.embeddings.patch_embedding = nn.Conv2d(3, width, patch, patch)
        self.embeddings.position_embedding = nn.Embedding((sizes.image_size // patch) ** 2, width)
        self.encoder, self.post_layernorm = _encoder(sizes), sizes.norm()
        self.head = PoolingHead(sizes)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.embeddings.patch_embedding(pixels).flatten(2).mT.contiguous()
        x = patches + self.embeddings.position_embedding.weight  # the sums stay in fp32
        return self.post_layernorm(self.encoder.layers(x))


class TextTower(nn.Module):
    """From (B, length) token ids, padded to full length, to (B, width) embeddings."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.embeddings: Any = nn.Module()
        self.embeddings.token_embedding = nn.Embedding(sizes.vocab_size, width)
        self.embeddings.position_embedding = nn.Embedding(sizes.max_position_embeddings, width)
        self.encoder, self.final_layer_norm = _encoder(sizes), sizes.norm()
        self.head = nn.Linear(width, sizes.projection_size or width)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embeddings.token_embedding(ids) + self.embeddings.position_embedding.weight
        return self.head(self.final_layer_norm(self.encoder.layers(x)[:, -1]))
