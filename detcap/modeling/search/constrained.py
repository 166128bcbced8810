"""Constrained beam search: one beam for each subset of Q required phrases."""

from typing import Any

import torch
from torch import Tensor

from ...layers.boxes import take
from ...text.vocabulary import END
from .beam import Hypotheses, State, Step, beam_search


def constrained_search(
    step: Step,
    state: State,
    phrases: Tensor,
    *,
    beam_size: int,
    max_length: int,
    n_best: int = 1,
    **rest: Any,
) -> tuple[Hypotheses, Tensor]:
    """Find the likeliest sentence that holds every phrase. If not all fit, the longest go.

    Args:
        step, state, beam_size, max_length, rest: as in `beam_search`.
        phrases: (N, Q, P) actions, padded with -1. A phrase of nothing but padding is unused.
            Phrases never overlap in a sentence, and the model must allow them at any step.

    Returns:
        Each sentence's `n_best` hypotheses, and (N, n_best, Q) where each phrase starts, or -1.
    """
    phrases = _fitting(phrases, max_length)
    rows, count, width = phrases.shape
    subsets = torch.arange(2**count, device=phrases.device)
    bits = 2 ** torch.arange(count, device=phrases.device)
    subset_of_slot = subsets[:, None].expand(-1, beam_size).flatten()  # (K,)
    holds = (subsets[:, None] & bits) != 0  # (subsets, Q)
    lengths = (phrases >= 0).sum(-1)[:, None]
    owed = lengths * ~holds[subset_of_slot]  # (N, K, Q) words still to come, by phrase
    padded = torch.cat([phrases, torch.full_like(phrases[..., :1], -1)], -1).flatten(1)
    # The search sees Q more actions than the model has: "start phrase q". They come last.
    own_actions = 0

    def phrase_step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
        nonlocal own_actions
        *inner, cursor = state  # cursor: index into `padded` of the action that is due next
        if t > 0:
            cursor = torch.where(last >= own_actions, (last - own_actions) * (width + 1), cursor)
            due = padded.gather(1, cursor)
            last = torch.where(due >= 0, due, last)
            cursor = cursor + (due >= 0)
        log_probs, next_state = step(last, tuple(inner), t)
        own_actions = log_probs.shape[-1]
        first = phrases[:, None, :, 0].expand(-1, last.shape[1], -1)
        starts = log_probs.gather(2, first.clamp(min=0)).masked_fill(first < 0, -torch.inf)
        due = padded.gather(1, cursor)[..., None]
        action = torch.arange(own_actions, device=last.device)
        # Dead ends would crowd the beams: running out of room, ending early, or taking an owed
        # action without counting it, which a model that never repeats it could not undo.
        uncounted = (action == first.masked_fill(owed != 1, -1)[..., None]).any(2)
        left = owed.sum(-1, keepdim=True)
        dead = uncounted | ((left > 0) & ((action == END) | (t + left >= max_length)))
        banned = torch.where(due >= 0, action != due, dead)
        log_probs = log_probs.masked_fill(banned, -torch.inf)
        starts = starts.masked_fill(due >= 0, -torch.inf)
        return torch.cat([log_probs, starts], -1), (*next_state, cursor)

    def select(extended: Tensor) -> tuple[Tensor, Tensor]:
        total = extended.shape[-1]
        # Ordinary actions stay in their subset; starting a phrase moves to the next larger.
        stay = extended[..., :-count].unflatten(1, (-1, beam_size)).flatten(2)
        stay_scores, stay_index = stay.topk(beam_size)
        slot = stay_index // own_actions + subsets[:, None] * beam_size
        stay_index = slot * total + stay_index % own_actions
        ranks = torch.arange(beam_size, device=extended.device)
        source = (subsets[:, None] & ~bits)[..., None] * beam_size + ranks  # (subsets, Q, beam)
        phrase = torch.arange(count, device=extended.device)[:, None]
        move_index = (source * total + own_actions + phrase).flatten().expand(rows, -1)
        move_scores = extended.flatten(1).gather(1, move_index).view(rows, -1, count, beam_size)
        move_scores = move_scores.masked_fill(~holds[..., None], -torch.inf).flatten(2)
        scores, best = torch.cat([stay_scores, move_scores], -1).topk(beam_size)
        index = torch.cat([stay_index, move_index.view_as(move_scores)], -1).gather(2, best)
        return scores.flatten(1), index.flatten(1)

    unused = ((phrases[..., 0] < 0) * bits).sum(1)
    slots = torch.arange(len(subset_of_slot), device=phrases.device)
    found = beam_search(
        phrase_step,
        (*state, torch.full_like(phrases[:, :1, 0], width)),
        beam_size=len(slots),
        max_length=max_length,
        select=select,
        first_scores=torch.where(slots == unused[:, None] * beam_size, 0.0, -torch.inf),
        **rest,
    )

    best = slots[-beam_size:][:n_best].expand(rows, -1)  # the last subset holds all
    actions = take(found.actions, best)  # (N, n_best, T)
    phrase = torch.arange(count, device=phrases.device)[:, None]
    begins = actions[:, :, None] == own_actions + phrase
    positions = torch.where(begins.any(-1), begins.to(torch.uint8).argmax(-1), -1)
    actions = torch.where(begins.any(2), (begins * phrases[:, None, :, :1]).sum(2), actions)
    outputs = None if found.outputs is None else take(found.outputs, best)
    return Hypotheses(actions, found.scores.gather(1, best), outputs), positions


def _fitting(phrases: Tensor, max_length: int) -> Tensor:
    """Drop the longest phrases until the rest fit into a sentence."""
    lengths, order = (phrases >= 0).sum(-1).sort(stable=True)
    too_long = (lengths.cumsum(-1) > max_length).gather(1, order.argsort(-1))
    return phrases.masked_fill(too_long[..., None], -1)
