"""Caption many photos on a local Ray, or on the cluster that RAY_ADDRESS names."""

import argparse
import os
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

# Ray reads these when it is imported. The second keeps a local Ray on loopback.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
if os.getenv("RAY_ADDRESS", "") in ("", "local"):
    os.environ |= {"RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import inputs
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from filelock import FileLock, Timeout

PART_ROWS = 100_000


def main(args: argparse.Namespace) -> None:
    """Add the missing rows to OUT."""
    kind, paths = inputs.find(args.input.resolve(), args.kind, out := args.out.resolve())
    out.mkdir(parents=True, exist_ok=True)
    note = {b"weights": os.fsencode(args.weights)}
    with FileLock(out / ".lock", timeout=0):
        done = read_done(out, note)
        start_ray()
        if kind == "photos":
            photos = inputs.photos(paths, done, args.batch_size)
        else:
            photos = inputs.shards(paths, done, args.batch_size, (args.image_key, args.name_key))
        tables = caption(photos, "file" if kind == "photos" else "image", args) if photos else ()
        added, failed = write(tables, out, note, args.save_every)
    print(f"{len(done)} rows were there; {added} are new, {failed} of them with an error")


def start_ray() -> None:
    """Without the dashboard's process, which asks cloud metadata servers even when it is off."""
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(include_dashboard=False if os.environ["RAY_ADDRESS"] == "local" else None)
    ray.cloudpickle.register_pickle_by_value(inputs)  # other machines need not have this folder
    ray.data.DataContext.get_current().target_max_block_size = 2**20  # about a batch of photos


class Actor:
    """Imports detcap where it runs, so that the driver need not."""

    def __init__(self, **options: object) -> None:
        from detcap import BatchCaptioner

        self.captioner = BatchCaptioner(**options)  # type: ignore[arg-type]

    def __call__(self, batch: pa.Table) -> pa.Table:
        return self.captioner(batch)


def caption(photos: ray.data.Dataset, key: str, args: argparse.Namespace) -> Iterable[pa.Table]:
    """One actor for each GPU, or else for each `--cores` cores. Ray redoes what a dead one lost."""
    cores, gpus = (int(ray.cluster_resources().get(x, 0)) for x in ("CPU", "GPU"))
    weights = os.path.abspath(args.weights) if os.path.exists(args.weights) else args.weights
    model = {"weights": weights, "device": "cuda" if gpus else "cpu", "precision": args.precision}
    return photos.map_batches(
        Actor,
        fn_constructor_kwargs=model | {"image_key": key, "threads": args.cores},
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=args.actors or gpus or max(1, cores // args.cores)),
        num_cpus=min(args.cores, cores),
        num_gpus=min(1, gpus),
    ).iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)


def read_done(out: Path, note: dict[bytes, bytes]) -> pa.Table:
    """The keys of the rows that OUT has."""
    tables = [inputs.KEYS.empty_table()]
    for part in out.glob("*.parquet"):
        if (pq.read_schema(part).metadata or {}).get(b"weights") != note[b"weights"]:
            raise SystemExit(f"{part} was not written with these --weights; name another OUT")
        tables.append(pq.read_table(part, columns=inputs.KEYS.names))
    return pa.concat_tables(tables)


def write(
    tables: Iterable[pa.Table], out: Path, note: dict[bytes, bytes], seconds: float
) -> tuple[int, int]:
    """Save the rows in parts that each appear whole. Returns how many rows, and how many errors."""
    waiting, saved_at, saved, added, failed = list[pa.Table](), time.monotonic(), 0, 0, 0

    def save() -> None:
        part, waiting[:] = pa.concat_tables(waiting).replace_schema_metadata(note), []
        with open(out / ".part", "wb") as file:
            pq.write_table(part.combine_chunks(), file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(out / ".part", out / f"{uuid.uuid4().hex}.parquet")

    try:
        for table in filter(len, tables):
            waiting.append(table)
            added, failed = added + len(table), failed + len(table["error"].drop_null())
            if added - saved >= PART_ROWS or time.monotonic() - saved_at >= seconds:
                save()
                saved_at, saved = time.monotonic(), added
    finally:
        if waiting:
            save()
    return added, failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("input", type=Path, help="a folder of photos, tar shards or Parquet files; or one file")
    add("out", type=Path, help="a folder of Parquet files, which a second run completes")
    add("--kind", choices=inputs.KINDS, help="which files to take, if INPUT has several kinds")
    add("--image-key", default="image", help="Parquet's column of the photos' bytes")
    add("--name-key", help=f"the one that names them (default: {', '.join(inputs.NAME_KEYS)})")
    add("--weights", default="starter", help="as for detcap caption")
    add("--precision", default="auto", help="as for detcap caption")
    add("--cores", type=int, default=1, help="for each actor (default: 1)")
    add("--actors", type=int, help="default: as many as the cluster has room for")
    add("--batch-size", type=int, default=8, help="photos that an actor takes at a time")
    add("--save-every", type=float, default=60, metavar="SECONDS", help="default: 60")
    arguments = parser.parse_args()
    if min(arguments.cores, arguments.batch_size) < 1:
        parser.error("--cores and --batch-size must be at least 1")
    try:
        main(arguments)
    except Timeout:
        raise SystemExit(f"another run is writing {arguments.out}") from None
