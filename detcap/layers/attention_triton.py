# mypy: allow-untyped-defs
"""The kernels of `attention.py`. They compute in fp32, whatever they read and write."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention import MASKED
from .steps_triton import read, tanh

_TILE = 2048  # values that a program holds


def _width(count: int) -> int:
    """The floor spares eager runs a new kernel for each number of regions."""
    return max(triton.next_power_of_2(count), 128)


def _scores(queries: Tensor, first: Tensor, second: Tensor, weights: Tensor, own: bool) -> Tensor:
    """Additive scores of two sets of keys. With `own`, each query has one key of the first."""
    images, sentences, units = *queries.shape[:2], second.shape[2]
    counts, width = (1 if own else first.shape[1], second.shape[1]), triton.next_power_of_2(units)
    scores = queries.new_empty(images, sentences, sum(counts), dtype=torch.float32)
    rows = max(1, _TILE // width)
    scores_kernel[(images * sentences, sum(triton.cdiv(x, rows) for x in counts))](
        *(x.contiguous() for x in (queries, first, second, weights)),
        *(scores, sentences, *counts),
        OWN=own,
        UNITS=units,
        ROWS=rows,
        WIDTH=width,
    )
    return scores


@triton.jit
def _score(query, keys, weight, scores, n, count, UNITS: tl.constexpr, WIDTH: tl.constexpr):
    a = tl.arange(0, WIDTH)[None, :]
    key = read(keys + n[:, None] * UNITS + a, (n[:, None] < count) & (a < UNITS))
    terms = tanh(key + read(query + a, a < UNITS)) * read(weight + a, a < UNITS)
    tl.store(scores + n, tl.sum(terms, axis=1), mask=n < count)


@triton.jit(do_not_specialize=["sentences", "before", "after"])
def scores_kernel(
    queries,
    first,
    second,
    weights,
    scores,
    sentences,
    before,
    after,
    OWN: tl.constexpr,
    UNITS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One sentence's scores of a few keys, among the `before` first or the `after` second."""
    row = tl.program_id(0).to(tl.int64)
    image, out = row // sentences, scores + row * (before + after)
    if OWN:
        query, own, skip = queries + row * UNITS, first + row * UNITS, 0
    else:
        query, own, skip = queries + row * 2 * UNITS, first + image * before * UNITS, UNITS
    shared = second + image * after * UNITS
    block, blocks = tl.program_id(1), tl.cdiv(before, ROWS)
    n = block * ROWS + tl.arange(0, ROWS)
    later = n - blocks * ROWS
    if block < blocks:
        _score(query, own, weights, out, n, before, UNITS, WIDTH)
    else:
        _score(query + skip, shared, weights + skip, out + before, later, after, UNITS, WIDTH)


def pointer_scores(queries: Tensor, sentinels: Tensor, keys: Tensor, weight: Tensor) -> Tensor:
    """`attention.pointer_scores` on a GPU."""
    return _scores(queries, sentinels, keys, weight, own=True)


def two_attentions(*inputs: Tensor) -> Tensor:
    """`attention.two_attentions` on a GPU."""
    return _TwoAttentions.apply(*(x.contiguous() for x in inputs))


class _TwoAttentions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        queries, regions, grid, weights, mask = inputs
        scores = _scores(queries, regions, grid, weights, own=False)
        shares, counts = queries.new_empty(scores.shape), (regions.shape[1], grid.shape[1])
        softmax_kernel[(scores.shape[:2].numel(),)](
            scores, mask, shares, scores.shape[1], *counts, MASKED=MASKED, WIDTH=_width(max(counts))
        )
        ctx.save_for_backward(shares, queries, regions, grid, weights)
        return shares

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        shares, queries, regions, grid, weights = ctx.saved_tensors
        (images, sentences), units = queries.shape[:2], weights.shape[1]
        grads = [torch.empty_like(x) for x in (queries, regions, grid)]
        of_weights = weights.new_empty(images, 2, units)
        width = _width(max(regions.shape[1], grid.shape[1]))
        columns = 2 * _TILE // width
        with torch.cuda.device_of(grad):
            gradient_kernel[(images, triton.cdiv(units, columns), 2)](
                *(grad.contiguous(), shares, queries, regions, grid, weights, *grads, of_weights),
                *(sentences, regions.shape[1], grid.shape[1]),
                UNITS=units,
                WIDTH=width,
                COLUMNS=columns,
                num_warps=8,
            )
        return *grads, of_weights.sum(0), None


