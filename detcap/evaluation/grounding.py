"""Whether the words of a caption are on the right boxes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from detectron2.structures import BoxMode

from ..layers.boxes import SAME_OBJECT
from ..text.lexicon import Lexicon
from .objects import Captioned, named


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
    """F1all and F1loc of Zhou et al., 2019, against each reference's own phrase boxes."""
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
