"""Choosing the objects that guide CGO when the input names none."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ....layers.boxes import area
from ....layers.masks import masked_mean, one_hot
from ....structures import CaptionTargets, Regions, Requests, SearchOptions
from ...decoders import DecoderSizes
from ...decoders.base import projection, read_features, standardise

SOURCES = ("classifier", "detector", "ground_truth", "captions", "none")


class ObjectChooser(nn.Module):
    """CGO's multi-label classifier, and its rules for turning scores into guides.

    Args:
        sizes: the decoders'.
        is_novel: for each class, whether no training caption names it.
        reads_layout: read each class's best score and largest box in place of the regions'
            features.
        source, top_k, p_o, labels: GUIDE_SOURCE, TOP_K, P_O and CLASSIFIER_LABELS under
            MODEL.CAPTION.CGO.
    """

    thresholds: Tensor
    is_novel: Tensor

    def __init__(
        self,
        sizes: DecoderSizes,
        is_novel: list[bool],
        *,
        reads_layout: bool = False,
        source: str = "classifier",
        top_k: int = 0,
        p_o: float = 0.9,
        labels: str = "boxes",
    ) -> None:
        super().__init__()
        self.source = source
        self.top_k = top_k
        self.p_o = p_o
        self.labels = labels
        self.sizes = sizes
        self.reads_layout = reads_layout
        if reads_layout:  # as in its decoders, features are a residual that starts at zero
            self.layout = nn.Linear(2 * len(is_novel), sizes.hidden)
            if sizes.channels:
                self.features = nn.Linear(sizes.channels, sizes.hidden, bias=False)
                nn.init.zeros_(self.features.weight)
        else:
            self.hidden = projection(2 * sizes.channels, sizes.hidden, sizes.dropout)
        self.logits = nn.Linear(sizes.hidden, len(is_novel))
        nn.init.constant_(self.logits.bias, -3.0)  # most classes are absent from most images
        # The detector's own verdict counts too; relearning it from pooled features is slow.
        self.trust = nn.Parameter(torch.full((len(is_novel),), 4.0))
        if sizes.tagged:
            self.tag_trust = nn.Parameter(torch.full((len(is_novel),), 0.5))
        self.register_buffer("thresholds", torch.full((len(is_novel),), 0.5))
        self.register_buffer("is_novel", torch.tensor(is_novel), persistent=False)

    def forward(self, regions: Regions) -> Tensor:
        """(B, classes) logits."""
        scores = _best_scores(regions, len(self.trust))
        hidden = self._of_layout(regions, scores) if self.reads_layout else self._of_pixels(regions)
        logits = self.logits(hidden).float() + self.trust * scores
        return logits if regions.tags is None else logits + self.tag_trust * regions.tags.classes

    def _of_pixels(self, regions: Regions) -> Tensor:
        """Regions are max-pooled, so that a small object is not diluted."""
        features = standardise(regions.features).masked_fill(~regions.mask[..., None], -torch.inf)
        pooled = features.amax(1).masked_fill(~regions.mask.any(1, keepdim=True), 0)
        return self.hidden(torch.cat([pooled, standardise(regions.grid.mean(1))], -1))

    def _of_layout(self, regions: Regions, scores: Tensor) -> Tensor:
        sides = regions._replace(scores=4 * area(regions.boxes).sqrt())
        hidden = self.layout(torch.cat([scores, _best_scores(sides, len(self.trust))], -1))
        if channels := self.sizes.channels:
            scene = regions.grid.mean(1, keepdim=True)
            scene = read_features(scene, self.sizes.feature_dropout * self.training)[:, 0]
            hidden = hidden + self.features(scene * channels**-0.5)
        return hidden.relu()

    def loss(self, regions: Regions, targets: CaptionTargets) -> Tensor:
        """Binary cross-entropy against the classes that are boxed, or that captions name."""
        if self.labels == "boxes":
            truth, known = one_hot(targets.box_labels, len(self.is_novel)).any(1), targets.has_boxes
        else:
            truth, known = targets.mentioned, targets.has_captions
        losses = F.binary_cross_entropy_with_logits(self(regions), truth.float(), reduction="none")
        return masked_mean(losses.mean(1), known)

    def scores(self, regions: Regions, requests: Requests) -> Tensor:
        """(B, labels) the chance that each label is in the image."""
        detected = _best_scores(regions, requests.allowed.shape[1])
        source = self._source(requests.options)
        if source == "classifier":
            # Labels that came with the input are beyond the classifier, so they keep their score.
            scores = torch.cat([self(regions).sigmoid(), detected[:, len(self.is_novel) :]], 1)
        elif source in ("ground_truth", "captions"):
            scores = requests.present.float()
        else:
            scores = detected * (source == "detector")
        return scores * requests.allowed

    def choose(self, scores: Tensor, options: SearchOptions) -> Tensor:
        """(B, G) the labels to guide by, or -1: the top k, or else a novel class before others."""
        if count := options.each_object or self.top_k:
            return top_labels(scores, count)
        spare = (0, scores.shape[1] - len(self.is_novel))
        novel = F.pad(self.is_novel, spare, value=True)
        # The thresholds were fitted to the classifier; other sources have applied their own.
        thresholds = F.pad(self.thresholds, spare) * (self.source == "classifier")
        first = top_labels(scores * (novel & (scores > thresholds)), 1)
        second = top_labels(scores * (~novel & (scores > self.p_o)), 1)
        return torch.where(first >= 0, first, second)

    def likely(self, scores: Tensor, options: SearchOptions) -> Tensor:
        """The scores of the objects that are taken to be there; zero for the rest."""
        return scores * (scores > 0.5) if self._source(options) == "classifier" else scores

    def _source(self, options: SearchOptions) -> str:
        return "detector" if options.each_object else self.source


def _best_scores(regions: Regions, count: int) -> Tensor:
    """(B, count) the score of each label's best region."""
    return (one_hot(regions.labels, count) * regions.scores[..., None]).amax(1)


def top_labels(scores: Tensor, count: int) -> Tensor:
    """(..., count) labels by falling score, lower labels first among equals; -1 for score zero."""
    values, labels = (x[..., :count] for x in scores.sort(dim=-1, descending=True, stable=True))
    return F.pad(labels.masked_fill(values <= 0, -1), (0, count - labels.shape[-1]), value=-1)


# Classes with fewer validation mentions share one threshold, since their own would be noise.
MIN_POSITIVES = 10


def best_thresholds(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(classes,) thresholds from (images, classes) scores and boolean labels."""
    rare = truth.sum(0) < MIN_POSITIVES
    shared = _best_threshold(scores[:, rare].ravel(), truth[:, rare].ravel())
    columns = zip(rare, scores.T, truth.T, strict=True)
    return np.array([shared if few else _best_threshold(s, t) for few, s, t in columns])


def _best_threshold(scores: np.ndarray, truth: np.ndarray) -> float:
    if not truth.any():
        return 0.5
    order = np.argsort(-scores)
    scores, hits = scores[order], truth[order].cumsum()
    below = np.append(scores[1:], 0)
    f1 = 2 * hits / (np.arange(1, len(hits) + 1) + hits[-1])
    best = np.argmax(np.where(scores > below, f1, -1))  # a cut cannot split equal scores
    return float((scores[best] + below[best]) / 2)
