"""The one reader of captions, whether they are references or results. It tells their format."""

import logging
import os
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...structures import Record
from ...utils.reading import (
    is_json_lines,
    json_lines,
    local_file,
    parse_json,
    read_bytes,
    read_text,
)
from ..folders import walk
from ..matching import match_photos
from . import coco, json_rows, lines, tables
from .rows import USUAL_KEYS, Keys, Row, UnknownColumns, a_few, is_output_key, part_of, reference_to

logger = logging.getLogger(__name__)

_METADATA = "metadata.jsonl", "metadata.csv"
_BINARY = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel file; save it as .xlsx or CSV",
    rb"PK\x03\x04.{26}mimetype": "an OpenDocument file; save it as .xlsx or CSV",
    rb"PAR1": "a Parquet file; save it as JSON Lines or CSV",
    rb".{257}ustar[\0 ]": "a tar archive; unpack it, and name its folder or captions file",
    rb"7z\xbc\xaf|Rar!\x1a|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "an archive; unpack it first",
}


class _Content(NamedTuple):
    rows: list[Row]
    records: list[Record] | None = None
    """In place of rows, for COCO's and Karpathy's formats."""
    has_ids: bool = False


def read_references(path: str, keys: Keys) -> tuple[list[Record], bool]:
    """A record for each photo, with its file name as written, and whether the file gave ids."""
    if keys.optional and keys.caption and is_output_key(keys.caption):
        keys = keys._replace(caption=None)  # it is meant for the results
    rows, records, has_ids = _read_with_choice(path, keys)
    return _to_records(rows, path) if records is None else records, has_ids


def match_results(
    path: str, records: Sequence[Record], subset: bool, keys: Keys = USUAL_KEYS
) -> dict[Any, dict[str, Any]]:
    """Each image's one result, by image id.

    Args:
        path: captions in any format that references may have.
        records: the references.
        subset: whether images may lack a result.
        keys: the user's choice among the file's keys or columns.

    Returns:
        For each image, its place as "where", and its "caption" or detcap's own "captions".
    """
    content = _read_with_choice(path, keys._replace(of_results=True))
    rows = [(row, reference_to(row.photo, row.image_id)) for row in content.rows]
    positions = match_photos({reference for _, reference in rows}, records, path)
    found, counts, unknown = {}, Counter[Any](), []
    for row, reference in rows:
        if reference in positions:
            found[image := records[positions[reference]]["image_id"]] = result = _result(row)
            counts[image] += max(len(row.captions), 1) if "caption" in result else 1
        else:
            unknown.append(reference)
    missing = [x["image_id"] for x in records if x["captions"] and x["image_id"] not in found]
    faults = {
        "that the references do not have": unknown,
        "with more than one result": [image for image, count in counts.items() if count > 1],
        "without a result (--subset scores the rest)": [] if subset and found else missing,
    }
    if any(faults.values()):
        parts = [f"{len(ids)} images {what}: {a_few(ids)}" for what, ids in faults.items() if ids]
        raise ValueError(f"{path} has {'; and '.join(parts)}")
    return found


def _read_with_choice(path: str, keys: Keys) -> _Content:
    """Optional keys are dropped where the file does not have them."""
    choices = [(caption, photo) for caption in (keys.caption, None) for photo in (keys.photo, None)]
    for caption, photo in dict.fromkeys(choices if keys.optional else choices[:1]):
        try:
            found = _read(path, keys._replace(caption=caption, photo=photo))
        except UnknownColumns as error:
            failure = error
            continue
        for key in {keys.caption, keys.photo} - {caption, photo, None}:
            logger.warning('%s has no "%s", so it is read by its usual keys', path, key)
        return found
    raise failure


def _read(path: str, keys: Keys) -> _Content:
    if os.path.isdir(path):
        return _Content(_from_folder(path, keys))
    if _is_workbook(path):
        return _Content(tables.from_workbook(path, keys))
    text = read_text(path)
    if is_json_lines(text):
        return _Content(json_rows.from_entries(json_lines(text, path), keys))
    if re.match(r"\s*(?:[{\[]|$)", text) or path.lower().endswith((".json", ".json.gz")):
        document = parse_json(text, path)
        del text
        return _from_json(document, path, keys)
    rows = None if keys.are_chosen else lines.from_tokens(text, path)
    if rows is None:
        rows = tables.from_delimited(text, path, keys)
    if rows is None and not keys.are_chosen:
        rows = lines.from_lines(text, path)
    if rows is None:
        raise tables.no_columns(text, path)
    return _Content(rows)


