"""Fit the noise for training without pixels to a detector's results on labelled images.

The detector should not have been trained on these images, and should report scores down to 0.3.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.structures import Boxes, pairwise_iou

from detcap.cli.outputs import check_outputs
from detcap.data import box_noise as noise
from detcap.data.layouts import true_boxes
from detcap.data.readers import load_detections
from detcap.data.readers.coco import read_instances
from detcap.structures import Record
from detcap.utils.files import write_whole
from detcap.utils.reading import id_key

MIN_SCORE = 0.3
_SIZES = len(noise.SIZE_EDGES) + 1
_HIT_IOU, _CONFUSION_IOU, _DUPLICATE_IOU = 0.25, 0.5, 0.1
_PRIOR = 10  # observations that a class-free estimate is worth
_FEW = 20  # a size bin with fewer boxes borrows those of the nearest sizes


class _Event(NamedTuple):
    """A detection, or a miss (score 0), with the box that explains it; or arrays of many."""

    image: Any
    kind: Any
    label: Any
    score: Any  # of a duplicate or stray: its share of the way up to its parent's
    box: np.ndarray
    parent: np.ndarray
    source: Any = -1  # a confusion's true class, or the kind of a repeat's parent


def fit_box_noise(
    records: Sequence[Record], detections: Mapping[Any, Sequence[Record]], names: Sequence[str]
) -> dict[str, Any]:
    """The content of a noise file.

    Args:
        records: images with their true boxes.
        detections: each image's, as `load_detections` gives them.
        names: the classes that the true boxes' labels index.
    """
    labels, found = {name: label for label, name in enumerate(names)}, []
    for image, record in enumerate(records):
        own = detections.get(id_key(record["image_id"]), ())
        known = [{**x, "label": labels[x["label"]]} for x in own if x["label"] in labels]
        found += _explain(image, record, known)
    if not any(event.score for event in found):
        raise ValueError(f"no detection on these images has a score of {MIN_SCORE} or more")
    events = _Event(*map(np.array, zip(*found, strict=True)))
    hit, false = events.kind <= noise.SEVERAL, events.kind == noise.FALSE
    absent = ~hit & (events.kind < noise.DUPLICATE)
    classes: dict[str, np.ndarray] = {}  # each has a last row for unknown classes

    logs = np.hstack([events.box[:, :2], np.log(events.box[:, 2:])])
    usual, logs = (logs[false] if false.any() else logs).mean(0), logs[false]
    typical = usual + np.stack(
        [_shrunk(events.label[false], x, names) for x in (logs - usual).T], 1
    )
    classes["false_box"] = np.hstack([typical[:, :2], np.exp(typical[:, 2:])])
    events.parent[false] = classes["false_box"][events.label[false]]

    parent_size, own_size = noise.size_bins(events.parent), noise.size_bins(events.box)
    size = np.where(absent, own_size, parent_size)
    groups = events.kind * _SIZES + size
    luck = _normal_scores(events.score, groups)
    shift = np.zeros(len(luck))
    for key, chosen in (("hit_shift", hit), ("false_shift", absent)):
        classes[key] = _shifts(events.label[chosen], luck[chosen], groups[chosen], names)
        shift[chosen] = classes[key][events.label[chosen]]

    repeats, classes["repeat_factor"] = _repeats(events, parent_size, own_size, len(names))
    kinds = {}
    for kind, name in enumerate(noise.KINDS):
        # With no example of a kind, a hit of the other kind stands in, or its rate is zero.
        chosen = events.kind == kind if (events.kind == kind).any() else hit
        cells = [_cell(chosen, size, s) for s in range(_SIZES)]
        seen = chosen & (events.score > 0) if (chosen & (events.score > 0)).any() else chosen
        offsets = [_offsets(events, _cell(seen, parent_size, s)) for s in range(_SIZES)]
        kinds[name] = {
            "scores": [_curve(events.score[cell], shift[cell]) for cell in cells],
            "offset": [centre for centre, _ in offsets],
            "spread": [spread for _, spread in offsets],
            "repeats": repeats[kind],
        }

    confusable, rates, pairs = _absent_rates(events, parent_size, len(records), len(names))
    entries = [
        {key: values[row] for key, values in (classes | rates).items()}
        | {key: _sparse(values[row], names) for key, values in pairs.items()}
        for row in range(len(names) + 1)
    ]
    together = (events.image * len(names) + events.label)[hit]
    fit = {
        "box_noise_version": noise.NOISE_VERSION,
        "images": len(records),
        "min_score": MIN_SCORE,
        "correlation": _correlation((luck - shift)[hit], together),
        "confusable": confusable,
        "kinds": kinds,
        "other": entries[-1],
        "classes": dict(zip(names, entries, strict=False)),
    }
    return _rounded(fit)


def _explain(image: int, record: Record, detections: Sequence[Record]) -> list[_Event]:
    """Sorts one image's detections into the kinds of `BoxNoise`, best score first."""
    truth, labels = true_boxes(record)
    scale = np.array([record["width"], record["height"]] * 2)
    kept = sorted((x for x in detections if x["score"] >= MIN_SCORE), key=lambda x: -x["score"])
    corners = np.array([x["box"] for x in kept]).reshape(-1, 4).clip(0, scale)
    on_truth, on_found = (
        pairwise_iou(Boxes(torch.tensor(corners)), Boxes(torch.tensor(x))).numpy()
        for x in (truth, corners)
    )
    truth, boxes = (x / scale @ noise.TO_CENTRES for x in (truth, corners))
    hit_kinds = np.minimum(np.bincount(labels)[labels] - 1, noise.SEVERAL)
    hits = np.zeros(len(labels))
    events: list[_Event] = []
    leaders: dict[int, dict[int, _Event]] = {}
    for i, (box, found) in enumerate(zip(boxes, kept, strict=True)):
        if min(box[2:]) <= 1e-9:
            continue
        label, score = found["label"], found["score"]
        better = leaders.setdefault(label, {})
        free = np.where((labels == label) & (hits == 0), on_truth[i], -1)
        # A present class's best box is a hit wherever it lies: the class was found.
        if free.max(initial=-1) >= (_HIT_IOU if better else 0):
            j = int(free.argmax())
            hits[j] = score
            event = better[i] = _Event(image, hit_kinds[j], label, score, box, truth[j])
        elif better:
            j = max(better, key=lambda k: (on_found[i, k], -abs(boxes[k] - box).sum()))
            kind = noise.DUPLICATE if on_found[i, j] >= _DUPLICATE_IOU else noise.STRAY
            share = (score - MIN_SCORE) / max(better[j].score - MIN_SCORE, 1e-9)
            event = _Event(image, kind, label, max(share, 1e-9), box, boxes[j], better[j].kind)
        elif on_truth[i].max(initial=0) >= _CONFUSION_IOU:
            j = int(on_truth[i].argmax())
            event = better[i] = _Event(
                image, noise.UNSURE_CONFUSION, label, score, box, truth[j], j
            )
        else:
            event = better[i] = _Event(image, noise.FALSE, label, score, box, box)
        events.append(event)

    # Only now is each true box's own score known.
    for i, event in enumerate(events):
        if event.kind == noise.UNSURE_CONFUSION:
            sure = int(hits[event.source] >= noise.SURE)
            events[i] = event._replace(kind=event.kind + sure, source=labels[event.source])
    missed = np.flatnonzero(hits == 0)
    return events + [_Event(image, hit_kinds[j], labels[j], 0, truth[j], truth[j]) for j in missed]


