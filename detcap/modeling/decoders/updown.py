"""The papers' Up-Down decoder: an attention LSTM and a language LSTM."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...structures import Regions
from ..search.beam import State
from .base import DECODER_REGISTRY, Decoded, Decoder, DecoderSizes, Memory
from .parts import MASKED, AdditiveScore, projection, read_features

# Spreads a region's place, or the many features beside it would drown it out.
PLACE_SCALE = 8.0
# With PyTorch's initial weights little of the image gets through two LSTMs, and learning is slow.
INIT_GAIN = 3.0


class _Grid(NamedTuple):
    cells: Tensor  # (B, cells, H)
    keys: Tensor  # (B, cells, attention)
    summary: Tensor  # (B, H)


@DECODER_REGISTRY.register()
class UpDownDecoder(Decoder):
    """Two LSTMs with additive attention over the regions and a grid (Anderson et al., 2018)."""

    def __init__(
        self, sizes: DecoderSizes, words: int, extra_tokens: int = 0, label_dim: int = 0
    ) -> None:
        super().__init__(sizes, words)
        channels, hidden, attention = sizes.channels, sizes.hidden, sizes.attention
        self.gate_dim = 3 * hidden
        self.location = projection(5, sizes.location, sizes.dropout)
        self.region = projection(channels + sizes.location + label_dim, hidden, sizes.dropout)
        self.grid = projection(channels, hidden, sizes.dropout)
        self.summary = projection(channels, hidden, sizes.dropout)
        self.region_key = nn.Linear(hidden, attention)
        self.grid_key = nn.Linear(hidden, attention)
        self.embedding = nn.Embedding(words + extra_tokens, sizes.embed)
        self.attention_lstm = nn.LSTMCell(2 * hidden + sizes.embed, hidden)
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

    def region_vectors(self, regions: Regions, labels: Tensor | None = None) -> Tensor:
        place = torch.cat([regions.boxes, regions.scores[..., None]], -1)
        parts = [self._read(regions.features), self.location((place - 0.5) * PLACE_SCALE)]
        if labels is not None:
            parts.append(self.dropout(labels.relu()))
        return self.region(torch.cat(parts, -1))

    def encode(self, regions: Regions, labels: Tensor | None = None) -> Memory:
        vectors = self.region_vectors(regions, labels)
        cells = self.grid(self._read(regions.grid))
        summary = self.summary(self._read(regions.grid.mean(1, keepdim=True)))[:, 0]
        grid = _Grid(cells, self.grid_key(cells), summary)
        return Memory(vectors, self.region_key(vectors), regions.mask, grid)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens).relu())

    def forward(self, memory: Memory, embedded: Tensor, needed: Tensor | None = None) -> Decoded:
        state, steps = self.start(memory, *embedded.shape[1:3]), []
        weights: list[Any] = []
        for token in embedded.unbind(2):
            decoded, state = self.step(memory, token, state)
            steps.append((*state[:2], decoded.gate_inputs[0]))
            weights.append(decoded.attention)
        outputs, cells, inputs = (torch.stack(x, 2) for x in zip(*steps, strict=True))
        previous = F.pad(outputs[:, :, :-1], (0, 0, 1, 0))
        attention = None if self.training else torch.stack(weights, 2)
        return Decoded(outputs, cells, (inputs, previous), attention)

    def start(self, memory: Memory, sentences: int, steps: int) -> State:
        """Output and cell of the language LSTM, then of the attention LSTM: (B, K, H) each."""
        return (torch.zeros_like(memory.own.summary)[:, None].expand(-1, sentences, -1),) * 4

    def step(self, memory: Memory, embedded: Tensor, state: State) -> tuple[Decoded, State]:
        grid: _Grid = memory.own
        inputs = torch.cat([state[0], grid.summary[:, None].expand_as(state[0]), embedded], -1)
        query, query_cell = _advance(self.attention_lstm, inputs, state[2:])

        mask = memory.mask[:, None]
        scores = self.region_attention(query, memory.keys[:, None])
        weights = scores.masked_fill(~mask, MASKED).softmax(-1) * mask
        grid_weights = self.grid_attention(query, grid.keys[:, None]).softmax(-1)
        context = weights @ memory.regions + grid_weights @ grid.cells

        inputs = torch.cat([context, query], -1)
        output, cell = _advance(self.language_lstm, inputs, state[:2])
        return Decoded(output, cell, (inputs, state[0]), weights), (output, cell, query, query_cell)

    def logits(self, output: Tensor) -> Tensor:
        return self.words(output)

    def _read(self, features: Tensor) -> Tensor:
        return read_features(features, self.sizes.feature_dropout * self.training)


def _advance(cell: nn.LSTMCell, inputs: Tensor, state: State) -> tuple[Tensor, Tensor]:
    output, memory = cell(inputs.flatten(0, 1), (state[0].flatten(0, 1), state[1].flatten(0, 1)))
    return output.view_as(state[0]), memory.view_as(state[0])
