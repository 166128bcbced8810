"""What a decoder is, and the registry of them.

Shapes: B images with R regions and K sentences each (captions in training, hypotheses in search),
T words, H hidden units.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from detectron2.utils.registry import Registry
from torch import Tensor, nn
from torch.nn import functional as F

from ...batching.images import round_up
from ...config import one_of
from ...layers.attention import pointer_scores
from ...layers.masks import front
from ...structures import Regions
from ...text.vocabulary import END
from ..search.beam import State

DECODER_REGISTRY = Registry("DECODER")
DECODER_REGISTRY.__doc__ = "Called as `obj(sizes, words, extra_tokens, label_dim)` for a `Decoder`."


class DecoderSizes(NamedTuple):
    """The sizes of a decoder's input, and those under MODEL.CAPTION.DECODER."""

    channels: int  # of the regions' features; 0 without pixels
    classes: int = 0
    embed: int = 512
    hidden: int = 1024
    attention: int = 512
    location: int = 300
    dropout: float = 0.5
    feature_dropout: float = 0.0
    layers: int = 3
    attention_heads: int = 4
    tagged: bool = False  # whether its regions come with `tags`


class Memory(NamedTuple):
    """An image as a decoder has encoded it, shared by all of its sentences."""

    regions: Tensor  # (B, R, H) a vector for each region
    keys: Tensor  # (B, R, sizes.attention) what NBT's pointer compares its query with
    mask: Tensor  # (B, R)
    own: Any = None  # whatever else the decoder needs
    gains: Tensor | None = None  # (B, words) the tagger's, for a decoder that has `trust`


class Decoded(NamedTuple):
    """What a decoder gives for each token that it reads."""

    output: Tensor  # (..., H)
    cell: Tensor | None = None  # (..., H) an LSTM's cell, which NBT's sentinel reads through a gate
    gate_inputs: tuple[Tensor, ...] = ()  # (..., gate_dim) together
    attention: Tensor | None = None  # (..., R) weights on the regions, for users to look at


