"""A detector's errors, applied to true boxes, so that a head can train without pixels."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..utils.files import check_version
from ..utils.reading import read_json

NOISE_VERSION = 1
SHIPPED = {"detr": os.path.join(os.path.dirname(__file__), "detr_noise.json")}

KINDS = (
    "hit_alone",  # on the only true box of its class
    "hit_among_several",
    "confusion_unsure",  # an absent class on a true box whose own score is under SURE
    "confusion_sure",
    "false",  # an absent class, on no true box
    "duplicate",  # overlaps a better box of its class
    "stray",  # lies apart from the better boxes of its class
)
ALONE, SEVERAL, UNSURE_CONFUSION, SURE_CONFUSION, FALSE, DUPLICATE, STRAY = range(len(KINDS))
SURE = 0.9
SIZE_EDGES = np.array([0.03, 0.06, 0.12, 0.25, 0.5])
"""Between the size bins. A box's size is the square root of its share of the image."""
KNOTS = np.linspace(-4, 4, 65)
"""A score is a function of a normal variable, stored at these values."""

_STEPS = 1024
# (x, y, log size, log aspect) -> (x, y, log width, log height)
_TO_SIDES = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, -1]], float)
_TO_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
TO_CENTRES = np.linalg.inv(_TO_CORNERS)


