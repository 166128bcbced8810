"""Reading word vectors in GloVe's text format."""

import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from ..utils.reading import local_path


def read_phrase_vectors(path: str, phrases: Collection[str], dim: int) -> dict[str, np.ndarray]:
    """The mean of its words' vectors, for each phrase whose words are all in the file.

    Args:
        path: a text file or a zip of them, or a URL.
        phrases: lower-case words, separated by spaces.
        dim: the vectors' length. It chooses among the files of a zip.
    """
    wanted = {word.encode() for phrase in phrases for word in phrase.split()}
    try:
        with _open(path, dim) as lines:
            words = _parse(lines, wanted, dim)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"cannot read word vectors from {path}: {error}. Set MODEL.CAPTION.WORD_VECTORS to a "
            f'GloVe text or zip file of WORD_DIM ({dim}) dimensions, or to "" to learn the vectors.'
        ) from error
    return {
        phrase: np.mean([words[word] for word in phrase.split()], axis=0)
        for phrase in phrases
        if phrase and all(word in words for word in phrase.split())
    }


@contextmanager
def _open(path: str, dim: int) -> Iterator[IO[bytes]]:
    local = local_path(path)
    if not (zipfile.is_zipfile(local) or local.lower().endswith(".zip")):
        with open(local, "rb") as file:
            yield file
        return
    with zipfile.ZipFile(local) as archive:
        names = [n for n in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX)|/$", n)]
        # GloVe's archives hold one file per dimension.
        fitting = [n for n in names if re.search(rf"(?<!\d){dim}d", n)] or names
        if len(fitting) != 1:
            raise ValueError(f"none of {names} is clearly the one with {dim} dimensions")
        with archive.open(fitting[0]) as file:
            yield file


def _parse(lines: IO[bytes], wanted: set[bytes], dim: int) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    checked = False
    for number, line in enumerate(lines, 1):
        fields = line.removeprefix(b"\xef\xbb\xbf").split(None, 1)
        if not fields or (checked and fields[0] not in wanted):
            continue
        values = b"".join(fields[1:]).split()
        if number == 1 and len(values) == 1 and fields[0].isdigit():
            continue  # word2vec's header
        if checked and len(values) > dim:
            continue  # glove.840B has a few "words" with spaces in them
        if len(values) != dim:
            raise ValueError(f"line {number} has {len(values)} numbers")
        try:
            vector = np.array([float(value) for value in values], dtype=np.float32)
        except ValueError:
            vector = np.full(1, np.nan, dtype=np.float32)
        if not np.isfinite(vector).all():
            raise ValueError(f"line {number} has a value that is not a finite number")
        checked = True
        if fields[0] in wanted:
            found.setdefault(fields[0].decode(), vector)
    if not checked:
        raise ValueError("it holds no vectors")
    return found
