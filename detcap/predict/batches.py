"""A `Captioner` for tables of photos, as Ray Data's `map_batches` hands them over."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..runtime.memory import keep_freed_memory
from ..utils.files import StrPath
from .captioner import Captioner
from .result import Result

if TYPE_CHECKING:
    import pyarrow


class BatchCaptioner:
    """Turns a batch of photos into a table of captions, with a row for each photo.

    Pass the class to `map_batches`, so that each actor loads the model for itself.

    Args:
        weights: as for `Captioner.from_pretrained`. A file must be on every machine.
        options: those of `Captioner.stream`. A row holds its photo's first caption.
        image_key: the column of the photos, in any form that `Captioner` takes or as the
            {"bytes", "path"} of Hugging Face's data sets. It may be "file", for paths.
        threads: for PyTorch. Default: what Ray has set.
        model: further arguments of `Captioner.from_pretrained`, such as `precision`.
    """

    def __init__(
        self,
        weights: StrPath | None = None,
        options: Mapping[str, Any] | None = None,
        image_key: str = "image",
        threads: int | None = None,
        **model: Any,
    ) -> None:
        self._added = _added_columns()
        if threads is not None:
            torch.set_num_threads(threads)
        self.captioner = Captioner.from_pretrained(weights, **model)
        self._options, self._image_key = dict(options or {}), image_key
        self.captioner.stream([], **self._options)  # a bad option fails now, and not in each row
        keep_freed_memory()

    def __call__(self, batch: Any) -> "pyarrow.Table":
        """Caption an Arrow table, a data frame, or a dict of columns.

        The result has the batch's other columns, and "caption", "confidence", "keywords",
        "groundings", "detections" and "error". Rows that come with an "error" keep it.
        """
        import pyarrow as pa

        columns = {name: batch[name] for name in getattr(batch, "column_names", batch)}
        if (key := self._image_key) not in columns:
            raise ValueError(
                f"the batch has no column {key!r}; set image_key to one of {[*columns]}"
            )
        photos = [_photo(x) for x in _values(columns[key])]
        errors = _values(columns.pop("error", [None] * len(photos)))
        if taken := sorted(columns.keys() & set(self._added.names)):
            raise ValueError(f"the batch has a column {taken[0]!r} already; rename or drop it")
        errors = [x if x and isinstance(x, str) else None for x in errors]
        fresh = [photo for photo, error in zip(photos, errors, strict=True) if error is None]
        results = self.captioner.stream(fresh, **self._options)
        rows = [{"error": error} if error else _row(next(results)) for error in errors]
        if not all(isinstance(x, str) for x in _values(columns[key])):
            del columns[key]
        added = pa.Table.from_pylist(rows, self._added)
        return pa.table(columns | {name: added[name] for name in added.column_names})


def _added_columns() -> "pyarrow.Schema":
    """Stated, since the types of a batch without boxes or errors could not be told."""
    try:
        import pyarrow as pa
    except ImportError:
        raise ImportError("BatchCaptioner needs `pip install 'detcap[ray]'`") from None
    box = pa.list_(pa.float64())
    found = {"category": pa.string(), "score": pa.float64(), "box": box}
    word = {"word": pa.string(), "span": pa.list_(pa.int32()), **found, "boxes": pa.list_(box)}
    return pa.schema(
        {"caption": pa.string(), "confidence": pa.float64(), "keywords": pa.list_(pa.string())}
        | {"groundings": pa.list_(pa.struct(word)), "detections": pa.list_(pa.struct(found))}
        | {"error": pa.string()}
    )


def _values(column: Any) -> list[Any]:
    return column.to_pylist() if hasattr(column, "to_pylist") else list(column)


def _photo(value: Any) -> Any:
    value = value.get("bytes") if isinstance(value, Mapping) else value
    return b"" if value is None else value


def _row(result: Result) -> dict[str, Any]:
    if result.error is not None:
        return {"error": result.error.encode(errors="backslashreplace").decode()}
    record = dataclasses.replace(result, captions=result.captions[:1]).to_dict()
    first = record["captions"][0] if result.captions else {"groundings": []}
    return record | first | {"caption": first.get("text", "")}
