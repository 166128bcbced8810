"""`detcap split`"""

import argparse

from ..config import one_of
from ..data.readers import Keys, load_dataset
from ..data.splits import build_held_out, build_robust
from ..evaluation.novel import PAPERS_CLASSES
from ..text.lexicon import build_lexicon
from ..utils.files import write_json
from .outputs import check_arguments


def run(args: argparse.Namespace) -> None:
    """Build a split, and write its file."""
    check_arguments(args, "out")
    keys = Keys(args.caption_key, args.photo_key)
    dataset = load_dataset(args.captions, None, args.instances, keys=keys)
    classes = [category["name"] for category in dataset.categories]
    lexicon = build_lexicon(classes, args.synonyms or "")
    if args.kind == "robust":
        split = build_robust(dataset.records, lexicon, args.seed)
        parts = "train_id", "val_id", "test_id"
    else:
        names = args.held_out or PAPERS_CLASSES
        held_out = [classes.index(one_of("a --held-out class", name, classes)) for name in names]
        split = build_held_out(dataset.records, lexicon, held_out, args.share, args.seed)
        parts = "train", "val_train", "test_train"
    write_json(args.out, split)
    train, val, test = (len(split[part]) for part in parts)
    print(f"{args.out}: {train} training, {val} val and {test} test images")
