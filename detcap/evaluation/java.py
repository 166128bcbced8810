"""The PTB tokenizer, METEOR and SPICE, through the jars that pycocoevalcap bundles.

Its own wrappers are not used: they write into site-packages, download over plain HTTP, and take
neither a locale nor a time limit.
"""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import pycocoevalcap.spice
from pycocoevalcap.meteor import meteor
from pycocoevalcap.tokenizer import ptbtokenizer

START_SECONDS = 300.0
"""A process may take this long, and a further time for each caption."""
_SECONDS_EACH = {"PTB": 0.001, "METEOR": 0.2, "SPICE": 5}

# METEOR cannot read back the decimal commas that it writes in other locales.
_OPTIONS = (
    "-Dfile.encoding=UTF-8",
    "-Duser.language=en",
    "-Duser.country=US",
    "-Duser.language.format=en",
    "-Duser.country.format=US",
)
_PTB_JAR = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
_METEOR_JAR = Path(meteor.__file__).with_name(meteor.METEOR_JAR)
_PUNCTUATION = set(ptbtokenizer.PUNCTUATIONS)
_CORENLP = "stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar"
_SPICE_NEEDS = (
    "SPICE needs Java 8 (later ones break it), 8 GB of memory and Stanford CoreNLP 3.6.0. Unpack "
    "https://nlp.stanford.edu/software/stanford-corenlp-full-2015-12-09.zip, and set "
    "$DETCAP_CORENLP to that folder. If `java` is another version, set $DETCAP_JAVA8 to the "
    "program of Java 8 (conda-forge has openjdk=8)."
)

Candidate = tuple[str, Sequence[str]]
"""A tokenized caption, and its image's tokenized references."""


def tokenize_ptb(captions: Sequence[str]) -> list[str]:
    """The Penn Treebank tokenization of published scores: each caption's words, with spaces."""
    # Any kind of line break inside a caption would shift all later ones.
    text = "".join(" ".join(caption.split()) + "\n" for caption in captions)
    program = ["java", "-cp", str(_PTB_JAR), "edu.stanford.nlp.process.PTBTokenizer"]
    seconds = _SECONDS_EACH["PTB"] * len(captions)
    done = _run([*program, "-preserveLines", "-lowerCase"], text, seconds)
    lines = done.stdout.decode().split("\n")[:-1]
    if len(lines) != len(captions):
        raise subprocess.SubprocessError(f"{len(captions)} captions became {len(lines)} lines")
    return [without_punctuation(line.rstrip().split(" ")) for line in lines]


def without_punctuation(tokens: Iterable[str]) -> str:
    """Join the PTB tokens that are scored."""
    return " ".join(token for token in tokens if token not in _PUNCTUATION)


class Meteor:
    """METEOR 1.5. One process serves many scores, since it is slow to start; `close` ends it."""

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        program = ["java", *_OPTIONS, "-Xmx2G", "-jar", str(_METEOR_JAR)]
        self._process = subprocess.Popen(
            [*program, "-", "-", "-stdio", "-l", "en", "-norm"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
        )
        self._statistics: dict[str, str] = {}

    def score(self, candidates: Sequence[Candidate]) -> float:
        """The score of the whole set, from 0 to 1. It is not the mean of each caption's."""
        limit, outcome = START_SECONDS + _SECONDS_EACH["METEOR"] * len(candidates), []

        def work() -> None:
            with contextlib.suppress(OSError, ValueError):
                outcome.append(self._score(candidates))

        # In a thread, since a read from a pipe has no time limit.
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(limit)
        if thread.is_alive():
            raise _too_slow(limit)
        if not outcome:
            self._errors.seek(0)
            raise _failed(self._errors.read())
        return outcome[0]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._errors.close()

    def _score(self, candidates: Sequence[Candidate]) -> float:
        statistics = []
        for candidate, references in candidates:
            texts = (text.replace("|||", "") for text in (*references, candidate))
            if (line := " ||| ".join(["SCORE", *texts])) not in self._statistics:
                self._statistics[line] = self._ask(line, 1)
            statistics.append(self._statistics[line])
        # Each caption's score comes first, then that of the whole set.
        return float(self._ask(" ||| ".join(["EVAL", *statistics]), len(candidates) + 1))

    def _ask(self, line: str, answers: int) -> str:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(line.encode(errors="replace") + b"\n")
        self._process.stdin.flush()
        return [self._process.stdout.readline() for _ in range(answers)][-1].decode().strip()


def spice_command() -> list[str]:
    """The command that runs SPICE. A ValueError explains what is missing, if anything is."""
    java, folder = os.getenv("DETCAP_JAVA8", "java"), os.getenv("DETCAP_CORENLP", "")
    jars = [os.path.join(folder, name) for name in _CORENLP]
    if not all(map(os.path.isfile, jars)):
        raise ValueError(f"{' and '.join(_CORENLP)} were not found. {_SPICE_NEEDS}")
    try:
        version = _run([java, "-version"]).stderr.decode(errors="replace")
    except (OSError, subprocess.SubprocessError) as error:
        raise ValueError(f"cannot run {java}: {error}. {_SPICE_NEEDS}") from None
    if not re.search(r'version "1\.8', version):
        raise ValueError(f"{java} is not Java 8. {_SPICE_NEEDS}")
    bundled = os.path.join(next(iter(pycocoevalcap.spice.__path__)), "spice-1.0.jar")
    return [java, "-Xmx8G", "-cp", os.pathsep.join([bundled, *jars]), "edu.anu.spice.SpiceScorer"]


def spice_scores(candidates: Sequence[Candidate]) -> list[float]:
    """Each candidate's F-score, from 0 to 1."""
    items = [{"image_id": i, "test": x[0], "refs": x[1]} for i, x in enumerate(candidates)]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "captions.json"), Path(folder, "scores.json")
        source.write_text(json.dumps(items))
        command = [*spice_command(), str(source), "-out", str(target), "-subset", "-silent"]
        _run(command, seconds=_SECONDS_EACH["SPICE"] * len(items))
        scores = {x["image_id"]: x["scores"]["All"]["f"] for x in json.loads(target.read_text())}
    return [scores[i] for i in range(len(items))]


def _run(
    command: Sequence[str], text: str = "", seconds: float = 0
) -> subprocess.CompletedProcess[bytes]:
    """Run a Java program on `text`. Raises SubprocessError if it fails or outlasts its limit."""
    limit = START_SECONDS + seconds
    try:
        done = subprocess.run(
            [command[0], *_OPTIONS, *command[1:]],
            input=text.encode(errors="replace"),
            capture_output=True,
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        raise _too_slow(limit) from None
    if done.returncode:
        raise _failed(done.stderr)
    return done


def _too_slow(limit: float) -> subprocess.SubprocessError:
    return subprocess.SubprocessError(f"Java gave no answer in {limit:.0f} s, and was stopped")


def _failed(stderr: bytes) -> subprocess.SubprocessError:
    said = stderr.decode(errors="replace").strip()[-1000:]
    return subprocess.SubprocessError(f"Java failed: {said or 'it gave no reason'}")
