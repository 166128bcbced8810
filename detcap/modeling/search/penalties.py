"""What a search adds to the words' log-probabilities."""

import torch
from torch import Tensor, nn

from ...structures import Bonuses, SearchOptions
from ...text.vocabulary import END, Vocabulary
from .beam import Hypotheses, State, Step

# No search overcomes this, and a word that the user asks for still has a finite score.
FORBIDDEN = -30.0
# Sound sentences repeat these, though not twice in a row. The list is model-labelled.
FUNCTION_WORDS = "<end> a an the and of on in with to at is are his her their its it 's two person"


def is_content(word: str) -> bool:
    """Whether a token says something about a photo: no function word, mark or special token."""
    return word[0].isalnum() and word not in FUNCTION_WORDS.split()


class Penalties(nn.Module):
    """The repetition penalty, and bonuses for words. They change the sentence, not its score."""

    counts: Tensor

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        counts = torch.tensor([word not in FUNCTION_WORDS.split() for word in vocabulary.words])
        self.register_buffer("counts", counts, persistent=False)

    def forward(
        self,
        step: Step,
        state: State,
        options: SearchOptions,
        aliases: Tensor | None = None,
        bonuses: Bonuses | None = None,
    ) -> tuple[Step, State]:
        """Wrap a step and its first state so that they include the penalties.

        Args:
            step, state: as in `beam_search`.
            options: has the penalties.
            aliases: (N, extra) the word that each action past the vocabulary counts as.
            bonuses: (N, V) for each word, beside the length bonus.
        """
        if not (options.repetition_penalty or options.length_bonus or bonuses is not None):
            return step, state
        words, once = self._words(len(state[0]), aliases), None
        counts = self.counts[words][:, None]
        added = options.length_bonus * (torch.arange(words.shape[1], device=words.device) != END)
        if bonuses is not None:
            added = added + bonuses.added.gather(1, words)[:, None]
            once = None if bonuses.once is None else bonuses.once.gather(1, words)[:, None]

        def penalised(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            log_probs, after = step(last, state[:-1], t)
            seen = state[-1]
            if t:  # a function word is forgotten after one step
                seen = (seen & counts) | (words.gather(1, last)[..., None] == words[:, None])
            log_probs = log_probs + added - seen * options.repetition_penalty
            if once is not None:
                log_probs = log_probs + FORBIDDEN * (once & (seen & once).any(2, keepdim=True))
            return log_probs, (*after, seen)

        return penalised, (*state, torch.zeros_like(words[:, None], dtype=torch.bool))

    def log_probs(
        self,
        found: Hypotheses,
        options: SearchOptions,
        aliases: Tensor | None = None,
        bonuses: Bonuses | None = None,
    ) -> Tensor:
        """(N, K) the scores of what a search has found, with the penalties taken out again."""
        if not (options.repetition_penalty or options.length_bonus or bonuses is not None):
            return found.scores
        actions = found.actions
        words = self._words(len(actions), aliases).gather(1, actions.flatten(1)).view_as(actions)
        earlier = (words[..., :, None] == words[..., None, :]).tril(-1)
        repeated = torch.where(self.counts[words], earlier.any(-1), earlier.triu(-1).any(-1))
        costs = (repeated & (actions != END)) * options.repetition_penalty
        if bonuses is not None:
            costs = costs - bonuses.added.gather(1, words.flatten(1)).view_as(words)
        return found.scores + (costs - options.length_bonus * (actions != END)).sum(-1)

    def _words(self, rows: int, aliases: Tensor | None) -> Tensor:
        words = torch.arange(len(self.counts), device=self.counts.device).expand(rows, -1)
        return words if aliases is None else torch.cat([words, aliases], 1)
