"""CGO's two searches. Their N rows are the guides of all images, image by image."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ....layers.masks import compact
from ....structures import Bonuses, SearchOptions
from ....text.vocabulary import END
from ...decoders import Decoder, Memory
from ...search import search
from ...search.beam import Hypotheses, Rules, State
from ...search.penalties import FORBIDDEN, Penalties


@dataclass
class Writer:
    """One of CGO's decoders, with the images that it has encoded."""

    decoder: Decoder
    penalties: Penalties
    memory: Memory
    hints: Tensor  # (N, 1, embed)
    bonuses: Bonuses | None  # (N, words)
    eager: bool

    def leftwards(
        self, words: Tensor, sequence: Tensor, options: SearchOptions, noise: Tensor | None
    ) -> Hypotheses:
        """Search for the words before each guide, last first.

        Args:
            words: (N, P) the guides, padded with -1.
            sequence: (N, S) their object sequences, likewise.
            options: the search.
            noise: (N, 1, 3, T + 1) for sampling, else None.
        """
        # Reversed, the padding comes first and every row ends on its guide's first word.
        prompt = compact(torch.cat([words, sequence], 1)).flip(1)
        state = self._start(prompt.shape[1] + options.max_length)
        tokens = F.pad(prompt[:, :-1], (1, 0), value=END).T.contiguous()[..., None]
        embedded = self.decoder.embed(tokens.clamp(min=0)) + self.hints
        _, state = self._advance(embedded[0], state)
        for token, real in zip(embedded[1:], tokens[1:] >= 0, strict=True):
            if not self.eager or real.any():
                _, after = self._advance(token, state)
                state = tuple(
                    torch.where(real.view(-1, *[1] * (new.ndim - 1)), new, old)
                    for new, old in zip(after, state, strict=True)
                )

        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            output, state = self._advance(self.decoder.embed(last) + self.hints, state)
            return self._next_words(output), state

        bonuses = self.bonuses
        if bonuses is not None and bonuses.once is not None:  # the guide may have used that word up
            said = (bonuses.once.gather(1, words.clamp(min=0)) & (words >= 0)).any(1, keepdim=True)
            added = bonuses.added.masked_fill(said & bonuses.once, FORBIDDEN)
            bonuses = bonuses._replace(added=added)
        plain = replace(options, repetition_penalty=0, length_bonus=0)
        penalised, state = self.penalties(step, state, plain, bonuses=bonuses)
        widths = (words >= 0).sum(1)
        limits = (options.max_length - widths) * (widths > 0)
        rules = Rules(options.max_length - 1, allow_empty=True, limits=limits)
        noise, first = None if noise is None else noise[:, :, 1], prompt[:, -1].clamp(min=0)
        return search(penalised, state, options, noise, rules, start=first, eager=self.eager)

    def rightwards(
        self,
        prefix: Tensor,
        starts: Tensor,
        widths: Tensor,
        options: SearchOptions,
        noise: Tensor | None,
    ) -> Hypotheses:
        """Search for whole sentences that begin with given words.

        Args:
            prefix: (N, length) the left parts and their guides, padded with -1.
            starts, widths: (N,) each guide's position and number of words.
            options, noise: as in `leftwards`.
        """
        steps = torch.arange(options.max_length + 1, device=starts.device)[:, None]
        reads_guide = (starts < steps) & (steps <= starts + widths)
        hints = self.hints * reads_guide[..., None, None]

        def step(last: Tensor, state: State, t: int) -> tuple[Tensor, State]:
            output, state = self._advance(self.decoder.embed(last) + hints[t], state)
            return self._next_words(output), state

        state = self._start(options.max_length + 1)
        penalised, state = self.penalties(step, state, options, bonuses=self.bonuses)
        noise = None if noise is None else noise[:, :, 0]
        rules = Rules(options.max_length, prefix=prefix)
        found = search(penalised, state, options, noise, rules, eager=self.eager)
        return found._replace(scores=self.penalties.log_probs(found, options, bonuses=self.bonuses))

    def _next_words(self, output: Tensor) -> Tensor:
        by_image = output.reshape(len(self.memory.mask), -1, output.shape[2])
        return self.decoder.next_words(self.memory, by_image).view(*output.shape[:2], -1)

    def _start(self, steps: int) -> State:
        state = self.decoder.start(self.memory, len(self.hints) // len(self.memory.mask), steps)
        return tuple(x.flatten(0, 1)[:, None] for x in state)

    def _advance(self, embedded: Tensor, state: State) -> tuple[Tensor, State]:
        """One step for (N, K) hypotheses, which the decoder takes image by image."""
        images, rows = len(self.memory.mask), embedded.shape[:2]
        embedded, *grouped = (x.reshape(images, -1, *x.shape[2:]) for x in (embedded, *state))
        decoded, after = self.decoder.step(self.memory, embedded, tuple(grouped))
        output, *rest = (x.reshape(*rows, *x.shape[2:]) for x in (decoded.output, *after))
        return output, tuple(rest)
