"""Captions with Guiding Objects (Zheng et al., CVPR 2019): a sentence grown from one word.

One decoder (LSTM-L in the paper) writes leftwards from the guide. Another (LSTM-R) reads that,
and the guide, and writes the rest. G counts each guide once per variant of its object sequence S.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from ....batching.requests import Request, guide_capacity
from ....batching.scene import Scene
from ....config import one_of, within
from ....layers.boxes import take
from ....layers.masks import compact, masked_mean, one_hot
from ....structures import Caption, CaptionTargets, Guides, Regions, Requests, SearchOptions
from ....text.language import Language
from ....text.vocabulary import END
from ...decoders import build_decoder
from ...search.penalties import Penalties
from ..base import (
    CAPTION_HEADS_REGISTRY,
    CaptionHead,
    WordScores,
    as_read,
    decoder_arguments,
    decoder_sizes,
    score_words,
)
from ..visual_words import word_regions
from .classifier import SOURCES, ObjectChooser, best_thresholds, top_labels
from .decoding import GuidedSentences, decode_guided
from .targets import draw, fine_name_table, guide_span, leftwards, name_table
from .writer import Writer


@CAPTION_HEADS_REGISTRY.register()
class CGO(CaptionHead):
    """Captions with Guiding Objects: grows a sentence both ways from a word for one object."""

    accepts = ("guides",)
    grounds = True
    left: Any
    right: Any
    class_words: Tensor
    plural_words: Tensor
    name_words: Tensor

    @configurable
    def __init__(
        self,
        language: Language,
        channels: int,
        *,
        decoder: str = "UpDownDecoder",
        guide_source: str = "classifier",
        top_k: int = 0,
        p_o: float = 0.9,
        variants: int = 1,
        classifier_labels: str = "boxes",
        threshold_dataset: str = "",
        **sizes: Any,
    ) -> None:
        """
        Args:
            language: the classes and words.
            channels: of the feature map that regions are pooled from; 0 without pixels.
            decoder: a name in DECODER_REGISTRY; each direction gets one.
            guide_source, top_k, p_o, variants, classifier_labels, threshold_dataset: see
                MODEL.CAPTION.CGO.
            sizes: the decoders' `hidden`, `embed`, `attention`, `location`, `dropout`,
                `feature_dropout`, `layers` and `attention_heads`.
        """
        super().__init__()
        key = "MODEL.CAPTION.CGO"
        self.language = language
        self.penalties = Penalties(language.vocabulary)
        self.variants = within(f"{key}.VARIANTS", variants, 1, 4)
        self.needs_truth = guide_source == "ground_truth"
        self.needs_mentions = guide_source == "captions"
        self.threshold_dataset = threshold_dataset if guide_source == "classifier" else ""
        for name, plural in ("class_words", None), ("plural_words", True):
            self.register_buffer(name, name_table(language, plural), persistent=False)
        names = [language.trained_name(c) or "" for c in range(len(language.class_names))]
        self._longest_name = max(names, key=lambda name: len(name.split()))

        size = decoder_sizes(language, channels, sizes)
        if size.tagged:
            self.register_buffer("name_words", fine_name_table(language), persistent=False)
        for side in "left", "right":
            self.add_module(side, built := build_decoder(decoder, size, len(language.vocabulary)))
            # Added to the inputs, it tells the decoder which region the guide refers to.
            built.hint = nn.Linear(size.hidden, built.embed_dim, bias=False)
        self.classifier = ObjectChooser(
            size,
            [language.is_novel(c) for c in range(len(language.class_names))],
            reads_layout=self.right.reads_layout,
            source=one_of(f"{key}.GUIDE_SOURCE", guide_source, SOURCES),
            top_k=within(f"{key}.TOP_K", top_k, 0),
            p_o=p_o,
            labels=one_of(f"{key}.CLASSIFIER_LABELS", classifier_labels, ["boxes", "captions"]),
        )

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        keys = "GUIDE_SOURCE", "TOP_K", "P_O", "VARIANTS", "CLASSIFIER_LABELS", "THRESHOLD_DATASET"
        own = {key.lower(): cfg.MODEL.CAPTION.CGO[key] for key in keys}
        return decoder_arguments(cfg, input_shape, language) | own

    def default_options(self, usual: SearchOptions) -> SearchOptions:
        key = f"MODEL.CAPTION.MAX_LENGTH, which must hold {self._longest_name!r},"
        within(key, usual.max_length, len(self._longest_name.split()))
        return usual

    def forward(self, regions: Regions, targets: CaptionTargets) -> dict[str, Tensor]:
        guide = draw(targets.categories >= 0)
        candidates = (word_regions(regions, targets) & guide[..., None]).any(2)
        # Any region of a plural guide is right. For a singular one it is unknown which, and a
        # wrong draw would teach the decoders to ignore the hint.
        plural = (targets.plural & guide).any(-1, keepdim=True)
        candidates = torch.where(plural, draw(candidates), candidates)
        share = candidates / candidates.sum(-1, keepdim=True).clamp(min=1)  # (B, C, R)

        memory = self.left.encode(regions)
        sequence = leftwards(targets, guide, self.class_words)
        hints = self.left.hint(share @ memory.regions)[:, :, None]
        needed = sequence.scored.flip(-1).cumsum(-1).flip(-1) > 0 if targets.eager else None
        left = self.left.score(memory, sequence.tokens, hints, needed)

        memory = self.right.encode(regions)
        # Half of the captions go without a hint, as plain captions do at inference.
        marked = guide_span(targets, guide) & (torch.rand_like(share[..., :1]) < 0.5)
        hints = self.right.hint(share @ memory.regions)[:, :, None]
        hints = hints * F.pad(marked[..., :-1], (1, 0))[..., None]
        needed = targets.mask if targets.eager else None
        right = self.right.score(memory, targets.words, hints, needed)
        return {
            "left": masked_mean(-left, sequence.scored),
            "right": masked_mean(-right, targets.mask),
            "classifier": self.classifier.loss(regions, targets),
        }

    def search(self, regions: Regions, requests: Requests, eager: bool = False) -> GuidedSentences:
        assert requests.picked is not None
        options, noise = requests.options, requests.noise
        objects = self.classifier.scores(regions, requests)
        guides, slot = self._guides(objects, regions, requests)
        if noise is not None:  # each sample has a left part of its own, so it counts as a guide
            noise = noise.repeat(1, slot.shape[1], 1, 1).flatten(0, 1)[:, None]
            *parts, slot = (_repeat(x, options.samples) for x in (*guides, slot))
            guides = Guides(*parts)
        of_label = (guides.labels[..., None] == regions.labels[:, None]) & regions.mask[:, None]
        region = torch.where(of_label.any(-1), of_label.to(torch.uint8).argmax(-1), -1)
        read, picked = as_read(regions, requests), as_read(requests.picked, requests)
        picked = picked._replace(grid=regions.grid, tags=regions.tags)
        bonuses = tree_map_only(
            Tensor, lambda x: _repeat(x[:, None], slot.shape[1]).flatten(0, 1), regions.bonuses
        )

        def writer(decoder: Any) -> Writer:
            memory = decoder.encode(read)
            detected = take(memory.regions, region.clamp(min=0)) * (region >= 0)[..., None]
            chosen = take(decoder.region_vectors(picked), slot)
            hints = decoder.hint(torch.where(guides.has_box[..., None], chosen, detected))
            return Writer(
                decoder, self.penalties, memory, hints.flatten(0, 1)[:, None], bonuses, eager
            )

        words = guides.words.flatten(0, 1)
        widths = (words >= 0).sum(1)
        left = writer(self.left).leftwards(
            words, guides.sequence.flatten(0, 1), replace(options, n_best=1), noise
        )
        before = left.actions[:, 0].flip(1)
        starts = (before != END).sum(1)
        prefix = compact(torch.cat([before.masked_fill(before == END, -1), words], 1))
        right = writer(self.right).rightwards(prefix, starts, widths, options, noise)

        images, count = len(slot), options.n_best
        sentences = right.actions.reshape(images, -1, right.actions.shape[2])
        scores = right.scores.reshape(images, -1)
        shared = left.scores, starts, widths, guides.labels, region, slot, guides.mask
        *columns, mask = (_repeat(x.reshape(images, -1), count) for x in shared)
        if count > 1:
            first = torch.arange(mask.shape[1], device=mask.device) % count == 0
            mask = mask & (first | (scores > -torch.inf))
        scores_of_classes = objects[:, : len(self.class_words)]
        return GuidedSentences._make([sentences, scores, *columns, mask, scores_of_classes])

    def hypotheses(self, request: Request, options: SearchOptions) -> int:
        guides = max(guide_capacity([request]), options.each_object or self.classifier.top_k)
        return guides * self.variants * super().hypotheses(request, options)

    def decode(self, ids: GuidedSentences, scene: Scene) -> list[Caption]:
        rows = ids.mask.nonzero()[:, 0].tolist()
        return [decode_guided(ids, g, scene, self.language) for g in rows]

    def score(self, regions: Regions, targets: CaptionTargets, candidates: Tensor) -> WordScores:
        """By the rightward decoder, with no guide."""
        return score_words(self.right, regions, targets.words)

    def extras(self, ids: GuidedSentences) -> dict[str, Any]:
        return {"object_scores": ids.objects}

    def fit_thresholds(self, scores: np.ndarray, named: np.ndarray) -> None:
        self.classifier.thresholds.copy_(torch.from_numpy(best_thresholds(scores, named)))

    def _guides(
        self, scores: Tensor, regions: Regions, requests: Requests
    ) -> tuple[Guides, Tensor]:
        """The input's guides or else chosen ones, in all variants, and each one's input slot."""
        label_words = self.class_words[requests.read_as]  # (B, labels, P)
        plural_words = self.plural_words[requests.read_as]
        if requests.nouns is not None:
            nouns = F.pad(requests.nouns[..., None], (0, label_words.shape[2] - 1), value=-1)
            label_words, plural_words = (
                torch.where(nouns[..., :1] >= 0, nouns, x) for x in (label_words, plural_words)
            )
        scores = scores * (label_words[..., 0] >= 0)
        asked, picked = requests.guides, requests.picked
        assert picked is not None
        chosen = self.classifier.choose(scores, requests.options)
        given, count = asked.mask.shape[1], max(asked.mask.shape[1], chosen.shape[1])
        rank = torch.arange(count * self.variants, device=scores.device).expand(len(scores), -1)
        variant, rank = rank % self.variants, rank // self.variants
        slot = rank.clamp(max=given - 1)
        by_user = asked.mask[:, :1]
        asked = Guides(*(take(x, slot) for x in asked))
        mine = asked.mask & (rank < given)

        labels = F.pad(chosen, (0, count - chosen.shape[1]), value=-1).gather(1, rank)
        has_word = mine & (asked.words[..., 0] >= 0)
        under_box = picked.labels.masked_fill(~picked.mask, -1).gather(1, slot)
        labels = torch.where(by_user, torch.where(has_word, asked.labels, under_box), labels)
        words = torch.where(has_word[..., None], asked.words, _words_of(label_words, labels))
        # A chosen guide takes its number from the detections: "two dogs", never "two dog".
        seen = ((labels[..., None] == regions.labels[:, None]) & regions.mask[:, None]).sum(-1)
        plural = ~by_user & (seen > 1)
        words = torch.where(plural[..., None], _words_of(plural_words, labels), words)
        if regions.tags is not None:
            known = labels.clamp(0, len(self.class_words) - 1)
            own = ~by_user & (requests.read_as.gather(1, known) == labels)
            words = torch.where(own[..., None], self._likeliest(regions, known, plural), words)
        guided = words[..., 0] >= 0

        # Variant v has the v likeliest other objects in its sequence S.
        likely, most = self.classifier.likely(scores, requests.options), self.variants - 1
        others = top_labels(likely[:, None] * ~one_hot(labels, scores.shape[1]), most)
        unused = torch.arange(most, device=rank.device) >= variant[..., None]
        others = others.masked_fill(unused, -1)
        added = _words_of(label_words, others.flatten(1)).view(*rank.shape, most * words.shape[2])
        plain = not requests.options.each_object  # no objects, so no caption of one
        exists = torch.where(by_user, mine, guided | ((rank == 0) & plain))
        exists = exists & ((others >= 0).sum(-1) == variant) & (guided | (variant == 0))
        sequence = torch.cat([asked.sequence, added], -1)
        return Guides(exists, words, labels, asked.boxes, asked.has_box & mine, sequence), slot

    def _likeliest(self, regions: Regions, labels: Tensor, several: Tensor) -> Tensor:
        """(B, G, P) the name of each class that the tagger favours; a plural only of `several`."""
        tags, names = regions.tags, self.name_words[labels]  # (B, G, 2, names, P)
        assert tags is not None
        logits = tags.logits.masked_fill(tags.gains == 0, -20)  # words that it does not know
        logits = logits if regions.bonuses is None else logits + regions.bonuses.added
        last = names.gather(-1, ((names >= 0).sum(-1, keepdim=True) - 1).clamp(min=0))[..., 0]
        scores = logits.gather(1, last.flatten(1).clamp(min=0)).view_as(last)
        unfit = (last < 0) | torch.stack([torch.zeros_like(several), ~several], -1)[..., None]
        best = scores.masked_fill(unfit, -torch.inf).flatten(2).argmax(2)
        index = best[..., None, None].expand(-1, -1, 1, names.shape[-1])
        return names.flatten(2, 3).gather(2, index)[:, :, 0]


def _words_of(label_words: Tensor, labels: Tensor) -> Tensor:
    return take(label_words, labels.clamp(min=0)).masked_fill(labels[..., None] < 0, -1)


def _repeat(values: Tensor, times: int) -> Tensor:
    """Each of (B, G, ...) entries several times in a row."""
    return values[:, :, None].expand(-1, -1, times, *values.shape[2:]).flatten(1, 2)
