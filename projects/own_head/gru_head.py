"""A caption head from outside detcap: a GRU that attends to the regions."""

from typing import Any

import torch
from detectron2.config import configurable
from torch import Tensor, nn
from torch.nn import functional as F

from detcap import CAPTION_HEADS_REGISTRY, Regions, SequenceHead

State = tuple[Tensor, ...]


@CAPTION_HEADS_REGISTRY.register()
class GRUHead(SequenceHead):
    @configurable
    def __init__(self, *, channels: int, hidden: int = 128, **options: Any) -> None:
        super().__init__(**options)
        self.project = nn.Linear(channels, hidden)
        self.embed = nn.Embedding(self.num_words, hidden)
        self.cell = nn.GRUCell(2 * hidden, hidden)
        self.words = nn.Linear(hidden, self.num_words)

    def start(self, regions: Regions) -> tuple[Any, State]:
        # The whole image comes first, so there is always something to attend to.
        features = torch.cat([regions.grid.mean(1, keepdim=True), regions.features], 1)
        vectors = self.project(F.layer_norm(features, features.shape[-1:])).tanh()
        mask = F.pad(regions.mask, (1, 0), value=True)[:, None]
        return (vectors, mask), (vectors[:, :1],)

    def step(self, memory: Any, last: Tensor, state: State) -> tuple[Tensor, State]:
        (vectors, mask), (hidden,) = memory, state
        weights = (hidden @ vectors.mT).masked_fill(~mask, -torch.inf).softmax(-1)
        inputs = torch.cat([self.embed(last), weights @ vectors], -1)
        hidden = self.cell(inputs.flatten(0, 1), hidden.flatten(0, 1)).view(*last.shape, -1)
        return self.words(hidden), (hidden,)
