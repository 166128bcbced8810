"""The plain left-to-right baseline: CGO's LSTM-R on its own."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor

from ...structures import CaptionTargets, Regions, Requests
from ...text.language import Language
from ..decoders import DecoderSizes, build_decoder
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

    Its arguments are `SequenceHead`'s, and `channels`, `decoder` and the sizes that `NBT` takes.
    """

    @configurable
    def __init__(
        self, language: Language, channels: int, *, decoder: str = "UpDownDecoder", **options: Any
    ) -> None:
        sizes = {key: options.pop(key) for key in DecoderSizes._fields if key in options}
        follows_the_model: dict[str, Any] = {"beam_size": None, "max_length": None}
        super().__init__(language=language, **follows_the_model | options)
        self.decoder = build_decoder(
            decoder, decoder_sizes(language, channels, sizes), self.num_words
        )

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        given = cfg, input_shape, language
        return super().from_config(*given) | decoder_arguments(*given)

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
