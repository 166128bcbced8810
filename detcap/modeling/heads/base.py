"""What a caption head is, and the registry of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from ...batching.requests import Request
from ...batching.scene import Scene
from ...config import one_of, within
from ...structures import Caption, CaptionTargets, Regions, Requests, SearchOptions
from ...text.language import Language
from ..decoders import Decoder, DecoderSizes
from ..decoders.base import shift_right

CAPTION_HEADS_REGISTRY = Registry("CAPTION_HEADS")
CAPTION_HEADS_REGISTRY.__doc__ = "Called as `obj(cfg, input_shape, language)` for a `CaptionHead`."


class WordScores(NamedTuple):
    """A head's scores of given captions, at each of their words and at the end token."""

    log_probs: Tensor  # (B, C, T)
    attention: Tensor | None = None  # (B, C, T, R)
    pointer: Tensor | None = None  # (B, C, T, R) the head's preference among a name's regions


class CaptionHead(nn.Module):
    """Learns to write captions from regions, and searches for them.

    `forward` and `search` see only tensors, and must not read them back to the host. A head
    declares what it needs in the attributes below, and no other code asks which kind it is.
    """

    accepts: tuple[str, ...] = ()
    """The input keys "guides" and "required", where this head acts on them."""
    grounds = False
    """Whether it ties object words to boxes."""
    needs_truth = False
    """Whether inference needs the inputs' ground-truth "instances"."""
    needs_mentions = False
    """Whether inference needs the classes that the inputs' "captions" name."""
    threshold_dataset = ""
    """A validation set on which training should call `fit_thresholds`."""
    self_critical = False
    """Whether it has `log_probs`, and so can train on rewards for its own samples."""

    def forward(self, regions: Regions, targets: CaptionTargets) -> dict[str, Tensor]:
        """Losses by name."""
        raise NotImplementedError

    def search(self, regions: Regions, requests: Requests, eager: bool = False) -> Any:
        """Find captions, as a tuple of tensors whose first axis is the images.

        Args:
            regions: (B, R) what the head sees.
            requests: what the inputs ask for; `requests.options` describes the search.
            eager: whether it may read from the device, to end early.
        """
        raise NotImplementedError

    def decode(self, ids: Any, scene: Scene) -> list[Caption]:
        """Captions from one image's rows of what `search` returned."""
        raise NotImplementedError

    def extras(self, ids: Any) -> dict[str, Any]:
        """Further entries for that image's output."""
        return {}

    def default_options(self, usual: SearchOptions) -> SearchOptions:
        """How this head searches when a call gives no options; `usual` are the model's."""
        return usual

    def hypotheses(self, request: Request, options: SearchOptions) -> int:
        """How many sentences its search follows at once for an image, which decides its memory."""
        return options.samples or options.beam_size

    def log_probs(self, regions: Regions, requests: Requests, ids: Any) -> Tensor:
        """(B, K) log-probabilities, with gradients, with which `search` drew its samples.

        Args:
            regions, requests: as they were given to `search`.
            ids: what it returned.
        """
        raise NotImplementedError

    def score(self, regions: Regions, targets: CaptionTargets, candidates: Tensor) -> WordScores:
        """Score given captions word by word.

        Args:
            regions: (B, R) what the head sees.
            targets: (B, C, T) the captions.
            candidates: (B, C, T, R) bool, the regions that each name may refer to.
        """
        raise ValueError(f"the head {type(self).__name__} cannot score captions")

    def fit_thresholds(self, scores: np.ndarray, named: np.ndarray) -> None:
        """Fit to (images, classes) "object_scores", and whether the references name each class."""
        raise NotImplementedError


def search_options(cfg: CfgNode) -> SearchOptions:
    """The search that a config describes."""
    options, key = cfg.MODEL.CAPTION, "MODEL.CAPTION"
    return SearchOptions(
        beam_size=within(f"{key}.BEAM_SIZE", options.BEAM_SIZE, 1),
        max_length=within(f"{key}.MAX_LENGTH", options.MAX_LENGTH, 1),
        repetition_penalty=options.REPEAT_PENALTY,
        length_bonus=options.WORD_BONUS,
    )


def decoder_arguments(cfg: CfgNode, input_shape: ShapeSpec, language: Language) -> dict[str, Any]:
    """The constructor arguments that all heads over a `Decoder` take."""
    decoder = cfg.MODEL.CAPTION.DECODER
    return {
        "language": language,
        "channels": input_shape.channels,
        "decoder": decoder.NAME,
        "embed": decoder.EMBED_DIM,
        "hidden": decoder.HIDDEN_DIM,
        "attention": decoder.ATTENTION_DIM,
        "location": decoder.LOCATION_DIM,
        "dropout": decoder.DROPOUT,
        "feature_dropout": decoder.FEATURE_DROPOUT,
        "layers": decoder.LAYERS,
        "attention_heads": decoder.ATTENTION_HEADS,
        "tagged": bool(cfg.MODEL.CAPTION.TAGGER.WORDS),
    }


def decoder_sizes(language: Language, channels: int, sizes: dict[str, Any]) -> DecoderSizes:
    """A head's keyword arguments as its decoder takes them."""
    for name in sizes:
        one_of("a size of the decoder", name, DecoderSizes._fields[2:])
    return DecoderSizes(channels, len(language.class_names), **sizes)


def score_words(decoder: Decoder, regions: Regions, words: Tensor) -> WordScores:
    """`CaptionHead.score` for a decoder that writes all words from left to right."""
    memory = decoder.encode(regions)
    decoded = decoder(memory, decoder.embed(shift_right(words)))
    return WordScores(decoder.log_prob_of(memory, decoded.output, words), decoded.attention)


def as_read(regions: Regions, requests: Requests) -> Regions:
    """The regions with each label replaced by the trained class that stands in for it."""
    return regions._replace(labels=requests.read_as.gather(1, regions.labels))


def build_caption_heads(
    cfg: CfgNode, input_shape: ShapeSpec, language: Language, names: Sequence[str]
) -> dict[str, CaptionHead]:
    """The registered heads of those names."""
    known = [name for name, _ in CAPTION_HEADS_REGISTRY]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"MODEL.CAPTION.HEADS is {names}; list one or more of {known}, once each")
    builders = [CAPTION_HEADS_REGISTRY.get(one_of("MODEL.CAPTION.HEADS", n, known)) for n in names]
    return {n: build(cfg, input_shape, language) for n, build in zip(names, builders, strict=True)}
