"""Adding to a batch's requests the searches to make."""

from dataclasses import replace

import torch

from ..structures import Requests, SearchOptions

Searches = tuple[tuple[str, SearchOptions], ...]
"""The names of the heads to run, each with its options."""


def with_searches(requests: Requests, searches: Searches) -> Requests:
    """The requests with the searches, and with the random numbers that samples need."""
    longest = int((requests.guides.words >= 0).sum(-1).max())
    for _, options in searches:
        if options.max_length < longest:
            raise ValueError(f"max_length is {options.max_length}, but a guide has {longest} words")
    sampled = [options for _, options in searches if options.samples]
    if not sampled:
        return requests._replace(searches=searches)
    images, seed = len(requests.allowed), sampled[0].seed
    shape = sampled[0].samples, 3, max(options.max_length for options in sampled) + 1
    if seed is None:
        noise = torch.rand(images, *shape)
    else:
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    # The seed has done its work, and must not make another graph.
    searches = tuple((name, replace(options, seed=None)) for name, options in searches)
    return requests._replace(searches=searches, noise=noise.expand(images, *shape).contiguous())