class BoxNoise:
    """Turns an image's true boxes into what a detector would report, using `np.random`.

    Each true box is missed, or found with a score and an offset. Absent classes appear on true
    boxes (confusions) and elsewhere (false boxes). Any of these may then be repeated with a lower
    score (duplicates and strays).

    Args:
        class_names: the classes that labels index. Those that the fit does not know by name
            get its class-free estimates.
        source: "detr", or a file that tools/fit_box_noise.py wrote.
    """

    def __init__(self, class_names: Sequence[str], source: str = "detr") -> None:
        fit = read_json(SHIPPED.get(source, source))
        if not isinstance(fit, dict) or not isinstance(fit.get("box_noise_version"), int):
            raise ValueError(
                f"{source} is not a fit of box noise; tools/fit_box_noise.py makes one"
            )
        check_version(source, "box noise", fit["box_noise_version"], NOISE_VERSION)
        try:
            self._read_kinds(fit)
            self._read_classes(fit, class_names)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{source} is damaged ({error!r}); fit it again") from error

    def _read_kinds(self, fit: dict[str, Any]) -> None:
        kinds, steps = [fit["kinds"][name] for name in KINDS], np.linspace(-4, 4, _STEPS)
        self._floor, self._shared = float(fit["min_score"]), float(fit["correlation"]) ** 0.5
        self._scores = np.array([[np.interp(steps, KNOTS, x) for x in k["scores"]] for k in kinds])
        self._offsets = np.array([kind["offset"] for kind in kinds])
        self._spreads = np.array([kind["spread"] for kind in kinds])
        self._repeats = np.array([kind["repeats"] for kind in kinds[:DUPLICATE]])
        self._confusable = np.array(fit["confusable"])

    def _read_classes(self, fit: dict[str, Any], names: Sequence[str]) -> None:
        known, other = fit["classes"], fit["other"]
        entries = [known.get(name, other) for name in names]
        self._hit_shift, self._false_shift, self._repeat_factor, self._typical = (
            np.array([entry[key] for entry in entries])
            for key in ("hit_shift", "false_shift", "repeat_factor", "false_box")
        )
        # More classes share the errors; they do not multiply them.
        share = min(1, len(known) / max(len(names), 1))
        self._background = share * np.array([entry["false_rate"] for entry in entries])
        pooled = share * np.array([entry["confusion_rate"] for entry in entries])

        rows = {name: row for row, name in enumerate(known)}
        self._rows = np.array([rows.get(name, len(rows)) for name in names], int)
        sources = [*known.values(), other]
        self._confusions, self._brings = (
            np.array([[source[key].get(name, 0.0) for name in names] for source in sources])
            for key in ("taken_for", "brings")
        )
        self._confusions += np.outer([source["pooled_weight"] for source in sources], pooled)

    def __call__(
        self, boxes: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Boxes, scores and labels, best score first.

        Boxes, given and returned, are (N, 4) corners as fractions of the image.
        """
        boxes = boxes @ TO_CENTRES
        sizes, counts = size_bins(boxes), np.bincount(labels)
        peers = counts[labels]
        kinds = np.minimum(peers - 1, SEVERAL)
        # The boxes of one class tend to be found or missed together.
        luck = self._shared * np.random.standard_normal(len(counts))[labels]
        luck += np.random.normal(0, (1 - self._shared**2) ** 0.5, len(labels))
        scores = self._score(kinds, sizes, luck + self._hit_shift[labels])

        sure = (scores >= SURE).astype(int)
        parents, absent = self._absent(labels, self._confusable[sure, sizes] / peers, counts)
        if len(absent):
            placed = np.concatenate([boxes, self._typical[absent]])
            apart = parents == len(labels)
            placed = placed[parents + apart * np.arange(len(absent))]
            causes = np.concatenate([sure + UNSURE_CONFUSION, [FALSE]])[parents]
            boxes, kinds = np.concatenate([boxes, placed]), np.concatenate([kinds, causes])
            sizes = size_bins(boxes)
        boxes = self._move(boxes, kinds, sizes)
        sizes = size_bins(boxes)
        if len(absent):
            luck = np.random.standard_normal(len(absent)) + self._false_shift[absent]
            scores = np.concatenate([scores, self._score(causes, sizes[len(labels) :], luck)])
            labels = np.concatenate([labels, absent])

        rates = self._repeats[kinds, sizes] * self._repeat_factor[labels]
        parents, apart = _draw(rates * (scores >= self._floor)[:, None])
        if len(parents):
            kinds, sizes = DUPLICATE + apart, sizes[parents]
            shares = self._score(kinds, sizes, np.random.standard_normal(len(parents)))
            boxes = np.concatenate([boxes, self._move(boxes[parents], kinds, sizes)])
            lower = self._floor + shares * (scores[parents] - self._floor)
            scores = np.concatenate([scores, lower])
            labels = np.concatenate([labels, labels[parents]])

        order = (-scores).argsort()[: np.count_nonzero(scores >= self._floor)]
        return _unit(boxes[order] @ _TO_CORNERS), scores[order], labels[order]

    def _absent(
        self, labels: np.ndarray, weights: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The absent classes to report, each with its true box or, for none, len(labels)."""
        present = counts.nonzero()[0]
        elsewhere = self._background + self._brings[self._rows[present]].sum(0)
        on_boxes = self._confusions[self._rows[labels]] * weights[:, None]
        rates = np.concatenate([on_boxes, elsewhere[None]])
        rates[:, present] = 0
        return _draw(rates)

    def _score(self, kinds: np.ndarray, sizes: np.ndarray, luck: np.ndarray) -> np.ndarray:
        steps = _unit(luck / 8 + 0.5) * (_STEPS - 1)
        return self._scores[kinds, sizes, steps.astype(int)]

    def _move(self, boxes: np.ndarray, kinds: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        draws = np.random.logistic(size=boxes.shape) * self._spreads[kinds, sizes]
        offsets = (self._offsets[kinds, sizes] + draws) @ _TO_SIDES
        centres = boxes[:, :2] + offsets[:, :2] * boxes[:, 2:]
        sides = np.minimum(boxes[:, 2:] * np.exp(offsets[:, 2:]), 1.0)
        # Pushed inside the image, since clipping would shrink them.
        return np.concatenate([np.minimum(np.maximum(centres, sides / 2), 1 - sides / 2), sides], 1)


def size_bins(boxes: np.ndarray) -> np.ndarray:
    """The size bin of each (centre x, centre y, width, height), in fractions of the image."""
    return SIZE_EDGES.searchsorted(np.sqrt(boxes[:, 2] * boxes[:, 3]))


def _draw(rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns of events, whose number in each cell is Poisson with that cell's rate."""
    ends = rates.cumsum()
    total = ends[-1] if len(ends) else 0.0
    cells = ends.searchsorted(np.random.random(np.random.poisson(total)) * total, "right")
    return np.divmod(cells, rates.shape[1])


def _unit(values: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(values, 0.0), 1.0)  # several times faster than clip
