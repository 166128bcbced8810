"""The words that a model can read and write."""

from collections import Counter
from collections.abc import Iterable, Sequence

# END also starts a sentence and pads it.
END, UNK = 0, 1
_SPECIAL = ("<end>", "<unk>")


class Vocabulary:
    """Words and their ids."""

    def __init__(self, words: Sequence[str]) -> None:
        """`words` lists every word by id, the special tokens included."""
        self.words = list(words)
        self._ids = {word: i for i, word in enumerate(self.words)}

    @classmethod
    def from_counts(cls, counts: Counter[str], min_count: int) -> "Vocabulary":
        """The words that occur at least `min_count` times, the most frequent first."""
        kept = [word for word, count in counts.items() if count >= min_count]
        return cls([*_SPECIAL, *sorted(kept, key=lambda word: (-counts[word], word))])

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, word: object) -> bool:
        return word in self._ids

    def encode(self, words: Iterable[str]) -> list[int]:
        """The words' ids, with UNK for unknown ones."""
        return [self._ids.get(word, UNK) for word in words]
