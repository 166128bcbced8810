"""Metrics of the objects that captions name: CHAIR, coverage, robust accuracy and grounding."""

import functools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from detectron2.data import MetadataCatalog
from detectron2.structures import BoxMode

from ..data.audit import count_pairs
from ..data.catalog import robust_training_part
from ..data.splits import Pair, boxed, pairs_of
from ..layers.boxes import SAME_OBJECT
from ..structures import Caption, Record
from ..text.lexicon import Lexicon, build_lexicon

logger = logging.getLogger(__name__)

NBT_WORDS = "coco_class_name.txt"
# NBT's code reads a few spellings differently, which lets a held-out pair into so many images.
_STRAY_IMAGES = 3
_ANIMALS = {"bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"}
# CHAIR's rules: before these, the word names nothing.
_MODIFIES = {
    "baby": _ANIMALS | {"animal", "cub"},
    "adult": _ANIMALS | {"animal", "cub"},
    "passenger": {"jet", "train"},
}


class Captioned(NamedTuple):
    """An image's annotations, and what one system wrote for it, best first."""

    truth: Record
    captions: Sequence[Caption]


@functools.lru_cache(maxsize=2**17)  # several metrics, for several heads, read each reference
def named(text: str, lexicon: Lexicon) -> tuple[int, ...]:
    """The class of each mention, repeats included, with CHAIR's exceptions."""
    words = lexicon.words(text)
    classes = []
    for mention in lexicon.mentions(words):
        name = lexicon.names[mention.name].singular
        before, after = words[: mention.start][-1:], "".join(words[mention.end :][:1])
        if not (
            after.removesuffix("s") in _MODIFIES.get(name, ())
            or (name == "plate" and before == ["home"])
            or (name == "seat" and not {"toilet", "toilets"}.isdisjoint(words))
        ):
            classes.append(mention.category)
    return tuple(classes)


def named_by_any(texts: Iterable[str], lexicon: Lexicon) -> set[int]:
    """The classes that any of the captions names."""
    return {category for text in texts for category in named(text, lexicon)}


def as_chair_reads(lexicon: Lexicon) -> Lexicon:
    """A word list as CHAIR's script applies it, without the exceptions of detcap's lexicons."""
    # The script joins two words at most, so it finds a stove and an oven in "stove top oven".
    names = [name for name in lexicon.names if name.singular != "stove top oven"]
    # It also drops a final "s" from any word, as in "persons" and "sheeps".
    with_s = [name._replace(plural=f"{name.singular}s") for name in names]
    return Lexicon([*with_s, *names], lexicon.tokenizer, not_objects=["train track"])


def chair(images: Sequence[Captioned], lexicon: Lexicon) -> dict[str, float]:
    """CHAIRs and CHAIRi: the shares of first captions, and of their mentions, that are false."""
    false, in_references = [], False
    for truth, captions in images:
        mentioned = named_by_any(truth["captions"], lexicon)
        present, in_references = boxed(truth) | mentioned, in_references or bool(mentioned)
        false.append([category not in present for category in named(captions[0].text, lexicon)])
    if mentions := [x for each in false for x in each]:
        return {"CHAIRs": 100 * fmean(map(any, false)), "CHAIRi": 100 * fmean(mentions)}
    if in_references:
        return {"CHAIRs": 0.0}
    logger.warning(
        "CHAIR is left out: no caption or reference names a class. Give the words for each class "
        "with --synonyms or TEST.LEXICON."
    )
    return {}


def coverage(
    images: Sequence[tuple[Record, Sequence[str]]], lexicon: Lexicon
) -> tuple[dict[str, float], dict[int, float]]:
    """Avg.Num and Avg.R of each image's set of captions, and the recall of each class."""
    present = Counter(category for truth, _ in images for category in boxed(truth))
    found = Counter(
        c for truth, texts in images for c in boxed(truth) & named_by_any(texts, lexicon)
    )
    recalls = {category: found[category] / count for category, count in sorted(present.items())}
    averages = {
        "Avg.Num": found.total() / len(images),
        "Avg.R": fmean(recalls.values()) if recalls else 0.0,
    }
    return averages, recalls


