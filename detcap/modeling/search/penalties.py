"""Leaning a search against repeated words and towards longer sentences."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...text.vocabulary import END, Vocabulary
from .beam import State, Step

# Sound sentences repeat these. The list is model-labelled.
_FUNCTION_WORDS = "<end> a an the and of on in with to at is are his her their its it 's two person"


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

    def forward(
        self, step: Step, state: State, aliases: Tensor | None = None
    ) -> tuple[Step, State]:
        """`aliases`: (N, extra) the word that each action past the vocabulary counts as."""
        if self.leaning == Leaning():
            return step, state
        words = self._words(len(state[0]), aliases)

        def steered(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            log_probs, after = step(last, state[:-1], t)
            seen = (
                state[-1] | (words.gather(1, last)[..., None] == words[:, None]) if t else state[-1]
            )
            goes_on = torch.arange(words.shape[1], device=last.device) != END
            costs = seen * self.costs[words][:, None]
            return log_probs + self.leaning.word_bonus * goes_on - costs, (*after, seen)

        return steered, (*state, torch.zeros_like(words[:, None], dtype=torch.bool))

    def log_probs(self, actions: Tensor, scores: Tensor, aliases: Tensor | None = None) -> Tensor:
        """The model's own scores of (N, K, T) actions, from the (N, K) steered ones."""
        if self.leaning == Leaning():
            return scores
        words = self._words(len(actions), aliases).gather(1, actions.flatten(1)).view_as(actions)
        repeated = (words[..., :, None] == words[..., None, :]).tril(-1).any(-1)
        bonuses = self.leaning.word_bonus * (actions != END)
        return scores + (repeated * self.costs[words] - bonuses).sum(-1)

    def _words(self, rows: int, aliases: Tensor | None) -> Tensor:
        words = torch.arange(len(self.costs), device=self.costs.device).expand(rows, -1)
        return words if aliases is None else torch.cat([words, aliases], 1)
