"""Features for images without pixels, drawn from what their captions say.

A few thousand photos are too few to teach a decoder to read features, but enough for a linear
model of features given words. Drawing from that gives every layout features to learn from.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor
from torch.nn import functional as F

from detcap import Language
from detcap.data.build import LAYOUT_FEATURES_REGISTRY, training_records
from detcap.data.cache import FeatureCache
from detcap.modeling.encoders import siglip
from detcap.modeling.search.penalties import is_content
from detcap.structures import Record

Captions = Sequence[Sequence[str]]
# The fit takes time in the cube of this.
MAX_WORDS = 4000
# The prior variances of a word's effect, over the errors': its own, and through its word vector.
_OWN, _SHARED = 0.2, 0.5
_TOWARDS_SPHERE = 0.3
# Three captions say less about the other two than the photo does, so they get less noise.
_NOISE = 0.7


def word_ids(language: Language, images: Captions) -> Tensor:
    """(images, captions, words) each caption's distinct ids, padded with -1."""
    rows = [
        [set(language.vocabulary.encode(language.tokenize(x))) for x in each] for each in images
    ]
    longest = max((len(words) for row in rows for words in row), default=0)
    ids = np.full((len(rows), max(1, *map(len, rows)), max(1, longest)), -1, np.int32)
    for i, row in enumerate(rows):
        for c, words in enumerate(row):
            ids[i, c, : len(words)] = list(words)
    return torch.from_numpy(ids)


def shares(ids: Tensor, words: int) -> Tensor:
    """(images, words) the share of an image's captions that have each of the first words."""
    columns = torch.where((ids >= 0) & (ids < words), ids, words).flatten(1).long()
    weights = 1 / (ids[:, :, :1] >= 0).sum(1).clamp(min=1)
    counts = torch.zeros(len(ids), words + 1).scatter_add_(1, columns, weights.expand_as(columns))
    return counts[:, :words]


class Bridge:
    """Ridge regression from an image's words to its features, with that fit's errors as noise.

    Args:
        language: the model's.
        ids: the photos' captions, from `word_ids`.
        features: (photos, channels) of the whole photos.
        word_vectors: (words, channels) from a text tower, if there is one. They carry the words
            that few photos have.
    """

    def __init__(
        self, language: Language, ids: Tensor, features: Tensor, word_vectors: Tensor | None = None
    ) -> None:
        self.language, words = language, language.vocabulary.words[:MAX_WORDS]
        telling = torch.tensor(list(map(is_content, words)))
        frequency = (shares(ids, len(words)).sum(0) + 0.2) / (len(ids) + 1)
        self._rarity = (-frequency.log()).sqrt() * telling
        bags = self._bags(ids)
        inputs, targets = bags - bags.mean(0), features - features.mean(0)

        prior, start = _OWN * torch.eye(len(words)), torch.zeros(len(words), features.shape[1])
        if word_vectors is not None:
            vectors = F.normalize(word_vectors - word_vectors.mean(0), dim=1)
            texts, prior = inputs @ vectors, prior + _SHARED * vectors @ vectors.T
            start = vectors * (texts * targets).sum() / texts.square().sum()
        weights, errors = ridge(inputs, targets - inputs @ start, prior)
        self.weights = start + weights
        self._offset = features.mean(0) - bags.mean(0) @ self.weights
        covariance = errors.T @ errors / len(errors)
        sphere = covariance.diagonal().mean().clamp(min=1e-12) * torch.eye(len(covariance))
        self._spread = torch.linalg.cholesky(covariance.lerp(sphere, _TOWARDS_SPHERE)).T

    def __call__(self, images: Captions) -> Tensor:
        return self.draw(word_ids(self.language, images), _NOISE)

    def draw(self, ids: Tensor, noise: float) -> Tensor:
        """(images, channels) features for the `word_ids`; `noise` scales the errors."""
        bags = self._bags(ids).to_sparse()
        return bags @ self.weights + self._offset + noise * self.errors(len(ids))

    def errors(self, count: int) -> Tensor:
        """(count, channels) draws of what words leave unexplained in a photo's features."""
        return torch.randn(count, len(self._spread)) @ self._spread

    def _bags(self, ids: Tensor) -> Tensor:
        return F.normalize(shares(ids, len(self._rarity)) * self._rarity, dim=1)


def ridge(inputs: Tensor, targets: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, and each row's error when it is left out of the fit.

    Args:
        inputs, targets: (rows, ...) centred.
        prior: the weights' covariance, over that of the errors.
    """
    posterior = torch.linalg.solve(prior @ (inputs.T @ inputs) + torch.eye(len(prior)), prior)
    weights = posterior @ (inputs.T @ targets)
    leverage = (inputs @ posterior * inputs).sum(1, keepdim=True)
    return weights, (targets - inputs @ weights) / (1 - leverage)


@torch.no_grad()
def read_photos(
    model: Any, cache: FeatureCache, records: Sequence[Record]
) -> tuple[Tensor, Tensor]:
    """The `word_ids` and the (photos, channels) features of the captioned photos."""
    usable = [x for x in records if x.get("captions") and x["file_name"] in cache]
    if len(usable) < 2:
        raise ValueError("simulated features need two captioned photos in DATASETS.TRAIN")
    features = []
    for record in usable:
        stored = cache.read(record["file_name"])[0]
        assert stored.feature is not None
        maps = stored.feature[None].float().to(model.device)
        features.append(model.encoder.pool(maps) if _has_siglip(model) else maps.mean((2, 3)))
    return word_ids(model.language, [x["captions"] for x in usable]), torch.cat(features).cpu()


def fit_bridge(model: Any, ids: Tensor, features: Tensor) -> Bridge:
    """A `Bridge` for what `read_photos` gives, with SigLIP's word vectors if they are its."""
    if not _has_siglip(model):
        return Bridge(model.language, ids, features)
    dtype = model.execution.dtype(torch.device("cpu"), training=False)
    texts = siglip.SiglipTexts(model.encoder.reference, dtype)
    texts.prompt = "{}"
    vectors = texts.embed(model.language.vocabulary.words[:MAX_WORDS])
    return Bridge(model.language, ids, features, vectors)


def training_photos(cfg: CfgNode) -> list[Record]:
    """The records of DATASETS.TRAIN that are trained on."""
    return [x for records in training_records(cfg)[: len(cfg.DATASETS.TRAIN)] for x in records]


@LAYOUT_FEATURES_REGISTRY.register()
def FeatureSimulator(cfg: CfgNode, model: Any, cache: FeatureCache) -> Bridge:
    """The `Bridge` of the training photos."""
    return fit_bridge(model, *read_photos(model, cache, training_photos(cfg)))


def _has_siglip(model: Any) -> bool:
    return model.region_pooler.in_feature == siglip.SiglipImages.map_name
