"""What is wrong with a data set, found before any time is spent training on it."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field

from detectron2.structures import BoxMode

from ..structures import Record
from ..text.lexicon import Lexicon
from ..utils.store import cached, stamp_of
from .catalog import Records, lexicon_key
from .photos import UnreadablePhoto, read_photo
from .splits import Pair, pairs_of

# Below this share of captions that name a class, grounding cannot be learned.
MIN_GROUNDABLE = 0.02
# Labelling tools overshoot the edge by a pixel or so.
_SLACK = 2
# Up to this share, bad boxes are slips, as COCO has. More of them mean another box format.
_SLIPS = 0.01


@dataclass
class Audit:
    """A data set's report: its counts, and lists of what is wrong, by kind."""

    counts: dict[str, float] = field(default_factory=dict)
    faults: dict[str, list[str]] = field(default_factory=dict)
    """What would stop or spoil training."""
    notes: dict[str, list[str]] = field(default_factory=dict)


def audit_captions(
    records: Iterable[Record],
    classes: Sequence[str],
    lexicon: Lexicon,
    min_count: int,
    max_length: int,
    test_only: bool = False,
) -> Audit:
    """Count the captions and their words, and see that enough of them name a class.

    Args:
        records: the data set.
        classes: its class names.
        lexicon: the words that name them.
        min_count: how often a word must occur to enter the vocabulary.
        max_length: the words at which training cuts a caption.
        test_only: whether it may have no captions, as a test server's images do.
    """
    words: Counter[str] = Counter()
    named: set[int] = set()
    images = uncaptioned = unlabelled = boxes = captions = cut = groundable = 0
    for record in records:
        images, boxes = images + 1, boxes + len(record.get("annotations", ()))
        uncaptioned += not record.get("captions")
        unlabelled += "annotations" not in record
        for sentence in map(lexicon.tokenize, record.get("captions", ())):
            found = {mention.category for mention in lexicon.mentions(sentence)}
            words.update(sentence)
            named |= found
            captions, cut = captions + 1, cut + (len(sentence) > max_length)
            groundable += bool(found)
    kept = [count for count in words.values() if count >= min_count]
    audit = Audit()
    audit.counts = {
        "images": images,
        "images without captions": uncaptioned,
        "images without box labels": unlabelled,
        "boxes": boxes,
        "classes": len(classes),
        "captions": captions,
        "captions cut at MAX_LENGTH": cut,
        "distinct words": len(words),
        "words in the vocabulary": len(kept),
        "% of the text in the vocabulary": round(100 * sum(kept) / max(words.total(), 1), 1),
    }
    if not captions:
        kind = audit.notes if test_only else audit.faults
        kind["no captions"] = ["the data set has none"]
    if classes:
        audit.counts["captions with a groundable word"] = groundable
        audit.counts["% with a groundable word"] = round(100 * groundable / max(captions, 1), 1)
        audit.notes["classes never named"] = [x for i, x in enumerate(classes) if i not in named]
        if groundable < MIN_GROUNDABLE * captions:
            audit.faults["almost no groundable word"] = [
                f"only {groundable} of {captions} captions name a class, such as {classes[0]!r}. "
                "List the words that they use in a synonyms file (MODEL.CAPTION.LEXICON), or for "
                "text without spaces set MODEL.CAPTION.TOKENIZER."
            ]
    return audit


def audit_photos(records: Iterable[Record], audit: Audit, decode: bool = True) -> None:
    """Add the faults of photos and boxes. Photos are decoded, as a cut one has a sound header.

    Args:
        records: the data set.
        audit: the report to add to.
        decode: whether to open the photos; otherwise only the stated sizes are used.
    """
    missing, unreadable, sizes, boxes = (
        audit.faults.setdefault(kind, [])
        for kind in ("missing images", "unreadable images", "sizes that disagree", "bad boxes")
    )
    total = 0
    for record in records:
        path, size = record["file_name"], (record.get("width"), record.get("height"))
        try:
            actual = read_photo(path).size if decode else size
        except UnreadablePhoto as error:
            if os.path.lexists(path):
                unreadable.append(str(error))
            else:
                missing.append(path)
        else:
            if any(stated not in (None, side) for stated, side in zip(size, actual, strict=True)):
                sizes.append(f"{path} is {actual[0]}x{actual[1]}, not {size[0]}x{size[1]}")
            size = size[0] or actual[0], size[1] or actual[1]
        for box in record.get("annotations", ()):
            if fault := _fault_of(box, *size):
                sides = ", ".join(f"{side:g}" for side in box["bbox"])
                boxes.append(f"{path}: box [{sides}] {fault}")
            total += 1
    # Training drops an empty box, and clips one that reaches outside.
    only_empty = all(fault.endswith("is empty") for fault in boxes)
    if 0 < len(boxes) <= (0.5 if only_empty else _SLIPS) * total:
        audit.notes["odd boxes, dropped or clipped"], audit.faults["bad boxes"] = boxes, []


def caption_audit(
    sets: Sequence[Records], classes: list[str], lexicon: Lexicon, min_count: int, max_length: int
) -> Audit:
    """`audit_captions` of whole data sets, kept between runs."""

    def count() -> tuple[dict, ...]:
        records = itertools.chain(*sets)
        return astuple(audit_captions(records, classes, lexicon, min_count, max_length))

    options = "captions", classes, lexicon_key(lexicon), min_count, max_length
    return Audit(*cached(lambda: [*options, *(records.digest for records in sets)], count))


def bad_photos(records: Records) -> list[str]:
    """Why photos are unreadable or of another size. It is kept until a photo changes."""
    outlines = records.outlines()

    def decode() -> list[str]:
        audit_photos(outlines, audit := Audit())
        return [*audit.faults["unreadable images"], *audit.faults["sizes that disagree"]]

    def key() -> list[object]:
        return ["photos", records.digest, [stamp_of(x["file_name"]) for x in outlines]]

    return cached(key, decode)


def boxes_without(records: Records, key: str) -> int:
    """The number of boxes, crowds apart, that lack a key such as "segmentation"."""
    boxes = (x for record in records for x in record.get("annotations", ()) if not x.get("iscrowd"))
    options = ["boxes without", key, records.digest]
    return cached(lambda: options, lambda: sum(key not in x for x in boxes))


def count_pairs(records: Records, lexicon: Lexicon) -> Counter[Pair]:
    """How many images have each of `pairs_of`, kept between runs."""
    pairs = (pair for record in records for pair in pairs_of(record, lexicon))
    options = ["pairs", records.digest, lexicon_key(lexicon)]
    return Counter(cached(lambda: options, lambda: dict(Counter(pairs))))


def _fault_of(annotation: Record, width: int | None, height: int | None) -> str | None:
    x0, y0, x1, y1 = BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYXY_ABS)
    if x1 <= x0 or y1 <= y0:
        return "is empty"
    if width and height and max(-x0, -y0, x1 - width, y1 - height) > _SLACK:
        return f"reaches outside the {width}x{height} image"
    if max(x1, y1) <= 1 < min(width or 0, height or 0):
        return "looks like fractions of the image, not pixels"
    return None
