"""Where a model's `Language` comes from, and how it travels with the weights."""

import logging
import pickle
import zipfile

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from ..config import within
from ..data.catalog import register_declared
from ..text.language import Language
from ..text.lexicon import build_lexicon
from ..text.vectors import read_phrase_vectors

logger = logging.getLogger(__name__)

STATE_KEY = "caption_language._extra_state"


class StoredLanguage(nn.Module):
    """Puts the language in the state dict as bytes, so that any checkpointer saves it."""

    def __init__(self, language: Language) -> None:
        super().__init__()
        self.language = language

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self.language.to_json().encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        if _decode(state).to_json() != self.language.to_json():
            raise language_mismatch()


def language_mismatch() -> ValueError:
    return ValueError(
        "these caption weights were trained with another vocabulary, lexicon or list of classes; "
        "set MODEL.WEIGHTS to their checkpoint before building the model"
    )


def build_language(cfg: CfgNode) -> Language:
    """The language stored in MODEL.WEIGHTS, or else that of DATASETS.TRAIN."""
    language = _stored(cfg.MODEL.WEIGHTS) or _from_training_set(cfg)
    if len(language.class_names) != cfg.MODEL.ROI_HEADS.NUM_CLASSES:
        raise ValueError(
            f"MODEL.ROI_HEADS.NUM_CLASSES is {cfg.MODEL.ROI_HEADS.NUM_CLASSES}, but the data or "
            f"checkpoint has {len(language.class_names)} classes; set it to that"
        )
    return language


def _decode(state: Tensor) -> Language:
    return Language.from_json(state.cpu().numpy().tobytes().decode())


def _stored(weights: str) -> Language | None:
    if not weights or weights.startswith("hf://") or weights.endswith((".pkl", ".safetensors")):
        return None
    try:
        path = PathManager.get_local_path(weights)
        data = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        state = data.get("model", data).get(STATE_KEY)
        return None if state is None else _decode(state)
    except (OSError, RuntimeError, EOFError, ValueError, KeyError, pickle.UnpicklingError) as error:
        raise ValueError(f"cannot read MODEL.WEIGHTS {weights}: {error}") from error


def _from_training_set(cfg: CfgNode) -> Language:
    options, names = cfg.MODEL.CAPTION, cfg.DATASETS.TRAIN
    if not names:
        raise ValueError(
            "no vocabulary: set MODEL.WEIGHTS to a detcap checkpoint, or DATASETS.TRAIN"
        )
    register_declared(cfg)
    images = [record.get("captions", []) for name in names for record in DatasetCatalog.get(name)]
    # Class names are known only once a data set has been read.
    labelled = [m for m in map(MetadataCatalog.get, names) if m.get("thing_classes")]
    if not labelled:
        raise ValueError(
            f"DATASETS.TRAIN {names} names no classes; give one of them an instances file, "
            "or set its `thing_classes` in MetadataCatalog"
        )
    classes = list(labelled[0].thing_classes)
    if unknown := set(options.HELD_OUT) - set(classes):
        raise ValueError(
            f"MODEL.CAPTION.HELD_OUT: {sorted(unknown)} not among the classes {classes}"
        )
    language = Language.from_captions(
        images,
        classes,
        build_lexicon(classes, options.LEXICON),
        min_count=within("MODEL.CAPTION.MIN_WORD_COUNT", options.MIN_WORD_COUNT, 1),
        held_out=[classes.index(name) for name in options.HELD_OUT],
    )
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
