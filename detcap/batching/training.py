"""From training inputs to the padded tensors that a model takes."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..layers.boxes import extents
from ..structures import Box, CaptionTargets, PaddedDetections
from ..text.language import Language
from ..text.lexicon import Lexicon, Mention
from ..text.vocabulary import END
from . import detections
from .images import Input, image_sizes
from .requests import RequestEncoder


@dataclass
class StockInputs:
    """The dicts themselves, for Detectron2's own code. A class, so that they stay on the host."""

    inputs: Sequence[Input]


class PrecomputedBatch(NamedTuple):
    """What a feature cache or a layout gives in place of the images."""

    maps: Tensor | None  # (B, channels, h, w); None without pixels
    found: PaddedDetections
    image_features: Tensor | None = None  # (B, channels) zeros where an input has none


class TrainingBatch(NamedTuple):
    """A batch of training inputs as padded tensors."""

    images: Tensor | None  # (B, 3, H, W) not yet normalised; None with `precomputed`
    sizes: Tensor  # (B, 2) heights and widths
    boxes: Tensor  # (B, N, 4) `targets.boxes` in pixels, unrounded
    targets: CaptionTargets
    stock: StockInputs | None  # None on the fixed-shape path
    precomputed: PrecomputedBatch | None = None
    given: tuple[Tensor, PaddedDetections] | None = None  # which inputs bring boxes, and those


def stack_precomputed(inputs: Sequence[Input], padded: bool) -> PrecomputedBatch:
    """The inputs' "precomputed". With `padded`, boxes get a width that seldom changes."""
    stored = [item["precomputed"] for item in inputs]
    maps, vectors = [x.feature for x in stored], [x.image_features for x in stored]
    blank = next((torch.zeros_like(x) for x in vectors if x is not None), None)
    return PrecomputedBatch(
        detections.stack_maps(maps) if any(x is not None for x in maps) else None,
        detections.from_instances([x.instances for x in stored], padded),
        None if blank is None else torch.stack([blank if x is None else x for x in vectors]),
    )


def given_boxes(
    inputs: Sequence[Input], encoder: RequestEncoder, padded: bool
) -> tuple[Tensor, PaddedDetections] | None:
    """The inputs' own "detections", with the classes that a decoder reads for their labels.

    Args:
        inputs: Detectron2's dicts.
        encoder: checks and reads them.
        padded: give them a width that seldom changes, for a graph.

    Returns:
        (B,) which inputs bring boxes, and those boxes; None if no input does.
    """
    brings = [item.get("detections") is not None for item in inputs]
    if not any(brings):
        return None
    instances = [detections.no_detections(size) for size in image_sizes(inputs)]
    classes = len(encoder.substitutes.read_as)
    for i in itertools.compress(range(len(inputs)), brings):
        request = encoder.read(inputs[i])
        labels = torch.tensor([*range(classes), *request.read_as[classes:]])
        instances[i] = request.given
        instances[i].pred_classes = labels[instances[i].pred_classes]
    return torch.tensor(brings), detections.from_instances(instances, padded)


# Ground-truth boxes per image in a fixed-shape batch. A batch with more doubles it.
BOX_CAPACITY = 128


