"""Where a model's `Language` comes from, and how it travels with the weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from torch import Tensor, nn

from ..config import within
from ..data.catalog import register_declared
from ..text.language import Language
from ..text.lexicon import Lexicon, build_lexicon
from ..text.tokenizer import DEFAULT_TOKENIZER
from ..text.vectors import read_phrase_vectors
from ..utils.stored import read_stored

logger = logging.getLogger(__name__)

STATE_KEY = "caption_language._extra_state"
_FINE_TUNING = ContextVar("fine_tuning", default=False)


class StoredLanguage(nn.Module):
    """Puts the language in the state dict as bytes, so that any checkpointer saves it."""

    def __init__(self, language: Language) -> None:
        super().__init__()
        self.language = language

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self.language.to_json().encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        if difference := self.language.difference(decode_language(state)):
            raise language_mismatch(difference)


def language_mismatch(difference: str = "") -> ValueError:
    return ValueError(
        "these caption weights were trained with another vocabulary, lexicon or list of classes"
        f"{difference and f' ({difference})'}; set MODEL.WEIGHTS to their checkpoint before "
        "building the model"
    )


@contextmanager
def fine_tuning() -> Iterator[None]:
    """A model that is built in here adds the words of DATASETS.TRAIN to a stored vocabulary."""
    token = _FINE_TUNING.set(True)
    try:
        yield
    finally:
        _FINE_TUNING.reset(token)


def build_language(cfg: CfgNode) -> Language:
    """The language stored in MODEL.WEIGHTS, or else that of DATASETS.TRAIN."""
    weights, tokenizer = cfg.MODEL.WEIGHTS, cfg.MODEL.CAPTION.TOKENIZER
    state = read_stored(weights).get("model", {}).get(STATE_KEY)
    if state is None:
        return _from_training_set(cfg)
    try:
        stored = decode_language(state)
    except ValueError as error:
        raise ValueError(f"cannot read MODEL.WEIGHTS {weights}: {error}") from error
    if tokenizer not in (DEFAULT_TOKENIZER, stored.lexicon.tokenizer):
        raise ValueError(
            f"MODEL.CAPTION.TOKENIZER is {tokenizer!r}, but {weights} was trained with "
            f"{stored.lexicon.tokenizer!r}"
        )
    if not _FINE_TUNING.get():
        return stored
    language = stored.extended(_count(cfg, _captions(cfg), stored.class_names, stored.lexicon))
    if added := len(language.vocabulary) - len(stored.vocabulary):
        logger.info("Adding %d words to the %d of %s", added, len(stored.vocabulary), weights)
    return language


def fit_to_language(state: dict[str, Any], model: Any) -> None:
    """Grow the weights of the language that the model's extends; refuse those of any other."""
    if STATE_KEY not in state:
        return
    stored, language = decode_language(state[STATE_KEY]), model.language
    if not (difference := language.difference(stored)):
        return
    if language.base is None or language.base.difference(stored):
        raise language_mismatch(difference)
    own = model.state_dict()
    known = len(stored.vocabulary)
    added = len(language.vocabulary) - known
    for key, value in state.items():
        if key.startswith("caption_heads.") and key in own and value.ndim:
            for axis, (new, old) in enumerate(zip(own[key].shape, value.shape, strict=False)):
                if added and new - old == added and old >= known:
                    # Words come first along such an axis, and new ones start as their mean.
                    words, rest = value.split([known, old - known], axis)
                    fresh = words.mean(axis, keepdim=True).repeat_interleave(added, axis)
                    state[key] = value = torch.cat([words, fresh, rest], axis)
    state[STATE_KEY] = own[STATE_KEY]


def check_class_count(language: Language, count: int, key: str) -> None:
    if len(language.class_names) != count:
        raise ValueError(
            f"{key} is {count}, but the data or checkpoint has {len(language.class_names)} "
            "classes; set it to that"
        )


def decode_language(state: Tensor) -> Language:
    return Language.from_json(state.cpu().numpy().tobytes().decode())


def _captions(cfg: CfgNode) -> list[list[str]]:
    """Those of each training image that the caption losses may see."""
    register_declared(cfg)
    records = (record for name in cfg.DATASETS.TRAIN for record in DatasetCatalog.get(name))
    return [record.get("captions", []) for record in records if not record.get("held_out")]


def _count(cfg: CfgNode, images: list[list[str]], classes: list[str], lexicon: Lexicon) -> Language:
    options = cfg.MODEL.CAPTION
    if unknown := set(options.HELD_OUT) - set(classes):
        raise ValueError(
            f"MODEL.CAPTION.HELD_OUT: {sorted(unknown)} not among the classes {classes}"
        )
    return Language.from_captions(
        images,
        classes,
        lexicon,
        min_count=within("MODEL.CAPTION.MIN_WORD_COUNT", options.MIN_WORD_COUNT, 1),
        held_out=[classes.index(name) for name in options.HELD_OUT],
    )


def _from_training_set(cfg: CfgNode) -> Language:
    options, names = cfg.MODEL.CAPTION, cfg.DATASETS.TRAIN
    if not names:
        raise ValueError(
            "no vocabulary: set MODEL.WEIGHTS to a detcap checkpoint, or DATASETS.TRAIN"
        )
    images = _captions(cfg)
    # Class names are known only once a data set has been read.
    labelled = [m for m in map(MetadataCatalog.get, names) if m.get("thing_classes")]
    if not labelled:
        raise ValueError(
            f"DATASETS.TRAIN {names} names no classes; give one of them an instances file or "
            "CLASSES, or set its `thing_classes` in MetadataCatalog"
        )
    classes = list(labelled[0].thing_classes)
    lexicon = build_lexicon(classes, options.LEXICON, options.TOKENIZER)
    language = _count(cfg, images, classes, lexicon)
    if len(language.vocabulary) <= 2:
        raise ValueError(
            f"the {sum(map(len, images))} captions of DATASETS.TRAIN {names} use no word "
            f"{options.MIN_WORD_COUNT} times; add captions or lower MODEL.CAPTION.MIN_WORD_COUNT"
        )
    language.supercategories = list(labelled[0].get("thing_supercategories", []))
    logger.info("Vocabulary of %d words from %s", len(language.vocabulary), ", ".join(names))
    if options.WORD_VECTORS:
        wanted = [name.singular for name in language.lexicon.names]
        language.name_vectors = read_phrase_vectors(options.WORD_VECTORS, wanted, options.WORD_DIM)
        logger.info(
            "%s has vectors for %d of %d names; the rest are learned",
            *(options.WORD_VECTORS, len(language.name_vectors), len(wanted)),
        )
    return language
