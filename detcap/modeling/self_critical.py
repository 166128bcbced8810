"""Self-critical training: a head draws captions, and learns from those that beat the rest."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils.events import get_event_storage
from detectron2.utils.registry import Registry
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..batching.images import Input, image_sizes
from ..batching.requests import Request
from ..batching.scene import Located, Scene
from ..config import one_of, within
from ..data.vocabulary import training_captions
from ..layers.masks import masked_mean
from ..structures import Caption, CaptionTargets, Regions, Requests, SearchOptions
from ..text.cider import CiderD
from ..text.language import Language
from .heads import CAPTION_HEADS_REGISTRY, CaptionHead
from .heads.visual_words import true_regions
from .tagger import doubt_of

REWARD_REGISTRY = Registry("REWARD")
REWARD_REGISTRY.__doc__ = "Functions from a `Sample` to its reward, for self-critical training."
# Scored as a word, or a head would learn to end on "with a".
_END = "<end>"


@dataclass(frozen=True)
class Sample:
    """A caption that a head drew in training, and what is known of it."""

    caption: Caption
    """Its boxes are in pixels of the resized image."""
    item: Input
    """The training input, with the references in "captions"."""
    cider: float
    """CIDEr-D against the references, from 0 to 10: of the words and the end, without marks."""
    absent: int
    """Mentions of a class that has neither a true box nor a mention in the references."""
    ungrounded: int
    """Slots that miss every true box of their class, and detected classes named without a slot.
    Always 0 for a head that grounds no word."""
    doubt: float = 0.0
    """How unlikely a tagger finds those of its words that no reference has. 0 without one."""


def truthful_cider(sample: Sample, absent: float, ungrounded: float, doubt: float) -> float:
    """The default reward: CIDEr-D, less these costs for each unit of the sample's faults."""
    costs = absent * sample.absent + ungrounded * sample.ungrounded + doubt * sample.doubt
    return sample.cider - costs


@dataclass
class SelfCritical:
    """The loss of the heads that train on rewards: REINFORCE with the samples' mean as baseline."""

    heads: Sequence[str]
    language: Language
    options: SearchOptions
    reward: Callable[[Sample], float]
    references: Callable[[], Iterable[Sequence[str]]]
    """Gives each training image's captions, for CIDEr's document frequencies."""

    @classmethod
    def from_config(cls, cfg: CfgNode, language: Language) -> "SelfCritical | None":
        """None unless the config names heads for it."""
        options, key = cfg.MODEL.CAPTION.SELF_CRITICAL, "MODEL.CAPTION.SELF_CRITICAL"
        for name in options.HEADS:
            one_of(f"{key}.HEADS", name, dict(CAPTION_HEADS_REGISTRY))
        if not options.HEADS:
            return None
        search = SearchOptions(
            max_length=cfg.MODEL.CAPTION.MAX_LENGTH,
            samples=within(f"{key}.SAMPLES", options.SAMPLES, 2),
            temperature=options.TEMPERATURE,
        )
        reward: Any = partial(_registered, options.REWARD)
        if not options.REWARD:
            costs = {x: options[f"{x.upper()}_COST"] for x in ("absent", "ungrounded", "doubt")}
            reward = partial(truthful_cider, **costs)
        return cls(list(options.HEADS), language, search, reward, partial(training_captions, cfg))

    def loss(
        self,
        head: CaptionHead,
        regions: Regions,
        targets: CaptionTargets,
        plain: Sequence[Request],
        requests: Requests,
    ) -> Tensor:
        """Draw, reward and score one head's samples. This reads from the device.

        Args:
            head: the one that draws.
            regions: (B, R) what it sees.
            targets: the captions, and the inputs themselves.
            plain, requests: for each image a request that asks for nothing, parsed and encoded.
        """
        # Forked, so that `log_probs` drops out the same features as the search.
        device = regions.mask.device
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            ids = head.search(regions, requests, True)
        torch.clear_autocast_cache()  # its copies of the weights have no gradients
        usable = targets.mask.flatten(1).any(1)
        on_host = tree_map_only(Tensor, Tensor.cpu, ids)
        rows = regions.labels, regions.boxes, regions.mask, true_regions(regions, targets)
        columns = zip(targets.inputs.inputs, plain, *(x.tolist() for x in rows), strict=True)
        rewards = torch.zeros(len(usable), self.options.samples)
        for i, (item, request, *own) in itertools.compress(enumerate(columns), usable.tolist()):
            mine = tree_map_only(Tensor, itemgetter(i), on_host)
            samples = self._samples(head, mine, item, request, *own)
            if regions.tags is not None:
                doubts = doubt_of(regions.tags.logits[i]).cpu()
                samples = [self._with_doubt(sample, doubts) for sample in samples]
            rewards[i] = torch.tensor([float(self.reward(sample)) for sample in samples])
        rewards = rewards.to(usable.device)
        with suppress(AssertionError):  # outside a trainer there is no event storage
            get_event_storage().put_scalar("reward", float(masked_mean(rewards.mean(1), usable)))
        advantages = rewards - rewards.mean(1, keepdim=True)
        log_probs = head.log_probs(regions, requests, ids)
        return masked_mean(-(advantages * log_probs).mean(1), usable)

    @cached_property
    def _cider(self) -> CiderD:
        return CiderD([self._words(text) for text in image] for image in self.references() if image)

    def _words(self, text: str) -> list[str]:
        return [*self.language.words(text), _END]

    def _with_doubt(self, sample: Sample, doubts: Tensor) -> Sample:
        words = self.language.words
        own = set(words(sample.caption.text)).difference(*map(words, sample.item["captions"]))
        return replace(sample, doubt=float(doubts[self.language.vocabulary.encode(own)].sum()))

    def _samples(
        self,
        head: CaptionHead,
        ids: Any,
        item: Input,
        request: Request,
        labels: list[int],
        boxes: list[list[float]],
        real: list[bool],
        true: list[bool],
    ) -> list[Sample]:
        lexicon, (height, width) = self.language.lexicon, image_sizes([item])[0]
        pixels = [(x0 * width, y0 * height, x1 * width, y1 * height) for x0, y0, x1, y1 in boxes]
        located = [Located(c, request.label_names[c], pixels[r], r) for r, c in enumerate(labels)]
        decoded = head.decode(ids, Scene(request, None, located, []))
        captions = list(map(self.language.spell, decoded))
        references = [self._words(text) for text in item["captions"]]
        sentences = [self._words(caption.text) for caption in captions]
        detected = {label for label, there in zip(labels, real, strict=True) if there}
        present = {m.category for words in references for m in lexicon.mentions(words)}
        present |= set(item["instances"].gt_classes.tolist()) if "instances" in item else detected

        samples, scores = [], self._cider.scores(sentences, references)
        for caption, words, cider in zip(captions, sentences, scores, strict=True):
            named = [m.category for m in lexicon.mentions(words)]
            slots = [g.instance for g in caption.groundings if g.instance is not None]
            as_text = detected.intersection(named) - {labels[r] for r in slots}
            ungrounded = sum(not true[r] for r in slots) + len(as_text) * head.grounds
            absent = sum(category not in present for category in named)
            samples.append(Sample(caption, item, cider, absent, ungrounded))
        return samples


def _registered(name: str, sample: Sample) -> float:
    """Looked up at each use, so that a trained model loads without the module of its reward."""
    known = dict(REWARD_REGISTRY)
    return known[one_of("MODEL.CAPTION.SELF_CRITICAL.REWARD", name, ["", *known])](sample)
