"""Beam search with a fixed number of steps. A beam of one is greedy search.

Shapes: N sentences, K hypotheses each, A actions, T steps. Action 0 ends a sentence and action
1 (the unknown word) is never chosen.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...layers.beams import ancestors, best_extensions, chosen, extensions, take_each
from ...text.vocabulary import END, UNK

State = tuple[Tensor, ...]
"""Tensors of shape (N, K, ...), which the search reorders with the hypotheses."""

Step = Callable[[Tensor, State, int], tuple[Tensor, State]]
"""(N, K) last actions, state, step number -> (N, K, A) log-probabilities, next state."""

Select = Callable[[Tensor], tuple[Tensor, Tensor]]
"""(N, K, A) scores of all extensions -> (N, K) scores and flat indices of those that go on."""


def reorder(state: State, parents: Tensor) -> State:
    """The state of the (N, K) hypotheses that go on: a copy of each one's parent's rows."""
    return take_each(parents, *state) if state else ()


@dataclass(frozen=True)
class Rules:
    """Which actions a sentence may take at each step. `beam_search` describes the fields."""

    max_length: int
    allow_empty: bool = False
    prefix: Tensor | None = None
    limits: Tensor | None = None

    def allowed(self, log_probs: Tensor) -> Tensor:
        """(T, N or 1, 1, A) masks of all steps, over the actions of (N, K, A) log-probabilities."""
        action = torch.arange(log_probs.shape[-1], device=log_probs.device)
        t = torch.arange(self.max_length + 1, device=action.device)[:, None, None, None]
        is_end, goes_on = action == END, t < self.max_length
        if self.limits is not None:
            goes_on = goes_on & (t < self.limits[:, None, None])
        allowed = (goes_on & (action != UNK) & ~is_end) | (is_end & (t >= 1 - self.allow_empty))
        if self.prefix is not None:
            forced = self.prefix[:, : self.max_length]
            forced = F.pad(forced, (0, len(t) - forced.shape[1]), value=-1).T[..., None, None]
            allowed = (allowed & (forced < 0)) | (action == forced)
        return allowed


class Hypotheses(NamedTuple):
    """What a search finds."""

    actions: Tensor  # (N, K, T); a finished hypothesis repeats END
    scores: Tensor  # (N, K) summed log-probabilities, END included; -inf where there is none
    outputs: Tensor | None  # (N, K, T, ...) the first state tensor as each action was chosen


def beam_search(
    step: Step,
    state: State,
    *,
    beam_size: int,
    max_length: int,
    allow_empty: bool = False,
    prefix: Tensor | None = None,
    limits: Tensor | None = None,
    start: Tensor | None = None,
    eager: bool = False,
    keep_outputs: bool = False,
    select: Select | None = None,
    first_scores: Tensor | None = None,
) -> Hypotheses:
    """Find the likeliest sequences of at most `max_length` actions and an END, best first.

    Args:
        step: gives the next action's log-probabilities.
        state: its first state, tensors of (N, 1, ...).
        allow_empty: whether END may be the first action.
        prefix: (N, length) actions that each sentence must start with, padded with -1.
        limits: (N,) tighter length limits.
        start: (N,) first input, if not END.
        eager: leave the loop once all have ended. Same result, but reads from the device.
        keep_outputs: return the first tensor of each step's state.
        select, first_scores: replace the choice of the best K, and the (N, K) starting scores.
    """
    rows, device = len(state[0]), state[0].device
    slots = torch.arange(beam_size, device=device).expand(rows, -1)
    state = reorder(state, torch.zeros_like(slots))
    rules = Rules(max_length, allow_empty, prefix, limits)
    # All hypotheses start alike, so only one may be extended.
    scores = torch.where(slots == 0, 0.0, -torch.inf) if first_scores is None else first_scores
    last = torch.full_like(slots, END) if start is None else start[:, None].expand(-1, beam_size)
    ended = torch.zeros_like(slots, dtype=torch.bool)
    history = []

    for t in range(max_length + 1):
        log_probs, state = step(last, state, t)
        if t == 0:
            allowed = rules.allowed(log_probs)
        choices = log_probs, scores, ended, allowed[t]
        if select is None:
            scores, parents, last, ended = best_extensions(*choices)
        else:
            scores, parents, last, ended = chosen(*select(extensions(*choices)), allowed.shape[-1])
        state = reorder(state, parents)
        history.append((last, parents, *state[:keep_outputs]))
        if eager and ended.all():
            break

    actions, parents, *kept = (torch.stack(x, 2) for x in zip(*history, strict=True))
    places, outputs = ancestors(parents), None
    if keep_outputs:
        index = places.view(*places.shape, *[1] * (kept[0].ndim - 3))
        outputs = kept[0].gather(1, index.expand_as(kept[0]))
    return Hypotheses(actions.gather(1, places), scores, outputs)
