"""`detcap check`"""

import argparse
import dataclasses
from collections.abc import Iterator

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from tqdm import tqdm

from ..config import find_config, overridden
from ..data.audit import Audit, audit_captions, audit_photos
from ..data.catalog import has_photos
from ..data.readers.classes import read_class_names
from ..data.readers.sources import load_dataset
from ..engine.setup import load_config
from ..structures import Record
from ..text.lexicon import build_lexicon
from ..utils.files import write_json
from ..utils.outputs import AUDIT, check_arguments

_SHOWN = 10


def run(args: argparse.Namespace) -> int:
    """Print each data set's report. The status is 1 if any has a fault."""
    check_arguments(args, json=AUDIT)
    if bool(args.config_file) == bool(args.captions) or (args.captions and not args.images):
        raise ValueError("pass either --captions and --images, or --config-file")
    path = args.config_file or find_config("small_data.yaml", shipped=True)
    cfg = load_config(path, ["MODEL.DEVICE", "cpu", *args.opts])
    options = overridden(cfg, []).MODEL.CAPTION
    audits = {}
    for name, records, classes in _datasets(args, cfg):
        lexicon = build_lexicon(classes, args.synonyms or options.LEXICON, options.TOKENIZER)
        test_only = bool(records) and name in cfg.DATASETS.TEST and name not in cfg.DATASETS.TRAIN
        audit = audit_captions(
            records, classes, lexicon, options.MIN_WORD_COUNT, options.MAX_LENGTH, test_only
        )
        progress = tqdm(records, name, unit="photo", disable=None, leave=False)
        audit_photos(progress, audit, decode=name == args.captions or has_photos(name))
        audits[name] = audit
        _print(name, audit)
    if args.json:
        write_json(args.json, {name: dataclasses.asdict(x) for name, x in audits.items()})
    return int(any(found for audit in audits.values() for found in audit.faults.values()))


def _datasets(
    args: argparse.Namespace, cfg: CfgNode
) -> Iterator[tuple[str, list[Record], list[str]]]:
    if args.captions:
        classes = read_class_names(args.classes) if args.classes else []
        dataset = load_dataset(args.captions, args.images, args.instances, classes)
        yield args.captions, dataset.records, [category["name"] for category in dataset.categories]
    for name in dict.fromkeys([*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST]):
        yield name, DatasetCatalog.get(name), MetadataCatalog.get(name).get("thing_classes", [])


def _print(name: str, audit: Audit) -> None:
    print(name)
    for label, count in audit.counts.items():
        print(f"  {label:<34}{count:>10,}")
    for label, entries in (audit.notes | audit.faults).items():
        print(f"  {label:<34}{len(entries):>10,}")
        for entry in entries[:_SHOWN]:
            print(f"      {entry}")
        if len(entries) > _SHOWN:
            print(f"      and {len(entries) - _SHOWN:,} more, which --json lists")
