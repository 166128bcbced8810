"""Neural Baby Talk (Lu et al., CVPR 2018): a template whose slots point at regions.

An action is one of the V words, or V + r to point at region r.
"""

from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn
from torch.nn import functional as F

from ....batching.requests import MAX_REQUIRED, Request
from ....batching.scene import Scene
from ....config import one_of, within
from ....layers.attention import MASKED, pointer_log_probs, words_or_slots
from ....layers.boxes import take
from ....layers.masks import masked_mean, one_hot
from ....layers.steps import gated_tanh
from ....structures import Caption, CaptionTargets, Regions, Requests, SearchOptions
from ....text.language import Language
from ...decoders import Decoded, Memory, build_decoder
from ...decoders.base import AdditiveScore, shift_right
from ...search import search
from ...search.beam import State, Step
from ...search.constrained import constrained_search
from ...search.penalties import Penalties
from ...search.sampling import action_log_probs, draw_index
from ..base import (
    CAPTION_HEADS_REGISTRY,
    CaptionHead,
    WordScores,
    as_read,
    decoder_arguments,
    decoder_sizes,
)
from ..sequence import chosen_steps, first_steps, found_rows
from ..visual_words import as_template, build_template
from .constraints import best_regions, requested_regions
from .decoding import FilledTemplates, decode_template
from .slots import SlotFiller