@triton.jit
def _softmax(scores):
    terms = tl.exp(scores - tl.max(scores, axis=0))
    return terms / tl.sum(terms, axis=0)


@triton.jit(do_not_specialize=["sentences", "before", "after"])
def softmax_kernel(
    scores, mask, shares, sentences, before, after, MASKED: tl.constexpr, WIDTH: tl.constexpr
):
    """One sentence's two softmaxes."""
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    at = row * (before + after) + n
    real = tl.load(mask + row // sentences * before + n, mask=n < before, other=0) != 0
    first = _softmax(tl.load(scores + at, mask=real, other=MASKED))
    tl.store(shares + at, tl.where(real, first, 0.0), mask=n < before)
    second = _softmax(tl.load(scores + at + before, mask=n < after, other=-float("inf")))
    tl.store(shares + at + before, second, mask=n < after)


@triton.jit(do_not_specialize=["sentences", "before", "after"])
def gradient_kernel(
    grad,
    shares,
    queries,
    first,
    second,
    weights,
    of_queries,
    of_first,
    of_second,
    of_weights,
    sentences,
    before,
    after,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A few units of one attention of one image. It has all their sums, so needs no atomics."""
    image, which = tl.program_id(0).to(tl.int64), tl.program_id(2)
    n, a = tl.arange(0, WIDTH), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    count = tl.where(which == 0, before, after)
    at = (image * count + n[:, None]) * UNITS + a[None, :]
    in_first = (n[:, None] < before * (1 - which)) & (a[None, :] < UNITS)
    in_second = (n[:, None] < after * which) & (a[None, :] < UNITS)
    keys = read(first + at, in_first) + read(second + at, in_second)
    weight = read(weights + which * UNITS + a, a < UNITS)
    of_keys = tl.zeros((WIDTH, COLUMNS), tl.float32)
    of_weight = tl.zeros((WIDTH, COLUMNS), tl.float32)
    for k in range(sentences):
        row = image * sentences + k
        entry, unit = row * (before + after) + which * before + n, (row * 2 + which) * UNITS + a
        share, of_share = read(shares + entry, n < count), read(grad + entry, n < count)
        of_score = (share * (of_share - tl.sum(share * of_share, axis=0)))[:, None]
        terms = tanh(keys + read(queries + unit, a < UNITS)[None, :])
        of_sum = of_score * (1.0 - terms * terms) * weight[None, :]
        tl.store(of_queries + unit, tl.sum(of_sum, axis=0), mask=a < UNITS)
        of_keys += of_sum
        of_weight += of_score * terms
    tl.store(of_first + at, of_keys, mask=in_first)
    tl.store(of_second + at, of_keys, mask=in_second)
    tl.store(
        of_weights + (image * 2 + which) * UNITS + a, tl.sum(of_weight, axis=0), mask=a < UNITS
    )


def words_or_slots(
    words: Tensor, scores: Tensor, mask: Tensor, used: Tensor, last: Tensor
) -> tuple[Tensor, Tensor]:
    """`attention.words_or_slots` on a GPU."""
    count, regions = words.shape[2], mask.shape[1]
    log_probs, now_used = scores.new_empty(*last.shape, count + regions), used.new_empty(used.shape)
    actions_kernel[(last.numel(), triton.cdiv(count, 1024))](
        *(x.contiguous() for x in (words, scores, mask, used, last)),
        *(log_probs, now_used, last.shape[1], count, regions),
        MASKED=MASKED,
        WIDTH=_width(regions),
        BLOCK=1024,
    )
    return log_probs, now_used


@triton.jit(do_not_specialize=["sentences", "count", "regions"])
def actions_kernel(
    words,
    scores,
    mask,
    used,
    last,
    log_probs,
    now_used,
    sentences,
    count,
    regions,
    MASKED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A block of one sentence's words. The first block writes its slots too."""
    row, r = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    real = tl.load(mask + row // sentences * regions + r, mask=r < regions, other=0) != 0
    sentinel = tl.load(scores + row * (regions + 1))
    slots = tl.load(scores + row * (regions + 1) + 1 + r, mask=real, other=MASKED)
    top = tl.maximum(tl.max(slots, axis=0), sentinel)
    total = tl.log(tl.sum(tl.exp(slots - top), axis=0) + tl.exp(sentinel - top))

    out, v = log_probs + row * (count + regions), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = read(words + row * count + v, v < count)
    tl.store(out + v, (sentinel - top - total) + own, mask=v < count)
    mine = r < tl.where(tl.program_id(1) == 0, regions, 0)
    gone = tl.load(used + row * regions + r, mask=mine, other=0) != 0
    gone = gone | (tl.load(last + row) == count + r)
    tl.store(now_used + row * regions + r, gone, mask=mine)
    tl.store(out + count + r, tl.where(gone, -float("inf"), slots - top - total), mask=mine)


def cached_attention(
    qkv: Tensor, keys: Tensor, values: Tensor, cache: Tensor, position: Tensor, hidden: Tensor
) -> Tensor:
    """`attention.cached_attention` on a GPU."""
    images, sentences, _, heads, steps, units = cache.shape
    attended = qkv.new_empty(images, sentences, heads * units)
    cache_kernel[(images * sentences, heads)](
        *(x.contiguous() for x in (qkv, keys, values, position, hidden)),
        *(cache, attended, *cache.stride()[:2], sentences, keys.shape[2], steps),
        SCALE=units**-0.5,
        HEADS=heads,
        UNITS=units,
        WIDTH=triton.next_power_of_2(units),
        PREFIX=max(triton.next_power_of_2(keys.shape[2]), 32),
        STEPS=max(triton.next_power_of_2(steps), 32),
        num_warps=8,
    )
    return attended


@triton.jit(do_not_specialize=["sentences", "shared", "steps"])
def cache_kernel(
    qkv,
    keys,
    values,
    position,
    hidden,
    cache,
    attended,
    image_stride,
    sentence_stride,
    sentences,
    shared,
    steps,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PREFIX: tl.constexpr,
    STEPS: tl.constexpr,
):
    """One head of one sentence. It never reads the entry of the cache that it writes."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    image, now = row // sentences, tl.load(position + row)
    d, p, s = tl.arange(0, WIDTH)[None, :], tl.arange(0, PREFIX), tl.arange(0, STEPS)
    token = qkv + (row * 3 * HEADS + head) * UNITS + d
    query = read(token, d < UNITS) * SCALE
    key, value = read(token + HEADS * UNITS, d < UNITS), read(token + 2 * HEADS * UNITS, d < UNITS)
    own_keys = cache + image * image_stride + row % sentences * sentence_stride
    own_keys += head * steps * UNITS + d
    own_values = own_keys + HEADS * steps * UNITS
    has_room = d < tl.where(now < steps, UNITS, 0)
    tl.store(own_keys + now * UNITS, key, mask=has_room)
    tl.store(own_values + now * UNITS, value, mask=has_room)

    flags = hidden + row * (shared + steps)
    sees_prefix = tl.load(flags + p, mask=p < shared, other=1) == 0
    sees_own = tl.load(flags + shared + s, mask=s < steps, other=1) == 0
    at = ((image * HEADS + head) * shared + p[:, None]) * UNITS + d
    in_prefix, is_new = sees_prefix[:, None] & (d < UNITS), s[:, None] == now
    in_cache = sees_own[:, None] & (s[:, None] != now) & (d < UNITS)

    first = tl.sum(read(keys + at, in_prefix) * query, axis=1)
    first = tl.where(sees_prefix, first, -float("inf"))
    earlier = tl.where(is_new, key, read(own_keys + s[:, None] * UNITS, in_cache))
    second = tl.where(sees_own, tl.sum(earlier * query, axis=1), -float("inf"))
    top = tl.maximum(tl.max(first, axis=0), tl.max(second, axis=0))
    first, second = tl.exp(first - top), tl.exp(second - top)
    earlier = tl.where(is_new, value, read(own_values + s[:, None] * UNITS, in_cache))
    total = tl.sum(first[:, None] * read(values + at, in_prefix), axis=0)
    total += tl.sum(second[:, None] * earlier, axis=0)
    total /= tl.sum(first, axis=0) + tl.sum(second, axis=0)
    tl.store(attended + (row * HEADS + head) * UNITS + d, total[None, :], mask=d < UNITS)
