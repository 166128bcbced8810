"""A data set's classes: known by their ids, and given names that captions can tell apart."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import yaml
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from ...utils.reading import numbered_lines, read_json, read_text
from .coco import CocoSet, read_categories
from .schema import check_class_count

logger = logging.getLogger(__name__)


def coco_classes() -> dict[int, str]:
    """The names of COCO's 80 classes, by their ids."""
    return {x["id"]: x["name"] for x in COCO_CATEGORIES if x["isthing"]}


def read_class_names(path: str) -> list[str]:
    """A detector's class names in order.

    `path` is "coco", a text file with one a line, a YOLO data set's YAML, or an instances file.
    """
    if path.lower() == "coco":
        return list(coco_classes().values())
    if path.lower().endswith(".json"):
        return [category["name"] for category in read_categories(path, read_json(path))]
    text = read_text(path)
    if path.lower().endswith((".yaml", ".yml")):
        try:
            names = yaml.load(text, yaml.BaseLoader)["names"]
            names = names if isinstance(names, list) else [names[str(i)] for i in range(len(names))]
        except (yaml.YAMLError, KeyError, TypeError, RecursionError):
            names = []
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f'{path} must list the classes under "names", from 0')
    else:
        names = [line for _, line in numbered_lines(text, path)]
        if not names or any(mark in name for name in names for mark in ",\t"):
            raise ValueError(f"{path} must list the detector's class names in order, one a line")
    check_class_count(path, len(names))
    return names


def unused_name(label: int) -> str:
    """The name of a class that the detector has a place for, but that nothing belongs to."""
    return f"unused {label}"


def with_classes(dataset: CocoSet, classes: Sequence[str], path: str | None) -> CocoSet:
    """Number the classes as `classes` does, if given, whatever their ids in the instances file.

    Args:
        dataset: its boxes are renumbered in place.
        classes: the detector's names in order, or none to keep the file's order.
        path: the instances file, for messages.
    """
    check_class_count("CLASSES", len(classes))
    own = [category["name"] for category in dataset.categories]
    if own != list(classes[: len(own)]) and classes:
        dataset = _relabelled(dataset, classes, path)
    spare = itertools.count(max((x.get("id", 0) for x in dataset.categories), default=0) + 1)
    categories = [
        category if category and "id" in category else _unlisted(next(spare), name)
        for category, name in itertools.zip_longest(dataset.categories, classes)
    ]
    return _without_namesakes(CocoSet(dataset.records, categories), path or "CLASSES")


def _unlisted(category_id: int, name: str) -> dict[str, Any]:
    return {"id": category_id, "name": name, "unlisted": True}


def _relabelled(dataset: CocoSet, classes: Sequence[str], path: str | None) -> CocoSet:
    """A class that the file does not list is left as an empty category."""
    labels = {name: label for label, name in enumerate(classes)}
    counts, categories = _box_counts(dataset), [dict[str, Any]() for _ in classes]
    new = [labels.get(category["name"]) for category in dataset.categories]
    # Of two categories with one name, the one with more boxes gives the class its id.
    for old in sorted(range(len(new)), key=counts.__getitem__):
        if (label := new[old]) is not None:
            categories[label] = dataset.categories[old]
        elif counts[old]:
            name = dataset.categories[old]["name"]
            raise ValueError(f"{path} has boxes of {name!r}, which is not among {list(classes)}")
    for record in dataset.records:
        for box in record.get("annotations", ()):
            box["category_id"] = new[box["category_id"]]
    return CocoSet(dataset.records, categories)


def _without_namesakes(dataset: CocoSet, where: str) -> CocoSet:
    """Roboflow adds a parent category, with no boxes, that may have the name of a real class."""
    groups: dict[str, list[int]] = {}
    for label, category in enumerate(dataset.categories):
        groups.setdefault(re.sub(r"[\s_]+", " ", category["name"]).casefold(), []).append(label)
    namesakes = [labels for labels in groups.values() if len(labels) > 1]
    counts = _box_counts(dataset) if namesakes else Counter()
    for labels in namesakes:
        real = max(labels, key=lambda label: (counts[label] > 0, label))
        for label in (x for x in labels if x != real and not counts[x]):
            category = dataset.categories[label]
            dataset.categories[label] = category | {"name": unused_name(label)}
            message = "%s: class %d has no boxes and the name of class %d, %r, so it is unused"
            logger.warning(message, where, label, real, category["name"])
    return dataset


def _box_counts(dataset: CocoSet) -> Counter[int]:
    return Counter(x["category_id"] for r in dataset.records for x in r.get("annotations", ()))
