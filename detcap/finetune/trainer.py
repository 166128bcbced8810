"""The trainer that fine-tunes a trained model on a user's captions."""

import functools
import itertools
import logging
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase, hooks
from torch import nn

from ..batching.images import Input
from ..checkpoint.checkpointer import CaptionCheckpointer
from ..checkpoint.loading import check_loaded
from ..config import find_config, merge_file, overridden, within
from ..data.catalog import Records
from ..data.declarations import declared
from ..engine import solver
from ..engine.hooks import ClearFolder
from ..engine.testing import history_of
from ..engine.trainer import CaptionTrainer, with_last_checkpoint
from ..modeling.base import CaptionModel
from ..modeling.stored_language import fit_to_language
from ..structures import Record
from ..text.cider import CiderD
from ..text.language import Language
from ..text.tokenizer import written
from ..utils.stored import read_stored
from .photos import cached_parts
from .replay import replay_examples, write_captions
from .rounds import Rounds, score
from .style import Style, adopt_spelling, takes_spelling

logger = logging.getLogger(__name__)

_LONGEST = 100  # tokens; search takes time and memory in proportion
_WORD_RATE = 30  # a new word starts from nothing, and has only a round to catch up
# Where none of the model's own captions will do, as in another language, it must unlearn them.
_STEPS_FROM_NOTHING = 150
_STYLE_PHOTOS = 200
_REPLAY_PHOTOS = 64
_REPLAYS = 600
_REPLAY_SHARE = 0.9


def tuning_config(cfg: CfgNode, output: str, overrides: Sequence[str]) -> CfgNode:
    """The config for `FineTuner`.

    Args:
        cfg: a trained model's. `fine_tune.yaml` takes the place of how it was trained.
        output: the run's folder.
        overrides: the user's `KEY VALUE ...`.
    """
    cfg = overridden(cfg, ["OUTPUT_DIR", output, "MODEL.CAPTION.FEATURE_CACHE", f"{output}/cache"])
    merge_file(cfg, find_config("fine_tune.yaml", shipped=True))
    cfg = overridden(cfg, overrides)
    within("SOLVER.MAX_ITER", cfg.SOLVER.MAX_ITER, 1)
    within("TEST.EVAL_PERIOD", cfg.TEST.EVAL_PERIOD, 0)
    if not cfg.MODEL.CAPTION.FEATURE_CACHE or not cfg.MODEL.CAPTION.FREEZE_DETECTOR:
        raise ValueError(
            "fine-tuning needs MODEL.CAPTION.FEATURE_CACHE and FREEZE_DETECTOR; `detcap train` "
            "can do without"
        )
    return cfg