@dataclass
class TargetEncoder:
    """Turns training inputs' captions and true boxes into `CaptionTargets`."""

    language: Language
    max_length: int = 20
    captions_per_image: int = 5
    held_out: Collection[int] = ()

    def __call__(self, inputs: Sequence[Input], fixed: bool = False) -> CaptionTargets:
        """Encode "captions" and "instances", padded to fixed sizes or to the batch's largest."""
        lexicon = self.language.lexicon
        mentioned = np.zeros((len(inputs), len(self.language.class_names)), dtype=bool)
        chosen = []
        for i, item in enumerate(inputs):
            sentences = _sentences(item, lexicon)
            mentioned[i, [m.category for _, found, _ in sentences for m in found]] = True
            if item.get("held_out") or mentioned[i, list(self.held_out)].any():
                sentences = []
            if len(sentences) > self.captions_per_image:
                draw = torch.randperm(len(sentences))[: self.captions_per_image]
                sentences = [sentences[j] for j in draw.tolist()]
            chosen.append(sentences)

        longest = max((len(words) for sentences in chosen for words, *_ in sentences), default=0)
        shape = len(inputs), max(1, *map(len, chosen)), min(longest, self.max_length) + 1
        if fixed:
            shape = len(inputs), self.captions_per_image, self.max_length + 1
        ids, names = np.full(shape, END), np.zeros(shape, dtype=np.int64)
        mask, plural = np.zeros(shape, dtype=bool), np.zeros(shape, dtype=bool)
        first, categories = np.tile(np.arange(shape[2]), (*shape[:2], 1)), np.full(shape, -1)
        word_boxes = np.zeros((*shape, 4), dtype=np.float32)
        for i, sentences in enumerate(chosen):
            for c, (words, mentions, phrase_boxes) in enumerate(sentences):
                length = min(len(words), self.max_length)
                length = next((m.start for m in mentions if m.start < length < m.end), length)
                ids[i, c, :length] = self.language.vocabulary.encode(words[:length])
                # A caption that was cut short does not end there, so it teaches no end token.
                mask[i, c, : length + (length == len(words))] = True
                for m in mentions:
                    if m.end <= length:
                        first[i, c, m.start : m.end] = m.start
                        at = i, c, m.start
                        categories[at], names[at], plural[at] = m.category, m.name, m.plural
                        word_boxes[at] = phrase_boxes.get((m.end, m.category), 0)

        boxes, labels = padded_boxes(inputs, fixed)
        frame = extents(torch.tensor(image_sizes(inputs)))
        has_phrases = any("phrases" in item for item in inputs)
        arrays = ids, mask, first, categories, names, plural, mentioned
        return CaptionTargets(  # type: ignore[misc]
            *map(torch.from_numpy, arrays),  # type: ignore[arg-type]
            boxes=boxes / frame,
            box_labels=labels,
            has_boxes=torch.tensor(["instances" in item for item in inputs]),
            has_captions=torch.tensor([bool(item.get("captions")) for item in inputs]),
            word_boxes=torch.from_numpy(word_boxes) / frame[:, None] if has_phrases else None,
            eager=not fixed,
        )


class _Sentence(NamedTuple):
    words: list[str]
    mentions: list[Mention]
    boxes: dict[tuple[int, int], Box]  # by the word that a phrase ends before, and its class


def _sentences(item: Input, lexicon: Lexicon) -> list[_Sentence]:
    captions = item.get("captions", [])
    if isinstance(captions, str) or not all(isinstance(text, str) for text in captions):
        raise ValueError(f'{item.get("file_name", "input")}: "captions" must be a list of strings')
    sentences = []
    for caption, phrases in zip(captions, item.get("phrases", [()] * len(captions)), strict=True):
        if words := lexicon.tokenize(caption):
            boxes = {
                (len(lexicon.tokenize(caption[: p["end"]])), p["category"]): p["box"]
                for p in phrases
            }
            sentences.append(_Sentence(words, lexicon.mentions(words), boxes))
    return sentences


def padded_boxes(inputs: Sequence[Input], fixed: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """(B, N, 4) ground truth in pixels, and (B, N) labels with -1 at padding."""
    width = max(1, *(len(item.get("instances", ())) for item in inputs))
    if fixed:
        width = max(BOX_CAPACITY, 2 ** (width - 1).bit_length())
    boxes, labels = torch.zeros(len(inputs), width, 4), torch.full((len(inputs), width), -1)
    for i, item in enumerate(inputs):
        if (truth := item.get("instances")) is not None:
            boxes[i, : len(truth)] = truth.gt_boxes.tensor
            labels[i, : len(truth)] = truth.gt_classes
    return boxes, labels
