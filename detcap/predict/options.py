"""A call's changes to the model's usual search."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..config import within
from ..structures import SearchOptions

MAX_BEAM = 64


def search_changes(
    beam: int | None,
    each_object: int | None,
    n_best: int | None,
    samples: int | None,
    seed: int | None,
    temperature: float | None,
    top_p: float | None,
) -> dict[str, Any]:
    """The fields of `SearchOptions` that a call sets."""
    changes = {
        "beam_size": _count("beam", beam, MAX_BEAM),
        "each_object": _count("each_object", each_object, 100),
        "n_best": _count("n_best", n_best, MAX_BEAM),
        "samples": _count("samples", samples, 1024),
        "seed": seed,
        "temperature": temperature,
        "top_p": top_p,
    }
    return {name: value for name, value in changes.items() if value is not None}


def changed(usual: SearchOptions, changes: dict[str, Any]) -> SearchOptions:
    """The options with the changes. What a call leaves open gives way to what it sets."""
    implied = {}
    if "n_best" in changes:
        implied["beam_size"] = max(usual.beam_size, changes["n_best"])
    elif "samples" in changes:
        implied["n_best"] = 1
    elif "beam_size" in changes:
        implied["n_best"] = min(usual.n_best, changes["beam_size"])
    options = replace(usual, **implied | changes)
    if not options.samples and (idle := sorted({"seed", "temperature", "top_p"} & set(changes))):
        raise ValueError(f"{idle[0]} is for samples; ask for some with --sample or `samples`")
    return options


def _count(name: str, value: Any, most: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ValueError(f"{name} is {value!r}; it must be a whole number")
    return within(name, int(value), 1, most)
