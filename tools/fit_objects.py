"""Fit the weights in detcap/predict/objects/rules.py, on COCO's classes held out in turn.

FOLDER has images/ and annotations/{instances,captions}_{train,val}.json.
"""

import argparse
import json
import math
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_area, box_iou

from detcap.data.layouts import true_boxes
from detcap.data.photos import read_photo
from detcap.data.readers.coco import read_captions, read_instances
from detcap.modeling.detectors.owl import Owl
from detcap.modeling.encoders.siglip import SiglipImages, SiglipTexts
from detcap.predict.objects import rules
from detcap.predict.objects.catalog import Catalog
from detcap.runtime.execution import Execution
from detcap.structures import Record
from detcap.text.inflection import both_numbers
from detcap.text.language import Language
from detcap.text.names import read_names
from detcap.utils.reading import read_json

LISTS = "1 to 20 names", "70 names", "lvis"
# What a false thing costs, against a missed one. Chosen on val.
COSTS = {"WITH_CLASSIFIER": 1.5, "ALONE": 0.5}


class Case(NamedTuple):
    """A picture with one list of T things."""

    kind: str
    seen: rules.Evidence
    on_it: Tensor  # (N,) which boxes are on the class that was held out and listed
    its_names: Tensor  # (T,)
    unsure: Tensor  # (T,) other things that may be there, though they have no true box
    is_subject: bool


def read(folder: str, part: str) -> tuple[list[Record], list[str]]:
    """A part's photos with their boxes and captions, and the names of the classes."""
    found = read_instances(os.path.join(folder, "annotations", f"instances_{part}.json"))
    path = os.path.join(folder, "annotations", f"captions_{part}.json")
    texts = {x["image_id"]: x["captions"] for x in read_captions(path, read_json(path))}
    records = [x | {"captions": texts[x["image_id"]]} for x in found.records]
    for record in records:
        record["file_name"] = os.path.join(folder, "images", record["file_name"])
    return records, [x["name"] for x in found.categories]


def frames(records: Sequence[Record], count: int) -> Iterator[tuple[Record, Tensor, int | None]]:
    """Whole photos, then as many crops around a true box, with that box's class."""
    rng = random.Random(0)
    large = [
        (record, torch.tensor(box), int(label))
        for record in records
        for box, label in zip(*true_boxes(record), strict=True)
        if (box[2:] - box[:2]).prod() > 100**2
    ]
    counts = Counter(label for *_, label in large)
    large.sort(key=lambda x: rng.expovariate(1 / counts[x[2]]))  # all classes alike
    for record in records[:count]:
        yield record, torch.tensor([0, 0, record["width"], record["height"]]), None
    for record, box, label in large[:count]:
        margins = torch.tensor([x * rng.uniform(0, 0.4) for x in (-1, -1, 1, 1)])
        frame = (box + margins * (box[2:] - box[:2]).repeat(2)).long().clamp(min=0)
        yield record, frame.minimum(torch.tensor([record["width"], record["height"]] * 2)), label


def cases(
    records: Sequence[Record], count: int, catalog: Catalog, language: Language
) -> Iterator[Case]:
    """Each picture with each kind of list, both with one of its classes listed and without.

    Args:
        records, count: as for `frames`.
        catalog: of LVIS.
        language: the catalog's. People are never held out.
    """
    rng, lexicon, classes = random.Random(0), language.lexicon, len(language.class_names)
    mentions = map(lexicon.lookup, catalog.things)
    category = torch.tensor([*range(classes), *(x.category if x else -1 for x in mentions)])
    forms = [[f" {x} " for x in both_numbers(name.lower())] for name in catalog.things]
    person = language.class_index("person", "the instances")
    for record, frame, subject in frames(records, count):
        crop = read_photo(record["file_name"]).crop(tuple(frame.tolist()))
        seen = catalog.look(torch.from_numpy(np.array(crop)).permute(2, 0, 1))
        assert seen.fits is not None
        boxes, labels = map(torch.tensor, true_boxes(record))
        boxes = ((boxes - frame[:2].repeat(2)) / torch.tensor(crop.size * 2)).clamp(0, 1).float()
        boxes, labels = boxes[box_area(boxes) > 0], labels[box_area(boxes) > 0]
        said = Counter(c for x in record["captions"] for c in {m.category for m in lexicon.find(x)})
        text = f" {' '.join(language.words(' '.join(record['captions'])))} "
        unsure = torch.tensor([False] * classes + [any(x in text for x in own) for own in forms])
        unsure |= torch.isin(category, labels)
        absent = [i for i in (~unsure).nonzero()[:, 0].tolist() if i != person]
        there = [c for c in labels.unique().tolist() if c != person and subject in (c, None)]
        chosen = rng.choices(there, [1 + said[c] for c in there]) if there else []
        # In the last turn its things are neither known nor listed, which LVIS's always are.
        turns: list[tuple[list[int], list[int]]] = [(chosen, [])] if chosen else []
        turns += [([], []), ([], labels.tolist())]
        for held, unknown in turns:
            own = torch.tensor(held).long()
            overlaps = box_iou(seen.boxes, boxes[torch.isin(labels, own)])
            on_it = (overlaps > rules.SAME_PLACE).any(1)
            is_subject = any(c == subject or 2 * said[c] > len(record["captions"]) for c in held)
            lists = [rng.sample(absent, n - len(held)) for n in (round(20 ** rng.random()), 70)]
            lists += [] if unknown else [list(range(classes, len(category)))]
            for kind, others in zip(LISTS, lists, strict=False):
                things = torch.tensor(held + others)
                rivals = sorted(set(range(classes)) - {*held, *others, *unknown})
                columns = torch.cat([torch.tensor(rivals), things])
                scores, fits = seen.scores[:, columns], seen.fits[:, columns]
                evidence = rules.Evidence(len(rivals), seen.boxes, scores, fits)
                its = torch.isin(category[things], own)
                yield Case(kind, evidence, on_it, its, unsure[things] & ~its, is_subject)


