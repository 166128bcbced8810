"""From a trained model and a user's captions to `model_best.pth`."""

import logging
import os
from itertools import islice
from typing import NamedTuple

import torch
from detectron2.config import CfgNode

from ..checkpoint.checkpointer import CaptionCheckpointer
from ..config import overridden
from ..engine.folder import move_aside, save_config
from ..engine.hooks import LATEST
from ..modeling.base import CaptionModel
from ..modeling.detectors import DetrOnDemand, GivenBoxes
from ..structures import Record
from ..text.cider import CiderD
from ..utils.stored import read_stored
from .photos import cached_parts
from .replay import replay_examples, write_captions
from .rounds import Scores, draw_batches, round_length, score, train_round
from .start import length_for, with_more_words
from .style import Style

logger = logging.getLogger(__name__)

BEST = "model_best"
_REPLAYS = 600
_REPLAY_SHARE = 0.9
_REPLAY_PACE = 1 / 3  # such a round is to change the style, and little else
_STUDIED = 200  # photos from which the style and the replay are drawn
_REPLAYED = 64


class Outcome(NamedTuple):
    """What a fit did."""

    trained: int  # photos
    new_words: list[str]
    style: Style
    before: Scores
    after: Scores  # of the model that was kept
    last: Scores  # of the last round
    steps: int  # behind the model that was kept; 0 if that is the one it started from


def fine_tune(
    cfg: CfgNode, start: CaptionModel, train: list[Record], held_back: list[Record], resume: bool
) -> Outcome:
    """Train a copy of `start` in rounds, and keep whichever model is best on `held_back`.

    The first round mixes in the start's own captions, put into the user's style, and is kept for
    any gain. Later ones have the user's captions alone, which a few photos cannot carry, so they
    must gain more than chance would.
    """
    cfg, options, tokenize = overridden(cfg, []), cfg.MODEL.CAPTION, start.language.tokenize
    captions = [text for record in train for text in record["captions"]]
    longer = length_for(list(map(tokenize, captions)), options.MAX_LENGTH)
    plain, cfg.MODEL.CAPTION.MAX_LENGTH = _stored(cfg), longer
    model = with_more_words(cfg, start, captions)
    photos, judges = cached_parts(cfg, model, train, held_back)

    studied = photos.chosen(torch.randperm(len(photos))[:_STUDIED].tolist())
    theirs = [tuple(tokenize(text)) for record in studied.records for text in record["captions"]]
    style = Style.of(theirs, list(write_captions(start, studied)), start.language.trained_names)
    cider = CiderD([list(map(tokenize, x["captions"])) for x in (*train, *held_back)])
    before = score(start, judges, cider, style)
    logger.info("%r. Before training: %s", style, before)

    saver = CaptionCheckpointer(model, cfg.OUTPUT_DIR, cfg=_stored(cfg))
    if resume:
        last = saver.load(saver.get_checkpoint_file())
        if "held_back" not in last:
            raise ValueError(f"cannot resume: the run in {cfg.OUTPUT_DIR} is no fine-tuning")
        done, stale, found = last["iteration"] + 1, last["stale"], Scores(*last["held_back"])
        kept = read_stored(os.path.join(cfg.OUTPUT_DIR, f"{BEST}.pth"))
        best, best_at = Scores(*kept["held_back"]), kept["iteration"] + 1
        if len(best.cider) != len(judges):
            raise ValueError(f"cannot resume: the run in {cfg.OUTPUT_DIR} had other photos")
    else:
        move_aside(cfg)
        done, stale, found, best, best_at = 0, 0, before, before, 0
        _keep(CaptionCheckpointer(start, cfg.OUTPUT_DIR, cfg=plain), best, 0)
    save_config(cfg)

    new_words = model.language.vocabulary.words[len(start.language.vocabulary) :]
    learned = {*new_words, *(x for x in style.habitual if x in model.language.vocabulary)}
    size, limit = cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.MAX_ITER
    while done < limit and not 0 < cfg.SOLVER.PATIENCE <= stale:
        first, replay = not done, []
        if first:
            replay = replay_examples(start, list(islice(studied, _REPLAYED)), style, _REPLAYS)
        # The more captions the user has, the less the model needs its own.
        share = min(_REPLAY_SHARE, len(replay) / (len(replay) + len(captions)))
        steps = cfg.TEST.EVAL_PERIOD or round_length(len(captions), size * (1 - share))
        steps = min(steps, limit - done)
        batches = draw_batches(photos, replay, size, share)
        train_round(cfg, model, batches, learned, steps, _REPLAY_PACE if replay else 1)
        found, done = score(model, judges, cider, style), done + steps
        logger.info("After %d steps, with %d replays: %s", done, len(replay), found)
        if found.beats(best, errors=0 if first else 2):
            best, best_at, stale = found, done, 0
            _keep(saver, best, done)
        elif not first:
            stale += 1
        saver.save(LATEST, iteration=done - 1, stale=stale, held_back=list(found))
    return Outcome(len(photos), new_words, style, before, best, found, best_at)


def _keep(saver: CaptionCheckpointer, scores: Scores, steps: int) -> None:
    about = {"iteration": steps - 1, "score": scores.means()[0], "held_back": list(scores)}
    saver.save(BEST, resume_from=False, **about)


def _stored(cfg: CfgNode) -> CfgNode:
    """Heads that fit any detector go on doing so."""
    cfg = overridden(cfg, [])
    if DetrOnDemand.__name__ == cfg.MODEL.CAPTION.DETECTOR:
        cfg.MODEL.CAPTION.DETECTOR = GivenBoxes.__name__
    return cfg
