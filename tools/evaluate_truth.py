"""Measure how true a model's captions are, beyond what `detcap evaluate` scores.

    evaluate_truth.py wording captions.json results.jsonl   # gender, and the pet phrase
    evaluate_truth.py ratings PHOTOS ratings.json           # confidence against people's ratings

The ratings file maps each file name to a list of {"caption", "ratings"}.
"""

import argparse
import json
import os
from collections.abc import Sequence

import numpy as np

from detcap import Captioner
from detcap.data.readers.coco import read_captions
from detcap.modeling.tagger import GENDERED
from detcap.text.tokenizer import tokenize
from detcap.utils.reading import read_json


def kendall_tau_c(first: Sequence[float], second: Sequence[float]) -> float:
    """Stuart's τc, from -1 to 1."""
    signs = [np.sign(np.subtract.outer(x, x)) for x in (first, second)]
    levels = min(len(set(first)), len(set(second)))
    return float((signs[0] * signs[1]).sum() * levels / (len(first) ** 2 * (levels - 1)))


def genders(*texts: str) -> set[int]:
    """The genders that some word of the texts has."""
    words = {word for text in texts for word in tokenize(text)}
    return {i for i, listed in enumerate(GENDERED) if words.intersection(listed.split())}


def wording(texts: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Of gendered captions whose references have one gender, how many have the other; and more."""
    pairs = [(genders(x), genders(*y)) for x, y in zip(texts, references, strict=True)]
    wrong = [own != theirs for own, theirs in pairs if own and len(theirs) == 1]
    return {
        "gendered captions whose references agree": len(wrong),
        "of which contradict them": sum(wrong),
        '% with "on top of"': 100 * np.mean(["on top of" in x for x in texts]).item(),
        "words used": len({word for text in texts for word in tokenize(text)}),
    }


def agreement(captioner: Captioner, folder: str, rated: dict[str, list[dict]]) -> dict[str, float]:
    """Kendall's τc, times 100, over all single ratings."""
    rows = []
    for name, entries in rated.items():
        scored = captioner.score(os.path.join(folder, name), [x["caption"] for x in entries])
        for caption, entry in zip(scored, entries, strict=True):
            rows += [(caption.confidence, caption.score, x) for x in entry["ratings"]]
    confidences, scores, ratings = zip(*rows, strict=True)
    found = {"log-probability": scores} | (
        {} if None in confidences else {"confidence": confidences}
    )
    return {key: 100 * kendall_tau_c(x, ratings) for key, x in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=["wording", "ratings"])
    parser.add_argument("files", nargs=2)
    parser.add_argument("--weights", default="starter")
    args = parser.parse_args()
    first, second = args.files
    if args.measure == "ratings":
        figures = agreement(Captioner.from_pretrained(args.weights), first, read_json(second))
    else:
        listed = read_captions(first, read_json(first))
        references = {os.path.basename(x["file_name"]): x["captions"] for x in listed}
        with open(second, encoding="utf-8") as file:
            records = list(map(json.loads, file))
        theirs = [references[os.path.basename(x["file"])] for x in records]
        figures = wording([x["captions"][0]["text"] for x in records], theirs)
    for key, value in figures.items():
        print(f"{key}: {value:.4g}")


if __name__ == "__main__":
    main()
