"""`detcap evaluate`"""

import argparse
import contextlib
import logging
import os
from collections.abc import Sequence
from typing import Any

from ..data.readers import Keys, load_dataset, match_results
from ..evaluation.boxes import score_detections
from ..evaluation.families import ObjectSettings, score_system
from ..evaluation.novel import PAPERS_CLASSES
from ..evaluation.scores import DEFAULT_METRICS, Scorer, check_metrics, read_documents
from ..evaluation.table import format_table
from ..evaluation.uncertainty import compare
from ..predict.result import read_caption
from ..structures import Caption, Record
from ..text.lexicon import build_lexicon
from ..utils.files import identity, write_json
from ..visualization.gallery import write_worst_first
from .outputs import check_arguments

logger = logging.getLogger(__name__)

_GALLERY_IMAGES = 500
_INPUTS = "captions", "instances", "detections", "compare", "synonyms", "document_frequencies"

Written = dict[Any, list[Caption]]


def run(args: argparse.Namespace) -> None:
    """Score results files, print one table, and write the reports that were asked for."""
    metrics = args.metrics or DEFAULT_METRICS
    _check(args, metrics)
    documents = read_documents(args.document_frequencies)
    # One option serves both files, so a file that lacks the key is read as usual.
    keys = Keys(args.caption_key, args.photo_key, optional=True)
    in_one_file = identity(args.captions) in map(identity, args.results)
    reference_keys = Keys(None, args.photo_key, optional=True) if in_one_file else keys
    dataset = load_dataset(args.captions, args.images, args.instances, keys=reference_keys)
    records = {record["image_id"]: record for record in dataset.records}
    systems = _read_systems(args, dataset.records, keys)
    first, written = args.results[0], systems[args.results[0]]
    objects = _object_settings(args, [category["name"] for category in dataset.categories])
    results: dict[str, dict[str, Any]] = {path: {} for path in args.results}
    if args.detections:
        results[first]["bbox"] = score_detections(args.detections, dataset, written, args.classes)

    references, scores = {image: records[image]["captions"] for image in written}, {}
    with contextlib.closing(Scorer(references, metrics, documents=documents)) as scorer:
        for path in args.results:
            families, scores[path] = score_system(scorer, records, systems[path], objects)
            results[path] |= families
        if "CIDEr" in scorer.metrics:
            ciders = scores[first].by_image["CIDEr"]
            for path in args.results[1:]:
                results[path]["comparison"] = compare(scores[path].by_image["CIDEr"], ciders)
            if args.compare:
                other = scorer.score(
                    {i: x[0].text for i, x in systems[args.compare].items()}, ["CIDEr"]
                )
                results[first]["comparison"] = {"other's CIDEr": other.totals["CIDEr"]}
                results[first]["comparison"] |= compare(ciders, other.by_image["CIDEr"])

    _print(results, len(written), scorer.tokenizer)
    if args.json:
        files = {"results": first} | {x: getattr(args, x) for x in _INPUTS if getattr(args, x)}
        about = {"version": 1, "images": len(written), "tokenizer": scorer.tokenizer}
        every = {"systems": results} if len(results) > 1 else {}
        write_json(args.json, {**results[first], **every, **about, "files": files})
    if args.html:
        write_worst_first(args.html, records, written, scores[first].by_image, _GALLERY_IMAGES)


def _check(args: argparse.Namespace, metrics: Sequence[str]) -> None:
    check_metrics("--metrics", metrics)
    if args.detections and not args.instances:
        raise ValueError("--detections needs --instances")
    if args.html and not args.images:
        raise ValueError("--html needs --images")
    if args.compare and "CIDEr" not in metrics:
        raise ValueError("--compare needs CIDEr")
    if args.compare and len(args.results) > 1:
        raise ValueError(f"--compare is for one results file; list {args.compare} in --results")
    if len(set(map(os.path.abspath, args.results))) < len(args.results):
        raise ValueError(f"--results names a file twice: {' '.join(args.results)}")
    check_arguments(args, "json", "html")


def _read_systems(
    args: argparse.Namespace, records: Sequence[Record], keys: Keys
) -> dict[str, Written]:
    """The captions in each of --results and --compare, which must be of the same images."""
    paths = [*args.results, *filter(None, [args.compare])]
    systems = {path: _read(path, records, args.subset, keys) for path in paths}
    for path, written in systems.items():
        if differing := written.keys() ^ systems[paths[0]].keys():
            raise ValueError(
                f"{paths[0]} and {path} can be compared only on the same images, but "
                f"{len(differing)} are in one alone, such as {min(differing, key=str)!r}"
            )
    return systems


def _object_settings(args: argparse.Namespace, classes: list[str]) -> ObjectSettings | None:
    held_out = PAPERS_CLASSES if args.held_out == [] else args.held_out or ()
    if not (classes := classes or list(held_out)):
        return None
    lexicon = build_lexicon(classes, args.synonyms or "")
    return ObjectSettings(classes, lexicon, bool(args.synonyms), held_out)


def _print(results: dict[str, dict[str, Any]], images: int, tokenizer: str) -> None:
    if len(results) == 1:
        print(format_table({f"{images} images": next(iter(results.values()))}))
    else:
        folder = os.path.commonpath([os.path.dirname(os.path.abspath(x)) for x in results])
        names = [os.path.relpath(path, folder) for path in results]
        print(format_table(dict(zip(names, results.values(), strict=True))))
        print(f"{images} images. A comparison is the column's CIDEr minus that of {names[0]}.")
    print(f"Tokenizer: {tokenizer}")


def _read(path: str, records: Sequence[Record], subset: bool, keys: Keys) -> Written:
    """Each image's captions. Of several heads, the first one's."""
    entries, written = match_results(path, records, subset, keys), {}
    for image in (x["image_id"] for x in records if x["captions"] and x["image_id"] in entries):
        entry, where = entries[image], entries[image]["where"]
        if "captions" not in entry:
            written[image] = [Caption(entry["caption"], 0.0, "")]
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
