"""The photos of a folder, of WebDataset shards or of Parquet files, as a Ray data set."""

import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import ray

PHOTOS = ".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .gif .bmp .ppm .pgm .jp2 .avif .heic .heif"
KINDS = {"photos": (*PHOTOS.split(),), "tar": (".tar", ".tar.gz", ".tgz"), "parquet": (".parquet",)}
NAME_KEYS = "file", "file_name", "path", "key", "id"
# A photo is known by its path, or by its shard and its place in that.
KEYS = pa.schema({"file": pa.string(), "shard": pa.string(), "row": pa.int64()})
READ = KEYS.append(pa.field("image", pa.large_binary())).append(pa.field("error", pa.string()))
Row = tuple[str, int, bytes | None]


def find(root: Path, kind: str | None, out: Path) -> tuple[str, list[str]]:
    """The kind of input, and its files. Hidden ones and those in `out` are left out."""
    paths, seen = [str(root)] if root.is_file() else [], {str(out)}
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(x for x in folders if x[0] != ".")
        paths += [os.path.join(folder, x) for x in names if x[0] != "."]
    found = {k: sorted(x for x in paths if x.lower().endswith(KINDS[k])) for k in KINDS}
    kinds = [k for k in KINDS if found[k] and kind in (None, k)]
    if not kinds:
        raise SystemExit(f"{root} has no {kind or 'photos, tar shards or Parquet'} files")
    if len(kinds) > 1:
        raise SystemExit(f"{root} has {' and '.join(kinds)} files; choose with --kind")
    return kinds[0], found[kinds[0]]


def photos(paths: list[str], done: pa.Table, batch: int) -> ray.data.Dataset | None:
    """The paths that `done` lacks, if any. The actors read the photos themselves."""
    files = pa.array(map(_text, paths), pa.string())
    files = files.filter(pc.invert(pc.is_in(files, done["file"].combine_chunks())))
    table = pa.table([files, *(pa.nulls(len(files), x) for x in KEYS.types[1:])], KEYS)
    # A block is what an actor takes at a time. Blocks grow once there would be over 10,000.
    size = max(batch, len(files) // 10_000)
    blocks = [
        table.take(list(range(i, min(i + size, len(files))))) for i in range(0, len(files), size)
    ]
    return ray.data.from_arrow(blocks) if blocks else None


def shards(paths: list[str], done: pa.Table, batch: int, keys: tuple[str, str]) -> ray.data.Dataset:
    """The shards' photos that `done` lacks. `keys` are Parquet's columns of photos and names."""
    rows = done.group_by("shard").aggregate([("row", "list")])
    skipped = dict(zip(rows["shard"].to_pylist(), rows["row_list"], strict=True))
    none = pa.scalar([], pa.list_(pa.int64()))
    units = [pa.table({"shard": [x], "done": pa.array([skipped.get(x, none)])}) for x in paths]
    # The actors hold all the cores, and reading needs little of one.
    options: dict[str, Any] = {"num_cpus": 0, "compute": ray.data.TaskPoolStrategy(size=_readers())}
    return ray.data.from_arrow(units).map_batches(
        _read, batch_format="pyarrow", fn_args=(batch, keys), **options
    )


def _readers() -> int:
    return 1 + int(ray.cluster_resources().get("CPU", 0)) // 8


def _read(units: pa.Table, batch: int, keys: tuple[str, str]) -> Iterator[pa.Table]:
    for unit in units.to_pylist():
        shard, done, rows = unit["shard"], set(unit["done"]), list[dict[str, Any]]()
        read = _parquet(shard, *keys) if shard.lower().endswith(".parquet") else _tar(shard)
        try:
            for file, row, image in read:
                if row not in done:
                    rows.append({"file": _text(file), "shard": shard, "row": row, "image": image})
                if len(rows) == batch:
                    yield pa.Table.from_pylist(rows, READ)
                    rows = []
        except (OSError, EOFError, zlib.error, tarfile.TarError, pa.ArrowException) as error:
            if -1 not in done:  # the photos before the damage are kept
                rows.append({"file": shard, "shard": shard, "row": -1, "error": _text(str(error))})
        if rows:
            yield pa.Table.from_pylist(rows, READ)


def _tar(path: str) -> Iterator[Row]:
    with tarfile.open(path) as tar:
        for row, member in enumerate(tar):
            is_hidden = PurePosixPath(member.name).name.startswith(".")
            if member.isfile() and member.name.lower().endswith(KINDS["photos"]) and not is_hidden:
                yield member.name, row, tar.extractfile(member).read()  # type: ignore[union-attr]


def _parquet(path: str, image_key: str, name_key: str) -> Iterator[Row]:
    with pq.ParquetFile(path) as file:
        names = file.schema_arrow.names
        name_key = name_key or next((key for key in NAME_KEYS if key in names), "")
        if not set(columns := list(filter(None, [image_key, name_key]))) <= set(names):
            raise KeyError(f"{path} has the columns {names}; pass --image-key or --name-key")
        entries = (x for part in file.iter_batches(64, columns=columns) for x in part.to_pylist())
        for row, entry in enumerate(entries):
            image = entry[image_key]
            image = image if isinstance(image, dict) else {"bytes": image}  # as Hugging Face's
            name = entry.get(name_key, image.get("path"))
            yield f"{path}#{row}" if name is None else str(name), row, image["bytes"]


def _text(name: str) -> str:
    """Parquet holds only valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()
