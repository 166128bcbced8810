"""Accuracy on a robust split, whose test images show pairs of classes that training lacks."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from detectron2.data import MetadataCatalog

from ..data.catalog import robust_training_part
from ..data.splits import Pair, count_pairs, pairs_of
from ..text.lexicon import Lexicon, build_lexicon
from .objects import Captioned, named

logger = logging.getLogger(__name__)

NBT_WORDS = "coco_class_name.txt"
# NBT's code reads a few spellings differently, which lets a held-out pair into so many images.
_LEAKS = 3


@dataclass
class TrainingPairs:
    """How many training images name and have each pair of classes, by the words of `lexicon`."""

    counts: Counter[Pair]
    lexicon: Lexicon

    @classmethod
    def of_dataset(cls, name: str, lexicon: Lexicon, chosen: bool) -> "TrainingPairs | None":
        """None unless the data set is the val or test part of a robust split.

        NBT's word lists, if they lie beside the split file, replace a lexicon that the user has
        not `chosen`.
        """
        if (train := robust_training_part(name)) is None:
            return None
        metadata = MetadataCatalog.get(name)
        path = os.path.join(os.path.dirname(metadata.caption_sources[0].split), NBT_WORDS)
        if not chosen and os.path.isfile(path):
            logger.info("Robust accuracy uses the words of %s", path)
            lexicon = build_lexicon(metadata.thing_classes, path)
        return cls(count_pairs(train, lexicon), lexicon)


def robust_accuracy(images: Sequence[Captioned], training: TrainingPairs) -> dict[str, float]:
    """The share of first captions that name both classes of one of their image's held-out pairs.

    Those are its pairs that training never had or, failing that, had all but never.
    """
    hits = []
    for truth, captions in images:
        counts = {pair: training.counts[pair] for pair in pairs_of(truth, training.lexicon)}
        if counts and (fewest := min(counts.values())) <= _LEAKS:
            said = set(named(captions[0].text, training.lexicon))
            hits.append(any(said.issuperset(pair) for pair in counts if counts[pair] == fewest))
    left_out = len(images) - len(hits)
    if left_out > 0.02 * len(images):
        logger.warning(
            "Robust accuracy leaves out %d of %d images, in which it finds no held-out pair. Give "
            "TEST.LEXICON the word lists that the split was built with; NBT's are %s.",
            left_out,
            len(images),
            NBT_WORDS,
        )
    accuracy = {"accuracy": 100 * fmean(hits)} if hits else {}
    return {**accuracy, "images": len(hits), "images without a pair": left_out}
