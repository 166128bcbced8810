"""A house style: what a user's captions share, and a model's own captions lack."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from statistics import fmean

Words = tuple[str, ...]

_MOST = 0.5
_RARE = 0.15
# A word is avoided when the user would have written it this often, at the model's rate.
_EXPECTED_USES = 6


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

    def __bool__(self) -> bool:
        return bool(self.opening or self.closing or self.habitual)

    def __str__(self) -> str:
        inner = sorted(self.habitual - {*self.opening, *self.closing})
        return " ... ".join([" ".join(self.opening), *inner, " ".join(self.closing)]).strip()

    def apply(self, words: Words) -> Words | None:
        """A caption in this style, or None if an opening and a closing are not enough for that."""
        if not _starts(words, self.replaced):
            return None
        words = words[len(self.replaced) :]
        opening = () if _starts(words, self.opening) else self.opening
        closing = () if _starts(words[::-1], self.closing[::-1]) else self.closing
        styled = (*opening, *words, *closing)
        return styled if self.habitual <= set(styled) and self.avoided.isdisjoint(words) else None

    def followed(self, words: Words) -> float:
        """The share of the habits that a caption has."""
        habits = [word in words for word in self.habitual - {*self.opening, *self.closing}]
        habits += [_starts(words, self.opening)] if self.opening else []
        habits += [_starts(words[::-1], self.closing[::-1])] if self.closing else []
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
    counts = Counter(words[:n] for words in theirs for n in range(1, min(len(words), 20)))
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
