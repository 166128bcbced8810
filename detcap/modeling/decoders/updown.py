"""The Up-Down decoder behind every head: an attention LSTM and a language LSTM.

Shapes: B images with K sentences each (captions in training, beams in search), H hidden units.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...structures import Regions
from ...text.vocabulary import END
from ..search.beam import State

# Stands for minus infinity under a softmax; finite, so that a fully masked row gives no NaN.
MASKED = -1e9
# Spreads a region's place, or the many features beside it would drown it out.
PLACE_SCALE = 8.0
# With PyTorch's initial weights little of the image gets through two LSTMs, and learning is slow.
INIT_GAIN = 3.0


class DecoderSizes(NamedTuple):
    channels: int
    embed: int = 512
    hidden: int = 1024
    attention: int = 512
    location: int = 300
    dropout: float = 0.5
    feature_dropout: float = 0.0


class Memory(NamedTuple):
    """An image as the decoder attends to it; shared by all of its sentences."""

    regions: Tensor  # (B, R, H)
    region_keys: Tensor  # (B, R, attention)
    mask: Tensor  # (B, R)
    grid: Tensor  # (B, cells, H)
    grid_keys: Tensor  # (B, cells, attention)
    summary: Tensor  # (B, H)


def projection(inputs: int, outputs: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout))


def standardise(features: Tensor) -> Tensor:
    """Backbones differ by orders of magnitude in the scale of their features."""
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

    def forward(self, query: Tensor, keys: Tensor) -> Tensor:
        """(B, K, H) queries and (B, 1 or K, N, attention) keys give (B, K, N) fp32 scores."""
        return self.score(torch.tanh(keys + self.query(query)[:, :, None]))[..., 0].float()


class UpDownDecoder(nn.Module):
    def __init__(
        self, sizes: DecoderSizes, words: int, extra_tokens: int = 0, label_dim: int = 0
    ) -> None:
        """`extra_tokens` can be read but not written. `label_dim` widens the region vector."""
        super().__init__()
        channels, embed, hidden, attention, location, dropout, self.feature_dropout = sizes
        self.dropout = nn.Dropout(dropout)
        self.location = projection(5, location, dropout)
        self.region = projection(channels + location + label_dim, hidden, dropout)
        self.grid = projection(channels, hidden, dropout)
        self.summary = projection(channels, hidden, dropout)
        self.region_key = nn.Linear(hidden, attention)
        self.grid_key = nn.Linear(hidden, attention)
        self.embedding = nn.Embedding(words + extra_tokens, embed)
        self.attention_lstm = nn.LSTMCell(2 * hidden + embed, hidden)
        self.region_attention = AdditiveScore(hidden, attention)
        self.grid_attention = AdditiveScore(hidden, attention)
        self.language_lstm = nn.LSTMCell(2 * hidden, hidden)
        self.words = nn.Linear(hidden, words)
        with torch.no_grad():
            for weight in (
                self.attention_lstm.weight_ih,
                self.language_lstm.weight_ih,
                self.words.weight,
            ):
                weight.mul_(INIT_GAIN)

    def encode(self, regions: Regions, labels: Tensor | None = None) -> Tensor:
        """(B, R, H) region vectors: features, location with score, and any label vectors."""
        place = torch.cat([regions.boxes, regions.scores[..., None]], -1)
        place = (place - 0.5) * PLACE_SCALE
        parts = [self._read(regions.features), self.location(place)]
        if labels is not None:
            parts.append(self.dropout(labels.relu()))
        return self.region(torch.cat(parts, -1))

    def remember(self, regions: Regions, labels: Tensor | None = None) -> Memory:
        vectors = self.encode(regions, labels)
        grid = self.grid(self._read(regions.grid))
        summary = self.summary(self._read(regions.grid.mean(1, keepdim=True)))[:, 0]
        return Memory(
            vectors, self.region_key(vectors), regions.mask, grid, self.grid_key(grid), summary
        )

    def _read(self, features: Tensor) -> Tensor:
        """An image loses the same channels in all of its (B, N, channels) rows."""
        features = standardise(features)
        if self.training and self.feature_dropout:
            return features * F.dropout(torch.ones_like(features[:, :1]), self.feature_dropout)
        return features

    def start(self, memory: Memory, sentences: int = 1) -> State:
        """Output and cell of the language LSTM, then of the attention LSTM: (B, K, H) each."""
        return (torch.zeros_like(memory.summary)[:, None].expand(-1, sentences, -1),) * 4

    def embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens).relu())

    def step(self, memory: Memory, embedded: Tensor, state: State) -> tuple[State, Tensor]:
        """Read one (B, K, embed) token. Also returns the language LSTM's (B, K, 2 H) input."""
        summary = memory.summary[:, None].expand_as(state[0])
        inputs = torch.cat([state[0], summary, embedded], -1)
        query, query_cell = _advance(self.attention_lstm, inputs, state[2:])

        mask = memory.mask[:, None]
        scores = self.region_attention(query, memory.region_keys[:, None])
        weights = scores.masked_fill(~mask, MASKED).softmax(-1) * mask
        grid_weights = self.grid_attention(query, memory.grid_keys[:, None]).softmax(-1)
        context = weights @ memory.regions + grid_weights @ memory.grid

        inputs = torch.cat([context, query], -1)
        return (*_advance(self.language_lstm, inputs, state[:2]), query, query_cell), inputs

    def unroll(self, memory: Memory, embedded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Teacher forcing over (B, K, T, embed): the language LSTM's outputs, cells and inputs."""
        state, steps = self.start(memory, embedded.shape[1]), []
        for token in embedded.unbind(2):
            state, inputs = self.step(memory, token, state)
            steps.append((*state[:2], inputs))
        outputs, cells, inputs = (torch.stack(x, 2) for x in zip(*steps, strict=True))
        return outputs, cells, inputs

    def word_log_probs(self, output: Tensor) -> Tensor:
        return self.words(output).float().log_softmax(-1)

    def score(self, memory: Memory, tokens: Tensor, hints: Tensor | None = None) -> Tensor:
        """(B, K, T) log-probability of each word. `hints` are added to the embedded inputs."""
        embedded = self.embed(shift_right(tokens))
        outputs = self.unroll(memory, embedded if hints is None else embedded + hints)[0]
        return self.word_log_probs(self.dropout(outputs)).gather(-1, tokens[..., None])[..., 0]


def _advance(cell: nn.LSTMCell, inputs: Tensor, state: State) -> tuple[Tensor, Tensor]:
    output, memory = cell(inputs.flatten(0, 1), (state[0].flatten(0, 1), state[1].flatten(0, 1)))
    return output.view_as(state[0]), memory.view_as(state[0])