def uniqueness(images: Sequence[Captioned]) -> dict[str, float]:
    """Distinct captions per guide, over the guides that have the full number of variants."""
    groups = [
        [caption.text for caption in captions if caption.guide == guide]
        for _, captions in images
        for guide in {caption.guide for caption in captions} - {None}
    ]
    most = max(map(len, groups), default=0)
    return {"Uniq": fmean(len(set(x)) for x in groups if len(x) == most)} if most > 1 else {}


@dataclass
class TrainingPairs:
    """How many training images name and have each pair of classes, by the words of `lexicon`."""

    counts: Counter[Pair]
    lexicon: Lexicon

    @classmethod
    def of_dataset(cls, name: str, lexicon: Lexicon, chosen: bool) -> "TrainingPairs | None":
        """Those of a data set's training part, or None unless it is of a robust split.

        Args:
            name: the split's val or test part.
            lexicon: the words for each class.
            chosen: whether the user gave `lexicon`. If not, NBT's word lists replace it, provided
                that they lie beside the split file.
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

    Those are its pairs that no training image has or, if there is none, its rarest, provided that
    at most `_STRAY_IMAGES` have it.
    """
    hits = []
    for truth, captions in images:
        counts = {pair: training.counts[pair] for pair in pairs_of(truth, training.lexicon)}
        if counts and (fewest := min(counts.values())) <= _STRAY_IMAGES:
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


def slot_accuracy(images: Sequence[Captioned], classes: Sequence[str]) -> dict[str, float]:
    """Grounded words per first caption, and the share on a true box of their class."""
    hits = []
    for truth, captions in images:
        boxes = [
            (
                classes[x["category_id"]],
                BoxMode.convert(x["bbox"], x["bbox_mode"], BoxMode.XYXY_ABS),
            )
            for x in truth["annotations"]
        ]
        hits += [
            any(name == word.category and _same_object(word.box, box) for name, box in boxes)
            for word in captions[0].groundings
        ]
    if not hits:
        return {}
    return {"slots per caption": len(hits) / len(images), "slots on a true box": 100 * fmean(hits)}


def phrase_f1(
    images: Sequence[Captioned], classes: Sequence[str], lexicon: Lexicon
) -> dict[str, float]:
    """F1all and F1loc of Zhou et al., 2019, against each reference's own phrase boxes.

    Args:
        images: their annotations have "phrases", a list for each reference.
        classes: the names that the phrases' "category" indexes.
        lexicon: finds the classes that a reference names without a box.
    """
    # By class: True for a hit, False for a wrong box, None where the other side lacks the class.
    precision: dict[str, list[bool | None]] = defaultdict(list)
    recall: dict[str, list[bool | None]] = defaultdict(list)
    for truth, captions in images:
        said = [(word.category, word.box) for word in captions[0].groundings]
        for reference, phrases in zip(truth["captions"], truth["phrases"], strict=True):
            marked = [(classes[phrase["category"]], phrase["box"]) for phrase in phrases]
            first_marked, first_said = dict(reversed(marked)), dict(reversed(said))
            in_text = {classes[category] for category in named(reference, lexicon)}
            for name, box in said:
                if name in first_marked:
                    precision[name].append(_same_object(box, first_marked[name]))
                elif name not in in_text:
                    precision[name].append(None)
            for name, box in marked:
                recall[name].append(
                    _same_object(box, first_said[name]) if name in first_said else None
                )

    def f1(counts_absent: bool) -> float:
        p, r = (
            sum(
                fmean(map(bool, kept))
                for outcomes in side.values()
                if (kept := [x for x in outcomes if counts_absent or x is not None])
            )
            / max(len(recall), 1)
            for side in (precision, recall)
        )
        return 200 * p * r / (p + r) if p + r else 0.0

    return {"F1all": f1(counts_absent=True), "F1loc": f1(counts_absent=False)}


def _same_object(a: Sequence[float], b: Sequence[float]) -> bool:
    width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]), 0) for i in (0, 1))
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return width * height > SAME_OBJECT * (areas - width * height)
