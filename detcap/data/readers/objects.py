"""Captions in JSON other than COCO's and Karpathy's: lists of objects, and maps from photos."""

from collections.abc import Iterable
from typing import Any

from .rows import Row, columns_of, make_row


def from_objects(entries: Iterable[tuple[str, Any]]) -> list[Row]:
    """Objects that each name a photo and hold one or more captions, given with their places."""
    rows = []
    for where, entry in entries:
        if not _is_row(entry):
            raise ValueError(
                f'{where} needs a "file_name", and a "caption" or a list of "captions"'
            )
        columns, values = columns_of(tuple(entry)), list(entry.values())
        assert columns.photo is not None
        photo = values[columns.photo]
        if isinstance(photo, dict):  # as Hugging Face's `datasets` writes an image
            photo = photo.get("path")
        rows.append(make_row(where, photo, _captions(entry), entry.get("split")))
    return rows


def from_document(document: Any, path: str) -> list[Row] | None:
    """The rows of a whole JSON file, or None if it has none of these shapes."""
    if isinstance(document, list):
        return from_objects((f"{path}: entry {i}", x) for i, x in enumerate(document))
    if not isinstance(document, dict):
        return None
    if _is_row(document):
        return from_objects([(f"{path}: line 1", document)])
    lists = {k: x for k, x in document.items() if isinstance(x, list) and x and _is_row(x[0])}
    if len(lists) == 1:
        ((key, entries),) = lists.items()
        if key != "images" and isinstance(document.get("images"), list):
            raise ValueError(f'{path} has no list of "annotations"; give "{key}" that name')
        return from_objects((f'{path}: entry {i} of "{key}"', x) for i, x in enumerate(entries))
    if "images" in document or "annotations" in document or not document:
        return None
    if lists and lists.keys() & {"train", "val", "test"}:
        return from_objects(
            (f'{path}: entry {i} of "{key}"', {"split": key, **x} if isinstance(x, dict) else x)
            for key, entries in lists.items()
            for i, x in enumerate(entries)
        )
    return [make_row(f"{path}: {name!r}", name, _captions(x)) for name, x in document.items()]


def _is_row(entry: Any) -> bool:
    if not isinstance(entry, dict) or not (columns := columns_of(tuple(entry)[:200])).complete:
        return False
    return not isinstance(list(entry.values())[columns.photo or 0], list)


def _captions(value: Any) -> list[Any]:
    """The captions in a text, a list or an object. What is none of these is left to be refused."""
    if isinstance(value, list):
        return [caption for item in value for caption in _captions(item)]
    if isinstance(value, dict) and (columns := columns_of(tuple(value)).captions):
        if value.get("is_rejected") or value.get("is_precanned"):
            return []
        values = list(value.values())
        return _captions([values[i] for i in columns])
    return [value]
