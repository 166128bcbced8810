"""A beam search's bookkeeping. Shapes: N sentences, K hypotheses each, A actions, T steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..text.vocabulary import END
from .backend import fused
from .boxes import take

# The kernel makes a pass for each hypothesis that it keeps, so a wider beam is better sorted.
MAX_FUSED_BEAM = 16


class Beams(NamedTuple):
    """The (N, K) hypotheses after a step."""

    scores: Tensor  # -inf where there is none
    parents: Tensor
    last: Tensor  # the action taken
    ended: Tensor


def extensions(log_probs: Tensor, scores: Tensor, ended: Tensor, allowed: Tensor) -> Tensor:
    """(N, K, A) scores of each hypothesis with each action. One that has ended only repeats END.

    Args:
        log_probs: (N, K, A) of the next action.
        scores: (N, K) of the hypotheses so far.
        ended: (N, K) bool.
        allowed: (N or 1, 1, A) bool.
    """
    ended, is_end = ended[..., None], torch.arange(allowed.shape[-1], device=ended.device) == END
    allowed = (ended & is_end) | (~ended & allowed)
    log_probs = torch.where(ended, 0.0, log_probs.float())
    return torch.where(allowed, scores[..., None] + log_probs, -torch.inf)


def chosen(scores: Tensor, index: Tensor, actions: int) -> Beams:
    """The hypotheses that a search keeps among the `extensions`.

    Args:
        scores: (N, K) their scores.
        index: (N, K) their places in the flattened (N, K * A) extensions.
        actions: A.
    """
    last = (index % actions).masked_fill(scores == -torch.inf, END)
    return Beams(scores, index // actions, last, last == END)


@fused(lambda log_probs, *_: log_probs.shape[1] <= MAX_FUSED_BEAM)
def best_extensions(log_probs: Tensor, scores: Tensor, ended: Tensor, allowed: Tensor) -> Beams:
    """The K best of the `extensions`, best first. A NaN comes before all, so that it is noticed.

    Args:
        log_probs, scores, ended, allowed: as for `extensions`.
    """
    best = extensions(log_probs, scores, ended, allowed).flatten(1).topk(scores.shape[1])
    return chosen(best.values, best.indices, log_probs.shape[-1])


@fused()
def take_each(index: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
    """`take` from several (N, K, ...) tensors by one (N, K') index."""
    return tuple(take(x, index) for x in values)


@fused()
def ancestors(parents: Tensor) -> Tensor:
    """(N, K, T) the place that each final hypothesis had after each step, from (N, K, T)."""
    places = [torch.arange(parents.shape[1], device=parents.device).expand(len(parents), -1)]
    for step in parents.unbind(2)[:0:-1]:
        places.append(step.gather(1, places[-1]))
    return torch.stack(places[::-1], 2)
