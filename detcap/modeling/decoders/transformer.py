"""A Transformer decoder that reads an image's regions as a prefix of each of its sentences.

Shapes, beside those in `base`: P prefix tokens (the scene's, the R regions' and the tagger's best
words), N attention heads of D units.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...batching.images import round_up
from ...layers.attention import cached_attention
from ...layers.boxes import take
from ...layers.masks import front
from ...layers.steps import add_norm
from ...structures import Regions, Tags
from ..search.beam import State
from .base import DECODER_REGISTRY, Decoded, Decoder, DecoderSizes, Memory, read_features

_GEOMETRY = 12
_INIT_STD = 0.1


class _Prefix(NamedTuple):
    keys: list[Tensor]  # (B, N, P, D) for each layer
    values: list[Tensor]
    mask: Tensor  # (B, P)
    scene: Tensor | None  # (B, 1, H) what the whole image's features add to each word
    tables: dict[int, tuple[Tensor, Tensor]]  # `_step_tables` by the number of steps


class _Block(nn.Module):
    """A pre-norm layer. Its caller computes the attention between `project` and `finish`."""

    def __init__(self, hidden: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden, bias=False)
        self.mix = nn.Linear(hidden, hidden, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 4 * hidden),
            nn.ReLU(inplace=True),
            nn.Linear(4 * hidden, hidden, bias=False),
        )
        self.dropout = nn.Dropout(dropout)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(B, N, L, D) scaled queries, keys and values of (B, L, H) tokens."""
        parts = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4).unbind()
        return queries * queries.shape[-1] ** -0.5, keys, values

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_forward(x))


