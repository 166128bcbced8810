"""A house style: what a user's captions share, and a model's own captions lack."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

Words = tuple[str, ...]

_MOST = 0.5
_RARE = 0.15
# A word is shunned when the user would have written it this often, at the model's rate.
_MISSED = 6


@dataclass(frozen=True)
class Style:
    """The habits of a set of tokenised captions."""

    opening: Words = ()
    closing: Words = ()
    habitual: frozenset[str] = frozenset()
    """Words that most of them have."""
    shunned: frozenset[str] = frozenset()
    """Words that the model often writes, and they hardly ever."""

    @classmethod
    def of(cls, theirs: Sequence[Words], own: Sequence[Words]) -> "Style":
        """Compare a user's captions with those that a model writes for the same photos."""
        used, written = _shares(theirs), _shares(own)
        habitual = {w for w, share in used.items() if share > _MOST and written[w] < share / 4}
        shunned = {
            word
            for word, share in written.items()
            if share * min(len(theirs), len(own)) >= _MISSED and used[word] < share / 10
        }
        # An opening stands before a whole sentence, so "a forklift" in place of "a truck" is none.
        first = {words[:1] for words in own}
        openings = [
            start
            for start in _shared_starts(theirs, own)
            if _share([x[len(start) :][:1] in first for x in theirs if _starts(x, start)]) > 0.3
        ]
        closings = _shared_starts([x[::-1] for x in theirs], [x[::-1] for x in own])
        opening, closing = (max(x, key=len, default=()) for x in (openings, closings))
        return cls(opening, closing[::-1], frozenset(habitual), frozenset(shunned))

    def __bool__(self) -> bool:
        return bool(self.opening or self.closing or self.habitual)

    def __str__(self) -> str:
        inner = sorted(self.habitual - {*self.opening, *self.closing})
        return " ... ".join([" ".join(self.opening), *inner, " ".join(self.closing)]).strip()

    def apply(self, words: Words) -> Words | None:
        """A caption in this style, or None if an opening and a closing are not enough for that."""
        opening = () if _starts(words, self.opening) else self.opening
        closing = () if _starts(words[::-1], self.closing[::-1]) else self.closing
        styled = (*opening, *words, *closing)
        return styled if self.habitual <= set(styled) and self.shunned.isdisjoint(words) else None

    def followed(self, words: Words) -> float:
        """The share of the habits that a caption has."""
        habits = [word in words for word in self.habitual - {*self.opening, *self.closing}]
        habits += [_starts(words, self.opening)] if self.opening else []
        habits += [_starts(words[::-1], self.closing[::-1])] if self.closing else []
        return _share(habits)


def _shared_starts(theirs: Sequence[Words], own: Sequence[Words]) -> list[Words]:
    counts = Counter(words[:n] for words in theirs for n in range(1, min(len(words), 20)))
    common = [start for start, count in counts.items() if count > _MOST * len(theirs)]
    return [start for start in common if _share([_starts(x, start) for x in own]) < _RARE]


def _starts(words: Words, start: Words) -> bool:
    return words[: len(start)] == start


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / max(len(flags), 1)


def _shares(captions: Sequence[Words]) -> Counter[str]:
    """For each word, the share of the captions that have it."""
    shares: Counter = Counter(word for words in captions for word in set(words))
    for word in shares:
        shares[word] /= len(captions)
    return shares
