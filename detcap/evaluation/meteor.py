"""METEOR 1.5, through the jar that pycocoevalcap bundles."""

import contextlib
import os
import subprocess
import tempfile
import threading
from collections.abc import Sequence

from pycocoevalcap.meteor import meteor

from . import java

_JAR = os.path.join(os.path.dirname(meteor.__file__), meteor.METEOR_JAR)
_SECONDS_EACH = 0.2


class Meteor:
    """One Java process for many scores, since it is slow to start. Call `close` at the end.

    pycocoevalcap's wrapper takes neither a locale nor a time limit, so it is not used.
    """

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [
                "java",
                *java.OPTIONS,
                "-Xmx2G",
                "-jar",
                _JAR,
                "-",
                "-",
                "-stdio",
                "-l",
                "en",
                "-norm",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
        )
        self._statistics: dict[str, str] = {}

    def score(self, images: Sequence[tuple[str, Sequence[str]]]) -> float:
        """The score, from 0 to 1, of tokenized candidates, each with its references."""
        limit, outcome = java.START_SECONDS + _SECONDS_EACH * len(images), []

        def work() -> None:
            with contextlib.suppress(OSError, ValueError):
                outcome.append(self._score(images))

        # In a thread, since a read from a pipe has no time limit.
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(limit)
        if thread.is_alive():
            raise java.too_slow(limit)
        if not outcome:
            self._errors.seek(0)
            raise java.failed(self._errors.read())
        return outcome[0]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._errors.close()

    def _score(self, images: Sequence[tuple[str, Sequence[str]]]) -> float:
        statistics = []
        for candidate, references in images:
            texts = (text.replace("|||", "") for text in (*references, candidate))
            if (line := " ||| ".join(["SCORE", *texts])) not in self._statistics:
                self._statistics[line] = self._ask(line, 1)
            statistics.append(self._statistics[line])
        # Each image's score comes first, then that of the whole set.
        return float(self._ask(" ||| ".join(["EVAL", *statistics]), len(images) + 1))

    def _ask(self, line: str, answers: int) -> str:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(line.encode(errors="replace") + b"\n")
        self._process.stdin.flush()
        return [self._process.stdout.readline() for _ in range(answers)][-1].decode().strip()
