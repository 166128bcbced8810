"""A head that writes from left to right, given only its step."""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from torch import Tensor

from ...batching.scene import Scene
from ...config import within
from ...layers.masks import masked_mean
from ...structures import Caption, CaptionTargets, Regions, Requests
from ...text.language import Language
from ...text.tokenizer import detokenize
from ...text.vocabulary import END
from ..decoders.updown import shift_right
from ..search.beam import State, beam_search
from ..search.penalties import Leaning, Steering
from .base import CaptionHead, search_arguments


class Sentences(NamedTuple):
    words: Tensor  # (B, beams, T)
    scores: Tensor  # (B, beams)


class SequenceHead(CaptionHead):
    """Subclasses write `start` and `step`, and get teacher forcing, beam search and decoding.

    Their constructor is `@configurable`, takes `channels`, and passes the rest on. K counts an
    image's captions in training, and its beams in search.
    """

    def __init__(
        self,
        *,
        language: Language,
        beam_size: int = 3,
        max_length: int = 20,
        top_beams: int = 1,
        leaning: Leaning | None = None,
    ) -> None:
        super().__init__()
        self.language = language
        self.num_words = len(language.vocabulary)
        self.beam_size = beam_size
        self.max_length = max_length
        self.top_beams = top_beams
        self.steering = Steering(language.vocabulary, leaning)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        options = cfg.MODEL.CAPTION
        return {
            **search_arguments(cfg, language),
            "channels": input_shape.channels,
            "top_beams": within("MODEL.CAPTION.TOP_BEAMS", options.TOP_BEAMS, 1, options.BEAM_SIZE),
        }

    def start(self, regions: Regions) -> tuple[Any, State]:
        """Whatever `step` needs of the images, and the first state: tensors of (B, 1, ...)."""
        raise NotImplementedError

    def step(self, memory: Any, last: Tensor, state: State) -> tuple[Tensor, State]:
        """From (B, K) word ids and a (B, K, ...) state: (B, K, num_words) logits, and the next."""
        raise NotImplementedError

    def forward(self, regions: Regions, targets: CaptionTargets) -> dict[str, Tensor]:
        memory, state = self.start(regions)
        state = tuple(x.expand(-1, targets.words.shape[1], *x.shape[2:]) for x in state)
        steps = []
        for last in shift_right(targets.words).unbind(2):
            logits, state = self.step(memory, last, state)
            steps.append(logits.float().log_softmax(-1))
        log_probs = torch.stack(steps, 2).gather(-1, targets.words[..., None])[..., 0]
        return {"words": masked_mean(-log_probs, targets.mask)}

    def search(self, regions: Regions, requests: Requests, early_stop: bool = False) -> Sentences:
        memory, state = self.start(regions)

        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            logits, state = self.step(memory, last, state)
            return logits.float().log_softmax(-1), state

        found = beam_search(
            *self.steering(step, state),
            beam_size=self.beam_size,
            max_length=self.max_length,
            early_stop=early_stop,
        )
        words, scores = found.actions[:, : self.top_beams], found.scores[:, : self.top_beams]
        return Sentences(words, self.steering.log_probs(words, scores))

    def decode(self, ids: Sentences, scene: Scene) -> list[Caption]:
        words, name = self.language.vocabulary.words, type(self).__name__
        return [
            Caption(detokenize([words[i] for i in row if i != END])[0], score, name)
            for rank, (row, score) in enumerate(zip(*(x.tolist() for x in ids), strict=True))
            if rank == 0 or score > -torch.inf
        ]
