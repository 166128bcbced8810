"""Captions with Guiding Objects (Zheng et al., CVPR 2019): a sentence grown from one word.

LSTM-L writes leftwards from the guide. LSTM-R reads that, and the guide, and writes the rest.
G counts each guide once per variant of its object sequence S.
"""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn
from torch.nn import functional as F

from ....batching.requests import Phrase
from ....batching.scene import Located, Scene, compose
from ....config import one_of, within
from ....layers.boxes import take
from ....layers.masks import compact, masked_mean, one_hot
from ....structures import Caption, CaptionTargets, Guides, Regions, Requests
from ....text.language import Language
from ....text.vocabulary import END
from ...decoders.updown import DecoderSizes, Memory, UpDownDecoder
from ...search.beam import Hypotheses, State, beam_search
from ...search.penalties import Leaning, Steering
from ..base import CAPTION_HEADS_REGISTRY, CaptionHead, common_arguments
from ..visual_words import word_regions
from .objects import SOURCES, ObjectChooser, top_labels
from .targets import draw, guide_span, leftwards, name_table


class GuidedSentences(NamedTuple):
    words: Tensor  # (B, G, T) whole sentences, with the guide as the decoder read it
    scores: Tensor  # (B, G) under LSTM-R
    left_scores: Tensor  # (B, G) of the left part under LSTM-L
    starts: Tensor  # (B, G) position of the guide
    widths: Tensor  # (B, G) its number of words; 0 for a plain caption
    labels: Tensor  # (B, G) or -1
    regions: Tensor  # (B, G) the best region of that label, or -1
    mask: Tensor  # (B, G) False where there is no such guide or variant
    objects: Tensor  # (B, classes) the guide source's scores


class GuidedDecoder(UpDownDecoder):
    """A decoder whose inputs can carry a hint of the region that the guide refers to."""

    def __init__(self, sizes: DecoderSizes, words: int) -> None:
        super().__init__(sizes, words)
        self.hint = nn.Linear(sizes.hidden, sizes.embed, bias=False)

    def advance(self, memory: Memory, last: Tensor, hints: Tensor, state: State) -> State:
        """One step for (B * G, K) hypotheses, with (B * G, 1, embed) hints."""
        images = len(memory.mask)
        grouped = tuple(
            x.reshape(images, -1, x.shape[-1]) for x in (self.embed(last) + hints, *state)
        )
        after, _ = self.step(memory, grouped[0], grouped[1:])
        return tuple(x.view(*last.shape, -1) for x in after)

    def start_each(self, memory: Memory, guides: int) -> State:
        return tuple(x.reshape(-1, 1, x.shape[-1]) for x in self.start(memory, guides))


