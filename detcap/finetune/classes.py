"""Starting `detcap fit` from trained heads when the user's classes are not theirs."""

from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from ..config import overridden
from ..config.detector import class_count, find_detector
from ..data.declarations import declared
from ..data.readers import Keys, load_dataset
from ..data.readers.classes import read_class_names
from ..modeling.branch import CaptionBranch
from ..modeling.stored_export import write_export
from ..modeling.stored_heads import StoredHeads
from ..structures import Record
from ..text.language import Language
from .own_detector import detector_classes

LIKE = "MODEL.CAPTION.SUBSTITUTES"


def other_classes(
    heads: StoredHeads,
    *,
    images: str,
    captions: str,
    instances: str | None,
    classes: str | None,
    detector_config: str | None,
    detector_weights: str | None,
    keys: Keys,
) -> list[str]:
    """The user's classes, or none if those of the heads will do.

    Args:
        heads: those to fine-tune.
        images, captions, instances, classes, detector_config, detector_weights, keys: the options
            of `detcap fit`.
    """
    known = Language.from_state_dict(heads.state)
    names = read_class_names(classes) if classes else []
    is_other = not all(map(known.lexicon.lookup, names))
    if instances:
        dataset = load_dataset(captions, images, instances, keys=keys)
        listed = [category["name"] for category in dataset.categories]
        boxed = {listed[x["category_id"]] for record in dataset.records for x in _boxes(record)}
        is_other |= not boxed <= set(known.class_names)
        names = names or listed
    if not declared(heads.cfg).for_photos:  # they fit only their own detector
        return []
    if detector_config:
        detector = find_detector(detector_config, detector_weights)[0]
        if not (is_other or classes) and _has_classes(detector, known.class_names):
            return []
        names = detector_classes(detector, instances, classes) or names
        is_other = names != known.class_names
    return names if is_other else []


def write_for_classes(
    heads: StoredHeads, names: list[str], synonyms: str, overrides: Sequence[str], target: str
) -> list[str]:
    """Write the heads as an export for other classes, and return the overrides that remain.

    Args:
        heads, names: those of `other_classes`.
        synonyms: the file of --synonyms, or "".
        overrides: `KEY VALUE ...`. Their substitutes say which class starts from which.
        target: the file to write.
    """
    pairs = overridden(heads.cfg, [LIKE, [], *overrides]).MODEL.CAPTION.SUBSTITUTES
    if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
        raise ValueError(f"{LIKE} must list [your class, known class] pairs")
    heads = heads.for_classes(CaptionBranch, names, dict(pairs), synonyms)
    write_export(target, heads.cfg, heads.state, heads.about, half=False)
    given = zip(overrides[::2], overrides[1::2], strict=True)
    return [x for pair in given if pair[0] != LIKE for x in pair]


def with_true_boxes(records: list[Record], names: Sequence[str]) -> list[Record]:
    """The records with their labelled boxes as "detections", for classes that no detector finds."""

    def detection(box: Record) -> Record:
        x, y, width, height = box["bbox"]
        return {"box": (x, y, x + width, y + height), "label": names[box["category_id"]]}

    usable = ([x for x in _boxes(r) if min(x["bbox"][2:]) > 0] for r in records)
    pairs = zip(records, usable, strict=True)
    return [record | {"detections": list(map(detection, boxes))} for record, boxes in pairs]


def _boxes(record: Record) -> list[Record]:
    return [x for x in record.get("annotations", ()) if not x.get("iscrowd")]


def _has_classes(detector: CfgNode, names: list[str]) -> bool:
    """Whether nothing in a detector's config says that it has other classes."""
    lists = (MetadataCatalog.get(x).get("thing_classes", names) for x in detector.DATASETS.TRAIN)
    return class_count(detector) in (0, len(names)) and all(list(x) == names for x in lists)
