"""The plain left-to-right baseline: CGO's LSTM-R on its own."""

from typing import Any, NamedTuple

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor

from ...layers.masks import masked_mean
from ...structures import Caption, CaptionTargets, Regions, Requests
from ...text.language import Language
from ...text.tokenizer import detokenize
from ...text.vocabulary import END
from ..scene import Scene
from ..search.beam import State, beam_search
from .base import CAPTION_HEADS_REGISTRY, CaptionHead, common_arguments
from .decoder import DecoderSizes, UpDownDecoder


class Sentence(NamedTuple):
    words: Tensor  # (B, T)
    score: Tensor  # (B,)


@CAPTION_HEADS_REGISTRY.register()
class UpDown(CaptionHead):
    @configurable
    def __init__(
        self, *, language: Language, sizes: DecoderSizes, beam_size: int = 3, max_length: int = 20
    ) -> None:
        super().__init__()
        self.language = language
        self.beam_size = beam_size
        self.max_length = max_length
        self.decoder = UpDownDecoder(sizes, len(language.vocabulary))

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        return common_arguments(cfg, input_shape, language)

    def forward(self, regions: Regions, targets: CaptionTargets) -> dict[str, Tensor]:
        log_probs = self.decoder.score(self.decoder.remember(regions), targets.words)
        return {"words": masked_mean(-log_probs, targets.mask)}

    def search(self, regions: Regions, requests: Requests, early_stop: bool = False) -> Sentence:
        memory = self.decoder.remember(regions)

        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            state, _ = self.decoder.step(memory, self.decoder.embed(last), state)
            return self.decoder.word_log_probs(state[0]), state

        found = beam_search(
            step,
            self.decoder.start(memory),
            beam_size=self.beam_size,
            max_length=self.max_length,
            early_stop=early_stop,
        )
        return Sentence(found.actions[:, 0], found.scores[:, 0])

    def decode(self, ids: Sentence, scene: Scene) -> list[Caption]:
        words = [self.language.vocabulary.words[i] for i in ids.words.tolist() if i != END]
        return [Caption(detokenize(words)[0], float(ids.score), "UpDown")]
