"""SPICE, through the jar that pycocoevalcap bundles.

Its own wrapper downloads CoreNLP over plain HTTP into site-packages, so it is not used.
"""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import pycocoevalcap.spice

from .java import run_java

_SECONDS_EACH = 5
_CORENLP = "stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar"
_NEEDS = (
    "SPICE needs Java 8 (later ones break it), 8 GB of memory and Stanford CoreNLP 3.6.0. Unpack "
    "https://nlp.stanford.edu/software/stanford-corenlp-full-2015-12-09.zip, and set "
    "$DETCAP_CORENLP to that folder. If `java` is another version, set $DETCAP_JAVA8 to the "
    "program of Java 8 (conda-forge has openjdk=8)."
)


def spice_command() -> list[str]:
    """Raises a ValueError that explains what is missing, if anything is."""
    java, folder = os.getenv("DETCAP_JAVA8", "java"), os.getenv("DETCAP_CORENLP", "")
    jars = [os.path.join(folder, name) for name in _CORENLP]
    if not all(map(os.path.isfile, jars)):
        raise ValueError(f"{' and '.join(_CORENLP)} were not found. {_NEEDS}")
    try:
        version = run_java([java, "-version"]).stderr.decode(errors="replace")
    except (OSError, subprocess.SubprocessError) as error:
        raise ValueError(f"cannot run {java}: {error}. {_NEEDS}") from None
    if not re.search(r'version "1\.8', version):
        raise ValueError(f"{java} is not Java 8. {_NEEDS}")
    bundled = os.path.join(next(iter(pycocoevalcap.spice.__path__)), "spice-1.0.jar")
    classes = os.pathsep.join([bundled, *jars])
    return [java, "-Xmx8G", "-cp", classes, "edu.anu.spice.SpiceScorer"]


def spice_scores(references: dict[Any, list[str]], written: dict[Any, list[str]]) -> list[float]:
    """Each image's F-score, in the order of `references`."""
    items = [
        {"image_id": number, "test": written[image][0], "refs": references[image]}
        for number, image in enumerate(references)
    ]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "captions.json"), Path(folder, "scores.json")
        source.write_text(json.dumps(items))
        command = [*spice_command(), str(source), "-out", str(target), "-subset", "-silent"]
        run_java(command, seconds=_SECONDS_EACH * len(items))
        scores = {x["image_id"]: x["scores"]["All"]["f"] for x in json.loads(target.read_text())}
    return [scores[number] for number in range(len(items))]
