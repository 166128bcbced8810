"""Heads that write from left to right: a base for your own, and the plain baseline."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor
from torch.nn import functional as F

from ...batching.scene import Scene
from ...layers.masks import masked_mean
from ...structures import Caption, CaptionTargets, Regions, Requests
from ...text.language import Language
from ...text.tokenizer import detokenize
from ...text.vocabulary import END
from ..decoders import build_decoder
from ..decoders.base import on_rows, shift_right
from ..search import search
from ..search.beam import State, Step
from ..search.penalties import Penalties
from ..search.sampling import action_log_probs
from .base import (
    CAPTION_HEADS_REGISTRY,
    CaptionHead,
    WordScores,
    as_read,
    decoder_arguments,
    decoder_sizes,
    score_words,
)

_OfWords = Callable[..., Tensor]


class Sentences(NamedTuple):
    """What a left-to-right head's search finds."""

    words: Tensor  # (B, K, T)
    scores: Tensor  # (B, K)


def chosen_steps(actions: Tensor, max_length: int) -> Tensor:
    """(..., T) True up to the first END and at it, unless the length limit forced that."""
    running = F.pad(actions[..., :-1] != END, (1, 0), value=True)
    return running & (torch.arange(actions.shape[-1], device=actions.device) < max_length)


def first_steps(actions: Tensor) -> Tensor:
    """(..., T) True at each sentence's first step."""
    return (torch.arange(actions.shape[-1], device=actions.device) == 0).expand_as(actions)


def found_rows(scores: Tensor) -> list[int]:
    """Which of an image's (K,) hypotheses exist. A beam can be wider than the choice."""
    return [k for k, score in enumerate(scores.tolist()) if k == 0 or score > -torch.inf]


class SequenceHead(CaptionHead):
    """A base for left-to-right heads: write `start` and `step`, and get the rest.

    The rest is teacher forcing, beam search, sampling, self-critical training and decoding. A
    subclass's constructor is `@configurable`, takes `channels`, and passes the other arguments
    on. K counts an image's captions in training, and its hypotheses in search.
    """

    self_critical = True

    def __init__(self, *, language: Language) -> None:
        super().__init__()
        self.language = language
        self.num_words = len(language.vocabulary)
        self.penalties = Penalties(language.vocabulary)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        return {"language": language, "channels": input_shape.channels}

    def start(self, regions: Regions) -> tuple[Any, State]:
        """Whatever `step` needs of the images, and the first state: tensors of (B, 1, ...)."""
        raise NotImplementedError

    def step(self, memory: Any, last: Tensor, state: State) -> tuple[Tensor, State]:
        """(B, K, num_words) logits of the next word, and the next state.

        Args:
            memory: from `start`.
            last: (B, K) ids of the words before.
            state: tensors of (B, K, ...).
        """
        raise NotImplementedError

    def forward(self, regions: Regions, targets: CaptionTargets) -> dict[str, Tensor]:
        log_probs = self._score(regions, targets.words, targets.mask if targets.eager else None)
        return {"words": masked_mean(-log_probs, targets.mask)}

    def log_probs(self, regions: Regions, requests: Requests, ids: Sentences) -> Tensor:
        chosen = chosen_steps(ids.words, requests.options.max_length)

        def drawn(log_probs: Tensor, words: Tensor, is_first: Tensor) -> Tensor:
            return action_log_probs(log_probs, words, is_first, requests.options)

        read = as_read(regions, requests)
        steps = self._on_words(drawn, read, chosen, ids.words, first_steps(ids.words))
        return steps.masked_fill(~chosen, 0).sum(-1)

    def score(self, regions: Regions, targets: CaptionTargets, candidates: Tensor) -> WordScores:
        return WordScores(self._score(regions, targets.words, None))

    def search(self, regions: Regions, requests: Requests, eager: bool = False) -> Sentences:
        options, (step, state) = requests.options, self._first_step(regions, requests)
        noise = None if requests.noise is None else requests.noise[:, :, 0]
        bonuses = regions.bonuses
        step, state = self.penalties(step, state, options, bonuses=bonuses)
        found = search(step, state, options, noise, eager=eager)
        return Sentences(found.actions, self.penalties.log_probs(found, options, bonuses=bonuses))

    def decode(self, ids: Sentences, scene: Scene) -> list[Caption]:
        words, rows, scores = self.language.vocabulary.words, *(x.tolist() for x in ids)
        texts = {k: [words[i] for i in rows[k] if i != END] for k in found_rows(ids.scores)}
        name = type(self).__name__
        return [Caption(detokenize(text)[0], scores[k], name) for k, text in texts.items()]

    def _score(self, regions: Regions, words: Tensor, needed: Tensor | None) -> Tensor:
        """(B, K, T) log-probability of each word, by teacher forcing."""

        def pick(log_probs: Tensor, words: Tensor) -> Tensor:
            return log_probs.gather(-1, words[..., None])[..., 0]

        return self._on_words(pick, regions, needed, words)

    def _on_words(
        self, function: _OfWords, regions: Regions, needed: Tensor | None, words: Tensor, *rest: Any
    ) -> Tensor:
        """(B, K, T) `function(log_probs, words, *rest)` at each step of the sentences."""
        memory, state = self.start(regions)
        state = tuple(x.expand(-1, words.shape[1], *x.shape[2:]) for x in state)
        steps = []
        for last in shift_right(words).unbind(2):
            logits, state = self.step(memory, last, state)
            steps.append(logits)

        def row(logits: Tensor, *others: Tensor) -> Tensor:
            return function(logits.float().log_softmax(-1), *others)

        return on_rows(row, needed, torch.stack(steps, 2), words, *rest)

    def _first_step(self, regions: Regions, requests: Requests) -> tuple[Step, State]:
        memory, state = self.start(regions)

        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            logits, state = self.step(memory, last, state)
            return logits.float().log_softmax(-1), state

        return step, state


@CAPTION_HEADS_REGISTRY.register()
class UpDown(SequenceHead):
    """A decoder and nothing more: it writes from left to right, and grounds no word.

    Its arguments are `language`, `channels`, `decoder` and the sizes, as in `NBT`.
    """

    @configurable
    def __init__(
        self, language: Language, channels: int, *, decoder: str = "UpDownDecoder", **sizes: Any
    ) -> None:
        super().__init__(language=language)
        size = decoder_sizes(language, channels, sizes)
        self.decoder = build_decoder(decoder, size, self.num_words)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        return decoder_arguments(cfg, input_shape, language)

    def score(self, regions: Regions, targets: CaptionTargets, candidates: Tensor) -> WordScores:
        return score_words(self.decoder, regions, targets.words)

    def _on_words(
        self, function: _OfWords, regions: Regions, needed: Tensor | None, words: Tensor, *rest: Any
    ) -> Tensor:
        decoder, memory = self.decoder, self.decoder.encode(regions)
        output = decoder.dropout(decoder(memory, decoder.embed(shift_right(words)), needed).output)
        return decoder.on_words(function, memory, needed, output, words, *rest)

    def _first_step(self, regions: Regions, requests: Requests) -> tuple[Step, State]:
        decoder = self.decoder
        memory = decoder.encode(as_read(regions, requests))

        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            decoded, state = decoder.step(memory, decoder.embed(last), state)
            return decoder.next_words(memory, decoded.output), state

        return step, decoder.start(memory, 1, requests.options.max_length + 1)
