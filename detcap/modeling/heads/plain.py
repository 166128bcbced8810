"""The plain left-to-right baseline: CGO's LSTM-R on its own."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor

from ...layers.masks import masked_mean
from ...structures import CaptionTargets, Regions
from ...text.language import Language
from ..decoders.updown import DecoderSizes, Memory, UpDownDecoder
from ..search.beam import State
from .base import CAPTION_HEADS_REGISTRY, common_arguments
from .sequence import SequenceHead


@CAPTION_HEADS_REGISTRY.register()
class UpDown(SequenceHead):
    @configurable
    def __init__(self, *, sizes: DecoderSizes, **options: Any) -> None:
        super().__init__(**options)
        self.decoder = UpDownDecoder(sizes, self.num_words)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        top_beams = super().from_config(cfg, input_shape, language)["top_beams"]
        return {**common_arguments(cfg, input_shape, language), "top_beams": top_beams}

    def start(self, regions: Regions) -> tuple[Memory, State]:
        memory = self.decoder.remember(regions)
        return memory, self.decoder.start(memory)

    def step(self, memory: Memory, last: Tensor, state: State) -> tuple[Tensor, State]:
        state, _ = self.decoder.step(memory, self.decoder.embed(last), state)
        return self.decoder.words(state[0]), state

    def forward(self, regions: Regions, targets: CaptionTargets) -> dict[str, Tensor]:
        """With dropout before the word layer, which here runs once for all steps."""
        log_probs = self.decoder.score(self.decoder.remember(regions), targets.words)
        return {"words": masked_mean(-log_probs, targets.mask)}
