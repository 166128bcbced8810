"""The singular and plural of English names."""

import functools
import re
from typing import Any

_IRREGULAR = re.compile(
    r"(?:people|children|\b(?:feet|teeth|mice|geese|oxen)|(?<!speci)(?<!abdo)(?<!\bra)men)$"
)


@functools.lru_cache(2**16)
def both_numbers(name: str) -> tuple[str, str]:
    """(singular, plural) of a lower-case name that may be given in either number."""
    if name[-1] > "\u024f":  # not the Latin alphabet, so English rules are of no use
        return name, name
    plural = _engine().plural_noun(name).lower()
    # inflect makes a singular of anything ("canva"), but adds "es" only to the true ones.
    looks_plural = _may_be_plural(name) and plural != f"{name}es"
    singular = _engine().singular_noun(name) if looks_plural else False
    return (singular, name) if isinstance(singular, str) and singular else (name, plural)


def is_plural(name: str) -> bool:
    """Whether a name cannot follow "a": "bananas" and "jeans", but not "sheep" or "Lucas"."""
    last = name.split(" of ")[0].split()[-1]  # "a pair of shoes"
    return last.islower() and _may_be_plural(last) and both_numbers(last)[1] == last


def plural_of(name: str) -> str:
    """A name's plural, with the name's own capitals."""
    if not name[-1].isalpha():  # "R2-D2", "pallet (empty)"
        return name
    plural = both_numbers(name.lower())[1]
    same = next(
        (i for i, (a, b) in enumerate(zip(name.lower(), plural, strict=False)) if a != b), len(name)
    )
    return name[:same] + plural[same:]


def _may_be_plural(name: str) -> bool:
    regular = name.endswith("s") and not name.endswith(("ss", "us", "sis"))
    return regular or bool(_IRREGULAR.search(name))


@functools.cache
def _engine() -> Any:
    import inflect  # takes seconds, and most captions do not need it

    return inflect.engine()
