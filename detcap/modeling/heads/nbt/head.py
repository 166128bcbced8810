"""Neural Baby Talk (Lu et al., CVPR 2018): a template whose slots point at regions.

An action is one of the V words, or V + r to point at region r.
"""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn
from torch.nn import functional as F

from ....batching.requests import MAX_REQUIRED
from ....batching.scene import Located, Scene, compose, follows_article
from ....config import one_of, within
from ....layers.boxes import take
from ....layers.masks import masked_mean, one_hot
from ....structures import Caption, CaptionTargets, Regions, Requests
from ....text.language import Language
from ....text.vocabulary import END
from ...decoders.updown import (
    MASKED,
    AdditiveScore,
    DecoderSizes,
    Memory,
    UpDownDecoder,
    shift_right,
)
from ...search.beam import State, Step, beam_search
from ...search.constrained import constrained_search
from ...search.penalties import Leaning, Steering
from ..base import CAPTION_HEADS_REGISTRY, CaptionHead, common_arguments
from ..visual_words import build_template
from .constraints import best_regions, requested_regions
from .slots import SlotFiller


class FilledTemplate(NamedTuple):
    actions: Tensor  # (B, T)
    score: Tensor  # (B,)
    plural: Tensor  # (B, T) meaningful at slots
    names: Tensor  # (B, T) likewise
    wanted: Tensor  # (B, Q) the region that each constraint asks for, or -1
    positions: Tensor  # (B, Q) where each constraint is met, or -1


