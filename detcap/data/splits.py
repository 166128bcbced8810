"""Split files: reading the published ones, and building such files by the papers' rules."""

import hashlib
import itertools
import logging
import os
import random
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..structures import Record
from ..text.lexicon import Lexicon
from ..utils.files import check_version
from ..utils.reading import id_key, numbered_lines, read_json, read_text
from .matching import Reference, match_photos
from .readers.coco import has_coco_ids, is_karpathy, read_karpathy
from .readers.rows import PHOTO, part_of
from .readers.schema import SplitEntry, listed

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
PARTS = ("train", "val", "test")
# NBT stops at a tally of 15,000 on COCO's 123,287 images.
ROBUST_SHARE = 15_000 / 123_287
Pair = tuple[int, int]


@dataclass
class Split:
    """Which images are train, val and test."""

    parts: dict[str, set[Any]]
    """Image ids or, until `among` has resolved them, `Reference`s."""
    kind: str = "plain"
    """Or "robust", or "held-out", where all images outside val and test train the detector."""
    path: str = ""

    def among(self, records: Sequence[Record], warn: bool = True) -> "Split":
        """The split in these records' ids. Without a train list, train is all the rest."""
        wanted = {
            part: [x if isinstance(x, Reference) else Reference(x) for x in keys]
            for part, keys in self.parts.items()
        }
        found = match_photos([*itertools.chain(*wanted.values())], records, self.path)
        ids, parts = [id_key(record["image_id"]) for record in records], {}
        for part, references in wanted.items():
            parts[part] = {ids[found[x]] for x in references if x in found}
            if warn and (absent := [repr(x) for x in references if x not in found]):
                logger.warning(
                    "%d of the %d %s images of %s are not in the annotations, such as %s",
                    *(len(absent), len(references), part, self.path, min(absent)),
                )
        if not found:
            raise ValueError(f"{self.path} lists no image of the data set, by id or by name")
        parts.setdefault("train", set(ids) - parts["val"] - parts["test"])
        return _checked(self.path, parts, self.kind)

    def select(self, records: Iterable[Record], part: str) -> list[Record]:
        """The records of one part."""
        if self.kind == "held-out" and part == "train":
            evaluated = self.parts["val"] | self.parts["test"]
            return [
                record if key in self.parts["train"] else record | {"held_out": True}
                for record in records
                if (key := id_key(record["image_id"])) not in evaluated
            ]
        return [record for record in records if id_key(record["image_id"]) in self.parts[part]]


def read_split(path: str) -> Split:
    """Karpathy's JSON, NBT's robust or held-out JSON, or a folder of lists."""
    if os.path.isdir(path):
        return _checked(path, _read_lists(path))
    document = read_json(path)
    if is_karpathy(document):
        # Only COCO's ids mean the same in other files.
        records, has_ids = read_karpathy(path, document), has_coco_ids(document)
        named = [(x["split"], x["image_id"] if has_ids else None, x["file_name"]) for x in records]
        return _checked(path, {p: [Reference(*x[1:]) for x in named if x[0] == p] for p in PARTS})
    if isinstance(document, dict):
        check_version(path, "split", document.get("version", 1), FORMAT_VERSION)
        if "train_id" in document:
            rows = {part: listed(path, document, f"{part}_id", SplitEntry) for part in PARTS}
            ids = {part: [x.img_id for x in rows[part]] for part in PARTS}
            return _checked(path, ids, "robust")
        # Despite their names, these two are the whole of val and test.
        keys = {"train": "train", "val": "val_train", "test": "test_train"}
        if all(isinstance(document.get(key), dict) for key in keys.values()):
            return _checked(path, {p: list(document[key]) for p, key in keys.items()}, "held-out")
    raise ValueError(f"{path} is not a split file: Karpathy's, NBT's or one from `detcap split`")


def _read_lists(folder: str) -> dict[str, list[Any]]:
    names = [x for x in sorted(os.listdir(folder)) if re.fullmatch(r"[^.].*\.txt(\.gz)?", x)]
    lists = {}
    for part in PARTS:
        found = [x for x in names if x.removesuffix(".gz") == f"{part}.txt"]
        found = found or [x for x in names if _parts_named(x) == {part}]
        if len(found) > 1 or (not found and part != "train"):
            raise ValueError(f"{folder} needs one list named *{part}*.txt, and has {found}")
        for path in (os.path.join(folder, name) for name in found):
            lists[part] = [
                x for _, line in numbered_lines(read_text(path), path) for x in _images_on(line)
            ]
    return lists


