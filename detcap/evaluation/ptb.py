"""The Penn Treebank tokenization that published caption scores use."""

import os
import re
import subprocess
from collections.abc import Sequence

from pycocoevalcap.tokenizer import ptbtokenizer

from .java import run_java

_SECONDS_EACH = 0.001
_JAR = os.path.join(os.path.dirname(ptbtokenizer.__file__), ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
_PUNCTUATION = set(ptbtokenizer.PUNCTUATIONS)
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_TOKEN = re.compile(
    r"""(?:[a-z]\.){2,} | \b(?:mr|mrs|dr|st|jr|etc|vs|ave|blvd|inc)\.    # abbreviations
    | \bcan(?=not\b) | \w+(?=n't\b) | n't\b | '(?:s|re|ve|ll|m|d)\b       # clitics
    | \b[odl]'\w{2,} | \d+(?:[.,:]\d+)+(?:-\w+)* | \w+(?:[-/&]\w+|\.[a-z]+)*
    | [^\w\s"]""",
    re.VERBOSE,
)


def tokenize_ptb(captions: Sequence[str]) -> list[str]:
    """What pycocoevalcap's tokenizer gives. Its wrapper writes into site-packages, so not that."""
    # Any kind of line break inside a caption would shift all later ones.
    text = "".join(" ".join(caption.split()) + "\n" for caption in captions)
    program = ["java", "-cp", _JAR, "edu.stanford.nlp.process.PTBTokenizer"]
    done = run_java([*program, "-preserveLines", "-lowerCase"], text, _SECONDS_EACH * len(captions))
    lines = done.stdout.decode().split("\n")[:-1]
    if len(lines) != len(captions):
        raise subprocess.SubprocessError(f"{len(captions)} captions became {len(lines)} lines")
    return [_join(line.rstrip().split(" ")) for line in lines]


def tokenize_approximately(captions: Sequence[str]) -> list[str]:
    """Nearly the same, without Java."""
    texts = (caption.lower().replace("\u2019", "'") for caption in captions)
    return [_join([_BRACKETS.get(t, t) for t in _TOKEN.findall(text)]) for text in texts]


def _join(tokens: list[str]) -> str:
    return " ".join(token for token in tokens if token not in _PUNCTUATION)
