"""CGO's training sequences, drawn anew at each step with tensor operations."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ....batching.requests import MAX_SEQUENCE, phrase_width
from ....layers.masks import compact, one_hot
from ....structures import CaptionTargets
from ....text.language import Language
from ....text.vocabulary import END

# Of each class, the most used.
_FINE_NAMES = 12


class Leftwards(NamedTuple):
    """What the leftward decoder reads and writes in training."""

    tokens: Tensor  # (B, C, T): S and the guide, then the words to their left and END, reversed
    scored: Tensor  # (B, C, T) True after the guide; all False for a caption that names nothing


def name_table(language: Language, plural: bool | None) -> Tensor:
    """(classes, P) ids of each class's `trained_name`, padded with -1."""
    table = torch.full((len(language.class_names), phrase_width(language)), -1)
    for category, row in enumerate(table):
        name = language.trained_name(category, plural) or ""
        ids = language.vocabulary.encode(name.split())
        row[: len(ids)] = torch.tensor(ids)
    return table


def draw(mask: Tensor) -> Tensor:
    """Keep one True along the last axis, chosen uniformly."""
    noise = torch.rand(mask.shape, device=mask.device).masked_fill(~mask, -1)
    return mask & one_hot(noise.argmax(-1), mask.shape[-1])


def guide_span(targets: CaptionTargets, guide: Tensor) -> Tensor:
    """(B, C, T) all words of the name whose first word `guide` marks."""
    return guide.gather(-1, targets.first)


def leftwards(targets: CaptionTargets, guide: Tensor, class_words: Tensor) -> Leftwards:
    """LSTM-L's sequence for the guide marked in each caption.

    "a man holds a hot dog near a bench" with guide "hot dog" is "bench dog hot | a holds man a".

    Args:
        guide: (B, C, T) True at the first word of at most one name per caption.
        class_words: (classes, P) each class's name, padded with -1.
    """
    length = guide.shape[-1]
    span = guide_span(targets, guide)
    left = (guide.cumsum(-1) == 0) & guide.any(-1, keepdim=True)
    own = left | span

    later = (targets.categories >= 0) & ~own & guide.any(-1, keepdim=True)
    names = class_words[targets.categories.clamp(min=0)].masked_fill(~later[..., None], -1)
    # The objects nearest the guide are kept, while S and the sentence fit.
    room = (length - 1 - own.sum(-1, keepdim=True)).clamp(max=MAX_SEQUENCE)
    names = names.masked_fill(((names >= 0).sum(-1).cumsum(-1) > room)[..., None], -1)

    reading_order = torch.cat([targets.words.masked_fill(~own, -1), names.flatten(-2)], -1)
    tokens = compact(reading_order.flip(-1))[..., :length]
    total = (tokens >= 0).sum(-1, keepdim=True)
    position = torch.arange(length, device=guide.device)
    scored = (position >= total - left.sum(-1, keepdim=True)) & (position <= total)
    return Leftwards(tokens.masked_fill(tokens < 0, END), scored & guide.any(-1, keepdim=True))


def fine_name_table(language: Language) -> Tensor:
    """(classes, 2, names, P) ids of each class's singular and plural names, padded with -1.

    The first is that of `name_table`. If that is one word, the other such names follow.
    """
    first = torch.stack([name_table(language, None), name_table(language, True)], 1)
    lexicon, trained = language.lexicon, language.trained_names
    table = first.new_full((*first.shape[:2], _FINE_NAMES, first.shape[2]), -1)
    table[:, :, 0] = first
    for category, number in itertools.product(range(len(first)), (0, 1)):
        forms = {lexicon.names[i][1 + number] for i in lexicon.by_category[category]}
        usable = [x for x in sorted(forms) if x in trained and x in language.vocabulary]
        usable = sorted(usable, key=trained.__getitem__, reverse=True)[: _FINE_NAMES - 1]
        if usable and (first[category, 0] >= 0).sum() == 1:
            ids = torch.tensor(language.vocabulary.encode(usable))
            table[category, number, 1 : 1 + len(ids), 0] = ids
    return table
