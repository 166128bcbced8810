"""The papers' Up-Down decoder: an attention LSTM and a language LSTM."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...layers.attention import two_attentions
from ...layers.backend import fuses
from ...layers.steps import SharedProduct, embed_relu, joined, lstm_cell
from ...structures import Regions
from ..search.beam import State
from .base import (
    DECODER_REGISTRY,
    AdditiveScore,
    Decoded,
    Decoder,
    DecoderSizes,
    Memory,
    projection,
    read_features,
)

# Spreads a region's place, or the many features beside it would drown it out.
PLACE_SCALE = 8.0
# With PyTorch's initial weights little of the image gets through two LSTMs, and learning is slow.
INIT_GAIN = 3.0


class _Joined(NamedTuple):
    """An LSTM whose gates are one product of its inputs and its last output, side by side."""

    weight: Tensor
    bias: Tensor


class _Image(NamedTuple):
    """An image as the two attentions read it: the regions' first, then the grid's."""

    summary: Tensor  # (B, H)
    keys: tuple[Tensor, Tensor]  # (B, R or cells, attention), with the queries' biases
    values: Tensor  # (B, H, R + cells)
    query: Tensor  # (2 * attention, H)
    score: Tensor  # (2, attention)
    lstms: tuple[_Joined, _Joined] | None  # for a search with fused kernels, else None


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
        scaled = self.attention_lstm.weight_ih, self.language_lstm.weight_ih, self.words.weight
        for weight in scaled:
            weight.detach().mul_(INIT_GAIN)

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
        keys, both = self.region_key(vectors), (self.region_attention, self.grid_attention)
        dtype, lstms = keys.dtype, None
        if fuses(keys) and not torch.is_grad_enabled():
            lstms = _join(self.attention_lstm, dtype), _join(self.language_lstm, dtype)
        image = _Image(
            summary,
            (_biased(keys, both[0]), _biased(self.grid_key(cells), both[1])),
            torch.cat([vectors, cells], 1).mT,
            joined([x.query.weight for x in both], 0, dtype),
            torch.cat([x.score.weight for x in both]),
            lstms,
        )
        return Memory(vectors, keys, regions.mask, image)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(embed_relu(tokens, self.embedding.weight))

    def forward(self, memory: Memory, embedded: Tensor, needed: Tensor | None = None) -> Decoded:
        """Equals `step` after `step`, but unrolls only what depends on the step before."""
        image: _Image = memory.own
        lstm, hidden, dtype = self.attention_lstm, self.sizes.hidden, image.summary.dtype
        of_output, of_summary, of_word = lstm.weight_ih.split([hidden, hidden, self.embed_dim], 1)
        known = F.linear(image.summary, of_summary, lstm.bias_ih + lstm.bias_hh)[:, None]
        known = F.linear(embedded.movedim(2, 0), of_word) + known  # (T, B, K, 4 * H)
        weight, bias = _join(self.language_lstm, dtype)
        matrices = joined([of_output, lstm.weight_hh], 1, dtype), image.query, image.values, weight
        first, ask, read, second = map(SharedProduct, matrices)

        output, cell, query, query_cell = self.start(memory, *embedded.shape[1:3])
        steps = []
        # A bias for each row, so that its gradient too is summed only once.
        for gates, biases in zip(known, bias.expand_as(known).contiguous(), strict=True):
            query, query_cell = lstm_cell(first(torch.cat([output, query], -1)), gates, query_cell)
            shares = two_attentions(ask(query), *image.keys, image.score, memory.mask)
            inputs = torch.cat([read(shares), query, output], -1)
            output, cell = lstm_cell(second(inputs), biases, cell)
            steps.append((output, cell, inputs, *[shares] * (not self.training)))
        outputs, cells, inputs, *rest = (torch.stack(x, 2) for x in zip(*steps, strict=True))
        attention = rest[0][..., : memory.mask.shape[1]].float() if rest else None
        return Decoded(outputs, cells, (inputs,), attention)

    def start(self, memory: Memory, sentences: int, steps: int) -> State:
        """Output and cell of the language LSTM, then of the attention LSTM: (B, K, H) each."""
        return (torch.zeros_like(memory.own.summary)[:, None].expand(-1, sentences, -1),) * 4

    def step(self, memory: Memory, embedded: Tensor, state: State) -> tuple[Decoded, State]:
        image: _Image = memory.own
        first, second = image.lstms or (self.attention_lstm, self.language_lstm)
        inputs = state[0], image.summary[:, None].expand_as(state[0]), embedded
        query, query_cell, _ = _advance(first, inputs, state[2:])
        queries = F.linear(query, image.query)
        shares = two_attentions(queries, *image.keys, image.score, memory.mask)
        output, cell, read = _advance(second, (shares @ image.values.mT, query), state[:2])
        decoded = Decoded(output, cell, read, shares[..., : memory.mask.shape[1]])
        return decoded, (output, cell, query, query_cell)

    def logits(self, output: Tensor) -> Tensor:
        return self.words(output)

    def _read(self, features: Tensor) -> Tensor:
        return read_features(features, self.sizes.feature_dropout * self.training)


def _biased(keys: Tensor, attention: AdditiveScore) -> Tensor:
    return (keys + attention.query.bias).to(keys.dtype)


def _join(lstm: nn.LSTMCell, dtype: torch.dtype) -> _Joined:
    weight = joined([lstm.weight_ih, lstm.weight_hh], 1, dtype)
    return _Joined(weight, (lstm.bias_ih + lstm.bias_hh).to(dtype))


def _advance(
    lstm: nn.LSTMCell | _Joined, inputs: State, state: State
) -> tuple[Tensor, Tensor, State]:
    """The next output and cell, and all that the gates have read."""
    if isinstance(lstm, _Joined):
        read = torch.cat([*inputs, state[0]], -1)
        return *lstm_cell(F.linear(read, lstm.weight), lstm.bias, state[1]), (read,)
    read = torch.cat(inputs, -1)
    output, cell = lstm(read.flatten(0, 1), (state[0].flatten(0, 1), state[1].flatten(0, 1)))
    return output.view_as(state[0]), cell.view_as(state[0]), (read, state[0])