class Decoder(nn.Module):
    """Reads an image and the words so far. Every head runs on every decoder.

    A subclass writes `encode`, `embed`, `forward`, `start`, `step` and `logits`. They must not
    read from the device, or they cannot be part of a CUDA graph.
    """

    gate_dim = 0
    """The width of `Decoded.gate_inputs`, for a decoder that has a cell."""
    reads_layout = False
    """Whether it reads the regions' classes, and so can work without their features."""
    trust: nn.Module
    """From an output to the weight of `Memory.gains` in the next word, for one that reads tags."""

    def __init__(
        self, sizes: DecoderSizes, words: int, extra_tokens: int = 0, label_dim: int = 0
    ) -> None:
        """
        Args:
            words: the size of the vocabulary.
            extra_tokens: ids after the words, which can be read but not written.
            label_dim: the width of the label vectors that `encode` is given, if any.
        """
        super().__init__()
        self.sizes = sizes
        self.embed_dim = sizes.embed
        self.dropout = nn.Dropout(sizes.dropout)

    def encode(self, regions: Regions, labels: Tensor | None = None) -> Memory:
        """Read the images. `labels` are (B, R, label_dim) word vectors of the regions' classes."""
        raise NotImplementedError

    def embed(self, tokens: Tensor) -> Tensor:
        """(..., embed_dim) vectors of token ids. Heads may add to them."""
        raise NotImplementedError

    def forward(self, memory: Memory, embedded: Tensor, needed: Tensor | None = None) -> Decoded:
        """Teacher forcing: the (B, K, T, H) outputs for whole sentences.

        Args:
            memory: from `encode`.
            embedded: (B, K, T, embed_dim).
            needed: (B, K, T), True up to each sentence's end. Where it is given, the decoder may
                read it from the device and skip the rest.
        """
        raise NotImplementedError

    def start(self, memory: Memory, sentences: int, steps: int) -> State:
        """The state before the first token: tensors of (B, sentences, ...).

        Args:
            memory: from `encode`.
            sentences: K, for each image.
            steps: the most tokens that will be read.
        """
        raise NotImplementedError

    def step(self, memory: Memory, embedded: Tensor, state: State) -> tuple[Decoded, State]:
        """Read one token of each sentence, and return the outputs and the next state.

        Args:
            memory: from `encode`.
            embedded: (B, K, embed_dim).
            state: from `start` or the last step. Only its parts for later steps may be written.
        """
        raise NotImplementedError

    def logits(self, output: Tensor) -> Tensor:
        """(..., words) scores of the next word."""
        raise NotImplementedError

    def region_vectors(self, regions: Regions) -> Tensor:
        """`Memory.regions` alone. Override it if that is much less work than `encode`."""
        return self.encode(regions).regions

    def word_log_probs(self, output: Tensor, gains: Tensor | None = None) -> Tensor:
        """(..., words) log-probabilities of the next word, in fp32.

        Args:
            output: (..., H) of the decoder.
            gains: `Memory.gains`, broadcast to (..., words).
        """
        logits = self.logits(output)
        if gains is not None:
            logits = logits.addcmul(self.trust(output), gains.to(logits.dtype))
        return logits.log_softmax(-1, dtype=torch.float32)

    def on_words(
        self,
        function: Callable[..., Tensor],
        memory: Memory,
        needed: Tensor | None,
        output: Tensor,
        *others: Tensor,
    ) -> Tensor:
        """`on_rows` of a function that takes the `word_log_probs` of (B, K, T, H) outputs first."""
        images = torch.arange(len(output), device=output.device)[:, None, None]

        def row(output: Tensor, image: Tensor, *others: Tensor) -> Tensor:
            gains = None if memory.gains is None else F.embedding(image, memory.gains)
            return function(self.word_log_probs(output, gains), *others)

        images = images if needed is None else images.expand_as(needed)
        return on_rows(row, needed, output, images, *others)

    def log_prob_of(
        self, memory: Memory, output: Tensor, words: Tensor, needed: Tensor | None = None
    ) -> Tensor:
        """(B, K, T) log-probability of the given next words.

        Args:
            memory: from `encode`.
            output: (B, K, T, H) of the decoder.
            words: (B, K, T) ids.
            needed: as in `on_rows`.
        """

        def pick(log_probs: Tensor, words: Tensor) -> Tensor:
            return log_probs.gather(-1, words[..., None])[..., 0]

        return self.on_words(pick, memory, needed, output, words)

    def next_words(self, memory: Memory, output: Tensor) -> Tensor:
        """(B, K, words) `word_log_probs` of a step's (B, K, H) outputs."""
        return self.word_log_probs(output, None if memory.gains is None else memory.gains[:, None])

    def score(
        self,
        memory: Memory,
        words: Tensor,
        hints: Tensor | None = None,
        needed: Tensor | None = None,
    ) -> Tensor:
        """(B, K, T) log-probability of each word of given sentences.

        Args:
            memory: from `encode`.
            words: (B, K, T) ids.
            hints: (B, K, T or 1, embed_dim), added to the embedded inputs.
            needed: as in `forward`.
        """
        embedded = self.embed(shift_right(words))
        output = self(memory, embedded if hints is None else embedded + hints, needed).output
        return self.log_prob_of(memory, self.dropout(output), words, needed)


def build_decoder(
    name: str, sizes: DecoderSizes, words: int, extra_tokens: int = 0, label_dim: int = 0
) -> Decoder:
    """The decoder of that name in DECODER_REGISTRY. The other arguments are `Decoder`'s."""
    known = dict(DECODER_REGISTRY)
    kind = known[one_of("MODEL.CAPTION.DECODER.NAME", name, known)]
    if not sizes.channels and not getattr(kind, "reads_layout", True):
        raise ValueError(
            f"{name} needs the regions' features; set MODEL.CAPTION.REGIONS.IN_FEATURE, or use "
            'MODEL.CAPTION.DECODER.NAME "TransformerDecoder"'
        )
    return kind(sizes, words, extra_tokens, label_dim)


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
        """(B, K, 1 + R) fp32 scores of the sentinel and of each region.

        Args:
            query: (B, K, H).
            sentinels: (B, K, attention) the sentinel's key for each query.
            keys: (B, R, attention).
        """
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
    chosen = (x.flatten(0, needed.ndim - 1).index_select(0, rows) for x in inputs)
    # In pieces on a CPU, so that the scores of a whole vocabulary stay in its cache.
    pieces = zip(*(x.split(256 if needed.is_cpu else len(rows)) for x in chosen), strict=True)
    values = torch.cat([function(*piece) for piece in pieces])
    blank = values.new_zeros(needed.numel(), *values.shape[1:])
    return blank.index_copy(0, rows, values).unflatten(0, needed.shape)
