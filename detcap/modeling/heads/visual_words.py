"""Which words of a caption are grounded, given this step's regions."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...layers.boxes import SAME_OBJECT, area, nonempty, pairwise_iou
from ...layers.masks import front
from ...structures import CaptionTargets, Regions


class Template(NamedTuple):
    """Captions in which each grounded name, however many words it has, is one slot."""

    words: Tensor  # (B, C, T)
    mask: Tensor
    categories: Tensor  # -1 at textual words
    names: Tensor
    plural: Tensor
    positives: Tensor  # (B, C, T, R) each slot's target regions
    origin: Tensor  # (B, C, T) each step's position among the caption's words


def true_regions(regions: Regions, targets: CaptionTargets) -> Tensor:
    """(B, R) regions on a ground-truth box of their class; all where boxes are not labelled."""
    same_class = regions.labels[:, :, None] == targets.box_labels[:, None]
    on_box = (same_class & (pairwise_iou(regions.boxes, targets.boxes) > SAME_OBJECT)).any(-1)
    return regions.mask & (on_box | ~targets.has_boxes[:, None])


def regions_of(categories: Tensor, regions: Regions, targets: CaptionTargets) -> Tensor:
    """(B, ..., R) true regions of each of the (B, ...) categories."""
    labels = regions.labels.masked_fill(~true_regions(regions, targets), -2)
    return categories[..., None] == labels.view(len(labels), *[1] * (categories.ndim - 1), -1)


def word_regions(regions: Regions, targets: CaptionTargets) -> Tensor:
    """(B, C, T, R) each name's true regions: those on its phrase's own box, if it has one."""
    found = regions_of(targets.categories, regions, targets)
    if targets.word_boxes is None:
        return found
    overlaps = pairwise_iou(targets.word_boxes.flatten(1, 2), regions.boxes).view_as(found)
    return found & ((overlaps > SAME_OBJECT) | ~nonempty(targets.word_boxes)[..., None])


def by_size(positives: Tensor, regions: Regions, targets: CaptionTargets) -> Tensor:
    """Keep one region for each name: a caption's n-th name of a class takes its n-th largest.

    Args:
        positives: (B, C, T, R) from `word_regions`.
        regions, targets: those that it was given.
    """
    place = area(regions.boxes).argsort(dim=1, descending=True, stable=True)[:, None, None]
    place = place.expand_as(positives)
    rank = torch.zeros_like(place).scatter(-1, place, positives.gather(-1, place).cumsum(-1))
    same = targets.categories[..., :, None] == targets.categories[..., None, :]
    turn = same.tril().sum(-1)
    if targets.word_boxes is not None:  # a phrase's own box has told the objects apart already
        turn = turn.masked_fill(nonempty(targets.word_boxes), 1)
    return positives & (rank == turn[..., None])


def build_template(regions: Regions, targets: CaptionTargets, largest: bool = False) -> Template:
    """The template to train on: names become slots where they have a true region.

    Args:
        regions: (B, R) this step's.
        targets: (B, C, T) the captions.
        largest: give a slot one region, by `by_size`, and not all of its class.
    """
    positives = word_regions(regions, targets)
    return as_template(targets, by_size(positives, regions, targets) if largest else positives)


def as_template(targets: CaptionTargets, positives: Tensor) -> Template:
    """Turn names into slots. One with none of the (B, C, T, R) regions stays text, word by word."""
    visual = positives.any(-1)
    position = torch.arange(visual.shape[-1], device=visual.device)
    absorbed = visual.gather(-1, targets.first) & (targets.first != position)
    keep = targets.mask & ~absorbed
    order = front(keep)
    categories = targets.categories.masked_fill(~visual, -1)
    columns = targets.words, keep, categories, targets.names, targets.plural
    words, mask, categories, names, plural = (x.gather(-1, order) for x in columns)
    positives = positives.gather(2, order[..., None].expand_as(positives))
    return Template(words, mask, categories, names, plural, positives, order)


def count_regions(regions: Regions, targets: CaptionTargets) -> Tensor:
    """(4,) a batch's images, regions, object names, and names that have a true region."""
    grounded = word_regions(regions, targets).any(-1)
    masks = torch.ones_like(targets.has_boxes), regions.mask, targets.categories >= 0, grounded
    return torch.stack([mask.sum() for mask in masks])
