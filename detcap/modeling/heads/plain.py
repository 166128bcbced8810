"""The plain left-to-right baseline: CGO's LSTM-R on its own."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor

from ...structures import CaptionTargets, Regions, Requests
from ...text.language import Language
from ..decoders import build_decoder
from ..decoders.parts import shift_right
from ..search.beam import Reorder, State, Step, reorder_part
from .base import (
    CAPTION_HEADS_REGISTRY,
    WordScores,
    as_read,
    decoder_arguments,
    decoder_sizes,
    score_words,
)
from .sequence import SequenceHead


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
        self.decoder = build_decoder(
            decoder, decoder_sizes(language, channels, sizes), self.num_words
        )

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        return decoder_arguments(cfg, input_shape, language)

    def score(self, regions: Regions, targets: CaptionTargets, candidates: Tensor) -> WordScores:
        return score_words(self.decoder, regions, targets.words)

    def _outputs(self, regions: Regions, words: Tensor, needed: Tensor | None) -> Tensor:
        decoder = self.decoder
        decoded = decoder(decoder.encode(regions), decoder.embed(shift_right(words)), needed)
        return decoder.dropout(decoded.output)

    def _next_words(self, outputs: Tensor) -> Tensor:
        return self.decoder.word_log_probs(outputs)

    def _begin(self, regions: Regions, requests: Requests) -> tuple[Step, State, Reorder]:
        decoder = self.decoder
        memory = decoder.encode(as_read(regions, requests))

        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            decoded, state = decoder.step(memory, decoder.embed(last), state)
            return decoder.word_log_probs(decoded.output), state

        state = decoder.start(memory, 1, requests.options.max_length + 1)
        return step, state, reorder_part(decoder.reorder, 0, len(state))
