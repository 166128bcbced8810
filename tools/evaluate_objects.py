"""Measure `--objects`: how often captions name a photo's subject, and what it does to other photos.

The names file maps each file name to {"names": [...]}, the words that are accepted for its subject.
"""

import argparse
import json
import os
import re
import time
from collections.abc import Iterable, Sequence
from statistics import mean
from typing import Any

from detcap import Captioner
from detcap.data.readers.coco import read_captions
from detcap.data.readers.detections import category_names, detections_for
from detcap.structures import Record
from detcap.text.cider import CiderD
from detcap.text.inflection import both_numbers
from detcap.text.tokenizer import tokenize

ABSENT = 5
LISTS = "plain", "lvis", "own"


def names_any(text: str, names: Iterable[str]) -> bool:
    """Whether a text has one of the names as whole words, in either number."""
    forms = {form for name in names for form in both_numbers(name.lower())}
    return any(re.search(rf"\b{re.escape(form)}\b", text.lower()) for form in forms)


def absent_names(names: Sequence[str], references: Sequence[str], position: int) -> list[str]:
    """Five names that no reference has. Photos take turns, so that all names are tried."""
    start = position * ABSENT % len(names)
    turned = [*names[start:], *names[:start]]
    return [name for name in turned if not names_any(" . ".join(references), [name])][:ABSENT]


def on_subjects(
    captioner: Captioner, accepted: dict[str, list[str]], lists: Iterable[str] = LISTS
) -> dict[str, float]:
    """The share of captions that name the subject, and their time.

    Args:
        captioner: the model, with its object finder.
        accepted: for each photo, the names of its subject.
        lists: among "plain" (no list), "lvis" and "own" (the photos' first names).
    """
    own, figures = [names[0] for names in accepted.values()], {}
    for key in lists:
        objects = {"plain": None, "lvis": "lvis", "own": own}[key]
        captioner(next(iter(accepted)), objects=objects)  # loads and embeds
        start = time.process_time()
        texts = [result.text for result in captioner.stream(list(accepted), objects=objects)]
        figures[f"{key}: CPU seconds a photo"] = (time.process_time() - start) / len(texts)
        figures[f"{key}: % named"] = 100 * mean(map(names_any, texts, accepted.values()))
    return figures


def on_others(
    captioner: Captioner,
    records: Sequence[Record],
    boxes: Sequence[Any],
    names: Sequence[str],
    cider: CiderD,
) -> dict[str, float]:
    """The CIDEr that LVIS costs on captioned photos, and how many gain an absent thing's name.

    Args:
        captioner: the model, with its object finder.
        records: the photos and their references.
        boxes: each photo's detections, or None to run the detector.
        names: of things that the photos are unlikely to show.
        cider: holds the references' document frequencies.
    """
    photos, references = [x["file_name"] for x in records], [x["captions"] for x in records]
    plain, lvis = (
        [x.text for x in captioner.stream(photos, detections=boxes, objects=objects)]
        for objects in (None, "lvis")
    )
    lost, gained = [], []
    for i, truth in enumerate(references):
        before, after = cider.scores([tokenize(plain[i]), tokenize(lvis[i])], _tokens(truth))
        lost.append(before - after)
        absent = absent_names(names, truth, i)
        text = captioner(photos[i], detections=boxes[i], objects=absent).text
        gained.append(any(names_any(text, [x]) and not names_any(plain[i], [x]) for x in absent))
    return {"lvis: CIDEr lost": 100 * mean(lost), "absent: % gained": 100 * mean(gained)}


def _tokens(texts: Iterable[str]) -> list[list[str]]:
    return list(map(tokenize, texts))


def _read(path: str) -> Any:
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photos", help="the folder of photos of things outside the model's classes")
    add("names", help="the names file")
    add("--lists", nargs="+", choices=LISTS, default=LISTS, help="those to try on the photos")
    add("--others", nargs=2, metavar=("DIR", "CAPTIONS"), help="more photos, and COCO captions")
    add("--count", type=int, help="use only the first of the others, by file name")
    add("--detections", metavar="FILE", help="the others' boxes, to save the detector's time")
    for flag in "--weights", "--object-detector", "--object-classifier":
        add(flag, help="as for `detcap caption`")
    args = parser.parse_args(arguments)
    models = {key: getattr(args, key) for key in ("object_detector", "object_classifier")}
    captioner = Captioner.from_pretrained(args.weights, **models)
    accepted = {os.path.join(args.photos, k): x["names"] for k, x in _read(args.names).items()}
    figures = on_subjects(captioner, accepted, args.lists)
    if args.others:
        folder, path = args.others
        records = sorted(read_captions(path, _read(path)), key=lambda x: x["file_name"])
        cider = CiderD(_tokens(x["captions"]) for x in records)
        records = [x | {"file_name": os.path.join(folder, x["file_name"])} for x in records]
        records, language = records[: args.count], captioner.model.language
        boxes: Sequence[Any] = [None] * len(records)
        if args.detections:
            labels = category_names(language.class_names, language.category_ids)
            boxes = detections_for(args.detections, [x["file_name"] for x in records], labels)
        own = [names[0] for names in accepted.values()]
        figures |= on_others(captioner, records, boxes, own, cider)
    print(json.dumps({key: round(value, 2) for key, value in figures.items()}, indent=1))


if __name__ == "__main__":
    main()