def _parts_named(name: str) -> set[str | None]:
    """Those in "karpathy_val_images.txt" or "Flickr_8k.devImages.txt"."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name.replace("restval", "trainval"))
    return set(map(part_of, words)) - {None} or {x for x in PARTS if x in name.lower()}


def _images_on(line: str) -> list[Any]:
    """The images on a line of a list: ids, a name, or a name and then its id."""
    if both := re.fullmatch(rf"({PHOTO})[\s,]+([0-9]+)", line):
        # The number may as well be a class, unless it is the one in the name.
        is_id = re.search(rf"(?<![0-9])0*{both[2]}\.\w+$", both[1])
        return [Reference(id_key(both[2]) if is_id else None, both[1])]
    return line.split() if re.fullmatch(r"[0-9\s]+", line) else [line]


def _checked(path: str, ids: dict[str, Any], kind: str = "plain") -> Split:
    parts = {part: set(map(id_key, keys)) for part, keys in ids.items()}
    for a, b in itertools.combinations(parts, 2):
        if both := parts[a] & parts[b]:
            raise ValueError(f"{path}: {len(both)} images, such as {both.pop()}, are {a} and {b}")
    return Split(parts, kind, path)


def own_split(
    records: Sequence[Record], usable: Callable[[str], bool], share: float = 0.1
) -> Split:
    """The parts that the captions file gives, if any. Without a val part, one is set aside.

    Args:
        records: the data set; each may have a "split".
        usable: tells whether the photo at a path can be evaluated on.
        share: of the captioned training images, to set aside.
    """
    own = {part: [x for x in records if x.get("split", "train") == part] for part in PARTS}
    parts = {part: {id_key(x["image_id"]) for x in own[part]} for part in PARTS}
    if not parts["val"]:
        parts = set_aside(own["train"], usable, share).parts | {"test": parts["test"]}
    return Split(parts)


def set_aside(
    records: Sequence[Record], usable: Callable[[str], bool], share: float = 0.1
) -> Split:
    """Make a share of the captioned images val: the first usable ones, by a hash of the name."""

    def rank(record: Record) -> bytes:
        return hashlib.sha256(os.fsencode(os.path.basename(record["file_name"]))).digest()

    captioned = sorted((record for record in records if record["captions"]), key=rank)
    count = min(max(2, round(share * len(captioned))), 5000, len(captioned) // 2)
    candidates = (record for record in captioned if usable(record["file_name"]))
    val = {id_key(record["image_id"]) for record in itertools.islice(candidates, count)}
    train = {id_key(record["image_id"]) for record in records} - val
    return Split({"train": train, "val": val, "test": set()})


def mentioned(record: Record, lexicon: Lexicon) -> set[int]:
    """The classes that an image's captions name."""
    return {m.category for text in record.get("captions", ()) for m in lexicon.find(text)}


def boxed(record: Record) -> set[int]:
    """The classes that an image has boxes of."""
    return {box["category_id"] for box in record.get("annotations", ())}


def pairs_of(record: Record, lexicon: Lexicon) -> set[Pair]:
    """The pairs of classes that an image both mentions and has boxes of."""
    return set(itertools.combinations(sorted(mentioned(record, lexicon) & boxed(record)), 2))


def build_robust(records: Sequence[Record], lexicon: Lexicon, seed: int = 123) -> dict[str, Any]:
    """Hold out pairs of classes, rarest first, while each class keeps half of its images.

    Args:
        records: images with captions and boxes.
        lexicon: the words that name the classes.
        seed: for dividing the held-out images into val and test.
    """
    classes = [mentioned(record, lexicon) & boxed(record) for record in records]
    total = Counter(c for found in classes for c in found)
    images: dict[Pair, list[int]] = {}
    for index, found in enumerate(classes):
        for pair in itertools.combinations(sorted(found), 2):
            images.setdefault(pair, []).append(index)

    held: set[int] = set()
    lost: Counter[int] = Counter()
    tally = 0
    for pair in sorted(images, key=lambda pair: (len(images[pair]), pair)):
        loss = Counter(c for index in images[pair] if index not in held for c in classes[index])
        if all(2 * (lost[c] + count) <= total[c] for c, count in loss.items()):
            held.update(images[pair])
            lost += loss
            tally += len(images[pair])
            if tally > ROBUST_SHARE * len(records):
                break
    if not held:
        raise ValueError("no pair of classes can be held out; too few captions name two objects")
    order = sorted(held)
    random.Random(seed).shuffle(order)
    cut = int(0.3 * len(order))
    parts = [i for i in range(len(records)) if i not in held], order[:cut], order[cut:]
    return {"version": FORMAT_VERSION} | {
        f"{name}_id": [{"img_id": records[i]["image_id"]} for i in part]
        for name, part in zip(PARTS, parts, strict=True)
    }


def build_held_out(
    records: Sequence[Record],
    lexicon: Lexicon,
    classes: Collection[int],
    share: float = 1 / 3,
    seed: int = 123,
) -> dict[str, Any]:
    """Set val and test images aside. The rest train, unless a caption names a held-out class.

    Args:
        records: images with captions.
        lexicon: the words that name the classes.
        classes: the labels of the classes that no training caption may name.
        share: of the images, for val and test together.
        seed: for choosing them.
    """
    order = list(records)
    random.Random(seed).shuffle(order)
    half = round(share * len(order) / 2)
    if not 0 < 2 * half < len(order):
        raise ValueError(f"a share of {share} of {len(order)} images leaves a part empty")
    val, test, train = order[:half], order[half : 2 * half], order[2 * half :]

    def ids(part: list[Record], novel: bool | None = None) -> dict[str, int]:
        return {
            str(record["image_id"]): 1
            for record in part
            if novel is None or novel == bool(mentioned(record, lexicon) & set(classes))
        }

    return {
        "version": FORMAT_VERSION,
        "train": ids(train, novel=False),
        "val_train": ids(val),
        "test_train": ids(test),
        "val": ids(val, novel=True),
        "test": ids(test, novel=True),
    }
