"""Cutting captions into the words that are scored, and counting how they are worded."""

import logging
import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from ..data.vocabulary import SOUTHEAST_ASIAN, UNSPACED_SCRIPT
from ..text.tokenizer import characters
from .java import tokenize_ptb, without_punctuation

logger = logging.getLogger(__name__)

_UNSPACED_SHARE = 0.1
_MARKER = re.compile(
    r"""</?(?:s|start|end|sos|bos|eos|pad|null)> | \[(?:cls|sep|pad|start|end|sos|bos|eos)\]
    | \b(?:(?:start|end)_?seq|xx[be]os)\b
    # Chat models' tokens: any between bars, or of several words, as in <end_of_turn>.
    | <[|\uff5c][^<>\s]+[|\uff5c]> | </?[a-z]+(?:_[a-z]+)+> | \[/?inst\]""",
    re.IGNORECASE | re.VERBOSE,
)
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_TOKEN = re.compile(
    r"""(?:[a-z]\.){2,} | \b(?:mr|mrs|dr|st|jr|etc|vs|ave|blvd|inc)\.    # abbreviations
    | \bcan(?=not\b) | \w+(?=n't\b) | n't\b | '(?:s|re|ve|ll|m|d)\b       # clitics
    | \b[odl]'\w{2,} | \d+(?:[.,:]\d+)+(?:-\w+)* | \w+(?:[-/&]\w+|\.[a-z]+)*
    | [^\w\s"]""",
    re.VERBOSE,
)
_NOT_LAST = set(
    """a an the of with in on at to for from by into onto upon near under over beside between among
    through toward towards against during without about atop""".split()  # noqa: SIM905
)


class Tokenizer:
    """Turns captions into words joined by spaces, in the way that suits their references.

    That is the PTB tokenizer, or single characters if a tenth of the references are in a script
    without spaces. Markers such as "<start>" are dropped. Each caption is tokenized once.

    Args:
        references: tokenized along with the first call, since each call starts Java.
        tokenize: a tokenizer to use whatever the references are.
    """

    def __init__(
        self, references: Sequence[str], tokenize: Callable[[str], list[str]] | None = None
    ) -> None:
        self.name = "PTB (Java)"
        self._batch: Callable[[Sequence[str]], list[str]] = tokenize_ptb
        unspaced = list(filter(UNSPACED_SCRIPT.search, references))
        if tokenize is not None:
            self.name = f"the model's ({tokenize.__name__})"
        elif len(unspaced) > _UNSPACED_SHARE * len(references):
            self.name, tokenize = "characters", _characters
        if tokenize is not None:
            self._batch = lambda texts: [" ".join(tokenize(text)) for text in texts]
        self._pending = set(references)
        self.lines: dict[str, str] = {}
        """Each caption that has been added, tokenized."""

    def add(self, texts: Iterable[str]) -> None:
        """Put captions into `lines`. If Java fails, all of them are tokenized anew without it."""
        new = sorted(self._pending.union(texts).difference(self.lines))
        self._pending = set()
        if not new:
            return
        try:
            self.lines |= zip(new, self._batch(_without_markers(new)), strict=True)
        except (OSError, subprocess.SubprocessError) as error:
            logger.warning("Scores are approximate: the PTB tokenizer needs Java (%s)", error)
            self.name, self._batch = "approximate PTB (Python)", tokenize_approximately
            new += self.lines
            self.lines = dict(
                zip(new, self._batch([_MARKER.sub(" ", x) for x in new]), strict=True)
            )


def tokenize_approximately(captions: Sequence[str]) -> list[str]:
    """Nearly what `tokenize_ptb` gives, without Java."""
    tokens = (_TOKEN.findall(text.lower().replace("\u2019", "'")) for text in captions)
    return [without_punctuation(_BRACKETS.get(x, x) for x in each) for each in tokens]


def wording(lines: Sequence[str]) -> dict[str, float]:
    """The shares of tokenized captions that are distinct, and that break off."""
    endings = (line.rpartition(" ")[2] in _NOT_LAST for line in lines)
    return {
        "distinct": 100 * len(set(lines)) / len(lines),
        "end on an article or preposition": 100 * fmean(endings),
    }


def _characters(text: str) -> list[str]:
    return characters(re.sub(f"[{SOUTHEAST_ASIAN}]", r" \g<0> ", text))


def _without_markers(texts: Sequence[str]) -> Sequence[str]:
    if not (markers := set(_MARKER.findall("\n".join(texts)))):
        return texts
    logger.warning("These mark a sentence's ends and are not scored: %s", " ".join(sorted(markers)))
    return [_MARKER.sub(" ", text) for text in texts]
