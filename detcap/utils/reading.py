"""Text and JSON files as people save them: gzipped or not, in any usual encoding."""

import contextlib
import functools
import gc
import gzip
import hashlib
import itertools
import json
import logging
import os
import re
import reprlib
import sys
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import chardet
from detectron2.utils.file_io import Detectron2Handler, PathManager
from iopath.common.download import download
from iopath.common.file_io import get_cache_dir

from ..config import silence_telemetry
from .files import locked

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 10**9
# Annotations pack about tenfold. Only a file that unpacks to little may pack more than this.
MAX_PACKING, SMALL_BYTES = 100, 10**8
MAX_CAPTION_CHARACTERS = 10_000
_DOWNLOAD_SECONDS = 3600  # to wait for another process that fetches the same file


def is_url(path: str) -> bool:
    """Whether a path is an address on the web."""
    return path.lower().startswith(("http://", "https://"))


def local_path(path: str) -> str:
    """The path itself, or for a URL that of its download, which is kept between runs."""
    if os.path.exists(path):
        return path
    # iopath keeps a download under the URL's path alone, which is safe for one host: the zoo's.
    if is_url(path) and not path.startswith(Detectron2Handler.S3_DETECTRON2_PREFIX):
        return _download(path, os.path.join(get_cache_dir(), "detcap"))
    silence_telemetry()
    return PathManager.get_local_path(path)


def _download(url: str, root: str) -> str:
    folder = os.path.join(root, hashlib.sha256(url.encode()).hexdigest()[:32])
    name = os.path.basename(urlsplit(url).path)[-100:].lstrip(".") or "file"
    with locked(f"{folder}.lock", folder, wait=_DOWNLOAD_SECONDS):
        return download(url, folder, filename=name, progress=sys.stderr.isatty())


@functools.cache
def _this_runs_downloads() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="detcap-")


def local_file(path: str) -> str:
    """The local path of a file within the size limit. A URL is downloaded anew in each run."""
    local = _download(path, _this_runs_downloads().name) if is_url(path) else local_path(path)
    if not os.path.exists(local):
        raise FileNotFoundError(
            f"{path} does not exist. Built-in data sets go under $DETECTRON2_DATASETS (default: "
            "./datasets), and those of DATASETS.DECLARE under DATASETS.ROOT."
        )
    if not os.path.isfile(local):
        raise ValueError(f"{path} is not a file")
    check_bytes(path, os.path.getsize(local))
    return local


def check_bytes(path: str, size: int) -> None:
    """Refuse a file that unpacks to more than the limit."""
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is too large: the limit is {MAX_FILE_BYTES / 1e9:.0f} GB, unpacked; split it "
            "into several data sets"
        )


def read_bytes(path: str, count: int | None = None) -> bytes:
    """A file's contents, or their first `count` bytes, unpacked if it is gzipped."""
    with open(local_file(path), "rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            return file.read(count)
        try:
            with gzip.open(file) as packed:
                size = 0
                # Measured first, so that a file past the limit is never held in memory.
                while count is None and (chunk := packed.read(2**20)):
                    check_bytes(path, size := size + len(chunk))
                    if size > max(SMALL_BYTES, MAX_PACKING * os.fstat(file.fileno()).st_size):
                        raise ValueError(
                            f"{path} is too large: it unpacks to over {MAX_PACKING} times its "
                            "size, which is the limit; if it is sound, unpack it yourself"
                        )
                packed.rewind()
                return packed.read(size if count is None else count)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is not a whole gzip file ({error}); copy it again") from None


def read_text(path: str) -> str:
    """A text file in the encoding that chardet finds. A guess among 8-bit ones is logged."""
    data = read_bytes(path)
    era = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1)["encoding"]
    try:
        text = data.decode(encoding or "")
    except (LookupError, UnicodeDecodeError):
        raise ValueError(f"{path} is not text in a known encoding; save it as UTF-8") from None
    if not text.isascii() and not str(encoding).lower().startswith("utf"):
        words = itertools.islice(re.finditer(r"\w{0,20}[^\0-\x7f]\w{0,20}", text), 5)
        logger.warning(
            "%s is not UTF-8; reading it as %s. If these words are wrong, save it as UTF-8: %s",
            *(path, encoding, " ".join(word[0] for word in words)),
        )
    return text


def read_json(path: str) -> Any:
    """A JSON file's value."""
    return parse_json(read_text(path), path)


class Repeated(list[Any]):
    """The values of a key that a JSON object has several times. A reader takes all, or refuses."""

    def __repr__(self) -> str:
        return "a repeated key's values"


def parse_json(text: str, where: str) -> Any:
    """The value of JSON text, which may have NaN, and line breaks inside its strings."""
    if not text or text.isspace():
        raise ValueError(f"{where} is empty")
    try:
        with without_collector():
            return _DECODER.decode(text)
    except RecursionError:
        raise ValueError(f"{where} is not valid JSON: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        values: dict[str, Repeated] = {}
        for key, value in pairs:
            values.setdefault(key, Repeated()).append(value)
        found |= {key: x for key, x in values.items() if x.count(x[0]) < len(x)}
    return found


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_as_object)


def numbered_lines(text: str, path: str) -> Iterator[tuple[str, str]]:
    """The place and the stripped text of each line that is not blank."""
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line := line.lstrip("\ufeff").strip():  # joined files repeat the byte order mark
            yield f"{path}: line {number}", line


def is_json_lines(text: str) -> bool:
    """Whether the text starts with an object on one line, and then another."""
    first, _, rest = text[: 10**7].lstrip().replace("\r", "\n").partition("\n")
    return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip()[:1] == "{"


def json_lines(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """Each line's place and value."""
    return ((where, parse_json(line, where)) for where, line in numbered_lines(text, path))


def clean_caption(where: str, caption: Any) -> str:
    """A caption on one line, or "" if there is none. pandas writes NaN for none."""
    if not isinstance(caption, str):
        if caption is None or caption != caption:
            return ""
        raise ValueError(f'{where} has {reprlib.repr(caption)} as "caption"; it must be text')
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise ValueError(
            f"{where} has a caption of {len(caption):,} characters, and the limit is "
            f"{MAX_CAPTION_CHARACTERS:,}; shorten or remove it"
        )
    return " ".join(caption.replace("\0", " ").split())


def id_key(image_id: Any) -> Any:
    """The same for 12, 12.0 and "12", since files that belong together differ in this."""
    if isinstance(image_id, str) and re.fullmatch(r"0|[1-9][0-9]{0,17}", image_id):
        return int(image_id)
    return int(image_id) if isinstance(image_id, float) and image_id.is_integer() else image_id


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """The cycle collector would walk millions of new objects again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if gc.get_count()[0] > 100_000 and not gc.get_freeze_count():
                # Moves them all to the oldest generation at once, without a walk through each.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
