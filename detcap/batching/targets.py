"""From training inputs to `CaptionTargets`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..layers.boxes import extents
from ..structures import Box, CaptionTargets
from ..text.language import Language
from ..text.lexicon import Lexicon, Mention
from ..text.vocabulary import END
from .images import Input, image_sizes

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
        return CaptionTargets._make(
            [
                *map(torch.from_numpy, arrays),
                boxes / frame,
                labels,
                torch.tensor(["instances" in item for item in inputs]),
                torch.tensor([bool(item.get("captions")) for item in inputs]),
                torch.from_numpy(word_boxes) / frame[:, None] if has_phrases else None,
                not fixed,
                None,
            ]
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
