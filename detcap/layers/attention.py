"""The attentions of one step of a decoder.

Shapes: B images with K sentences each, R regions, G grid cells, A units.
"""

import torch
from torch import Tensor

from .backend import fused
from .cpu_kernels import tanh_

# Stands for minus infinity under a softmax; finite, so that a fully masked row gives no NaN.
MASKED = -1e9
# A kernel holds all the keys of a softmax at once, and beyond these sizes would spill registers.
MAX_FUSED_KEYS, MAX_FUSED_VALUES = 1024, 2**14


def additive_scores(queries: Tensor, keys: Tensor, weight: Tensor) -> Tensor:
    """(B, K, N) weight · tanh(key + query), in fp32.

    Args:
        queries: (B, K, A).
        keys: (B, 1 or K, N, A).
        weight: (A,).
    """
    return (tanh_(keys + queries[:, :, None]) @ weight).float()


@fused(lambda _, a, b, *__: max(a.shape[1], b.shape[1]) <= MAX_FUSED_KEYS, differentiable=True)
def two_attentions(
    queries: Tensor, region_keys: Tensor, grid_keys: Tensor, weights: Tensor, mask: Tensor
) -> Tensor:
    """(B, K, R + G) additive attention on the regions, followed by a separate one on the grid.

    Args:
        queries: (B, K, 2 * A) the regions' query, and then the grid's.
        region_keys, grid_keys: (B, R, A) and (B, G, A).
        weights: (2, A).
        mask: (B, R). Without regions, the first attention is all zeros.
    """
    first, second = queries.chunk(2, -1)
    scores = additive_scores(first, region_keys[:, None], weights[0])
    on_regions = scores.masked_fill(~mask[:, None], MASKED).softmax(-1) * mask[:, None]
    on_grid = additive_scores(second, grid_keys[:, None], weights[1]).softmax(-1)
    return torch.cat([on_regions, on_grid], -1).to(queries.dtype)


@fused()
def pointer_scores(queries: Tensor, sentinels: Tensor, keys: Tensor, weight: Tensor) -> Tensor:
    """(B, K, 1 + R) NBT's scores of the sentinel, and then of each region.

    Args:
        queries: (B, K, A).
        sentinels: (B, K, A) each query's own key, which stands for a textual word.
        keys: (B, R, A) of the regions.
        weight: (A,).
    """
    both = sentinels[:, :, None], keys[:, None]
    return torch.cat([additive_scores(queries, x, weight) for x in both], -1)


def pointer_log_probs(scores: Tensor, mask: Tensor) -> Tensor:
    """The log-softmax of `pointer_scores` over the sentinel and the regions of a (B, R) mask."""
    mask = torch.cat([torch.ones_like(mask[:, :1]), mask], 1)
    return scores.masked_fill(~mask[:, None], MASKED).log_softmax(-1)


@fused(lambda _, scores, *__: scores.shape[2] <= MAX_FUSED_KEYS)
def words_or_slots(
    words: Tensor, scores: Tensor, mask: Tensor, used: Tensor, last: Tensor
) -> tuple[Tensor, Tensor]:
    """NBT's (B, K, V + R) log-probabilities of the next action, and the regions that are used up.

    Args:
        words: (B, K, V) log-probabilities of the words, given the sentinel.
        scores, mask: as for `pointer_log_probs`.
        used: (B, K, R) the regions that were used up before the (B, K) `last` actions.
    """
    count, pointer = words.shape[2], pointer_log_probs(scores, mask)
    slots = torch.arange(count, count + mask.shape[1], device=last.device)
    used = used | (last[..., None] == slots)
    # Banned after the softmax, so that scores stay the model's own probabilities.
    parts = pointer[..., :1] + words, pointer[..., 1:].masked_fill(used, -torch.inf)
    return torch.cat(parts, -1), used


def _fits_cache(qkv: Tensor, keys: Tensor, values: Tensor, cache: Tensor, *_: Tensor) -> bool:
    size = max(keys.shape[2], cache.shape[4]) * keys.shape[3]
    return size <= MAX_FUSED_VALUES and cache[0, 0].is_contiguous()


@fused(_fits_cache)
def cached_attention(
    qkv: Tensor, keys: Tensor, values: Tensor, cache: Tensor, position: Tensor, hidden: Tensor
) -> Tensor:
    """(B, K, N * D) one token's attention, with N heads, on a shared prefix and earlier tokens.

    Args:
        qkv: (B, K, 3 * N * D) the token's queries, keys and values.
        keys, values: (B, N, P, D) of the prefix.
        cache: (B, K, 2, N, S, D) keys and values. The token's go in at its (B, K) `position`.
        hidden: (B, K, P + S) True at what it must not read.
    """
    heads, steps, units = cache.shape[3:]
    parts = qkv.unflatten(-1, (3, heads, 1, units))
    entry = parts[:, :, 1:]
    cache.scatter_(4, position[:, :, None, None, None, None].expand_as(entry), entry)
    queries = parts[:, :, 0].transpose(1, 2) * units**-0.5  # (B, N, K, 1, D)
    own_keys, own_values = cache.transpose(1, 3).unbind(2)  # (B, N, K, S, D)
    scores = torch.cat([queries[..., 0, :] @ keys.mT, (queries * own_keys).sum(-1)], 3)
    weights = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1).to(values.dtype)
    attended = (weights[..., -steps:, None] * own_values).sum(-2) + weights[..., :-steps] @ values
    return attended.transpose(1, 2).flatten(2)