def _is_workbook(path: str) -> bool:
    """Tells by the content, and refuses other files that are not text."""
    start = read_bytes(path, 300)
    for signature, kind in _BINARY.items():
        if re.match(signature, start, re.DOTALL):
            raise ValueError(f"{path} is {kind}")
    if not start.startswith(b"PK\x03\x04"):
        return False
    if zipfile.is_zipfile(local := local_file(path)):
        with zipfile.ZipFile(local) as archive:
            if "[Content_Types].xml" not in archive.namelist():
                raise ValueError(
                    f"{path} is a zip archive; unpack it, and name its folder or captions file"
                )
    return True


def _from_json(document: Any, path: str, keys: Keys) -> _Content:
    if coco.is_karpathy(document) and not keys.of_results:
        if keys.are_chosen:
            raise UnknownColumns(f"{path} is in Karpathy's format, whose keys cannot be chosen")
        return _Content([], coco.read_karpathy(path, document), coco.has_coco_ids(document))
    is_coco = isinstance(document, dict) and {"images", "annotations"} <= document.keys()
    rows = json_rows.from_document(document, path, keys) if keys.of_results or not is_coco else None
    if rows is not None:
        return _Content(rows)
    if keys.of_results:
        raise ValueError(
            f"{path} must hold results: a list, a map from photos, or one on each line"
        )
    return _Content([], coco.read_captions(path, document, keys), has_ids=True)


def _from_folder(folder: str, keys: Keys) -> list[Row]:
    """A text file for each photo, or else the metadata files of a Hugging Face imagefolder."""
    files = [os.path.relpath(path, folder) for path in walk(folder)]
    if not keys.are_chosen and (rows := lines.from_sidecars(folder, files)):
        return rows
    rows = []
    for file in (x for x in files if os.path.basename(x) in _METADATA):
        inner = os.path.dirname(file)
        rows += [
            row._replace(photo=os.path.join(inner, row.photo), split=row.split or part_of(inner))
            for row in _read(os.path.join(folder, file), keys).rows
        ]
    if not rows:
        raise UnknownColumns(
            f"{folder} is a folder with no caption files: a.txt for a.jpg, or a metadata.jsonl"
        )
    return rows


def _to_records(rows: Sequence[Row], path: str) -> list[Record]:
    """One record for each photo, whose id is its name."""
    if not rows:
        raise ValueError(f"{path} has no captions: there is no row below its header")
    records: dict[str, Record] = {}
    for row in rows:
        new = {"image_id": row.photo, "file_name": row.photo, "captions": []}
        record = records.setdefault(row.photo, new)
        record["captions"] += row.captions
        if row.split:
            # A photo that any row evaluates on is never trained on.
            record["split"] = max(record.get("split", "train"), row.split, key="train".__ne__)
    # The rows' own ids are the photos' if there is one for each.
    ids = {(row.photo, row.row_id if row.image_id is None else row.image_id) for row in rows}
    if len(ids) == len(records) == len({own for _, own in ids} - {None}):
        for photo, own in ids:
            records[photo]["imgid"] = own
    if blank := [row.where.removeprefix(f"{path}: ") for row in rows if not row.captions]:
        places = "; ".join(blank[:5]) + "; ..." * (len(blank) > 5)
        logger.warning("%s: skipped %d rows without a caption (%s)", path, len(blank), places)
    return list(records.values())


def _result(row: Row) -> dict[str, Any]:
    cell = row.caption_cells[0] if row.caption_cells else None
    if isinstance(cell, list) and cell and all(isinstance(x, dict) and "text" in x for x in cell):
        return {"where": row.where, "captions": cell}
    return {"where": row.where, "caption": next(iter(row.captions), "")}
