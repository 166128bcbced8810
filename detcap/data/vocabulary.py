"""Building a `Language` from the training captions."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from ..config import within
from ..text.language import Language
from ..text.lexicon import Lexicon, Name, build_lexicon
from ..text.tokenizer import UNSPACED
from ..text.vectors import read_phrase_vectors
from ..utils.store import cached, content_of
from .build import input_source
from .catalog import Records, lexicon_key, records_of, register_declared, tokenizer_key
from .overlap import without_test_images

logger = logging.getLogger(__name__)


SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
"""Thai, Lao, Burmese and Khmer, which like Chinese and Japanese put no spaces between words."""
UNSPACED_SCRIPT = re.compile(f"[{UNSPACED}{SOUTHEAST_ASIAN}]")


def check_spacing(
    captions: Iterable[str], tokenize: Callable[[str], list[str]], way_out: str
) -> None:
    """Refuse captions in which a model's tokenizer would take whole clauses for words."""
    sample = list(itertools.islice(captions, 1000))
    unspaced = list(filter(UNSPACED_SCRIPT.search, sample))
    words = [word for text in unspaced for word in tokenize(text) if UNSPACED_SCRIPT.search(word)]
    # Captions that were cut into words beforehand have spaces, and words of a few characters.
    limit = 5 if any(" " in text.strip() for text in unspaced) else 2
    if 2 * len(unspaced) > len(sample) and words and fmean(map(len, words)) > limit:
        raise ValueError(
            "the captions have no spaces between words, so the model's tokenizer takes "
            f"{words[0]!r} for one word; put spaces between the words, or {way_out}"
        )


def training_captions(cfg: CfgNode) -> list[list[str]]:
    """The captions of each training image that the caption losses may see."""
    return list(_captions(_training_sets(cfg)))


def _training_sets(cfg: CfgNode) -> list[Records]:
    register_declared(cfg)
    names = dict.fromkeys([*cfg.DATASETS.TRAIN, *cfg.DATASETS.TRAIN_LAYOUTS])
    return without_test_images(cfg, list(map(records_of, names)))


def _captions(sets: Sequence[Records]) -> Iterator[list[str]]:
    return (x.get("captions", []) for records in sets for x in records if not x.get("held_out"))


def extended_language(cfg: CfgNode, stored: Language) -> Language:
    """A stored language with the words of the training set added, for fine-tuning."""
    found = _count(cfg, _training_sets(cfg), stored.class_names, stored.lexicon)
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
    sets = _training_sets(cfg)
    # Class names are known only once a data set has been read.
    labelled = [m for m in map(MetadataCatalog.get, names) if m.get("thing_classes")]
    if not labelled and (source := input_source(cfg)) and source.class_names:
        labelled = [{"thing_classes": source.class_names}]
    if not labelled:
        raise ValueError(
            f"DATASETS.TRAIN {names} names no classes; give one of them an instances file or "
            "CLASSES, or set its `thing_classes` in MetadataCatalog"
        )
    classes = list(labelled[0].get("thing_classes"))
    lexicon = _lexicon(classes, options.LEXICON, options.TOKENIZER)
    language = _count(cfg, sets, classes, lexicon)
    if len(language.vocabulary) <= 2:
        raise ValueError(
            f"the {sum(map(len, _captions(sets)))} captions of DATASETS.TRAIN {names} use no word "
            f"{options.MIN_WORD_COUNT} times; add captions or lower MODEL.CAPTION.MIN_WORD_COUNT"
        )
    language.supercategories = list(labelled[0].get("thing_supercategories", []))
    language.category_ids = list(labelled[0].get("thing_category_ids", []))
    logger.info("Vocabulary of %d words from %s", len(language.vocabulary), ", ".join(names))
    if options.WORD_VECTORS:
        wanted = [name.singular for name in language.lexicon.names]
        language.name_vectors = _vectors(options.WORD_VECTORS, wanted, options.WORD_DIM)
        logger.info(
            "%s has vectors for %d of %d names; the rest are learned",
            *(options.WORD_VECTORS, len(language.name_vectors), len(wanted)),
        )
    return language


def _lexicon(classes: list[str], path: str, tokenizer: str) -> Lexicon:
    """`build_lexicon`, from the store, since loading the rules of inflection takes seconds."""
    names = cached(
        lambda: ["names", classes, path, path and content_of(path), tokenizer_key(tokenizer)],
        lambda: [x[:] for x in build_lexicon(classes, path, tokenizer).names],
    )
    return Lexicon([Name(*name) for name in names], tokenizer)


def _vectors(path: str, names: list[str], dim: int) -> dict[str, np.ndarray]:
    found = cached(
        lambda: ["vectors", content_of(path), names, dim],
        lambda: {name: x.tolist() for name, x in read_phrase_vectors(path, names, dim).items()},
    )
    return {name: np.array(vector, np.float32) for name, vector in found.items()}


def _count(cfg: CfgNode, sets: list[Records], classes: list[str], lexicon: Lexicon) -> Language:
    options = cfg.MODEL.CAPTION
    if unknown := set(options.HELD_OUT) - set(classes):
        raise ValueError(
            f"MODEL.CAPTION.HELD_OUT: {sorted(unknown)} not among the classes {classes}"
        )
    least = within("MODEL.CAPTION.MIN_WORD_COUNT", options.MIN_WORD_COUNT, 1)
    way_out = "set MODEL.CAPTION.TOKENIZER to written for Chinese or Japanese, or to your own"
    check_spacing(itertools.chain.from_iterable(_captions(sets)), lexicon.tokenize, way_out)
    held_out = [classes.index(name) for name in options.HELD_OUT]

    def count() -> str:
        return Language.from_captions(
            _captions(sets), classes, lexicon, min_count=least, held_out=held_out
        ).to_json()

    key = ["language", classes, lexicon_key(lexicon), least, held_out, *(x.digest for x in sets)]
    return Language.from_json(cached(lambda: key, count))
