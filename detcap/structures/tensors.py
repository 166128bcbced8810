"""The padded tensors that pass between a model's stages.

Shapes: B images, D detections, R regions, C captions, T words, G guides, P words of a phrase.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from detectron2.structures import Instances
from torch import Tensor

from .captions import SearchOptions

Maps = dict[str, Tensor]
"""(B, channels, h, w) feature maps by name."""
Losses = dict[str, Tensor]


class PaddedDetections(NamedTuple):
    """A batch's detections, padded to one length."""

    boxes: Tensor  # (B, D, 4) in pixels of the resized image
    scores: Tensor  # (B, D)
    labels: Tensor  # (B, D)
    mask: Tensor  # (B, D) False at padding


@dataclass(frozen=True)
class Precomputed:
    """An input's "precomputed": what a detector would give for it, in place of its "image".

    Feature caches, layouts and stored region features bring this. All inputs of a batch have it,
    or none.
    """

    feature: Tensor | None
    """(channels, h, w) the map that regions are pooled from; None without pixels."""
    instances: Instances
    """Detections in pixels of the resized image, whose size they hold."""
    image_features: Tensor | None = None
    """(channels,) features of the whole image, which training adds to each cell of its grid."""


class Tags(NamedTuple):
    """What a `WordTagger` reads in each photo, for the V words of the vocabulary."""

    logits: Tensor  # (B, V) log-odds that a caption of the photo has the word
    gains: Tensor  # (B, V) those, less its log-odds in any photo; 0 for a word that it lacks
    best: Tensor  # (B, prompts) the words that say most about the photo; -1 without a photo
    classes: Tensor  # (B, classes) the gain of each class's names together


class Bonuses(NamedTuple):
    """How a search is steered among the V words of the vocabulary."""

    added: Tensor  # (B, V) to each word's log-probability
    once: Tensor | None = None  # (B, V) the forms of one word, which a sentence has once at most


class Regions(NamedTuple):
    """The boxes and features that a head sees. Real regions come first, best score first."""

    features: Tensor  # (B, R, channels), not projected; no channels, or zeros, without pixels
    boxes: Tensor  # (B, R, 4) as fractions of the image
    scores: Tensor  # (B, R)
    labels: Tensor  # (B, R)
    mask: Tensor  # (B, R) False at padding
    detection: Tensor  # (B, R) index into the detections
    grid: Tensor  # (B, cells, channels) pooled over the unpadded image
    tags: Tags | None = None  # where the branch has a tagger
    bonuses: Bonuses | None = None  # only in a search


class CaptionTargets(NamedTuple):
    """Captions word by word, with the words that name an object marked."""

    words: Tensor  # (B, C, T) ids, the end token included
    mask: Tensor  # (B, C, T) False at padding
    first: Tensor  # (B, C, T) where the word's name starts; its own position for other words
    categories: Tensor  # (B, C, T) class at the first word of a name, else -1
    names: Tensor  # (B, C, T) index into the lexicon's names, at the same words
    plural: Tensor  # (B, C, T) bool, at the same words
    mentioned: Tensor  # (B, classes) named by any caption of the image, held-out ones too
    boxes: Tensor  # (B, N, 4) ground truth, as fractions of the image
    box_labels: Tensor  # (B, N) -1 at padding
    has_boxes: Tensor  # (B,) False where boxes were never labelled
    has_captions: Tensor  # (B,)
    word_boxes: Tensor | None = None  # (B, C, T, 4) the box of a name's own phrase, or zeros
    eager: bool = False  # whether a head may read from the device, so as to skip padding
    inputs: Any = None  # the dicts themselves, where self-critical training needs them


class Guides(NamedTuple):
    """Each image's `Guide` objects as tensors."""

    mask: Tensor  # (B, G) False at padding
    words: Tensor  # (B, G, P) ids for the decoder to read, padded with -1
    labels: Tensor  # (B, G) the label that the word names, or -1
    boxes: Tensor  # (B, G, 4) as fractions of the image
    has_box: Tensor  # (B, G)
    sequence: Tensor  # (B, G, S) ids of the object sequence, padded with -1


class Requests(NamedTuple):
    """What the inputs ask for. L labels: the model's classes, then each image's unknown ones."""

    use_detector: Tensor  # (B,) False where `given` replaces the detections
    given: PaddedDetections
    allowed: Tensor  # (B, L) labels that may become regions
    read_as: Tensor  # (B, L) the class that a decoder reads for each label
    present: Tensor  # (B, L) labels with a ground-truth box, where the input has them
    guides: Guides  # what guided heads grow their captions from
    required: Guides  # what constrained heads must mention
    picked: Regions | None = None  # pooled at `guides.boxes`; filled in by the model
    searches: tuple[tuple[str, SearchOptions], ...] = ()  # the heads to run, and how
    options: SearchOptions = SearchOptions()  # those of the head that is handed this
    noise: Tensor | None = None  # (B, samples, 3, T + 1) uniform numbers, which decide samples
    min_scores: Tensor | None = None  # (B,) what a region must score; NaN or None: the model's
    nouns: Tensor | None = None  # (B, L) a word that a decoder reads in place of the class, or -1
    banned: Tensor | None = None  # (B, words) what a head with slots may not write as text