def fit(train: Sequence[Case], cost: float) -> rules.Weights:
    """The likeliest weights of a choice among each picture's boxes and naming nothing."""
    names, terms = zip(*(rules.box_terms(x.seen) for x in train), strict=True)
    right = torch.stack([x.on_it for x in train])
    unsure = torch.stack([x.unsure[own] for x, own in zip(train, names, strict=True)]) & ~right
    # A short list says what matters. From a long one, only the subject must be named.
    must = torch.tensor([x.is_subject or x.kind == LISTS[0] for x in train]) & right.any(1)
    # A thing that has no box at all teaches nothing.
    costs = right.any(1) + cost * torch.tensor([not x.its_names.any() for x in train])
    good, inputs = torch.cat([right, ~must[:, None]], 1), torch.stack(terms)
    weights = torch.zeros(inputs.shape[2], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = F.pad((inputs @ weights).masked_fill(unsure, -torch.inf), (0, 1))
        value = logits.logsumexp(1) - logits.masked_fill(~good, -torch.inf).logsumexp(1)
        (total := (costs * value).mean()).backward()
        return total

    optimizer.step(loss)
    fitted = rules.Weights([round(x, 2) for x in weights.tolist()], math.inf)
    repeats = []
    for case in train:
        found = rules.find_things(case.seen, rules.THRESHOLD, fitted)
        same = [x for x in found[1:] if x.name == found[0].name and case.its_names[x.name]]
        repeats += [(found[0].logit - x.logit, bool(case.on_it[x.box])) for x in same]
    # As many further boxes as leaves most of them right.
    gaps, hits = torch.tensor([(0, True), *sorted(repeats)]).T
    return fitted._replace(repeat=round(float(gaps[(2 * hits - 1).cumsum(0) > 0].max()), 2))


def measure(val: Sequence[Case], weights: rules.Weights) -> dict[str, float]:
    """Percentages for each kind of list."""
    events: dict[str, list[bool]] = defaultdict(list)
    for case in val:
        found = rules.find_things(case.seen, rules.THRESHOLD, weights)
        right = [bool(case.on_it[x.box] and case.its_names[x.name]) for x in found]
        if case.is_subject:
            events[f"{case.kind}: subject found"].append(any(right[:1]))
        if not case.its_names.any():
            events[f"{case.kind}: false thing"].append(any(not case.unsure[x.name] for x in found))
    return {key: round(100 * mean(values), 1) for key, values in sorted(events.items())}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("--photos", type=int, nargs=2, default=(300, 130), help="train's and val's")
    args = parser.parse_args(arguments)
    (train, classes), (val, _) = read(args.folder, "train"), read(args.folder, "val")
    language = Language.from_captions([x["captions"] for x in train], classes)
    dtype = Execution().dtype(torch.device("cpu"), training=False)
    with torch.no_grad():
        classifier = SiglipImages(), SiglipTexts(dtype=dtype)
        catalog = Catalog(read_names("lvis"), language, Owl(dtype=dtype), classifier)
        counts = zip((train, val), args.photos, strict=True)
        parts = [list(cases(*x, catalog, language)) for x in counts]
    alone = [[x._replace(seen=x.seen._replace(fits=None)) for x in part] for part in parts]
    for name, (fitting, held) in {"WITH_CLASSIFIER": parts, "ALONE": alone}.items():
        weights = fit(fitting, COSTS[name])
        print(f"{name} = {weights}", json.dumps(measure(held, weights), indent=1), sep="\n")


if __name__ == "__main__":
    main()
