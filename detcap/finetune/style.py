"""A house style: what a user's captions share, and a model's own captions lack."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, mode

from ..text.language import Language
from ..text.lexicon import Lexicon
from ..text.spelling import Spelling
from ..text.tokenizer import WORDS, WRITTEN, token_spans, written

Words = tuple[str, ...]

_MOST = 0.5
_RARE = 0.15
# A word is avoided when the user would have written it this often, at the model's rate.
_EXPECTED_USES = 6
_LONGEST = 48  # tokens of an opening or a closing


def takes_spelling(language: Language) -> bool:
    """Whether a trained model's words are tokens of "written" too."""
    known = [word for word in language.vocabulary.words if word.isalpha()]
    built_in = language.lexicon.tokenizer in (WRITTEN, WORDS, "characters")
    return built_in and all(written(word) == [word] for word in known)


def adopt_spelling(language: Language, captions: Sequence[str]) -> None:
    """Make a trained model read and spell as the captions do, if it can. Its ids stay."""
    if takes_spelling(language):
        seen = {token for text in captions for token in written(text)}
        spelling = Spelling.learn(captions, language.vocabulary)
        language.spelling = spelling.with_names_of(language.spelling or Spelling(), seen)
        language.lexicon = Lexicon(language.lexicon.names, WRITTEN)


@dataclass(frozen=True)
class Style:
    """The habits of a set of tokenised captions."""

    opening: Words = ()
    closing: Words = ()
    habitual: frozenset[str] = frozenset()
    """Words that most of them have."""
    avoided: frozenset[str] = frozenset()
    """Words that the model often writes, and they hardly ever."""
    replaced: Words = ()
    """The model's first word, if the opening stands in its place, as "a lovely" does for "a"."""
    opening_text: str = ""
    """The opening as the user writes it, if that is known."""
    closing_text: str = ""

    @classmethod
    def of(
        cls, theirs: Sequence[Words], own: Sequence[Words], names: Container[str] = ()
    ) -> "Style":
        """Compare a user's captions with those that a model writes for the same photos.

        A model has pet phrases, such as "on top of", that any user's captions lack. So only a word
        that most of its captions have can be avoided, or one of its names for things.

        Args:
            theirs: the user's captions.
            own: the model's.
            names: the model's names for things.
        """
        used, written = _shares(theirs), _shares(own)
        habitual = {w for w, share in used.items() if share > _MOST and written[w] < share / 4}
        avoided = {
            word
            for word, share in written.items()
            if share > _MOST or word in names
            if share * min(len(theirs), len(own)) >= _EXPECTED_USES and used[word] < share / 10
        }
        opening, replaced = _opening(theirs, own)
        closings = _shared_starts([x[::-1] for x in theirs], [x[::-1] for x in own])
        closing = max(closings, key=len, default=())[::-1]
        return cls(opening, closing, frozenset(habitual), frozenset(avoided), replaced)

    def as_written(self, texts: Sequence[str], language: Language) -> "Style":
        """With the exact text of its opening and closing, for a model that can write that."""
        if not language.spelling:
            return self
        openings, closings, theirs = [], [], [tuple(written(text)) for text in texts]
        # In another language the model's captions cannot be put after an opening, but it counts.
        shared = [x for x in _shared_starts(theirs, []) if x[-1] in self.habitual]
        start = self.opening or max(shared, key=len, default=())
        for text, words in zip(map(str.strip, texts), theirs, strict=True):
            spans = token_spans(text, words)
            if start and _starts(words, start):
                openings.append(text[: spans[len(start) - 1][1]])
            if self.closing and _starts(words[::-1], self.closing[::-1]):
                closings.append(text[spans[-len(self.closing)][0] :])
        opening, closing = (mode(x or [""]) for x in (openings, closings))
        return replace(self, opening_text=opening, closing_text=closing)

    def __bool__(self) -> bool:
        return bool(self.opening or self.closing or self.habitual)

    def __str__(self) -> str:
        opening = self.opening_text or " ".join(self.opening)
        closing = self.closing_text or " ".join(self.closing)
        return " ... ".join([opening, *self._inner(), closing]).strip()

    def _inner(self) -> list[str]:
        return sorted(self.habitual - {*self.opening, *written(self.opening_text), *self.closing})

    def apply(self, words: Words) -> Words | None:
        """A caption in this style, or None if an opening and a closing are not enough for that."""
        if not _starts(words, self.replaced):
            return None
        words = words[len(self.replaced) :]
        opening = () if _starts(words, self.opening) else self.opening
        closing = () if _starts(words[::-1], self.closing[::-1]) else self.closing
        styled = (*opening, *words, *closing)
        return styled if self.habitual <= set(styled) and self.avoided.isdisjoint(words) else None

    def followed(self, words: Words, text: str) -> float:
        """The share of the habits that a caption has, given its tokens and its text."""
        habits = [word in words for word in self._inner()]
        if self.opening or self.opening_text:
            habits.append(_starts(words, self.opening) and text.startswith(self.opening_text))
        if self.closing:
            ends = _starts(words[::-1], self.closing[::-1])
            habits.append(ends and text.endswith(self.closing_text))
        return _share(habits)


def _opening(theirs: Sequence[Words], own: Sequence[Words]) -> tuple[Words, Words]:
    """The opening, and the model's first word if it replaces that.

    The rest must be like the model's captions, so "a forklift" for "a truck" is no opening.
    """
    starts = sorted(_shared_starts(theirs, own), key=len, reverse=True)
    for replaced in (), Counter(words[:1] for words in own).most_common(1)[0][0]:
        usual = {x[len(replaced) :][:1] for x in own if _starts(x, replaced)}
        for start in starts:
            rests = [x[len(start) :] for x in theirs if _starts(x, start)]
            is_long = fmean(map(len, rests)) > 0.5 * fmean(map(len, own))
            if is_long and _share([rest[:1] in usual for rest in rests]) > 0.25:
                return start, replaced
    return (), ()


def _shared_starts(theirs: Sequence[Words], own: Sequence[Words]) -> list[Words]:
    counts = Counter(words[:n] for words in theirs for n in range(1, min(len(words), _LONGEST)))
    common = [start for start, count in counts.items() if count > _MOST * len(theirs)]
    return [start for start in common if _share([_starts(x, start) for x in own]) < _RARE]


def _starts(words: Words, start: Words) -> bool:
    return words[: len(start)] == start


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / max(len(flags), 1)


def _shares(captions: Sequence[Words]) -> dict[str, float]:
    """For each word, the share of the captions that have it."""
    counts = Counter(word for words in captions for word in set(words))
    return defaultdict(float, {word: count / len(captions) for word, count in counts.items()})
