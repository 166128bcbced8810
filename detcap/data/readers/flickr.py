"""Flickr30k Entities in its own format: marked-up sentences, and boxes in XML."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from xml.etree import ElementTree

from detectron2.structures import BoxMode

from ...structures import Box, Record
from ...text.lexicon import singular_of
from ...text.tokenizer import tokenize
from ...utils.reading import clean_caption, id_key, local_file, read_text
from .coco import CocoSet

_PHRASE = re.compile(r"\[/EN#(\d+)(?:/[^ /\]]+)+ ([^\[\]]*)\]")


def read_entities(folder: str, image_root: str) -> list[Record]:
    """Each record has "phrases": per caption, the "noun", "end" and "box" of its boxed phrases.

    The noun is the phrase's last word in the singular, and `caption[:end]` ends with it. The box
    is the union of those of the phrase's chain.
    """
    sentences = os.path.join(folder, "Sentences")
    if not os.path.isdir(sentences):
        raise FileNotFoundError(
            f"{sentences} does not exist; unpack Flickr30k Entities' annotations.zip in {folder}"
        )
    stems = sorted(x[:-4] for x in os.listdir(sentences) if x.endswith(".txt") and x[0] != ".")
    records = []
    for stem in stems:
        size, boxes = _read_boxes(os.path.join(folder, "Annotations", f"{stem}.xml"))
        path = os.path.join(sentences, f"{stem}.txt")
        lines = enumerate(read_text(path).splitlines(), 1)
        read = [_read_sentence(f"{path}: line {n}", x, boxes) for n, x in lines if x.strip()]
        records.append(
            {
                "image_id": id_key(stem),
                "file_name": os.path.join(image_root, f"{stem}.jpg"),
                "height": size[0],
                "width": size[1],
                "captions": [caption for caption, _ in read],
                "phrases": [phrases for _, phrases in read],
            }
        )
    return records


def mine_classes(records: Iterable[Record], min_count: int) -> list[str]:
    """The nouns of at least `min_count` boxed phrases."""
    counts = Counter(p["noun"] for r in records for phrases in r["phrases"] for p in phrases)
    if not (classes := sorted(noun for noun, count in counts.items() if count >= min_count)):
        raise ValueError(f"no noun heads {min_count} boxed training phrases; lower MIN_COUNT")
    return classes


def label(records: list[Record], classes: Collection[str]) -> CocoSet:
    """Keep the phrases of these classes, and make each distinct one a box to detect."""
    labels = {name: index for index, name in enumerate(classes)}
    for record in records:
        record["phrases"] = [
            [
                {"category": labels[p["noun"]], "end": p["end"], "box": p["box"]}
                for p in phrases
                if p["noun"] in labels
            ]
            for phrases in record["phrases"]
        ]
        objects = dict.fromkeys((p["category"], p["box"]) for x in record["phrases"] for p in x)
        record["annotations"] = [
            {
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "bbox_mode": BoxMode.XYWH_ABS,
                "category_id": category,
                "iscrowd": 0,
            }
            for category, (x0, y0, x1, y1) in objects
        ]
    return CocoSet(
        records,
        [{"id": index + 1, "name": name, "unlisted": True} for name, index in labels.items()],
    )


def _read_sentence(where: str, line: str, boxes: dict[str, Box]) -> tuple[str, list[Record]]:
    line, caption, phrases, done = clean_caption(where, line), "", [], 0
    for match in _PHRASE.finditer(line):
        caption, done = caption + line[done : match.start()] + match[2], match.end()
        words = tokenize(match[2])
        if match[1] in boxes and words and words[-1] != "'s":
            noun = singular_of(words[-1])
            phrases.append({"noun": noun, "end": len(caption), "box": boxes[match[1]]})
    caption += line[done:]
    if "[/EN#" in caption:
        raise ValueError(f"{where} has a phrase that is not `[/EN#12/people A man]`")
    return caption, phrases


def _read_boxes(path: str) -> tuple[tuple[int, int], dict[str, Box]]:
    """The image's height and width, and each chain's box."""
    chains: dict[str, Box] = {}
    try:
        root = ElementTree.parse(local_file(path)).getroot()
        height, width = (int(root.findtext(f"size/{side}", "")) for side in ("height", "width"))
        for thing in root.iterfind("object[bndbox]"):
            sides = "xmin", "ymin", "xmax", "ymax"
            x0, y0, x1, y1 = (float(thing.findtext(f"bndbox/{side}", "")) for side in sides)
            box = x0 - 1, y0 - 1, x1, y1  # pixels count from one, and both ends are inside
            for chain in {(name.text or "").strip() for name in thing.iterfind("name")} - {"0"}:
                a, b, c, d = chains.get(chain, box)
                chains[chain] = min(a, box[0]), min(b, box[1]), max(c, x1), max(d, y1)
    except (ElementTree.ParseError, ValueError) as error:
        raise ValueError(f"{path} is not a Flickr30k Entities annotation: {error}") from None
    return (height, width), chains
