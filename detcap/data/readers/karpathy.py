"""Karpathy's `dataset_*.json`, which holds both captions and a split."""

import os
from typing import Any

from ...structures import Record
from ...utils.reading import clean_caption, id_key
from .rows import part_of
from .schema import KarpathyImage, Sentence, listed


def is_karpathy(document: Any) -> bool:
    """Whether a JSON document is in Karpathy's format."""
    images = document.get("images") if isinstance(document, dict) else None
    first = images[0] if isinstance(images, list) and images else None
    return isinstance(first, dict) and {"sentences", "filename", "split"} <= first.keys()


def has_coco_ids(document: Any) -> bool:
    """Otherwise its photos are known by name, since `imgid` only counts the file's entries."""
    return document["images"][0].get("cocoid") is not None


def read_karpathy(path: str, document: Any) -> list[Record]:
    """Records with a "split", such as "train", and with the file's "imgid"."""
    records = []
    for image in listed(path, document, "images", KarpathyImage):
        where, stem = f"{path}: image {image.filename}", os.path.splitext(image.filename)[0]
        captions = [clean_caption(where, _text(sentence)) for sentence in image.sentences]
        records.append(
            {
                "image_id": id_key(stem) if image.cocoid is None else image.cocoid,
                "file_name": os.path.join(image.filepath or "", image.filename),
                "captions": list(filter(None, captions)),
                "split": part_of(image.split) or image.split,
                **({} if image.imgid is None else {"imgid": image.imgid}),
            }
        )
    return records


def _text(sentence: Sentence) -> str | None:
    if sentence.raw is None and isinstance(sentence.tokens, list):
        return " ".join(map(str, sentence.tokens))
    return sentence.raw
