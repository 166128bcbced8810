"""Training examples that a model writes for itself, so that it forgets little while it learns."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from detectron2.evaluation import inference_context

from ..batching.detections import make_instances, to_instances
from ..batching.images import Input, image_sizes
from ..batching.training import given_boxes
from ..modeling.base import CaptionModel
from ..structures import Precomputed
from ..text.tokenizer import detokenize
from .style import Style, Words

_BATCH = 32


def write_captions(model: CaptionModel, inputs: Iterable[Input]) -> Iterator[Words]:
    """The tokens of the first head's caption of each input."""
    return (tuple(model.language.tokenize(text)) for text in caption_texts(model, inputs))


def caption_texts(model: CaptionModel, inputs: Iterable[Input]) -> Iterator[str]:
    """The first head's caption of each input."""
    searches, rest = model.branch.searches(heads=list(model.caption_heads)[:1]), iter(inputs)
    with inference_context(model):
        while batch := list(itertools.islice(rest, _BATCH)):
            for output in model.caption(batch, searches):
                yield next((caption.text for caption in output["captions"]), "")


def replay_examples(
    model: CaptionModel, photos: Sequence[Input], style: Style, count: int
) -> list[Input]:
    """Variations of photos, each with the model's own caption put into a style.

    Args:
        model: writes the captions.
        photos: inputs from the feature cache.
        style: a caption that cannot be put into it is left out.
        count: the number of variations to try.
    """
    scenes = [_varied(model, item) for item in itertools.islice(itertools.cycle(photos), count)]
    styled = zip(scenes, map(style.apply, write_captions(model, scenes)), strict=True)
    return [scene | {"captions": [detokenize(words)[0]]} for scene, words in styled if words]


def _varied(model: CaptionModel, item: Input) -> Input:
    """Drop some boxes and swap some classes, since a few photos show few of the classes."""
    feature, found = item["precomputed"].feature, item["precomputed"].instances
    if given := given_boxes([item], model.branch.request_encoder, padded=False):
        (found,) = to_instances(given[1], image_sizes([item]))
    count = len(model.language.class_names)
    swap = torch.where(torch.rand(count) < 0.4, torch.randperm(count), torch.arange(count))
    labels = swap[found.pred_classes]
    varied = make_instances(found.image_size, found.pred_boxes.tensor, found.scores, labels)
    return {"precomputed": Precomputed(feature, varied[torch.rand(len(found)) < 0.8])}
