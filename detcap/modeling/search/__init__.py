"""Fixed-shape searches over any step function. They know no head."""

from typing import Any

from torch import Tensor

from ...structures import SearchOptions
from .beam import Hypotheses, Rules, State, Step, beam_search
from .sampling import sample


def search(
    step: Step,
    state: State,
    options: SearchOptions,
    noise: Tensor | None,
    rules: Rules | None = None,
    **rest: Any,
) -> Hypotheses:
    """Beam search for the `options.n_best` best hypotheses, or sampling.

    Args:
        step, state: as in `beam_search`.
        options: the search.
        noise: (N, K, T + 1) uniform numbers for K samples; None for the beam search.
        rules: which actions are allowed. Default: all, up to `options.max_length`.
        rest: `start`, `eager` and `keep_outputs`, as in `beam_search`.
    """
    rules = rules or Rules(options.max_length)
    if noise is not None:
        return sample(step, state, noise, options, rules, **rest)
    found = beam_search(step, state, beam_size=options.beam_size, **vars(rules), **rest)
    return Hypotheses._make(None if x is None else x[:, : options.n_best] for x in found)