@CAPTION_HEADS_REGISTRY.register()
class NBT(CaptionHead):
    accepts = ("required",)
    is_novel: Tensor
    nouns: Tensor

    @configurable
    def __init__(
        self,
        *,
        language: Language,
        sizes: DecoderSizes,
        word_dim: int = 300,
        beam_size: int = 3,
        max_length: int = 20,
        leaning: Leaning | None = None,
        constraints: int = 0,
        constraint_mode: str = "unique",
        constraint_thresh: float = 0.8,
    ) -> None:
        super().__init__()
        self.language = language
        self.beam_size = beam_size
        self.max_length = max_length
        self.steering = Steering(language.vocabulary, leaning)
        self.constraints = constraints
        self.constraint_mode = constraint_mode
        self.constraint_thresh = constraint_thresh
        self.num_words, classes = len(language.vocabulary), len(language.class_names)
        novel = torch.tensor([language.is_novel(c) for c in range(classes)])
        self.register_buffer("is_novel", novel, persistent=False)
        # To the repeat penalty, a slot is its class's noun.
        names = [(language.trained_name(c) or "<end>").split()[-1] for c in range(classes)]
        nouns = torch.tensor(language.vocabulary.encode(names))
        self.register_buffer("nouns", nouns, persistent=False)

        hidden = sizes.hidden
        # After a slot the decoder reads its class, so each class has an embedding too.
        self.decoder = UpDownDecoder(sizes, self.num_words, classes, word_dim)
        self.gate = nn.Linear(3 * hidden, hidden)
        self.sentinel_key = nn.Sequential(
            nn.Dropout(sizes.dropout),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
            nn.Linear(hidden, sizes.attention),
        )
        self.pointer = AdditiveScore(hidden, sizes.attention)
        self.slots = SlotFiller(language, hidden, word_dim, sizes.dropout)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: ShapeSpec, language: Language
    ) -> dict[str, Any]:
        options, key = cfg.MODEL.CAPTION.NBT, "MODEL.CAPTION.NBT"
        modes = ["all", "unique", "novel"]
        return {
            **common_arguments(cfg, input_shape, language),
            "word_dim": cfg.MODEL.CAPTION.WORD_DIM,
            "constraints": within(f"{key}.CONSTRAINTS", options.CONSTRAINTS, 0, MAX_REQUIRED),
            "constraint_mode": one_of(f"{key}.CONSTRAINT_MODE", options.CONSTRAINT_MODE, modes),
            "constraint_thresh": options.CONSTRAINT_THRESH,
        }

    def forward(self, regions: Regions, targets: CaptionTargets) -> dict[str, Tensor]:
        """The three terms of Eq. 13."""
        template = build_template(regions, targets)
        visual = template.categories >= 0
        memory = self.decoder.remember(regions, self.slots.label_vectors(regions.labels))
        tokens = torch.where(visual, self.num_words + template.categories, template.words)
        log_probs, outputs = self.teacher_force(memory, tokens)

        words, pointers = log_probs.split([self.num_words, regions.mask.shape[1]], -1)
        textual = words.gather(-1, template.words[..., None])[..., 0]
        share = template.positives / template.positives.sum(-1, keepdim=True).clamp(min=1)
        pointing = (pointers * share).sum(-1)
        region = share @ memory.regions[:, None]
        plural, names = self.slots(outputs, region, template.categories)
        return {
            "template": masked_mean(-torch.where(visual, pointing, textual), template.mask),
            "plural": masked_mean(
                -torch.where(template.plural, plural[..., 1], plural[..., 0]), visual
            ),
            "name": masked_mean(-names.gather(-1, template.names[..., None])[..., 0], visual),
        }

    def teacher_force(self, memory: Memory, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """(B, K, T, V + R) log-probabilities and the outputs, for words and V + class tokens."""
        outputs, cells, inputs = self.decoder.unroll(
            memory, self.decoder.embed(shift_right(tokens))
        )
        previous = F.pad(outputs[:, :, :-1], (0, 0, 1, 0))
        outputs = self.decoder.dropout(outputs)
        flat = (x.flatten(1, 2) for x in (outputs, cells, inputs, previous))
        return self._log_probs(memory, *flat).unflatten(1, tokens.shape[1:]), outputs

    def _log_probs(
        self, memory: Memory, output: Tensor, cell: Tensor, inputs: Tensor, previous: Tensor
    ) -> Tensor:
        """Eq. 6 to 10: a word's probability is the sentinel's times its own."""
        sentinel = self.gate(torch.cat([inputs, previous], -1)).sigmoid() * cell.tanh()
        keys = memory.region_keys[:, None].expand(-1, output.shape[1], -1, -1)
        scores = self.pointer(output, torch.cat([self.sentinel_key(sentinel)[:, :, None], keys], 2))
        mask = F.pad(memory.mask, (1, 0), value=True)[:, None]
        pointer = scores.masked_fill(~mask, MASKED).log_softmax(-1)
        return torch.cat(
            [pointer[..., :1] + self.decoder.word_log_probs(output), pointer[..., 1:]], -1
        )

    def search(
        self, regions: Regions, requests: Requests, early_stop: bool = False
    ) -> FilledTemplate:
        classes = requests.read_as.gather(1, regions.labels)
        memory = self.decoder.remember(regions, self.slots.label_vectors(classes))
        state, nouns = (*self.decoder.start(memory), ~regions.mask[:, None]), self.nouns[classes]
        step, state = self.steering(self._step(memory, classes), state, nouns)
        options: dict[str, Any] = {
            "beam_size": self.beam_size,
            "max_length": self.max_length,
            "early_stop": early_stop,
            "keep_outputs": True,
        }
        if self.constraints or requests.required.mask.shape[1]:
            wanted, phrases = self._constraints(regions, requests)
            found, positions = constrained_search(step, state, phrases, **options)
        else:
            found = beam_search(step, state, **options)
            wanted = positions = requests.required.labels

        assert found.outputs is not None
        actions = found.actions[:, 0]
        slots = (actions - self.num_words).clamp(min=0)
        plural, names = self.slots(
            found.outputs[:, 0], take(memory.regions, slots), classes.gather(1, slots)
        )
        score = self.steering.log_probs(found.actions, found.scores, nouns)[:, 0]
        return FilledTemplate(
            actions, score, plural.argmax(-1), names.argmax(-1), wanted, positions
        )

    def _step(self, memory: Memory, classes: Tensor) -> Step:
        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            slot = last - self.num_words
            used = state[4] | one_hot(slot, classes.shape[1])
            tokens = torch.where(
                slot < 0, last, self.num_words + classes.gather(1, slot.clamp(min=0))
            )
            after, inputs = self.decoder.step(memory, self.decoder.embed(tokens), state[:4])
            log_probs = self._log_probs(memory, after[0], after[1], inputs, state[0])
            # Banned after the softmax, so that scores stay the model's own probabilities.
            return log_probs.masked_fill(F.pad(used, (self.num_words, 0)), -torch.inf), (
                *after,
                used,
            )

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
            eligible = (
                eligible & F.pad(self.is_novel, (0, unknown_labels), value=True)[regions.labels]
            )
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

    def decode(self, ids: FilledTemplate, scene: Scene) -> list[Caption]:
        required, positions = scene.request.required, ids.positions.tolist()
        asked = {at: p for p, at in zip(required, positions, strict=False) if at >= 0 and p.word}
        actions = [action for action in ids.actions.tolist() if action != END]
        words: list[str] = []
        inserted: dict[int, Located | None] = {}
        substitutions: dict[str, str] = {}
        t = 0
        while t < len(actions):
            phrase, slot, width = asked.get(t), actions[t] - self.num_words, 1
            if slot >= 0:
                thing = inserted[len(words)] = scene.regions[slot]
                assert thing is not None
                plural = bool(ids.plural[t]) and not follows_article(words, len(words))
                word, read = self._fill(thing, scene, int(ids.names[t]), plural)
                word = str(phrase) if phrase else word
                substitutions |= {word: read} if read else {}
            elif phrase:
                word, width, inserted[len(words)] = str(phrase), len(phrase.read.split()), None
                substitutions |= phrase.substitutions()
            else:
                word = self.language.vocabulary.words[actions[t]]
            words.append(word)
            t += width

        unmet = []
        for q, (region, at) in enumerate(zip(ids.wanted.tolist(), positions, strict=True)):
            if q < len(required) and at < 0:
                unmet.append(str(required[q]))
            elif q < len(required) and required[q].box and region < 0:
                unmet.append(f"box {list(required[q].box or ())}")
            elif region >= 0 and at < 0 and (thing := scene.regions[region]):
                unmet.append(thing.category)
        text, groundings = compose(words, inserted)
        return [Caption(text, float(ids.score), "NBT", groundings, None, substitutions, unmet)]

    def _fill(
        self, thing: Located, scene: Scene, name: int, plural: bool
    ) -> tuple[str, str | None]:
        """A slot's word, and the class read in its place if that is another."""
        language, read = self.language, scene.request.read_as[thing.label]
        substitute = None if read == thing.label else language.class_names[read]
        if thing.label >= len(language.class_names):
            return thing.category, substitute
        entry = language.lexicon.names[name]
        if substitute or language.is_novel(thing.label):
            entry = language.lexicon.own_name(thing.label)
        return entry.plural if plural else entry.singular, substitute
