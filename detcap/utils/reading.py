"""Text and JSON files as people save them: gzipped or not, in any usual encoding."""

import contextlib
import gc
import gzip
import itertools
import json
import logging
import os
import re
import reprlib
import zlib
from collections.abc import Iterator
from typing import Any

import chardet
import msgspec
from detectron2.utils.file_io import PathManager

from ..config import silence_telemetry

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 10**9
MAX_CAPTION_CHARACTERS = 10_000


def local_path(path: str) -> str:
    """The path itself, or for a URL that of its download."""
    silence_telemetry()
    return path if os.path.exists(path) else PathManager.get_local_path(path)


def local_file(path: str) -> str:
    """A readable file's local path, once it is known to be within the size limit."""
    local = local_path(path)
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
                if count is not None:
                    return packed.read(count)
                chunks, size = [], 0
                while chunk := packed.read(1 << 24):
                    check_bytes(path, size := size + len(chunk))
                    chunks.append(chunk)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is not a whole gzip file ({error}); copy it again") from None
    return b"".join(chunks)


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


def parse_json(text: str, where: str) -> Any:
    """The value of JSON text, which may have line breaks inside its strings."""
    if not text or text.isspace():
        raise ValueError(f"{where} is empty")
    try:
        with without_collector():
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                return msgspec.json.decode(text)
            # Slower, but it takes the NaN that pandas writes, and gives a fault's line.
            return json.loads(text, strict=False)
    except RecursionError:
        raise ValueError(f"{where} is not valid JSON: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None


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
