"""The rule for every output: it replaces no input, and no file of another kind."""

import argparse
import json
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import msgspec
import yaml

from .files import StrPath, remove_partial, writing

_MAX_BYTES = 2**28  # no report is larger, so a larger file is not read


class Kind(NamedTuple):
    """A kind of file that detcap writes, and how to know one by its content."""

    name: str
    recognise: Callable[[IO[bytes]], object]

    def matches(self, path: StrPath) -> bool:
        with open(path, "rb") as file:
            try:
                return bool(self.recognise(file))
            except (ValueError, TypeError, LookupError, RecursionError, yaml.YAMLError):
                return False


class Output(NamedTuple):
    """A file that is about to be written, and the option or config key that asked for it."""

    option: str
    path: StrPath
    kind: Kind


def check_arguments(
    args: argparse.Namespace, inputs: Iterable[StrPath | None] = (), **kinds: Kind
) -> None:
    """`check_outputs` for a command, as in `check_arguments(args, html=GALLERY)`.

    The arguments in `kinds` are its outputs. Every file that another one names is an input.
    """
    given = {name: x for name, x in vars(args).items() if x and name != "command"}
    outputs = [Output(f"--{x}", given.pop(x), kind) for x, kind in kinds.items() if x in given]
    check_outputs(outputs, [*inputs, *strings_in(given)])


def check_outputs(outputs: Iterable[Output], inputs: Iterable[StrPath | None]) -> None:
    """Raise unless each output can be written without loss. Call it before any work.

    It also clears their folders of what killed runs left half written.
    """
    read = {identity(x): os.fspath(x) for x in inputs if x and os.path.isfile(x)}
    written: dict[object, str] = {}
    folders: dict[str, StrPath] = {}
    for option, path, kind in outputs:
        start = f"{option} would write {os.fspath(path)}, which"
        if os.path.isdir(path) or os.fspath(path).endswith(os.sep):
            raise IsADirectoryError(f"{start} is a folder; name a file")
        if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout
            continue
        with writing(path):
            key = identity(path)
        if key in read:
            raise ValueError(f"{start} is the input {read[key]}; name another output")
        if key in written:
            raise ValueError(f"{start} {written[key]} writes too; name another output")
        if os.path.isfile(path) and os.path.getsize(path) and not kind.matches(path):
            raise FileExistsError(
                f"{start} exists and is not {kind.name}; name another output, or move it away"
            )
        written[key] = option
        folders.setdefault(os.path.dirname(os.path.realpath(path)), path)
    for folder, path in folders.items():
        remove_partial(folder)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        with writing(path), tempfile.TemporaryFile(dir=folder):
            pass


def identity(path: StrPath) -> object:
    """A value that is equal for all paths and links, symbolic or hard, to one file."""
    real = os.path.realpath(path)
    try:
        status = os.stat(real)
    except FileNotFoundError:
        return real
    return status.st_dev, status.st_ino


def strings_in(value: Any) -> Iterator[str]:
    """All strings in nested arguments or config values, any of which may name a file."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(part)


def _starts(pattern: bytes) -> Callable[[IO[bytes]], object]:
    return lambda file: re.match(pattern, file.read(512), re.S)


def _members(file: IO[bytes], values: Any = msgspec.Raw) -> dict[str, Any]:
    small = os.fstat(file.fileno()).st_size <= _MAX_BYTES
    return msgspec.json.decode(file.read(), type=dict[str, values]) if small else {}


def _has(*key_sets: set[str]) -> Callable[[IO[bytes]], object]:
    return lambda file: any(map(set(_members(file)).issuperset, key_sets))


def _is_audit(file: IO[bytes]) -> bool:
    audits = _members(file, dict[str, msgspec.Raw]).values()
    return bool(audits) and all({"counts", "faults"} <= set(audit) for audit in audits)


def is_record(line: bytes) -> bool:
    """Whether a line is a whole record of `detcap caption --jsonl`."""
    try:
        record = json.loads(line)
        done = {"width", "height", "captions", "detections"} <= set(record)
        return isinstance(record["file"], str) and (done or "error" in record)
    except (ValueError, KeyError, TypeError):
        return False


def is_cut_record(line: bytes) -> bool:
    """Whether a line is the start of a record, as a kill or a full disk leaves it."""
    if line.endswith(b"\n") or not b'{"file": '.startswith(line[:9]):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


def _is_records(file: IO[bytes]) -> bool:
    line = file.readline(_MAX_BYTES)
    return is_record(line) or is_cut_record(line)


def _is_export(file: IO[bytes]) -> bool:
    size = int.from_bytes(file.read(8), "little")
    return size <= _MAX_BYTES and "detcap" in json.loads(file.read(size))["__metadata__"]


def _is_archived_graph(file: IO[bytes]) -> bool:
    try:
        return any(x.endswith("/extra/vocabulary.json") for x in zipfile.ZipFile(file).namelist())
    except zipfile.BadZipFile:
        return False


def _is_dumped_config(file: IO[bytes]) -> bool:
    cfg = yaml.load(file.read(_MAX_BYTES), yaml.BaseLoader)
    return "CAPTION" in cfg["MODEL"] and {"CUDNN_BENCHMARK", "GLOBAL", "VERSION"} <= set(cfg)


AUDIT = Kind("a report of `detcap check`", _is_audit)
SCORES = Kind("a report of `detcap evaluate`", _has({"version", "images", "tokenizer", "files"}))
SPLIT = Kind("a split file", _has({"train_id", "val_id", "test_id"}, {"train", "val_train"}))
TABLE = Kind("a table of TEST.ROWS", _has({"version", "weights", "rows"}))
METRICS = Kind("a training's metrics", lambda file: "iteration" in json.loads(file.readline(2**20)))
RECORDS = Kind("a record file of `detcap caption`", _is_records)
EXPORT = Kind("a model that detcap exported", _is_export)
ONNX_GRAPH = Kind("a graph that detcap exported", _starts(rb"\x08.\x12\x06detcap"))
PT2_GRAPH = Kind(ONNX_GRAPH.name, _is_archived_graph)
GRAPH_WORDS = Kind("the words of an exported graph", _has({"version", "head", "padding", "words"}))
RUN_CONFIG = Kind("the saved config of a detcap run", _is_dumped_config)
GALLERY = Kind("a gallery of detcap's", _starts(rb"<!doctype html>.*<title>Grounded captions<"))
SIGNED_DRAWING = Kind("a drawing of detcap's", _starts(rb"\x89PNG.{33}tEXtSoftware\0detcap"))
# Release 0.1.0 did not sign its drawings: they are RGB, without metadata, at compression level 3.
DRAWING = Kind(
    SIGNED_DRAWING.name, _starts(rb"\x89PNG.{20}\x08\x02.{11}(tEXtSoftware\0detcap|IDAT\x78\x5e)")
)
