"""Small pieces that decoders and heads share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...batching.images import round_up
from ...layers.attention import pointer_scores
from ...layers.masks import front
from ...text.vocabulary import END


def projection(inputs: int, outputs: int, dropout: float) -> nn.Sequential:
    """Linear, ReLU and dropout."""
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout))


def standardise(features: Tensor) -> Tensor:
    """Zero mean and unit variance, since backbones differ by orders of magnitude in scale."""
    return F.layer_norm(features, features.shape[-1:])


def shift_right(tokens: Tensor) -> Tensor:
    """The inputs that teacher forcing pairs with these targets."""
    return F.pad(tokens[..., :-1], (1, 0), value=END)


class AdditiveScore(nn.Module):
    """w · tanh(key + W query), as in NBT Eq. 4 and 14."""

    def __init__(self, hidden: int, attention: int) -> None:
        super().__init__()
        self.query = nn.Linear(hidden, attention)
        self.score = nn.Linear(attention, 1, bias=False)

    def forward(self, query: Tensor, sentinels: Tensor, keys: Tensor) -> Tensor:
        """(B, K, 1 + R) fp32 scores, for (B, K, H) queries. See `pointer_scores`."""
        return pointer_scores(self.query(query), sentinels, keys, self.score.weight[0])


def read_features(features: Tensor, dropout: float) -> Tensor:
    """Standardised (B, N, channels) features. An image loses the same channels in all rows."""
    features = standardise(features)
    return features * F.dropout(torch.ones_like(features[:, :1]), dropout) if dropout else features


def on_rows(function: Callable[..., Tensor], needed: Tensor | None, *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, computed only at the positions where it is needed.

    Args:
        needed: a mask over the inputs' leading axes, which is read from the device. Values
            elsewhere are finite but mean nothing. None: compute them all.
    """
    if needed is None:
        return function(*inputs)
    # Rounded, since a CPU prepares a kernel for each new shape.
    rows = front(needed.flatten())[: round_up(int(needed.sum()) + 1, 64)]
    values = function(*(x.flatten(0, needed.ndim - 1).index_select(0, rows) for x in inputs))
    blank = values.new_zeros(needed.numel(), *values.shape[1:])
    return blank.index_copy(0, rows, values).unflatten(0, needed.shape)