class FineTuner(CaptionTrainer):
    """Trains a copy of a model in `Rounds`, with new words and in the user's style.

    The first round mixes in the model's own captions, put into that style, so that it forgets
    little.

    Args:
        cfg: from `tuning_config`.
        start: the trained model, which keeps its weights and takes the captions' spelling.
        train, val: the user's captioned records.
        known: how many of its words it has learned. Default: all.
        resume: as in `resume_or_load`.
    """

    def __init__(
        self,
        cfg: CfgNode,
        start: CaptionModel,
        train: list[Record],
        val: list[Record],
        known: int | None = None,
        resume: bool = False,
    ) -> None:
        self._known = known or len(start.language.vocabulary)
        self._start, self._parts = start, (train, val)
        self._captions = [text for record in train for text in record["captions"]]
        self._detector = cfg.MODEL.CAPTION.DETECTOR
        # Heads that fit any detector are stored without the one that they see here.
        stored = overridden(cfg, [])
        stored.MODEL.CAPTION.DETECTOR = declared(cfg).stored_as or self._detector
        self._start_saver = CaptionCheckpointer(start, cfg.OUTPUT_DIR, cfg=stored)
        self._start_saver.provenance = history_of(stored, start)
        self._replay: list[Input] = []

        tokenize = written if takes_spelling(start.language) else start.language.tokenize
        lengths = [len(tokenize(text)) for text in self._captions]
        needed = min(int(np.percentile(lengths, 95)) + 2, _LONGEST)
        longest = max(cfg.MODEL.CAPTION.MAX_LENGTH, needed)
        super().__init__(overridden(stored, ["MODEL.CAPTION.MAX_LENGTH", longest]), resume=resume)

    def prepare_model(self, resume: bool) -> CaptionModel:
        """Copy the model with more words, cache the photos, and find the user's style."""
        cfg, start = overridden(self.cfg, []), self._start
        cfg.MODEL.CAPTION.DETECTOR, tokenize = self._detector, start.language.tokenize
        # A run that began without a spelling goes on without one.
        last = read_stored(with_last_checkpoint(cfg).MODEL.WEIGHTS) if resume else None
        if not last or Language.from_state_dict(last).spelling:
            adopt_spelling(start.language, self._captions)
        model = self._with_more_words(cfg)
        self.photos, self.val_photos = cached_parts(cfg, model, *self._parts)
        self._sample = self.photos.at(torch.randperm(len(self.photos))[:_STYLE_PHOTOS].tolist())
        texts = [text for x in self._sample.records for text in x["captions"]]
        theirs, own = [tuple(tokenize(x)) for x in texts], list(write_captions(start, self._sample))
        self.style = Style.of(theirs, own, start.language.trained_names)
        self.style = self.style.as_written(texts, start.language)
        logger.info("%r", self.style)

        if (tagger := model.branch.caption_tagger) is not None:
            tagger.ignore(self.style.habitual)
        vocabulary = model.language.vocabulary
        self.new_words = vocabulary.words[self._known :]
        _train_only(model, {*self.new_words, *(x for x in self.style.habitual if x in vocabulary)})
        return model

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: CaptionModel) -> solver.JointOptimizer:
        """The layers with a row for each word learn faster than the others."""
        cfg = overridden(cfg, [])
        options = cfg.SOLVER.CAPTION
        fast = [{"NAME": x, "BASE_LR": _WORD_RATE * options.BASE_LR} for x in _word_layers(model)]
        options.PARTS = [*fast, *options.PARTS]
        return super().build_optimizer(cfg, model)

    def build_hooks(self) -> list[HookBase]:
        tokenize, records = self._start.language.tokenize, itertools.chain(*self._parts)
        cider = CiderD(list(map(tokenize, record["captions"])) for record in records)
        validate = functools.partial(score, photos=self.val_photos, cider=cider, style=self.style)
        self.rounds = Rounds(validate, self._start_saver)
        return [ClearFolder(), hooks.LRScheduler(), self.rounds]

    def resume_or_load(self, resume: bool = True) -> None:
        """Without `resume` there is nothing to load, since the model is a copy."""
        if not resume:
            return
        path = self.checkpointer.get_checkpoint_file()
        if "stale" not in read_stored(path):
            raise ValueError(f"cannot resume: the run in {self.cfg.OUTPUT_DIR} is no fine-tuning")
        self.start_iter = self.checkpointer.load(path)["iteration"] + 1
        check_loaded(self.checkpointer.unloaded, path, heads=True, detector=True)

    def training_images(self) -> list[Records]:
        return [Records.of(self.photos.records)]

    def training_batches(self) -> Iterator[list[Input]]:
        size, theirs = self.cfg.SOLVER.IMS_PER_BATCH, _shuffled(self.photos)
        if self.start_iter == 0:
            photos = list(itertools.islice(self._sample, _REPLAY_PHOTOS))
            self._replay = replay_examples(self._start, photos, self.style, _REPLAYS)
            logger.info("The first round has %d of the model's own captions", len(self._replay))
            own, count = _shuffled(self._replay), min(round(size * self._replay_share(0)), size - 1)
            for _ in range(self._round_length(0)):
                yield [next(own if i < count else theirs) for i in range(size)]
        while True:
            yield list(itertools.islice(theirs, size))

    def begin_round(self, done: int) -> int:
        """Start a schedule in which the rate rises and falls, and return its number of steps."""
        steps = self._round_length(done)
        fresh = self.build_optimizer(self.cfg, self.model).param_groups
        for group, rates in zip(self.optimizer.param_groups, fresh, strict=True):
            group["initial_lr"] = rates["lr"]
        cfg = overridden(self.cfg, ["SOLVER.MAX_ITER", steps])
        self.scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        return steps

    def _replay_share(self, done: int) -> float:
        """The more captions the user has, the less the model needs its own."""
        count = 0 if done else len(self._replay)
        return min(_REPLAY_SHARE, count / (count + len(self._captions)))

    def _round_length(self, done: int) -> int:
        """Steps for two passes over the user's captions; over a few, up to eight."""
        per_step = self.cfg.SOLVER.IMS_PER_BATCH * (1 - self._replay_share(done))
        one_pass = len(self._captions) / per_step
        least = 30 if done or self._replay else _STEPS_FROM_NOTHING
        steps = self.cfg.TEST.EVAL_PERIOD or round(max(least, min(100, 8 * one_pass), 2 * one_pass))
        return min(steps, self.max_iter - done)

    def _with_more_words(self, cfg: CfgNode) -> CaptionModel:
        """The config's model with the start's weights, and rows for the captions' new words."""
        stored, count = self._start.language, cfg.MODEL.CAPTION.MIN_WORD_COUNT
        found = Language.from_captions(
            self._captions, stored.class_names, stored.lexicon, min_count=count
        )
        cfg = overridden(cfg, [])
        cfg.MODEL.CAPTION.LANGUAGE = stored.extended(found).to_json()
        model, state = self.build_model(cfg), self._start.state_dict()
        model.language.base = stored
        fit_to_language(state, model)
        own = model.state_dict()
        unloaded = [key for key in own if key not in state or state[key].shape != own[key].shape]
        check_loaded(unloaded, cfg.MODEL.WEIGHTS, heads=True, detector=True)
        model.load_state_dict({key: state[key] for key in own})
        return model


def _shuffled(items: Sequence[Input]) -> Iterator[Input]:
    while True:
        yield from (items[i] for i in torch.randperm(len(items)).tolist())


def _word_layers(model: CaptionModel) -> dict[str, nn.Module]:
    """The layers that have a row for each word, and in NBT one for each class too."""
    words, classes = len(model.language.vocabulary), len(model.language.class_names)
    return {
        name: layer
        for name, layer in model.caption_heads.named_modules()
        if isinstance(layer, nn.Embedding | nn.Linear)
        and len(layer.weight) in (words, words + classes)
    }


def _train_only(model: CaptionModel, words: Collection[str]) -> None:
    """Keep the rows of all other words as they are."""
    for weight in (x for layer in _word_layers(model).values() for x in layer.parameters()):
        rows = torch.zeros_like(weight)
        rows[model.language.vocabulary.encode(words)] = 1
        weight.register_hook(rows.mul)
