"""Converted models, kept between runs.

Format 1: the SHA-256 of an ONNX model, and then that model. The file's name holds the format and a
hash of all that the model was made from, so none goes stale.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...utils.files import cache_folder, remove_partial, write_whole

logger = logging.getLogger(__name__)

VERSION = 1  # also to be raised when a conversion would give other results
MAX_FILES = 8


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The model with this key. Runs that miss it at the same time each make the same file."""
    path = cache_folder("int8") / f"v{VERSION}-{key[:32]}.int8"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(model := stored[32:]).digest() == stored[:32]:
            with suppress(OSError):
                os.utime(path)
            return model
    model = make()
    try:
        with write_whole(path) as file:
            file.write(hashlib.sha256(model).digest() + model)
    except OSError as error:
        logger.warning("The int8 model is not cached (%s); set DETCAP_CACHE", error)
    _drop_oldest(path.parent)
    return model


def _drop_oldest(folder: Path) -> None:
    with suppress(OSError):  # another run may be at it too
        remove_partial(folder)
        for path in sorted(folder.glob("v*.int8"), key=os.path.getmtime)[:-MAX_FILES]:
            path.unlink()
