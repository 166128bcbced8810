"""Text and JSON files as people save them, and the limits on what they may hold."""

import codecs
import contextlib
import gc
import gzip
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

from detectron2.utils.file_io import PathManager

from ..config import silence_telemetry

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 10**9
MAX_CAPTION_CHARACTERS = 10_000
MAX_BOXES_PER_IMAGE = 10_000

# UTF-32's little-endian mark starts like UTF-16's.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UTF8_LETTER = re.compile(rb"[\xc3\xc5\xd0\xd1][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
# Western text has accented letters one or two at a time.
_FOREIGN = re.compile(rb"[\x80-\xff]{4}")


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
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} holds {size / 1e9:.1f} GB, and the limit is {MAX_FILE_BYTES / 1e9:.0f} GB; "
            "split it into several data sets"
        )


def read_bytes(path: str) -> bytes:
    """A file's contents, unpacked if it is gzipped."""
    with open(local_file(path), "rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            return file.read()
        chunks, size = [], 0
        try:
            with gzip.open(file) as packed:
                while chunk := packed.read(1 << 24):
                    check_bytes(path, size := size + len(chunk))
                    chunks.append(chunk)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is not a whole gzip file ({error}); copy it again") from None
    return b"".join(chunks)


def read_text(path: str) -> str:
    """UTF-8, UTF-16 or UTF-32, or else cp1252 if the bytes look like Western text."""
    data = read_bytes(path)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data[:4].count(0) == 2:  # UTF-16 without its mark
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    if encoding == "utf-8" and not _UTF8_LETTER.search(data) and not _FOREIGN.search(data):
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode("cp1252")
            logger.warning("%s is not UTF-8 (line %d); reading it as cp1252", path, line)
            return text
    raise ValueError(f"{path}: cannot tell the encoding of line {line}; save the file as UTF-8")


def read_json(path: str) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, where: str) -> Any:
    if not text or text.isspace():
        raise ValueError(f"{where} is empty")
    try:
        with without_collector():
            return json.loads(text, strict=False)
    except RecursionError:
        raise ValueError(f"{where} is not valid JSON: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None


def json_lines(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """Each line's place and value."""
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            yield (where := f"{path}: line {number}"), parse_json(line, where)


def clean_caption(where: str, caption: str) -> str:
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
            gc.enable()
