"""Rows in JSON: lists of objects, JSON Lines, and maps from photos to captions."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...utils.reading import Repeated
from ..folders import is_photo
from .rows import Keys, Row, check_columns, find_columns, make_row, part_of, quoted

Entries = Iterable[tuple[str, Any]]
"""JSON values, each with its place in the file."""


def from_entries(entries: Entries, keys: Keys) -> list[Row]:
    """Objects that each name a photo and hold its captions."""
    return [_row(where, entry, keys) for where, entry in objects_among(entries, keys.of_results)]


def objects_among(entries: Entries, skip_errors: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """The entries, which must be objects. `detcap caption` writes an "error" for a bad photo."""
    for where, entry in entries:
        if not isinstance(entry, dict):
            raise ValueError(f"{where} is not an object")
        if not (skip_errors and entry.get("error")):
            yield where, entry


def from_document(document: Any, path: str, keys: Keys) -> list[Row] | None:
    """The rows of a whole JSON file, or None if it has none and may be in COCO's format.

    Args:
        document: the file's JSON value.
        path: its name, for messages.
        keys: the user's choice of keys.
    """
    if isinstance(document, list):
        return from_entries(((f"{path}: entry {i}", x) for i, x in enumerate(document)), keys)
    if not isinstance(document, dict) or not document:
        return None
    if _is_row(document, keys):
        return from_entries([(f"{path}: line 1", document)], keys)
    lists = {key: x for key, x in document.items() if isinstance(x, list) and x}
    if repeated := [key for key, x in lists.items() if _has_rows_twice(x, keys)]:
        raise ValueError(f"{path} has the key {quoted(repeated)} twice; join its lists into one")
    tables = {key: x for key, x in lists.items() if _is_row(x[0], keys, with_caption=True)}
    is_coco = "images" in document or "annotations" in document
    if not tables and not is_coco:  # so that the error lists the keys of these
        tables = {key: x for key, x in lists.items() if _is_row(x[0], keys)}
    if len(tables) == 1 and not keys.of_results and "images" in document.keys() - tables.keys():
        raise ValueError(f'{path} has no list of "annotations"; give {quoted([*tables])} that name')
    if len(tables) == 1 or (any(map(part_of, tables)) and not is_coco):
        entries = (
            (f'{path}: entry {i} of "{key}"', _in_part(x, key) if len(tables) > 1 else x)
            for key, table in tables.items()
            for i, x in enumerate(table)
        )
        return from_entries(entries, keys)
    return None if is_coco else _from_map(document, path, keys)


def _in_part(entry: Any, part: str) -> Any:
    return {"split": part, **entry} if isinstance(entry, dict) else entry


def _from_map(document: dict[str, Any], path: str, keys: Keys) -> list[Row]:
    entries = (
        (f"{path}: {name!r}", (x if isinstance(x, dict) else {"caption": x}) | {"photo": name})
        for name, x in document.items()
    )
    return from_entries(entries, keys._replace(photo=keys.photo or "photo"))


def _row(where: str, entry: dict[str, Any], keys: Keys) -> Row:
    entry = _with_nested(entry, keys)
    values = list(entry.values())
    return make_row(where, values, check_columns(where, list(entry), values, keys))


def _with_nested(entry: dict[str, Any], keys: Keys) -> dict[str, Any]:
    """The user's keys may lie deeper, and so may a chat's photo."""
    wanted = [key for key in (keys.caption, keys.photo) if key and key not in entry]
    if not keys.photo and find_columns(entry, entry.values()).photo is None:
        wanted.append("image")
    return entry | {key: found for key in wanted if (found := _values_of(key, entry, depth=5))}


def _values_of(key: str, value: Any, depth: int) -> list[Any]:
    if isinstance(value, dict) and key in value:
        return [value[key]]
    if not depth or not isinstance(value, dict | list):
        return []
    parts = value.values() if isinstance(value, dict) else value
    return [found for part in parts for found in _values_of(key, part, depth - 1)]


def _is_row(entry: Any, keys: Keys, with_caption: bool = False) -> bool:
    if not isinstance(entry, dict) or len(entry) > 200:
        return False
    if with_caption:
        entry = _with_nested(entry, keys)
    values = list(entry.values())
    columns = find_columns(entry, values, keys)
    if columns.photo is None:
        return False
    photo = values[columns.photo]
    if isinstance(photo, list) and not isinstance(photo, Repeated):  # a table may be "images"
        return columns.complete and len(photo) == 1 and isinstance(photo[0], str)
    is_certain = isinstance(photo, int) or is_photo(str(photo))
    return columns.complete or (is_certain and not with_caption and not any(map(is_photo, entry)))


def _has_rows_twice(value: list[Any], keys: Keys) -> bool:
    first = value[0] if isinstance(value, Repeated) else None
    return isinstance(first, list) and bool(first) and _is_row(first[0], keys)