@CAPTION_HEADS_REGISTRY.register()
class NBT(CaptionHead):
    """Neural Baby Talk: writes a sentence in which each object word points at a region."""

    accepts = ("required",)
    grounds = True
    self_critical = True
    is_novel: Tensor
    nouns: Tensor

    @configurable
    def __init__(
        self,
        language: Language,
        channels: int,
        *,
        decoder: str = "UpDownDecoder",
        word_dim: int = 300,
        targets: str = "all",
        constraints: int = 0,
        constraint_mode: str = "unique",
        constraint_thresh: float = 0.8,
        **sizes: Any,
    ) -> None:
        """
        Args:
            language: the classes and words.
            channels: of the feature map that regions are pooled from; 0 without pixels.
            decoder: a name in DECODER_REGISTRY.
            word_dim: the width of the vectors of the classes' names.
            targets, constraints, constraint_mode, constraint_thresh: see MODEL.CAPTION.NBT.
            sizes: the decoder's `hidden`, `embed`, `attention`, `location`, `dropout`,
                `feature_dropout`, `layers` and `attention_heads`.
        """
        super().__init__()
        key, modes = "MODEL.CAPTION.NBT", ["all", "unique", "novel"]
        self.language = language
        self.penalties = Penalties(language.vocabulary)
        self.targets = one_of(f"{key}.TARGETS", targets, ["all", "largest"])
        self.constraints = within(f"{key}.CONSTRAINTS", constraints, 0, MAX_REQUIRED)
        self.constraint_mode = one_of(f"{key}.CONSTRAINT_MODE", constraint_mode, modes)
        self.constraint_thresh = constraint_thresh
        self.num_words, classes = len(language.vocabulary), len(language.class_names)
        novel = torch.tensor([language.is_novel(c) for c in range(classes)])
        self.register_buffer("is_novel", novel, persistent=False)
        # To the repetition penalty, a slot is its class's noun.
        names = [(language.trained_name(c) or "<end>").split()[-1] for c in range(classes)]
        nouns = torch.tensor(language.vocabulary.encode(names))
        self.register_buffer("nouns", nouns, persistent=False)

        size = decoder_sizes(language, channels, sizes)
        # After a slot the decoder reads its class, so each class has an embedding too.
        self.decoder = build_decoder(decoder, size, self.num_words, classes, word_dim)
        if self.decoder.gate_dim:
            self.gate = nn.Linear(self.decoder.gate_dim, size.hidden)
        self.sentinel_key = nn.Sequential(
            nn.Dropout(size.dropout),
            nn.Linear(size.hidden, size.hidden),
            nn.ReLU(),
            nn.Linear(size.hidden, size.attention),
        )
        self.pointer = AdditiveScore(size.hidden, size.attention)
        self.slots = SlotFiller(language, size.hidden, word_dim, size.dropout, size.tagged)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        keys = "TARGETS", "CONSTRAINTS", "CONSTRAINT_MODE", "CONSTRAINT_THRESH"
        own = {key.lower(): cfg.MODEL.CAPTION.NBT[key] for key in keys}
        own["word_dim"] = cfg.MODEL.CAPTION.WORD_DIM
        return decoder_arguments(cfg, input_shape, language) | own

    def forward(self, regions: Regions, targets: CaptionTargets) -> dict[str, Tensor]:
        """The three terms of Eq. 13."""
        template = build_template(regions, targets, largest=self.targets == "largest")
        visual, needed = template.categories >= 0, template.mask if targets.eager else None
        share = template.positives / template.positives.sum(-1, keepdim=True).clamp(min=1)
        memory = self._encode(regions)
        decoded, pointer = self._teacher_force(memory, template.words, template.categories, needed)
        outputs, needed = decoded.output, None if needed is None else needed & ~visual
        words = self.decoder.log_prob_of(memory, outputs, template.words, needed)
        textual = pointer[..., 0] + words
        steps = torch.where(visual, (pointer[..., 1:] * share).sum(-1), textual)
        filling = self.slots.log_probs(
            *(outputs, share @ memory.regions[:, None], template.categories),
            *(template.plural, template.names, visual if targets.eager else None),
            tags=regions.tags,
        )
        return {
            "template": masked_mean(-steps, template.mask),
            "plural": masked_mean(-filling[..., 0], visual),
            "name": masked_mean(-filling[..., 1], visual),
        }

    def log_probs(self, regions: Regions, requests: Requests, ids: FilledTemplates) -> Tensor:
        regions, slots = as_read(regions, requests), ids.actions - self.num_words
        chosen, visual = chosen_steps(ids.actions, requests.options.max_length), slots >= 0
        share, memory = one_hot(slots, regions.mask.shape[1]).float(), self._encode(regions)
        categories = _at(regions.labels, slots).masked_fill(~visual, -1)
        words = ids.actions.masked_fill(visual, 0)
        (outputs, *_), pointer = self._teacher_force(memory, words, categories, chosen)
        pointer = pointer.masked_fill(F.pad(share.cumsum(2) > share, (1, 0)), MASKED)

        def drawn(words: Tensor, pointer: Tensor, action: Tensor, is_first: Tensor) -> Tensor:
            log_probs = torch.cat([pointer[..., :1] + words, pointer[..., 1:]], -1)
            return action_log_probs(log_probs, action, is_first, requests.options)

        rows = outputs, pointer, ids.actions, first_steps(words)
        steps = self.decoder.on_words(drawn, memory, chosen, *rows)
        filling = self.slots.log_probs(
            *(outputs, _at(memory.regions, slots), categories, ids.plural, ids.names, visual),
            tags=regions.tags,
            temperature=requests.options.temperature,
        )
        return (steps.masked_fill(~chosen, 0) + filling.sum(-1).masked_fill(~visual, 0)).sum(-1)

    def score(self, regions: Regions, targets: CaptionTargets, candidates: Tensor) -> WordScores:
        """A slot has the summed probability of its candidates, times that of its word."""
        template, memory = as_template(targets, candidates), self._encode(regions)
        visual, decoder = template.categories >= 0, self.decoder
        decoded, pointer = self._teacher_force(memory, template.words, template.categories, None)
        sentinel, pointer = pointer.tensor_split([1], -1)
        pointer = pointer.masked_fill(~template.positives, MASKED)
        filling = self.slots.log_probs(
            *(decoded.output, _at(memory.regions, pointer.argmax(-1)), template.categories),
            *(template.plural, template.names, None),
            tags=regions.tags,
        )
        textual = sentinel[..., 0] + decoder.log_prob_of(memory, decoded.output, template.words)
        steps = torch.where(visual, pointer.logsumexp(-1) + filling.sum(-1), textual)
        back = template.origin.argsort(-1)
        by_word = back[..., None].expand_as(pointer)
        return WordScores(
            steps.masked_fill(~template.mask, 0).gather(2, back),
            None if decoded.attention is None else decoded.attention.gather(2, by_word),
            pointer.gather(2, by_word),
        )

    def search(self, regions: Regions, requests: Requests, eager: bool = False) -> FilledTemplates:
        noise, read = requests.noise, as_read(regions, requests)
        options = _with_spare_beams(requests.options)
        memory, nouns = self._encode(read), self.nouns[read.labels]
        words = None if requests.nouns is None else requests.nouns.gather(1, regions.labels)
        if words is not None:
            words = words.masked_fill(~regions.mask, -1)
            nouns = torch.where(words >= 0, words, nouns)
        own = self.decoder.start(memory, 1, options.max_length + 1)
        state = (memory.regions[:, :1], ~regions.mask[:, None], *own)
        step = self._step(memory, read.labels, words, requests.banned)
        is_constrained = self.constraints or requests.required.mask.shape[1]
        if options.n_best > 1 and not is_constrained:
            step = _one_slot_a_class(step, regions.labels)
        step, state = self.penalties(step, state, options, nouns, regions.bonuses)
        rest: dict[str, Any] = {"eager": eager, "keep_outputs": True}
        if is_constrained:
            if noise is not None:
                raise ValueError("required words and constraints need the beam search, not samples")
            wanted, phrases = self._constraints(regions, requests)
            rest |= {x: getattr(options, x) for x in ("beam_size", "max_length", "n_best")}
            found, positions = constrained_search(step, state, phrases, **rest)
        else:
            found = search(step, state, options, None if noise is None else noise[:, :, 0], **rest)
            wanted, positions = requests.required.labels, found.actions[..., :0]

        assert found.outputs is not None
        slots = found.actions - self.num_words
        pointed = _at(memory.regions, slots), _at(read.labels, slots)
        evidence = self.slots.evidence(regions.tags, regions.bonuses)
        choices = self.slots(found.outputs, *pointed, evidence)
        plural, names = (
            x.argmax(-1)
            if noise is None
            else draw_index(x, noise[:, :, row, : slots.shape[2]], options)
            for row, x in enumerate(choices, 1)
        )
        scores = self.penalties.log_probs(found, options, nouns, regions.bonuses)
        distinct = torch.full_like(regions.labels[:, 0], requests.options.n_best * (noise is None))
        return FilledTemplates(found.actions, scores, plural, names, wanted, positions, distinct)

    def hypotheses(self, request: Request, options: SearchOptions) -> int:
        subsets = 2 ** max(self.constraints, len(request.required))
        return subsets * super().hypotheses(request, _with_spare_beams(options))

    def decode(self, ids: FilledTemplates, scene: Scene) -> list[Caption]:
        found = [decode_template(ids, k, scene, self.language) for k in found_rows(ids.scores)]
        if not ids.distinct:
            return found
        firsts: dict[tuple[str, ...], Caption] = {}
        for caption in found:
            firsts.setdefault(tuple(self.language.words(caption.text)), caption)
        return list(firsts.values())[: ids.distinct]

    def _encode(self, regions: Regions) -> Memory:
        return self.decoder.encode(regions, self.slots.label_vectors(regions.labels))

    def _teacher_force(
        self, memory: Memory, words: Tensor, categories: Tensor, needed: Tensor | None
    ) -> tuple[Decoded, Tensor]:
        """The decoder's outputs for (B, K, T) templates, and the pointer's at each step.

        Those are (B, K, T, 1 + R) log-probabilities of the sentinel and of each region.
        `categories` holds a slot's class, and -1 at a textual word.
        """
        tokens = torch.where(categories >= 0, self.num_words + categories, words)
        decoded = self.decoder(memory, self.decoder.embed(shift_right(tokens)), needed)
        decoded = decoded._replace(output=self.decoder.dropout(decoded.output))
        pointer = pointer_log_probs(self._point(memory, decoded), memory.mask)
        return decoded, pointer.unflatten(1, words.shape[1:])

    def _point(self, memory: Memory, decoded: Decoded) -> Tensor:
        """Eq. 6 to 10: (B, tokens, 1 + R) scores of the sentinel and of each region."""
        sentinel, read = decoded.output, decoded.gate_inputs
        if decoded.cell is not None:
            gate = self.gate(torch.cat(read, -1) if len(read) > 1 else read[0])
            sentinel = gated_tanh(gate, decoded.cell)
        query, sentinel = decoded.output.flatten(1, -2), sentinel.flatten(1, -2)
        return self.pointer(query, self.sentinel_key(sentinel), memory.keys)

    def _step(
        self, memory: Memory, classes: Tensor, nouns: Tensor | None, banned: Tensor | None
    ) -> Step:
        """The search's step. Its state is the last output, the used regions, and the decoder's.

        A region that has one of the (B, R) `nouns` takes that word's place: its slot gains the
        word's probability, and the decoder then reads the word. The (B, V) `banned` words
        are never written.
        """
        read = self.num_words + classes
        if nouns is not None:
            read = torch.where(nouns >= 0, nouns, read)
            is_noun = one_hot(nouns, self.num_words).any(1)
            banned = is_noun if banned is None else banned | is_noun

        vocabulary = torch.arange(self.num_words, device=read.device).expand(len(read), -1)
        tokens = torch.cat([vocabulary, read], 1)  # what the decoder reads after each action

        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            embedded = self.decoder.embed(tokens.gather(1, last))
            decoded, after = self.decoder.step(memory, embedded, state[2:])
            words = self.decoder.next_words(memory, decoded.output)
            scores = self._point(memory, decoded)
            log_probs, used = words_or_slots(words, scores, memory.mask, state[1], last)
            if banned is not None:
                words, slots = log_probs.split([self.num_words, read.shape[1]], -1)
                if nouns is not None:
                    each = nouns[:, None].expand_as(slots)
                    own = words.gather(2, each.clamp(min=0))
                    slots = torch.where((each >= 0) & ~used, slots.logaddexp(own), slots)
                log_probs = torch.cat([words.masked_fill(banned[:, None], -torch.inf), slots], -1)
            return log_probs, (decoded.output, used, *after)

        return step

    def _constraints(self, regions: Regions, requests: Requests) -> tuple[Tensor, Tensor]:
        """(B, Q) wanted regions and (B, Q, P) phrases: the input's own, or else automatic ones."""
        required = requests.required
        count = max(self.constraints, required.mask.shape[1])
        eligible = regions.mask
        if self.constraint_mode != "all":
            eligible = eligible & (regions.scores > self.constraint_thresh)
        if self.constraint_mode == "novel":
            unknown_labels = requests.read_as.shape[1] - len(self.is_novel)
            is_novel = F.pad(self.is_novel, (0, unknown_labels), value=True)
            eligible = eligible & is_novel[regions.labels]
        wanted = best_regions(regions, self.constraints, eligible, self.constraint_mode != "all")
        wanted = F.pad(wanted, (0, count - self.constraints), value=-1)
        phrases = wanted.new_full((*wanted.shape, required.words.shape[2]), -1)
        if required.mask.shape[1]:
            spare = count - required.mask.shape[1]
            asked = F.pad(requested_regions(regions, required), (0, spare), value=-1)
            wanted = torch.where(required.mask[:, :1], asked, wanted)
            phrases = F.pad(required.words, (0, 0, 0, spare), value=-1)
        # A word with no region of its own is written as text.
        pointing = F.pad(self.num_words + wanted[..., None], (0, phrases.shape[2] - 1), value=-1)
        return wanted, torch.where(wanted[..., None] >= 0, pointing, phrases)


def _with_spare_beams(options: SearchOptions) -> SearchOptions:
    """Templates that differ can read alike, so a list of distinct texts needs more of them."""
    if options.n_best == 1:
        return options
    count = min(max(options.beam_size, 3 * options.n_best), 10_000)
    return replace(options, beam_size=count, n_best=count)


def _one_slot_a_class(step: Step, labels: Tensor) -> Step:
    """A step that points only at the likeliest of the (B, R) regions that share a label."""
    others = (labels[:, :, None] != labels[:, None])[:, None]

    def narrowed(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
        log_probs, state = step(last, state, t)
        words, slots = log_probs.split([log_probs.shape[2] - labels.shape[1], labels.shape[1]], 2)
        best = slots[:, :, None].masked_fill(others, -torch.inf).amax(-1)
        return torch.cat([words, slots.masked_fill(slots < best, -torch.inf)], 2), state

    return narrowed


def _at(values: Tensor, slots: Tensor) -> Tensor:
    """The (B, R, ...) values of the regions that (B, ...) slots point at; anything at words."""
    return take(values, slots.flatten(1).clamp(min=0)).unflatten(1, slots.shape[1:])
