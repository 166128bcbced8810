"""Beam search with a fixed number of steps. A beam of one is greedy search.

Shapes: N sentences, K hypotheses each, A actions, T steps. Action 0 ends a sentence and action
1 (the unknown word) is never chosen.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...layers.boxes import take
from ...text.vocabulary import END, UNK

State = tuple[Tensor, ...]
"""Tensors of shape (N, K, ...), which the search reorders with the hypotheses."""

Step = Callable[[Tensor, State, int], tuple[Tensor, State]]
"""(N, K) last actions, state, step number -> (N, K, A) log-probabilities, next state."""

Select = Callable[[Tensor], tuple[Tensor, Tensor]]
"""(N, K, A) scores of all extensions -> (N, K) scores and flat indices of those that go on."""

Reorder = Callable[[State, Tensor], State]
"""State, (N, K') parents -> the state of those hypotheses."""


def gather_state(state: State, parents: Tensor) -> State:
    """The usual `Reorder`: each hypothesis gets a copy of its parent's rows."""
    return tuple(take(part, parents) for part in state)


def reorder_part(own: Reorder, start: int, count: int) -> Reorder:
    """A `Reorder` that leaves `count` tensors from `start` on to a decoder's own."""

    def reorder(state: State, parents: Tensor) -> State:
        before, middle, after = state[:start], state[start : start + count], state[start + count :]
        return *gather_state(before, parents), *own(middle, parents), *gather_state(after, parents)

    return reorder


@dataclass(frozen=True)
class Rules:
    """Which actions a sentence may take at each step."""

    max_length: int
    allow_empty: bool = False
    prefix: Tensor | None = None
    limits: Tensor | None = None

    def allowed(self, action: Tensor, t: int) -> Tensor:
        """A mask over the (A,) actions that broadcasts to (N, K, A)."""
        is_end = action == END
        allowed = is_end if t == self.max_length else action != UNK
        if t == 0 and not self.allow_empty:
            allowed = allowed & ~is_end
        if self.limits is not None:
            allowed = allowed & (is_end | (t < self.limits)[:, None, None])
        if self.prefix is not None and t < min(self.prefix.shape[1], self.max_length):
            forced = self.prefix[:, t, None, None]
            allowed = torch.where(forced >= 0, action == forced, allowed)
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
    early_stop: bool = False,
    keep_outputs: bool = False,
    reorder: Reorder = gather_state,
    select: Select | None = None,
    first_scores: Tensor | None = None,
) -> Hypotheses:
    """Find the likeliest sequences of at most `max_length` actions and an END, best first.

    Args:
        state: tensors of shape (N, 1, ...).
        prefix: (N, length) actions that each sentence must start with, padded with -1.
        limits: (N,) tighter length limits.
        start: (N,) first input, if not END.
        early_stop: leave the loop once all have ended. Same result, but reads from the device.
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
        action = torch.arange(log_probs.shape[-1], device=device)
        log_probs = torch.where(ended[..., None], 0.0, log_probs.float())
        allowed = torch.where(ended[..., None], action == END, rules.allowed(action, t))
        extended = torch.where(allowed, scores[..., None] + log_probs, -torch.inf)

        scores, index = select(extended) if select else extended.flatten(1).topk(beam_size)
        parents = index // len(action)
        last = (index % len(action)).masked_fill(scores == -torch.inf, END)
        ended = last == END
        state = reorder(state, parents)
        history.append((last, parents, state[0] if keep_outputs else None))
        if early_stop and ended.all():
            break

    actions, outputs = [], []
    for last, parents, output in reversed(history):
        actions.append(last.gather(1, slots))
        if output is not None:
            outputs.append(take(output, slots))
        slots = parents.gather(1, slots)
    return Hypotheses(
        torch.stack(actions[::-1], 2), scores, torch.stack(outputs[::-1], 2) if outputs else None
    )
