"""The model that fine-tuning starts from, and the config that it goes on with."""

from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import build_model

from ..checkpoint.loading import check_loaded
from ..config import find_config, merge_file, overridden, within
from ..modeling.base import CaptionModel
from ..modeling.stored_language import fit_to_language
from ..text.language import Language

# Search takes time and memory in proportion.
_LONGEST = 64


def tuning_config(cfg: CfgNode, output: str, overrides: Sequence[str]) -> CfgNode:
    """A trained model's config, with `fine_tune.yaml` in the place of how it was trained."""
    cfg = overridden(cfg, ["OUTPUT_DIR", output, "MODEL.CAPTION.FEATURE_CACHE", f"{output}/cache"])
    merge_file(cfg, find_config("fine_tune.yaml", shipped=True))
    cfg = overridden(cfg, overrides)
    within("SOLVER.IMS_PER_BATCH", cfg.SOLVER.IMS_PER_BATCH, 1)
    within("SOLVER.MAX_ITER", cfg.SOLVER.MAX_ITER, 1)
    within("TEST.EVAL_PERIOD", cfg.TEST.EVAL_PERIOD, 0)
    if not cfg.MODEL.CAPTION.FEATURE_CACHE or not cfg.MODEL.CAPTION.FREEZE_DETECTOR:
        raise ValueError(
            "fine-tuning needs MODEL.CAPTION.FEATURE_CACHE and FREEZE_DETECTOR; `detcap train` "
            "can do without"
        )
    return cfg


def length_for(captions: Sequence[Sequence[str]], usual: int) -> int:
    """A MAX_LENGTH that cuts few of these tokenised captions."""
    return max(usual, min(int(np.percentile(list(map(len, captions)), 95)) + 2, _LONGEST))


def with_more_words(cfg: CfgNode, start: CaptionModel, captions: Sequence[str]) -> CaptionModel:
    """The config's model with the weights of `start`, and rows for the captions' new words."""
    stored, count = start.language, cfg.MODEL.CAPTION.MIN_WORD_COUNT
    found = Language.from_captions(captions, stored.class_names, stored.lexicon, min_count=count)
    cfg = overridden(cfg, [])
    cfg.MODEL.CAPTION.LANGUAGE = stored.extended(found).to_json()
    model, state = build_model(cfg), start.state_dict()
    model.language.base = stored
    fit_to_language(state, model)
    own = model.state_dict()
    unloaded = [key for key in own if key not in state or state[key].shape != own[key].shape]
    check_loaded(unloaded, cfg.MODEL.WEIGHTS, heads=True, detector=True)
    model.load_state_dict({key: state[key] for key in own})
    return model
