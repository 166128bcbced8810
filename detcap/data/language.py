"""Building a `Language` from the training captions."""

import logging

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..config import within
from ..text.language import Language
from ..text.lexicon import Lexicon, build_lexicon
from ..text.vectors import read_phrase_vectors
from .catalog import register_declared

logger = logging.getLogger(__name__)


def training_captions(cfg: CfgNode) -> list[list[str]]:
    """The captions of each training image that the caption losses may see."""
    register_declared(cfg)
    names = dict.fromkeys([*cfg.DATASETS.TRAIN, *cfg.DATASETS.TRAIN_LAYOUTS])
    records = (record for name in names for record in DatasetCatalog.get(name))
    return [record.get("captions", []) for record in records if not record.get("held_out")]


def extended_language(cfg: CfgNode, stored: Language) -> Language:
    """A stored language with the words of the training set added, for fine-tuning."""
    found = _count(cfg, training_captions(cfg), stored.class_names, stored.lexicon)
    language = stored.extended(found)
    if added := len(language.vocabulary) - len(stored.vocabulary):
        logger.info("Adding %d words to the %d stored", added, len(stored.vocabulary))
    return language


def new_language(cfg: CfgNode) -> Language:
    """The language of DATASETS.TRAIN."""
    options, names = cfg.MODEL.CAPTION, cfg.DATASETS.TRAIN
    if not names:
        raise ValueError(
            "no vocabulary: set MODEL.WEIGHTS to a detcap checkpoint, or DATASETS.TRAIN"
        )
    images = training_captions(cfg)
    # Class names are known only once a data set has been read.
    labelled = [m for m in map(MetadataCatalog.get, names) if m.get("thing_classes")]
    if not labelled and options.DETECTOR == "GivenRegions":
        labelled = [{"thing_classes": ["object"]}]  # region features have no classes
    if not labelled:
        raise ValueError(
            f"DATASETS.TRAIN {names} names no classes; give one of them an instances file or "
            "CLASSES, or set its `thing_classes` in MetadataCatalog"
        )
    classes = list(labelled[0].get("thing_classes"))
    lexicon = build_lexicon(classes, options.LEXICON, options.TOKENIZER)
    language = _count(cfg, images, classes, lexicon)
    if len(language.vocabulary) <= 2:
        raise ValueError(
            f"the {sum(map(len, images))} captions of DATASETS.TRAIN {names} use no word "
            f"{options.MIN_WORD_COUNT} times; add captions or lower MODEL.CAPTION.MIN_WORD_COUNT"
        )
    language.supercategories = list(labelled[0].get("thing_supercategories", []))
    language.category_ids = list(labelled[0].get("thing_category_ids", []))
    logger.info("Vocabulary of %d words from %s", len(language.vocabulary), ", ".join(names))
    if options.WORD_VECTORS:
        wanted = [name.singular for name in language.lexicon.names]
        language.name_vectors = read_phrase_vectors(options.WORD_VECTORS, wanted, options.WORD_DIM)
        logger.info(
            "%s has vectors for %d of %d names; the rest are learned",
            *(options.WORD_VECTORS, len(language.name_vectors), len(wanted)),
        )
    return language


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
