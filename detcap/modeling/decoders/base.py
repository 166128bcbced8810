"""What a decoder is, and the registry of them.

Shapes: B images with R regions and K sentences each (captions in training, hypotheses in search),
T words, H hidden units.
"""

from typing import Any, NamedTuple

import torch
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from ...config import one_of
from ...structures import Regions
from ..search.beam import State, gather_state
from .parts import on_rows, shift_right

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


class Memory(NamedTuple):
    """An image as a decoder has encoded it, shared by all of its sentences."""

    regions: Tensor  # (B, R, H) a vector for each region
    keys: Tensor  # (B, R, sizes.attention) what NBT's pointer compares its query with
    mask: Tensor  # (B, R)
    own: Any = None  # whatever else the decoder needs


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
        """Teacher forcing: (B, K, T, embed_dim) inputs give (B, K, T, H) outputs.

        Args:
            needed: (B, K, T), True up to each sentence's end. Where it is given, the decoder may
                read it from the device and skip the rest.
        """
        raise NotImplementedError

    def start(self, memory: Memory, sentences: int, steps: int) -> State:
        """The state before the first of at most `steps` tokens: tensors of (B, sentences, ...)."""
        raise NotImplementedError

    def step(self, memory: Memory, embedded: Tensor, state: State) -> tuple[Decoded, State]:
        """Read one (B, K, embed_dim) token.

        It may write into unused parts of the state that it is given, which must stay valid.
        """
        raise NotImplementedError

    reorder = staticmethod(gather_state)
    """`reorder(state, parents)`: the state of the (B, K) hypotheses that a search goes on with."""

    def logits(self, output: Tensor) -> Tensor:
        """(..., words) scores of the next word."""
        raise NotImplementedError

    def region_vectors(self, regions: Regions) -> Tensor:
        """`Memory.regions` alone. Override it if that is much less work than `encode`."""
        return self.encode(regions).regions

    def word_log_probs(self, output: Tensor) -> Tensor:
        """(..., words) log-probabilities of the next word, in fp32."""
        return self.logits(output).log_softmax(-1, dtype=torch.float32)

    def log_prob_of(self, output: Tensor, words: Tensor, needed: Tensor | None = None) -> Tensor:
        """(...) log-probability of the given next words."""

        def pick(output: Tensor, words: Tensor) -> Tensor:
            return self.word_log_probs(output).gather(-1, words[..., None])[..., 0]

        return on_rows(pick, needed, output, words)

    def score(
        self,
        memory: Memory,
        words: Tensor,
        hints: Tensor | None = None,
        needed: Tensor | None = None,
    ) -> Tensor:
        """(B, K, T) log-probability of each word. `hints` are added to the embedded inputs."""
        embedded = self.embed(shift_right(words))
        output = self(memory, embedded if hints is None else embedded + hints, needed).output
        return self.log_prob_of(self.dropout(output), words, needed)


def build_decoder(
    name: str, sizes: DecoderSizes, words: int, extra_tokens: int = 0, label_dim: int = 0
) -> Decoder:
    """The decoder of that name in DECODER_REGISTRY."""
    known = dict(DECODER_REGISTRY)
    kind = known[one_of("MODEL.CAPTION.DECODER.NAME", name, known)]
    if not sizes.channels and not getattr(kind, "reads_layout", True):
        raise ValueError(
            f"{name} needs the regions' features; set MODEL.CAPTION.REGIONS.IN_FEATURE, or use "
            'MODEL.CAPTION.DECODER.NAME "TransformerDecoder"'
        )
    return kind(sizes, words, extra_tokens, label_dim)
