"""The rule for every output of a command.

An output is never an input or a photo, and an existing file is replaced only with `--overwrite`.
While a run lasts, the replacement of OUT waits beside it as the hidden `.OUT.new`.
"""

import argparse
import functools
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..config.files import config_files
from ..data.folders import is_photo
from ..data.photos import looks_like_photo
from ..data.readers.ultralytics import name_files
from ..utils.disk import DiskDict
from ..utils.files import (
    StrPath,
    copy_permissions,
    has_content,
    identity,
    remove_partial,
    strings_in,
    suffixed,
    writing,
)
from ..utils.stored import SHIPPED, weights_file
from ..visualization.drawings import is_drawing

# Arguments that may name a folder whose files are read. Photos are protected wherever they lie.
_FOLDER_ARGUMENTS = (
    *("captions", "document_frequencies", "results"),
    *("detector", "object_detector", "object_classifier"),
)


def check_arguments(
    args: argparse.Namespace, *names: str, inputs: Iterable[StrPath | None] = ()
) -> None:
    """`check_outputs` for a command, as in `check_arguments(args, "json", "html")`.

    Args:
        args: the command's arguments. Every file that they name is an input, except the outputs.
        names: the arguments that are outputs.
        inputs: further inputs, such as the files that a config names.
    """
    outputs = [(f"--{name}", getattr(args, name)) for name in names]
    check_outputs(outputs, [*inputs, *inputs_of(args, *names)], args.overwrite)


def inputs_of(args: argparse.Namespace, *outputs: str) -> list[StrPath]:
    """What a command reads by its arguments, apart from those that are named as `outputs`."""
    given = {name: value for name, value in vars(args).items() if name not in outputs}
    found: list[StrPath] = [*SHIPPED.values()]
    found += filter(os.path.isfile, map(weights_file, strings_in(given)))
    found += strings_in([given.get(name) for name in _FOLDER_ARGUMENTS])
    for config in strings_in([given.get("config_file"), given.get("detector_config")]):
        found += config_files(config)
    if boxes := given.get("detections"):  # outputs may lie in a folder of labels
        found += [x for x in Path(boxes).rglob("*") if x.suffix.lower() in (".txt", ".json")]
        found += name_files(boxes)
    return found


def check_outputs(
    outputs: Iterable[tuple[str, StrPath | None]],
    inputs: Iterable[StrPath | None],
    overwrite: bool,
    way_out: str = "--overwrite",
) -> None:
    """Raise unless every output can be written without loss. Call it before any work.

    Args:
        outputs: for each, the option that asks for it, and its path or None.
        inputs: the files that are read. A folder stands for all files in it.
        overwrite: whether existing files may be replaced. An empty one always may.
        way_out: what the message for an existing file says to pass.
    """

    @functools.cache
    def read() -> Mapping[object, str]:
        return DiskDict((identity(x), os.fspath(x)) for x in inputs if x and os.path.exists(x))

    written, folders = DiskDict[object, str](), DiskDict[str, str]()
    for option, path in outputs:
        if not path:
            continue
        start = f"{option} would write {os.fspath(path)}, which"
        if os.path.isdir(path) or os.fspath(path).endswith(os.sep):
            raise IsADirectoryError(f"{start} is a folder; name a file")
        if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout
            continue
        with writing(path):
            key, real = identity(path), os.path.realpath(path)
        if key in written:
            raise ValueError(f"{start} {written[key]} writes too; name another output")
        if os.path.isfile(real):
            _check_replaceable(real, read(), start)
            if has_content(real) and not overwrite:
                raise FileExistsError(f"{start} exists; pass {way_out}, or name another output")
        written[key] = option
        folders.setdefault(os.path.dirname(real), os.fspath(path))
    for folder, path in folders.items():
        remove_partial(folder)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        with writing(path), tempfile.TemporaryFile(dir=folder):
            pass


def beside(path: str, suffix: str) -> str:
    """The hidden file with this suffix that belongs to `path`."""
    folder, name = os.path.split(os.path.realpath(path))
    return os.path.join(folder, suffixed(f".{name}", suffix))


def start_replacement(path: str) -> str:
    """Create the empty `.OUT.new` with the permissions of OUT, and return its path."""
    new = Path(beside(path, ".new"))
    with writing(path):
        new.unlink(missing_ok=True)
        new.touch()
    copy_permissions(path, new)
    return str(new)


def finish_replacement(path: str) -> None:
    """Put `.OUT.new` in the place of OUT."""
    with writing(path):
        os.replace(beside(path, ".new"), os.path.realpath(path))


def printable(text: str) -> str:
    """Escape the line breaks and terminal codes that a user's names could hold."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _check_replaceable(path: str, read: Mapping[object, str], start: str) -> None:
    if source := read.get(identity(path)):
        raise ValueError(f"{start} is the input {source}; name another output")
    for folder in Path(path).parents:
        if source := read.get(identity(folder)):
            raise ValueError(f"{start} is in the input folder {source}; name another output")
    if (is_photo(path) or looks_like_photo(path)) and not is_drawing(path):
        raise FileExistsError(f"{start} is a photo; name another output")
