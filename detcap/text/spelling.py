"""How captions spell their tokens: case, spaces and the closing mark, learned by counting."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from .tokenizer import POSSESSIVE, UNSPACED, is_mark, split_written, written

START = ""
"""The token before a caption's first, and after its last."""
_SAMPLE = 100_000  # captions; more would hardly change the rules
NO_SPACE = re.compile(f"[{UNSPACED}\u3000-\u303f\uff00-\uff60]")
"""Characters beside which no space is written."""
CLOSED = re.compile("[.!?…。\uff01\uff1f][\"'”\u2019」 ]*$")
"""A text that ends so takes no closing mark."""
_CASES = "lower", "capitalize", "upper"
_K = TypeVar("_K")
_V = TypeVar("_V")


@dataclass
class Spelling:
    """Rules that turn lower-case tokens back into text. A key is its tokens, joined by spaces."""

    closing: str = ""
    """The full stop that the tokenizer takes off."""
    case: str = "lower"
    """The method of `str` that spells a token with no other rule."""
    capital_after: list[str] = field(default_factory=list)
    """Marks, and START."""
    forms: dict[str, str] = field(default_factory=dict)
    """By a token alone, with the one before it, or between both neighbours; the longest wins."""
    tight_before: list[str] = field(default_factory=lambda: [*".,:;!?)]}%”'…", POSSESSIVE])
    tight_after: list[str] = field(default_factory=lambda: list("([{“\u2018$£¿¡"))
    gaps: dict[str, str] = field(default_factory=dict)
    """What stands between two tokens, where the two lists are wrong."""

    @classmethod
    def learn(cls, captions: Sequence[str], known: Container[str]) -> "Spelling":
        """The rules that most of the captions follow, for the `known` tokens."""
        captions = captions[:: len(captions) // _SAMPLE + 1]
        if 2 * sum(map(str.isupper, captions)) < len(captions):
            captions = [text for text in captions if not text.isupper()]
        forms: Counter[tuple[str, str, str, str]] = Counter()
        gaps: Counter[tuple[str, str, str]] = Counter()
        closings: Counter[str] = Counter()
        for text in captions:
            tokens, (spaces, found, closing) = written(text), split_written(text)
            forms.update(zip([START, *tokens], tokens, [*tokens[1:], START], found, strict=False))
            gaps.update(zip(tokens, tokens[1:], spaces[1:], strict=False))
            if tokens and not CLOSED.search("".join(found)):
                closings[closing] += 1
        self = cls(closing=max(closings, key=closings.__getitem__, default=""))
        # More captions give more chances for a few of them to agree on a slip.
        least = max(min(len(captions), 2), round(math.log2(len(captions) + 1) / 2))
        self._learn_forms(forms, least, len(captions))
        self._learn_gaps(gaps, least)
        for rules in self.forms, self.gaps:
            for key in [key for key in rules if not all(x in known for x in key.split())]:
                del rules[key]
        return self

    def with_names_of(self, older: "Spelling", seen: Container[str]) -> "Spelling":
        """With the older forms, such as "TV", of tokens not `seen`, if they suit this style."""
        has_capitals = self.case == "lower" and START in self.capital_after
        kept = {
            token: form
            for token, form in older.forms.items()
            if " " not in token and token not in seen and (has_capitals or is_mark(token))
        }
        return replace(self, forms=kept | self.forms)

    def write(self, tokens: Sequence[str]) -> tuple[list[str], list[str], str]:
        """The space before each token, its form, and the closing. A user's capitals stay."""
        keys = [START, *(token.lower() for token in tokens), START]
        forms = [
            self._form(*keys[i : i + 3]) if token == keys[i + 1] else token
            for i, token in enumerate(tokens)
        ]
        spaces = [self._gap(*keys[i : i + 2]) if i else "" for i in range(len(tokens))]
        is_open = forms and not CLOSED.search("".join(forms))
        return spaces, forms, self.closing if is_open else ""

    def _form(self, before: str, token: str, after: str) -> str:
        rules = self.forms
        if form := rules.get(f"{before} {token} {after}") or rules.get(f"{before} {token}"):
            return form
        form = rules.get(token) or getattr(token, self.case)()
        return _capital(form) if before in self.capital_after else form

    def _gap(self, before: str, token: str) -> str:
        tight = token in self.tight_before or before in self.tight_after
        tight = tight or bool(NO_SPACE.search(before[-1:] + token[:1]))
        return self.gaps.get(f"{before} {token}", "" if tight else " ")

    def _learn_forms(self, rows: Counter[tuple[str, str, str, str]], least: int, size: int) -> None:
        pairs: Counter[tuple[str, str, str]] = Counter()
        for (before, token, _, form), count in rows.items():
            pairs[before, token, form] += count
        # A name's capital says nothing of the mark before it.
        common = {token for _, token, form in pairs if form == token}
        ends = START, ".", "!", "?"
        capitals = _usual(
            (before, form[0].isupper(), count)
            for (before, token, form), count in pairs.items()
            if token[0].islower()
            and (before in ends or (is_mark(before) and token in common))
            and form in (token, token.capitalize(), token.upper())
        )
        capitals = dict.fromkeys(ends, capitals.get(START, False)) | capitals
        self.capital_after = sorted(mark for mark, capital in capitals.items() if capital)

        # A form counts once for each word that it follows, so a fixed phrase decides nothing.
        free = [
            (token, form)
            for (before, token, form), count in pairs.items()
            if form != _capital(token)
            or form == token
            or not (before in self.capital_after or 2 * count > max(size, 2))
        ]
        self.case = max(_CASES, key=lambda x: sum(getattr(a, x)() == b for a, b in free))
        usual = _usual((token, form, 1 + 1e-3 * (form == token)) for token, form in free)
        self.forms = {a: b for a, b in usual.items() if b != getattr(a, self.case)()}
        by_pair = (((before, token), form, n) for (before, token, form), n in pairs.items())
        for (before, token), form in _usual(by_pair, least, 0.8).items():
            if before != START and form != self._form(before, token, START):
                self.forms[f"{before} {token}"] = form
        for key, form in _usual(((x[:3], x[3], n) for x, n in rows.items()), least, 0.8).items():
            # Writers who skip the first capital have their pet openings, which are no rule.
            if form != self._form(*key) and (key[0] != START or form != key[1]):
                self.forms[" ".join(key)] = form

    def _learn_gaps(self, rows: Counter[tuple[str, str, str]], least: int) -> None:
        for side, marks in enumerate([self.tight_after, self.tight_before]):
            spaced = _usual(
                (row[side], bool(row[2]), count)
                for row, count in rows.items()
                if (is_mark(row[side]) or (side and row[1] == POSSESSIVE))
                and not is_mark(row[1 - side])
            )
            marks[:] = sorted(x for x in {*marks, *spaced} if not spaced.get(x))
        by_pair = ((row[:2], row[2], count) for row, count in rows.items())
        for pair, gap in _usual(by_pair, least, 0.8).items():
            if gap != self._gap(*pair):
                self.gaps[" ".join(pair)] = gap


def _capital(form: str) -> str:
    """As a sentence's first word. "iPhone" stays."""
    return form[:1].title() + form[1:] if form.islower() else form


def _usual(votes: Iterable[tuple[_K, _V, float]], least: int = 0, share: float = 0) -> dict[_K, _V]:
    """Each key's commonest value. A key without a clear winner is left out.

    Args:
        votes: (key, value, weight).
        least: the weight that a winner needs.
        share: the part of its key's weight that it needs.
    """
    counts: dict[_K, dict[_V, float]] = defaultdict(dict)
    for key, value, weight in votes:
        counts[key][value] = counts[key].get(value, 0) + weight
    return {
        key: max(of, key=of.__getitem__)
        for key, of in counts.items()
        if (most := max(of.values())) >= least and most >= share * sum(of.values())
    }