def _shrunk(labels: np.ndarray, values: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each class's mean, drawn towards zero."""
    rows = len(names) + 1
    return np.bincount(labels, values, rows) / (np.bincount(labels, minlength=rows) + _PRIOR)


def _shifts(
    labels: np.ndarray, luck: np.ndarray, cells: np.ndarray, names: Sequence[str]
) -> np.ndarray:
    """For each class, the shift of the normal variable that gives its boxes their mean rank."""
    shifts, expected = np.zeros(len(names) + 1), np.zeros(len(luck))
    pull = _PRIOR / (np.bincount(labels, minlength=len(shifts)) + _PRIOR)
    for _ in range(10):
        density = np.exp(-((noise.KNOTS - shifts[:, None]) ** 2) / 2)
        for own in (cells == cell for cell in np.unique(cells)):
            means = density @ _curve(luck[own], shifts[labels[own]]) / density.sum(1)
            expected[own] = means[labels[own]]
        shifts += _shrunk(labels, luck - expected, names) - pull * shifts
    return shifts


def _cell(chosen: np.ndarray, sizes: np.ndarray, size: int) -> np.ndarray:
    distances = abs(sizes - size)
    return chosen & (distances <= np.sort(distances[chosen])[:_FEW][-1])


def _normal_scores(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Each value's rank within its cell, as a standard normal variable."""
    ranks = np.zeros(len(values))
    for cell in np.unique(cells):
        own = values[cells == cell]
        below, up_to = (np.sort(own).searchsorted(own, side) for side in ("left", "right"))
        ranks[cells == cell] = (below + up_to) / (2 * len(own))
    return torch.special.ndtri(torch.from_numpy(ranks)).numpy()


def _curve(scores: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """The function of (normal + shift) whose values are distributed like `scores`."""
    shares = torch.special.ndtr(torch.from_numpy(noise.KNOTS[:, None] - shifts)).mean(1)
    return np.quantile(scores, shares.numpy())


def _offsets(events: _Event, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centre and scale of a logistic distribution of (x, y, log size, log aspect)."""
    boxes, parents = events.box[chosen], events.parent[chosen]
    width, height = np.log(boxes[:, 2:] / parents[:, 2:]).T
    moves = (boxes[:, :2] - parents[:, :2]) / parents[:, 2:]
    offsets = np.column_stack([moves, (width + height) / 2, (width - height) / 2])
    low, centre, high = np.quantile(offsets, [0.2, 0.5, 0.8], axis=0)
    return (low + centre + high) / 3, (high - low) / (2 * np.log(4))


def _correlation(values: np.ndarray, groups: np.ndarray) -> float:
    """Between two values of one group, each group counting once."""
    groups = np.unique(groups, return_inverse=True)[1]
    counts, sums, squares = (np.bincount(groups, values**power) for power in range(3))
    several = counts > 1
    if not squares[several].any():
        return 0.0
    products = (sums**2 - squares)[several] / (counts * (counts - 1))[several]
    return float(np.clip(products.sum() / (squares / counts)[several].sum(), 0, 1))


def _repeats(
    events: _Event, parent_size: np.ndarray, own_size: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Duplicates and strays for each box, by its kind and size, and each class's factor on them."""
    repeat = events.kind >= noise.DUPLICATE
    leader = ~repeat & (events.score > 0)
    # Both kinds of confusion share a rate.
    merged = np.array(
        [*range(noise.SURE_CONFUSION), noise.UNSURE_CONFUSION, *range(noise.FALSE, 7)]
    )
    cells = merged[events.kind[leader]], own_size[leader]
    apart = events.kind[repeat] - noise.DUPLICATE
    counts = _count((len(merged), _SIZES, 2), (events.source[repeat], parent_size[repeat], apart))
    rates = counts / (_count((len(merged), _SIZES), cells)[..., None] + 1)
    expected = _count((classes + 1, 2), events.label[leader], rates[cells])
    seen = _count((classes + 1, 2), (events.label[repeat], apart))
    return rates[merged], (seen + _PRIOR) / (expected + _PRIOR)


def _absent_rates(
    events: _Event, parent_size: np.ndarray, images: int, classes: int
) -> tuple[np.ndarray, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """How often absent classes are reported: by the true box, by class, and by pair of classes."""
    hit, false = events.kind <= noise.SEVERAL, events.kind == noise.FALSE
    confused = ~hit & (events.kind < noise.FALSE)
    owners = events.image[hit], events.label[hit]
    counts = _count((images, classes + 1), owners)
    present, absent = (counts > 0).astype(float), (counts[:, :-1] == 0).astype(float)

    # Each present class counts once, however many boxes it has.
    cells, weights = ((events.score[hit] >= noise.SURE) * 1, parent_size[hit]), 1 / counts[owners]
    sure = events.kind[confused] - noise.UNSURE_CONFUSION
    seen = _count((2, _SIZES), (sure, parent_size[confused]))
    expected = _count((2, _SIZES), cells, weights) * confused.sum() / max(weights.sum(), 1)
    confusable = (seen + 1) / (expected + 1)
    exposure = _count(counts.shape, owners, weights * confusable[cells])
    seen = _count((classes + 1, classes), (events.source[confused], events.label[confused]))
    chances = exposure.T @ absent
    pooled = seen.sum(0) / (chances.sum(0) + 1)

    # Expectation-maximisation shares each false box among the present classes and the background.
    reported = _count(absent.shape, (events.image[false], events.label[false]))
    present[:, -1] = 1
    brings, occasions = np.ones((classes + 1, classes)), present.T @ absent + _PRIOR
    for _ in range(10):
        brings *= present.T @ (reported / (present @ brings + 1e-12)) / occasions
    for _ in range(3):  # restores what the prior took, and that two draws of a class count once
        brings *= reported.sum() / max((-np.expm1(-present @ brings) * absent).sum(), 1e-12)
    background, brings[-1] = brings[-1].copy(), 0
    rates = {
        "false_rate": np.append(background, background.mean()),
        "confusion_rate": np.append(pooled, pooled.mean()),
        "pooled_weight": _PRIOR / (exposure.sum(0) + _PRIOR),
    }
    return confusable, rates, {"taken_for": seen / (chances + _PRIOR), "brings": brings}


def _count(shape: tuple[int, ...], index: Any, weights: Any = 1) -> np.ndarray:
    counts = np.zeros(shape)
    np.add.at(counts, index, weights)
    return counts


def _sparse(rates: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    return {names[label]: rates[label] for label in np.flatnonzero(rates >= 2e-4).tolist()}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(x) for key, x in value.items()}
    if isinstance(value, list | np.ndarray):
        return [_rounded(x) for x in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", help="true boxes, in COCO's format")
    parser.add_argument("results", help="the detector's boxes, in COCO's results format")
    parser.add_argument("output", help="the JSON file to write")
    parser.add_argument("--classes", metavar="FILE", help="names for the results' class numbers")
    parser.add_argument("--overwrite", action="store_true", help="replace OUTPUT")
    args = parser.parse_args()
    try:
        inputs = [args.instances, args.results, args.classes]
        check_outputs([("OUTPUT", args.output)], inputs, args.overwrite)
        truth = read_instances(args.instances)
        names = {category["id"]: category["name"] for category in truth.categories}
        found = load_detections(args.results, names, truth.records, classes=args.classes)
        fit = fit_box_noise(truth.records, found, list(names.values()))
        with write_whole(args.output) as file:
            file.write(json.dumps(fit, separators=(",", ":")).encode() + b"\n")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