@CAPTION_HEADS_REGISTRY.register()
class CGO(CaptionHead):
    accepts = ("guides",)
    class_words: Tensor
    plural_words: Tensor

    @configurable
    def __init__(
        self,
        *,
        language: Language,
        sizes: DecoderSizes,
        beam_size: int = 3,
        max_length: int = 20,
        leaning: Leaning | None = None,
        guide_source: str = "classifier",
        top_k: int = 0,
        p_o: float = 0.9,
        variants: int = 1,
        classifier_labels: str = "boxes",
    ) -> None:
        super().__init__()
        self.language = language
        self.beam_size = beam_size
        self.max_length = max_length
        self.steering = Steering(language.vocabulary, leaning)
        self.variants = variants
        self.needs_truth = guide_source == "ground_truth"

        for key, plural in ("class_words", None), ("plural_words", True):
            self.register_buffer(key, name_table(language, plural, max_length), persistent=False)

        self.left = GuidedDecoder(sizes, len(language.vocabulary))
        self.right = GuidedDecoder(sizes, len(language.vocabulary))
        self.classifier = ObjectChooser(
            sizes,
            [language.is_novel(c) for c in range(len(language.class_names))],
            source=guide_source,
            top_k=top_k,
            p_o=p_o,
            labels=classifier_labels,
        )

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        options, key = cfg.MODEL.CAPTION.CGO, "MODEL.CAPTION.CGO"
        return {
            **common_arguments(cfg, input_shape, language),
            "guide_source": one_of(f"{key}.GUIDE_SOURCE", options.GUIDE_SOURCE, SOURCES),
            "top_k": within(f"{key}.TOP_K", options.TOP_K, 0),
            "p_o": options.P_O,
            "variants": within(f"{key}.VARIANTS", options.VARIANTS, 1, 4),
            "classifier_labels": one_of(
                f"{key}.CLASSIFIER_LABELS", options.CLASSIFIER_LABELS, ["boxes", "captions"]
            ),
        }

    def forward(self, regions: Regions, targets: CaptionTargets) -> dict[str, Tensor]:
        guide = draw(targets.categories >= 0)
        candidates = (word_regions(regions, targets) & guide[..., None]).any(2)
        # Any region of a plural guide is right. For a singular one it is unknown which, and a
        # wrong draw would teach the decoders to ignore the hint.
        plural = (targets.plural & guide).any(-1, keepdim=True)
        candidates = torch.where(plural, draw(candidates), candidates)
        share = candidates / candidates.sum(-1, keepdim=True).clamp(min=1)  # (B, C, R)

        memory = self.left.remember(regions)
        sequence = leftwards(targets, guide, self.class_words)
        hints = self.left.hint(share @ memory.regions)[:, :, None]
        left = self.left.score(memory, sequence.tokens, hints)

        memory = self.right.remember(regions)
        # Half of the captions go without a hint, as plain captions do at inference.
        marked = guide_span(targets, guide) & (torch.rand_like(share[..., :1]) < 0.5)
        hints = self.right.hint(share @ memory.regions)[:, :, None]
        right = self.right.score(
            memory, targets.words, hints * F.pad(marked[..., :-1], (1, 0))[..., None]
        )
        return {
            "left": masked_mean(-left, sequence.scored),
            "right": masked_mean(-right, targets.mask),
            "classifier": self.classifier.loss(regions, targets),
        }

    def search(
        self, regions: Regions, requests: Requests, early_stop: bool = False
    ) -> GuidedSentences:
        objects = self.classifier.scores(regions, requests)
        guides, slot = self._guides(objects, regions, requests)
        of_label = (guides.labels[..., None] == regions.labels[:, None]) & regions.mask[:, None]
        region = torch.where(of_label.any(-1), of_label.to(torch.uint8).argmax(-1), -1)

        def hints(decoder: GuidedDecoder, memory: Memory) -> Tensor:
            assert requests.picked is not None
            detected = take(memory.regions, region.clamp(min=0)) * (region >= 0)[..., None]
            picked = take(decoder.encode(requests.picked), slot)
            vectors = torch.where(guides.has_box[..., None], picked, detected)
            return decoder.hint(vectors).flatten(0, 1)[:, None]

        words = guides.words.flatten(0, 1)
        widths = (words >= 0).sum(1)
        memory = self.left.remember(regions)
        sequence = guides.sequence.flatten(0, 1)
        left = self._search_left(memory, words, sequence, hints(self.left, memory), early_stop)

        before = left.actions[:, 0].flip(1)
        starts = (before != END).sum(1)
        prefix = compact(torch.cat([before.masked_fill(before == END, -1), words], 1))
        memory = self.right.remember(regions)
        right = self._search_right(
            memory, prefix, starts, widths, hints(self.right, memory), early_stop
        )

        rows = right.actions[:, 0], right.scores[:, 0], left.scores[:, 0], starts, widths
        return GuidedSentences._make(
            [
                *(x.unflatten(0, region.shape) for x in rows),
                guides.labels,
                region,
                guides.mask,
                objects[:, : len(self.class_words)],
            ]
        )

    def _guides(
        self, scores: Tensor, regions: Regions, requests: Requests
    ) -> tuple[Guides, Tensor]:
        """The input's guides or else chosen ones, in all variants, and each one's input slot."""
        label_words = self.class_words[requests.read_as]  # (B, labels, P)
        scores = scores * (label_words[..., 0] >= 0)
        asked, picked = requests.guides, requests.picked
        assert picked is not None
        chosen = self.classifier.choose(scores)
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
        plural = ~by_user & (seen > 1) & (labels < len(self.class_words))
        plurals = _words_of(self.plural_words[requests.read_as], labels)
        words = torch.where(plural[..., None], plurals, words)
        guided = words[..., 0] >= 0

        others = self.classifier.likely(scores)[:, None] * ~one_hot(labels, scores.shape[1])
        others = top_labels(others, self.variants - 1)
        others = others.masked_fill(
            torch.arange(self.variants - 1, device=rank.device) >= variant[..., None], -1
        )
        added = _words_of(label_words, others.flatten(1)).view(
            *rank.shape, (self.variants - 1) * words.shape[2]
        )
        exists = torch.where(by_user, mine, guided | (rank == 0))
        exists = exists & ((others >= 0).sum(-1) == variant) & (guided | (variant == 0))
        sequence = torch.cat([asked.sequence, added], -1)
        return Guides(exists, words, labels, asked.boxes, asked.has_box & mine, sequence), slot

    def _search_left(
        self, memory: Memory, words: Tensor, sequence: Tensor, hints: Tensor, early_stop: bool
    ) -> Hypotheses:
        # Reversed, the padding comes first and every row ends on its guide's first word.
        prompt = compact(torch.cat([words, sequence], 1)).flip(1)
        state = self.left.start_each(memory, len(words) // len(memory.mask))
        state = self.left.advance(memory, torch.full_like(words[:, :1], END), hints, state)
        for token in prompt[:, :-1, None].unbind(1):
            if not early_stop or (token >= 0).any():
                after = self.left.advance(memory, token.clamp(min=0), hints, state)
                state = tuple(
                    torch.where(token[..., None] >= 0, new, old)
                    for new, old in zip(after, state, strict=True)
                )

        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            state = self.left.advance(memory, last, hints, state)
            return self.left.word_log_probs(state[0]), state

        widths = (words >= 0).sum(1)
        return beam_search(
            step,
            state,
            beam_size=self.beam_size,
            max_length=self.max_length - 1,
            allow_empty=True,
            limits=(self.max_length - widths) * (widths > 0),
            start=prompt[:, -1].clamp(min=0),
            early_stop=early_stop,
        )

    def _search_right(
        self,
        memory: Memory,
        prefix: Tensor,
        starts: Tensor,
        widths: Tensor,
        hints: Tensor,
        early_stop: bool,
    ) -> Hypotheses:
        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            reads_guide = (starts < t) & (t <= starts + widths)
            state = self.right.advance(memory, last, hints * reads_guide[:, None, None], state)
            return self.right.word_log_probs(state[0]), state

        found = beam_search(
            *self.steering(step, self.right.start_each(memory, len(prefix) // len(memory.mask))),
            beam_size=self.beam_size,
            max_length=self.max_length,
            prefix=prefix,
            early_stop=early_stop,
        )
        return found._replace(scores=self.steering.log_probs(found.actions, found.scores))

    def decode(self, ids: GuidedSentences, scene: Scene) -> list[Caption]:
        return [self._caption(ids, g, scene) for g in ids.mask.nonzero()[:, 0].tolist()]

    def extras(self, ids: GuidedSentences) -> dict[str, Any]:
        return {"object_scores": ids.objects}

    def _caption(self, ids: GuidedSentences, g: int, scene: Scene) -> Caption:
        words = [self.language.vocabulary.words[i] for i in ids.words[g].tolist() if i != END]
        start, width, label, region = (
            int(x[g]) for x in (ids.starts, ids.widths, ids.labels, ids.regions)
        )
        request, slot, score = scene.request, g // self.variants, float(ids.scores[g])
        asked = request.guides[slot] if request.guides else Phrase(None, None)
        if width == 0:
            return Caption(
                compose(words, {})[0], score, "CGO", unmet=[str(asked)] if asked.box else []
            )

        category = request.label_names[label] if label >= 0 else str(asked)
        read = " ".join(words[start : start + width])
        word = asked.word or self._printed(label, category, read)
        guide = Phrase(word, None, read)
        words[start : start + width] = [word]
        thing = scene.regions[region] if region >= 0 else None
        if asked.box is not None:
            under = scene.picked[slot]
            thing = Located(label, category, asked.box, under.instance if under else None)
        text, groundings = compose(words, {start: thing})
        return Caption(text, score, "CGO", groundings, word, guide.substitutions())

    def _printed(self, label: int, name: str, read: str) -> str:
        """A class's own name, in the number in which the decoder reads it."""
        if label >= len(self.class_words):
            return name
        own, mention = self.language.lexicon.own_name(label), self.language.lexicon.lookup(read)
        return own.plural if mention and mention.plural else own.singular


def _words_of(label_words: Tensor, labels: Tensor) -> Tensor:
    return take(label_words, labels.clamp(min=0)).masked_fill(labels[..., None] < 0, -1)
