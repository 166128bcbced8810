# mypy: allow-untyped-defs
"""The kernels of `beams.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..text.vocabulary import END
from .beams import Beams

BLOCK = 1024
_TENSORS = 6  # that one launch of `take_kernel` copies


def best_extensions(log_probs: Tensor, scores: Tensor, ended: Tensor, allowed: Tensor) -> Beams:
    """`beams.best_extensions` on a GPU: the best of each block of actions, then those of all."""
    rows, beams, actions = log_probs.shape
    blocks = triton.cdiv(actions, BLOCK)
    values = scores.new_empty(rows, beams * blocks * beams, dtype=torch.float32)
    choices = torch.empty_like(values, dtype=torch.int32)
    shortlist_kernel[(rows * beams, blocks)](
        *(x.contiguous() for x in (log_probs, scores, ended, allowed)),
        *(values, choices, actions, actions * (len(allowed) > 1)),
        BEAMS=beams,
        END=END,
        BLOCK=BLOCK,
    )
    kinds = torch.float32, torch.long, torch.long, torch.bool
    found = Beams(*(scores.new_empty(rows, beams, dtype=kind) for kind in kinds))
    choose_kernel[(rows,)](
        *(values, choices, *found),
        BEAMS=beams,
        EACH=blocks * beams,
        END=END,
        WIDTH=triton.next_power_of_2(values.shape[1]),
    )
    return found


@triton.jit
def _pop(values, places):
    """The largest value, the first place that has it, and the values without it."""
    best = tl.max(values, axis=0)
    place = tl.min(tl.where(values == best, places, 2**30), axis=0)
    return best, place, tl.where(places == place, -float("inf"), values)


@triton.jit(do_not_specialize=["actions", "stride"])
def shortlist_kernel(
    log_probs,
    scores,
    ended,
    allowed,
    values,
    choices,
    actions,
    stride,
    BEAMS: tl.constexpr,
    END: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The best extensions of one hypothesis by one block of actions. NaN becomes infinity."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    action = block * BLOCK + tl.arange(0, BLOCK)
    inside = action < actions
    score = tl.load(scores + row).to(tl.float32)
    own = tl.load(log_probs + row * actions + action, mask=inside, other=0.0).to(tl.float32)
    may = tl.load(allowed + row // BEAMS * stride + action, mask=inside, other=0) != 0
    going_on = tl.where(may, score + own, -float("inf"))
    staying = tl.where(action == END, score, -float("inf"))
    extended = tl.where(tl.load(ended + row) != 0, staying, going_on)
    extended = tl.where(extended == extended, extended, float("inf"))
    start = (row * tl.num_programs(1) + block) * BEAMS
    for k in range(BEAMS):
        best, place, extended = _pop(extended, action)
        tl.store(values + start + k, best)
        tl.store(choices + start + k, place)


@triton.jit
def choose_kernel(
    values,
    choices,
    scores,
    parents,
    last,
    ended,
    BEAMS: tl.constexpr,
    EACH: tl.constexpr,
    END: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The best of one sentence's shortlists, which have EACH entries for a hypothesis."""
    row = tl.program_id(0).to(tl.int64)
    i, start = tl.arange(0, WIDTH), row * BEAMS * EACH
    listed = tl.load(values + start + i, mask=i < BEAMS * EACH, other=-float("inf"))
    for k in range(BEAMS):
        best, place, listed = _pop(listed, i)
        action = tl.where(best == -float("inf"), END, tl.load(choices + start + place))
        tl.store(scores + row * BEAMS + k, tl.where(best == float("inf"), float("nan"), best))
        tl.store(parents + row * BEAMS + k, place // EACH)
        tl.store(last + row * BEAMS + k, action)
        tl.store(ended + row * BEAMS + k, action == END)


def take_each(index: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
    """`beams.take_each` on a GPU."""
    index, taken = index.contiguous(), [x.new_empty(*index.shape, *x.shape[2:]) for x in values]
    jobs = [
        (x.contiguous(), y, x.shape[1], x.shape[2:].numel())
        for x, y in zip(values, taken, strict=True)
    ]
    for first in range(0, len(jobs), _TENSORS):
        some = jobs[first : first + _TENSORS]
        some += [(*some[0][:3], 0)] * (_TENSORS - len(some))
        grid = index.numel(), triton.cdiv(max(job[3] for job in some), BLOCK)
        take_kernel[grid](index, index.shape[1], *(x for job in some for x in job), BLOCK=BLOCK)
    return tuple(taken)


@triton.jit
def _copy(source, target, count, width, row, sentence, parent, i):
    inside = i < width
    values = tl.load(source + (sentence * count + parent) * width + i, mask=inside)
    tl.store(target + row * width + i, values, mask=inside)


@triton.jit(do_not_specialize=["beams", "k0", "k1", "k2", "k3", "k4", "k5"])
def take_kernel(
    index, beams,
    x0, y0, k0, w0, x1, y1, k1, w1, x2, y2, k2, w2,
    x3, y3, k3, w3, x4, y4, k4, w4, x5, y5, k5, w5,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A block of one row of each y, from an x that has k rows of width w for each sentence."""
    row = tl.program_id(0).to(tl.int64)
    sentence, parent = row // beams, tl.load(index + row)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _copy(x0, y0, k0, w0, row, sentence, parent, i)
    _copy(x1, y1, k1, w1, row, sentence, parent, i)
    _copy(x2, y2, k2, w2, row, sentence, parent, i)
    _copy(x3, y3, k3, w3, row, sentence, parent, i)
    _copy(x4, y4, k4, w4, row, sentence, parent, i)
    _copy(x5, y5, k5, w5, row, sentence, parent, i)


def ancestors(parents: Tensor) -> Tensor:
    """`beams.ancestors` on a GPU."""
    rows, beams, steps = parents.shape
    places = parents.new_empty(parents.shape)
    ancestors_kernel[(rows * beams,)](parents.contiguous(), places, beams, steps, num_warps=1)
    return places


@triton.jit(do_not_specialize=["beams", "steps"])
def ancestors_kernel(parents, places, beams, steps):
    """One hypothesis, from its last step back."""
    row = tl.program_id(0).to(tl.int64)
    first, place = row // beams * beams, row % beams
    for back in range(steps):
        t = steps - 1 - back
        tl.store(places + row * steps + t, place)
        place = tl.load(parents + (first + place) * steps + t)