@DECODER_REGISTRY.register()
class TransformerDecoder(Decoder):
    """One stack of layers for regions and words, with a key-value cache for search.

    Regions attend to each other, once for each image. Words attend to the regions and to the
    words before them. A region is its class, box and score. Features enter as residuals that
    start at zero and vanish for zero features, so weights trained without pixels load into a
    decoder that sees, and mean the same there.

    With a tagger, words attend to its best words too, and its gains join the next word's scores.
    """

    reads_layout = True

    def __init__(
        self, sizes: DecoderSizes, words: int, extra_tokens: int = 0, label_dim: int = 0
    ) -> None:
        super().__init__(sizes, words)
        hidden = self.embed_dim = sizes.hidden  # the word layer shares the embedding's weights
        if sizes.layers < 1 or sizes.attention_heads < 1 or hidden % (2 * sizes.attention_heads):
            raise ValueError(
                "MODEL.CAPTION.DECODER needs LAYERS and ATTENTION_HEADS of at least 1, and a "
                f"HIDDEN_DIM (now {hidden}) that is a multiple of twice ATTENTION_HEADS"
            )
        self.scene = nn.Parameter(torch.zeros(hidden))
        self.word_bias = nn.Parameter(torch.zeros(words))
        self.embedding = nn.Embedding(words + extra_tokens, hidden)
        self.classes = nn.Embedding(sizes.classes, hidden)
        self.labels = nn.Linear(label_dim, hidden, bias=False) if label_dim else None
        self.location = nn.Sequential(
            nn.Linear(_GEOMETRY, sizes.location), nn.ReLU(), nn.Linear(sizes.location, hidden)
        )
        self.blocks = nn.ModuleList(
            _Block(hidden, sizes.attention_heads, sizes.dropout) for _ in range(sizes.layers)
        )
        self.norm = nn.LayerNorm(hidden)
        self.region_key = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, sizes.attention))
        nn.init.normal_(self.embedding.weight, std=_INIT_STD / 2)
        nn.init.normal_(self.classes.weight, std=_INIT_STD * 3)
        if sizes.channels:
            self.features = nn.ModuleDict(
                {x: nn.Linear(sizes.channels, hidden, bias=False) for x in ("region", "scene")}
            )
            for weight in self.features.parameters():
                nn.init.zeros_(weight)
        if sizes.tagged:
            self.prompt = nn.Linear(3, hidden)
            self.class_gain = nn.Linear(2, hidden, bias=False)
            self.trust = nn.Linear(hidden, 1)
            nn.init.zeros_(self.class_gain.weight)
            nn.init.zeros_(self.trust.weight)
            nn.init.constant_(self.trust.bias, 0.5)

    def region_vectors(self, regions: Regions, labels: Tensor | None = None) -> Tensor:
        vectors = self.classes(regions.labels) + self.location(_geometry(regions))
        if labels is not None and self.labels is not None:
            vectors = vectors + self.labels(labels)
        if self.sizes.channels:
            vectors = vectors + self._embed_features("region", regions.features)
        if regions.tags is not None:
            gains = regions.tags.classes.gather(1, regions.labels)[..., None] / 4
            vectors = vectors + self.class_gain(torch.cat([gains, gains.relu()], -1))
        return vectors

    def encode(self, regions: Regions, labels: Tensor | None = None) -> Memory:
        vectors = self.region_vectors(regions, labels)
        # The scene's token also gives an image without regions something to attend to.
        first, scene = self.scene.expand(len(vectors), 1, -1), None
        if self.sizes.channels:
            scene = self._embed_features("scene", regions.grid.mean(1, keepdim=True))
            first = first + scene
        x, mask = torch.cat([first, vectors], 1), F.pad(regions.mask, (1, 0), value=True)
        count, prompts, gains = x.shape[1], None, None
        if (tags := regions.tags) is not None:
            prompts, mask = self._prompts(tags), torch.cat([mask, tags.best >= 0], 1)
        prefix = _Prefix([], [], mask, scene, {})
        for block in self._blocks:
            # Prompts are read by every layer and changed by none, which is a quarter of the work.
            tokens = x if prompts is None else torch.cat([x, prompts], 1)
            queries, keys, values = block.project(tokens)
            prefix.keys.append(keys.contiguous())
            prefix.values.append(values.contiguous())
            if block is not self.blocks[-1]:  # nothing reads the last layer's output
                queries = queries if prompts is None else queries[:, :, :count]
                x = block.finish(x, _attention(queries, keys, mask[:, None]) @ values)
        if tags is not None:
            gains = tags.gains.to(keys.dtype)
        return Memory(vectors, self.region_key(x[:, 1:]), regions.mask, prefix, gains)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens) * 4

    def forward(self, memory: Memory, embedded: Tensor, needed: Tensor | None = None) -> Decoded:
        """An image's sentences lie end to end in one row, so that they share its prefix."""
        prefix, (_, count, length, _) = memory.own, embedded.shape
        x = embedded.flatten(1, 2)
        index = torch.arange(count * length, device=x.device).expand(len(x), -1)
        if needed is not None:
            width = round_up(int(needed.sum((1, 2)).max()) + 1, 4)
            index = front(needed.flatten(1))[:, :width]
            x = take(x, index)
        sentence, position = index // length, index % length
        same_sentence = sentence[:, :, None] == sentence[:, None]
        earlier = same_sentence & (index[:, :, None] >= index[:, None])
        mask = torch.cat([prefix.mask[:, None].expand(-1, x.shape[1], -1), earlier], 2)

        x, weights = self._inputs(x, position, _sinusoids(length, x), prefix), []
        for block, *of_prefix in zip(self._blocks, prefix.keys, prefix.values, strict=True):
            queries, *own = block.project(x)
            keys, values = (torch.cat(pair, 2) for pair in zip(of_prefix, own, strict=True))
            weights.append(_attention(queries, keys, mask))
            x = block.finish(x, weights[-1] @ values)
        x = self.norm(x)
        if needed is not None:
            blank = x.new_zeros(len(x), count * length, x.shape[2])
            x = blank.scatter(1, index[..., None].expand_as(x), x)
        attention = None
        if needed is None and not self.training:  # the mean over layers and heads
            on_regions = torch.cat(weights, 1)[..., 1 : 1 + memory.mask.shape[1]].float().mean(1)
            attention = on_regions.unflatten(1, (count, length))
        return Decoded(x.unflatten(1, (count, length)), attention=attention)

    def start(self, memory: Memory, sentences: int, steps: int) -> State:
        """The (B, K) next position, and the (B, K, layers, 2, N, steps, D) keys and values."""
        keys = memory.own.keys[0]
        images, heads, _, units = keys.shape
        cache = keys.new_zeros(images, sentences, len(self.blocks), 2, heads, steps, units)
        return torch.zeros(images, sentences, dtype=torch.long, device=keys.device), cache

    def step(self, memory: Memory, embedded: Tensor, state: State) -> tuple[Decoded, State]:
        prefix, (position, cache) = memory.own, state
        steps = cache.shape[-2]
        if steps not in prefix.tables:
            prefix.tables[steps] = _step_tables(steps, embedded, prefix.mask)
        sinusoids, first_seen = prefix.tables[steps]
        hidden = first_seen > position[..., None]

        x, blocks = self._inputs(embedded, position, sinusoids, prefix), self._blocks
        normed, next_norms = blocks[0].norm(x), [*(block.norm for block in blocks[1:]), self.norm]
        for layer, (block, norm) in enumerate(zip(blocks, next_norms, strict=True)):
            read = prefix.keys[layer], prefix.values[layer], cache[:, :, layer], position, hidden
            attended = cached_attention(block.qkv(normed), *read)
            inner_norm, widen, relu, narrow = block.feed_forward
            x, normed = _add_norm(x, block.dropout(block.mix(attended)), inner_norm)
            x, normed = _add_norm(x, block.dropout(narrow(relu(widen(normed)))), norm)
        return Decoded(normed), (position + 1, cache)

    def logits(self, output: Tensor) -> Tensor:
        return F.linear(output, self.embedding.weight[: len(self.word_bias)], self.word_bias)

    @property
    def _blocks(self) -> list[_Block]:
        return list(self.blocks)  # type: ignore[arg-type]

    def _prompts(self, tags: Tags) -> Tensor:
        """(B, prompts, H) the tagger's best words, each with how sure it is of them."""
        words = tags.best.clamp(min=0)
        logits, gains = tags.logits.gather(1, words), tags.gains.gather(1, words)
        sureness = torch.stack([logits / 2 + 1, gains / 3 - 1, 2 * logits.sigmoid()], -1)
        return self.embed(words) + self.prompt(sureness)

    def _embed_features(self, kind: str, features: Tensor) -> Tensor:
        # Scaled to unit length, so that one learning rate suits any number of channels.
        features = read_features(features, self.sizes.feature_dropout * self.training)
        return self.features[kind](features * self.sizes.channels**-0.5)

    def _inputs(self, x: Tensor, position: Tensor, sinusoids: Tensor, prefix: _Prefix) -> Tensor:
        x = x + F.embedding(position, sinusoids)
        return self.dropout(x if prefix.scene is None else x + prefix.scene)


