"""Attention, with the weight names of hub models' files."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Attention(nn.Module):
    """Multi-head attention without a mask."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(width, width) for _ in range(4)
        )

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """(B, Q, width)

        Args:
            queries: (B, Q, width).
            keys, values: (B, K, width).
        """
        projected = self.q_proj(queries), self.k_proj(keys), self.v_proj(values)
        split = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in projected)
        return self.out_proj(attend(*split).transpose(1, 2).flatten(2))


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Fused attention, except in a CPU's half precision, where that takes twenty times as long.

    Args:
        query, key, value: (B, heads, length, channels).
    """
    if query.is_cpu and query.dtype != torch.float32:
        return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value)
