"""`detcap check`"""

import argparse
import dataclasses
from collections.abc import Iterable, Iterator

from detectron2.data import MetadataCatalog
from tqdm import tqdm

from ..config import find_config, overridden
from ..data.audit import Audit, audit_captions, audit_photos
from ..data.catalog import files_of, has_photos, records_of
from ..data.readers import Keys, load_dataset
from ..data.readers.classes import read_class_names
from ..engine.setup import load_config
from ..structures import Record
from ..text.lexicon import build_lexicon
from ..utils.files import write_json
from .outputs import check_arguments, printable

_SHOWN = 10


def run(args: argparse.Namespace) -> int:
    """Print each data set's report. The status is 1 if any has a fault."""
    if bool(args.config_file) == bool(args.captions) or (args.captions and not args.images):
        raise ValueError("pass either --captions and --images, or --config-file")
    path = args.config_file or find_config("small_data.yaml", shipped=True)
    cfg = load_config(path, ["MODEL.DEVICE", "cpu", *args.opts])
    names = dict.fromkeys([*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST])
    inputs = [cfg.MODEL.CAPTION.LEXICON, *(file for name in names for file in files_of(name))]
    check_arguments(args, "json", inputs=inputs)
    options = overridden(cfg, []).MODEL.CAPTION
    audits = {}
    for name, records, classes in _datasets(args, names):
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
    args: argparse.Namespace, names: Iterable[str]
) -> Iterator[tuple[str, list[Record], list[str]]]:
    if args.captions:
        classes = read_class_names(args.classes) if args.classes else []
        keys = Keys(args.caption_key, args.photo_key)
        dataset = load_dataset(args.captions, args.images, args.instances, classes, keys)
        yield args.captions, dataset.records, [category["name"] for category in dataset.categories]
    for name in names:
        records = records_of(name, anew=True).unpacked()
        yield name, records, MetadataCatalog.get(name).get("thing_classes", [])


def _print(name: str, audit: Audit) -> None:
    print(printable(name))
    for label, count in audit.counts.items():
        print(f"  {label:<34}{count:>10,}")
    for label, entries in (audit.notes | audit.faults).items():
        print(f"  {label:<34}{len(entries):>10,}")
        for entry in entries[:_SHOWN]:
            print(f"      {printable(entry)}")
        if len(entries) > _SHOWN:
            print(f"      and {len(entries) - _SHOWN:,} more, which --json lists")