def _sinusoids(steps: int, x: Tensor) -> Tensor:
    """(steps, H) vectors of the positions, which unlike learned ones serve any MAX_LENGTH."""
    rates = torch.linspace(0, -math.log(100), x.shape[-1] // 2, device=x.device).exp()
    angles = torch.arange(steps, device=x.device)[:, None] * rates
    return 0.3 * torch.cat([angles.sin(), angles.cos()], 1)


def _step_tables(steps: int, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The sinusoids, and (B, 1, P + steps) the first position that may read each token."""
    own = torch.arange(steps, device=x.device).expand(len(mask), -1)
    return _sinusoids(steps, x), torch.cat([~mask * steps, own], 1)[:, None]


def _add_norm(x: Tensor, residual: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    return add_norm(x, residual, norm.weight, norm.bias, norm.eps)


def _attention(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Written out: for rows this short, a CPU's fused attention is ten times slower in bf16."""
    bias = torch.zeros_like(mask, dtype=queries.dtype).masked_fill_(~mask, -torch.inf)
    return (queries @ keys.mT + bias[:, None]).softmax(-1)


def _geometry(regions: Regions) -> Tensor:
    """(B, R, _GEOMETRY) each region's place, size and score, all of about unit spread."""
    low, high = regions.boxes.split(2, -1)
    sides, score = high - low, regions.scores[..., None]
    parts = [
        4 * regions.boxes - 2,
        2 * (low + high - 1).abs(),
        (sides + 0.01).log() + 1.5,
        4 * sides.prod(-1, keepdim=True).sqrt() - 1,
        3 * sides[..., :1] - 3 * sides[..., 1:],
        4 * score - 3,
        (1.01 - score).log() / 2 + 1.5,  # detectors' scores crowd below 1
    ]
    return torch.cat(parts, -1)
