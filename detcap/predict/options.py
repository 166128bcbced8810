"""Merging the search options of a call over the model's defaults."""

from dataclasses import replace
from numbers import Integral
from typing import Any

from ..config import within
from ..structures import SearchOptions

_MOST_COUNTS = {"beam": 64, "n_best": 64, "each_object": 100, "samples": 1024}


def search_changes(**options: Any) -> dict[str, Any]:
    """The fields of `SearchOptions` for a call's options, without those that it left out."""
    changes = {name: value for name, value in options.items() if value is not None}
    for name, most in _MOST_COUNTS.items():
        if isinstance(value := changes.get(name, 1), bool) or not isinstance(value, Integral):
            raise ValueError(f"{name} is {value!r}; it must be a whole number")
        within(name, int(value), 1, most)
    return {"beam_size" if name == "beam" else name: value for name, value in changes.items()}


def merge_search(usual: SearchOptions, changes: dict[str, Any]) -> SearchOptions:
    """Merge the call's options over the model's defaults, adjusting defaults that conflict."""
    implied = {}
    if "n_best" in changes:
        implied["beam_size"] = max(usual.beam_size, changes["n_best"])
    elif "samples" in changes:
        implied["n_best"] = 1
    elif "beam_size" in changes:
        implied["n_best"] = min(usual.n_best, changes["beam_size"])
    options = replace(usual, **implied | changes)
    if not options.samples and (unused := sorted({"seed", "temperature", "top_p"} & set(changes))):
        raise ValueError(f"{unused[0]} is for samples; ask for some with --sample or `samples`")
    return options
