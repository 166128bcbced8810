"""Leaning a search against repeated words and towards longer sentences."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...layers.masks import one_hot
from ...text.vocabulary import END, Vocabulary
from .beam import State, Step

# Sound sentences repeat these. The list is model-labelled.
_FUNCTION_WORDS = "<end> a an the and of on in with to at is are his her their its it 's two"


@dataclass(frozen=True)
class Leaning:
    repeat_penalty: float = 0.0
    word_bonus: float = 0.0


class Steering(nn.Module):
    """Changes which sentence is found, but not the score that is reported for it."""

    costs: Tensor

    def __init__(self, vocabulary: Vocabulary, leaning: Leaning | None = None) -> None:
        super().__init__()
        self.leaning = leaning or Leaning()
        counts = torch.tensor([word not in _FUNCTION_WORDS.split() for word in vocabulary.words])
        self.register_buffer("costs", counts * self.leaning.repeat_penalty, persistent=False)

    def forward(self, step: Step, state: State) -> tuple[Step, State]:
        """Actions past the vocabulary get the bonus and no penalty."""
        if self.leaning == Leaning():
            return step, state

        def steered(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            log_probs, after = step(last, state[:-1], t)
            seen = state[-1] | one_hot(last, len(self.costs)) if t else state[-1]
            actions = torch.arange(log_probs.shape[-1], device=last.device)
            costs = F.pad(seen * self.costs, (0, len(actions) - len(self.costs)))
            return log_probs + self.leaning.word_bonus * (actions != END) - costs, (*after, seen)

        shape = len(state[0]), 1, len(self.costs)
        return steered, (*state, torch.zeros(shape, dtype=torch.bool, device=state[0].device))

    def log_probs(self, actions: Tensor, scores: Tensor) -> Tensor:
        """The model's own scores of (..., T) actions, from the steered ones."""
        if self.leaning == Leaning():
            return scores
        repeated = (actions[..., :, None] == actions[..., None, :]).tril(-1).any(-1)
        costs = F.pad(self.costs, (0, 1))[actions.clamp(max=len(self.costs))]
        return scores + (repeated * costs - self.leaning.word_bonus * (actions != END)).sum(-1)
