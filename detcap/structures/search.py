"""The options of a search for captions."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

# The smallest and largest value of each option.
_WHOLE = {
    "beam_size": (1, math.inf),
    "max_length": (1, math.inf),
    "n_best": (1, math.inf),
    "samples": (0, 1024),
    "seed": (0, 2**63 - 1),
    "each_object": (0, 100),
}
_REAL = {
    "repetition_penalty": (-1000, 1000),
    "length_bonus": (-1000, 1000),
    "temperature": (0.01, 100),
    "top_p": (1e-6, 1),
}


@dataclass(frozen=True)
class SearchOptions:
    """How heads search for captions. It is an argument of a call, and part of a graph's key."""

    beam_size: int = 3
    """1 is greedy search."""
    max_length: int = 20
    """Words in a caption; an NBT slot counts as one."""
    repetition_penalty: float = 0.0
    """Taken from the log-probability of a word that the sentence has already, bar words like
    "a". It changes which caption is found, but not the score that is reported."""
    length_bonus: float = 0.0
    """Added to the log-probability of every word, likewise."""
    n_best: int = 1
    """Return this many of the beam's captions, best first."""
    samples: int = 0
    """Draw this many captions at random, in place of the beam search."""
    temperature: float = 1.0
    """Divides the log-probabilities that samples are drawn from."""
    top_p: float = 1.0
    """Samples are drawn from the likeliest words that together have this probability."""
    seed: int | None = None
    """Makes an image's samples repeatable, whatever its batch. None: PyTorch's generator."""
    each_object: int = 0
    """A guided head writes one caption for each of this many detected classes."""

    def __post_init__(self) -> None:
        for name, (low, high) in (_WHOLE | _REAL).items():
            value, whole = getattr(self, name), name in _WHOLE
            if name == "seed" and value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
                raise ValueError(f"{name} is {value!r}; it must be a {'whole ' * whole}number")
            kind: type = int if whole else float  # not NumPy's, which hash and print otherwise
            object.__setattr__(self, name, value := kind(value))
            if not low <= value <= high:
                wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise ValueError(f"{name} is {value}; it must be {wanted}")
        if self.n_best > 1 and self.samples:
            raise ValueError("n_best is for the beam search and samples replaces it; give one")
        if self.n_best > self.beam_size:
            raise ValueError(f"n_best is {self.n_best}; beam_size must be at least that")

    @property
    def count(self) -> int:
        """The number of captions that one search returns."""
        return self.samples or self.n_best
