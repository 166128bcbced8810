"""Drawing sentences at random. The random numbers are an input, so a graph holds no generator."""

import torch
from torch import Tensor

from ...structures import SearchOptions
from ...text.vocabulary import END, UNK
from .beam import Hypotheses, Rules, State, Step, reorder

# Finite, so that padding gives no NaN.
_NEVER = -1e4


def draw_index(log_probs: Tensor, noise: Tensor, options: SearchOptions) -> Tensor:
    """Draw (...) indices.

    Args:
        log_probs: (..., A).
        noise: (...) uniform numbers from [0, 1).
        options: has the temperature and `top_p`.
    """
    probs = (log_probs if options.temperature == 1 else log_probs / options.temperature).softmax(-1)
    order = None
    if options.top_p < 1:
        probs, order = probs.sort(-1, descending=True)
        probs = probs * (probs.cumsum(-1) - probs < options.top_p)
    totals = probs.cumsum(-1)
    # The first total to reach a positive mark belongs to an index that has some probability.
    mark = (1 - noise[..., None]) * totals[..., -1:]
    index = torch.searchsorted(totals, mark).clamp(max=probs.shape[-1] - 1)
    return (index if order is None else order.gather(-1, index))[..., 0]


def action_log_probs(
    log_probs: Tensor, action: Tensor, is_first: Tensor, options: SearchOptions
) -> Tensor:
    """(...) log-probability with which `sample` takes each action.

    Actions that it cannot take are left out of the softmax. Otherwise self-critical training makes
    bad samples unlikely by favouring those actions, and the head collapses.

    Args:
        log_probs: (..., A) of a step.
        action: (...) what was drawn.
        is_first: (...) True at a sentence's first step, where it cannot end.
        options: has the temperature.
    """
    banned = torch.zeros_like(log_probs)
    banned[..., UNK] = _NEVER
    banned[..., END] = is_first * _NEVER
    log_probs = ((log_probs + banned) / options.temperature).log_softmax(-1)
    return log_probs.gather(-1, action[..., None])[..., 0]


def sample(
    step: Step,
    state: State,
    noise: Tensor,
    options: SearchOptions,
    rules: Rules,
    *,
    start: Tensor | None = None,
    eager: bool = False,
    keep_outputs: bool = False,
) -> Hypotheses:
    """Draw K independent sentences from (N, K, T + 1) noise. The rest is as in `beam_search`."""
    last = torch.full(noise.shape[:2], END, device=noise.device)
    state = reorder(state, torch.zeros_like(last))
    ended, scores = last != END, torch.zeros_like(noise[..., 0])
    last = last if start is None else start[:, None].expand_as(last)
    actions, outputs = [], []
    for t in range(rules.max_length + 1):
        log_probs, state = step(last, state, t)
        if t == 0:
            banned = ~rules.allowed(log_probs)
        drawn = draw_index(log_probs.masked_fill(banned[t], -torch.inf), noise[..., t], options)
        last = drawn.masked_fill(ended, END)
        scores = scores + log_probs.gather(-1, last[..., None])[..., 0].masked_fill(ended, 0)
        ended = last == END
        actions.append(last)
        outputs.append(state[0])
        if eager and ended.all():
            break
    kept = torch.stack(outputs, 2) if keep_outputs else None
    return Hypotheses(torch.stack(actions, 2), scores, kept)
