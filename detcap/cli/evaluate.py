"""`detcap evaluate`"""

import argparse
import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from ..config import one_of
from ..data.readers.results import field, match_results
from ..data.readers.sources import load_dataset
from ..evaluation.boxes import score_detections
from ..evaluation.judge import ObjectTruth, judge
from ..evaluation.novel import PAPERS_CLASSES
from ..evaluation.scores import DEFAULT_METRICS, METRICS, Scorer, read_documents
from ..evaluation.spice import spice_command
from ..evaluation.table import format_table
from ..evaluation.uncertainty import compare
from ..predict.result import read_caption
from ..structures import Caption, Record
from ..text.lexicon import build_lexicon
from ..utils.files import write_json
from ..utils.outputs import GALLERY, SCORES, check_arguments
from ..visualization.gallery import write_worst_first

logger = logging.getLogger(__name__)

_GALLERY_IMAGES = 500
_INPUTS = "captions results instances detections compare synonyms document_frequencies"


def run(args: argparse.Namespace) -> None:
    """Score a results file, print the table, and write the reports that were asked for."""
    metrics = [one_of("--metrics", name, METRICS) for name in args.metrics or DEFAULT_METRICS]
    _check(args, metrics)
    documents = read_documents(args.document_frequencies)
    dataset = load_dataset(args.captions, args.images, args.instances)
    written = _read(args.results, dataset.records, args.subset)
    other = _read(args.compare, dataset.records, args.subset) if args.compare else written
    if differing := set(written) ^ set(other):
        raise ValueError(f"--compare needs the same images, but only one has {differing.pop()!r}")
    records = {record["image_id"]: record for record in dataset.records}

    held_out = PAPERS_CLASSES if args.held_out == [] else args.held_out or ()
    classes = [category["name"] for category in dataset.categories] or list(held_out)
    truth = None
    if classes:
        truth = ObjectTruth(classes, build_lexicon(classes, args.synonyms or ""), held_out)
    results: dict[str, Any] = {}
    if args.detections:
        results["bbox"] = score_detections(args.detections, dataset, written)
    references = {image: records[image]["captions"] for image in written}
    with contextlib.closing(Scorer(references, metrics, documents=documents)) as scorer:
        families, scores = judge(scorer, records, written, truth)
        results |= families
        if args.compare and "CIDEr" in scores.by_image:
            theirs = scorer.score({image: x[0].text for image, x in other.items()}, ["CIDEr"])
            difference = compare(scores.by_image["CIDEr"], theirs.by_image["CIDEr"])
            results["comparison"] = {"other's CIDEr": theirs.totals["CIDEr"], **difference}

    print(format_table({f"{len(written)} images": results}))
    print(f"Tokenizer: {scorer.tokenizer}")
    if args.json:
        about = {
            "version": 1,
            "images": len(written),
            "tokenizer": scorer.tokenizer,
            "files": _inputs(args),
        }
        write_json(args.json, results | about)
    if args.html:
        write_worst_first(args.html, records, written, scores.by_image, _GALLERY_IMAGES)


def _inputs(args: argparse.Namespace) -> dict[str, str]:
    return {key: getattr(args, key) for key in _INPUTS.split() if getattr(args, key)}


def _check(args: argparse.Namespace, metrics: Sequence[str]) -> None:
    needs = {"--detections": args.instances, "--html": args.images, "--compare": "CIDEr" in metrics}
    for (option, given), what in zip(
        needs.items(), ("--instances", "--images", "CIDEr"), strict=True
    ):
        if getattr(args, option[2:]) and not given:
            raise ValueError(f"{option} needs {what}")
    check_arguments(args, json=SCORES, html=GALLERY)
    if "SPICE" in metrics:
        spice_command()


def _read(path: str, records: Sequence[Record], subset: bool) -> dict[Any, list[Caption]]:
    """Each image's captions. Of several heads, the first one's."""
    entries, written = match_results(path, records, subset), {}
    for image in (x["image_id"] for x in records if x["captions"] and x["image_id"] in entries):
        entry, where = entries[image], entries[image]["where"]
        if "captions" not in entry:
            written[image] = [Caption(field(where, entry, "caption", str), 0.0, "")]
            continue
        try:
            captions = list(map(read_caption, entry["captions"]))
            written[image] = [x for x in captions if x.head == captions[0].head] or [captions[0]]
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):
            raise ValueError(f'{where} has "captions" that are not in detcap\'s format') from None
    if len(written) < len(entries):
        logger.warning("%d results are for images without references", len(entries) - len(written))
    if not written:
        raise ValueError(f"{path} has no result for an image with references")
    return written
