"""Being replaced by `catalog` and `utils.store`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..utils.store import cached
from .catalog import Records, lexicon_key, tokenizer_key

__all__ = ["Records", "lexicon_key", "summary", "tokenizer_key"]
T = TypeVar("T")


def summary(sets: Sequence[Records], options: Sequence[Any], work: Callable[[], T]) -> T:
    """Use `cached`."""
    return cached(lambda: [*options, *(x.digest for x in sets)], work)
