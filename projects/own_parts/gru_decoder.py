"""A decoder from outside detcap: a GRU that attends to the regions' classes, boxes and features."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detcap import DECODER_REGISTRY, Decoded, Decoder, Memory, Regions

State = tuple[Tensor, ...]


@DECODER_REGISTRY.register()
class GRUDecoder(Decoder):
    """Every head runs on it, under every search."""

    reads_layout = True

    def __init__(self, sizes: Any, words: int, extra_tokens: int = 0, label_dim: int = 0) -> None:
        super().__init__(sizes, words)
        self.embedding = nn.Embedding(words + extra_tokens, sizes.embed)
        self.classes = nn.Embedding(sizes.classes, sizes.hidden)
        self.region = nn.Linear(sizes.channels + 4, sizes.hidden)
        self.key = nn.Linear(sizes.hidden, sizes.attention)
        self.cell = nn.GRUCell(sizes.embed + sizes.hidden, sizes.hidden)
        self.words = nn.Linear(sizes.hidden, words)

    def encode(self, regions: Regions, labels: Tensor | None = None) -> Memory:
        seen = torch.cat([F.normalize(regions.features, dim=-1), regions.boxes], -1)
        vectors = (self.region(seen) + self.classes(regions.labels)).tanh()
        return Memory(vectors, self.key(vectors), regions.mask)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens)

    def start(self, memory: Memory, sentences: int, steps: int) -> State:
        return (memory.regions.new_zeros(len(memory.mask), sentences, self.sizes.hidden),)

    def step(self, memory: Memory, embedded: Tensor, state: State) -> tuple[Decoded, State]:
        (hidden,), mask = state, memory.mask[:, None]
        weights = (hidden @ memory.regions.mT).masked_fill(~mask, -1e4).softmax(-1) * mask
        inputs = torch.cat([embedded, weights @ memory.regions], -1)
        hidden = self.cell(inputs.flatten(0, 1), hidden.flatten(0, 1)).view_as(hidden)
        return Decoded(hidden), (hidden,)

    def forward(self, memory: Memory, embedded: Tensor, needed: Tensor | None = None) -> Decoded:
        state, outputs = self.start(memory, *embedded.shape[1:3]), []
        for token in embedded.unbind(2):
            decoded, state = self.step(memory, token, state)
            outputs.append(decoded.output)
        return Decoded(torch.stack(outputs, 2))

    def logits(self, output: Tensor) -> Tensor:
        return self.words(output)
