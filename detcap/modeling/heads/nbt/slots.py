"""Filling NBT's slots: plurality and fine-grained name (NBT Eq. 11 and 12)."""

import torch
from torch import Tensor, nn

from ....layers.attention import MASKED
from ....structures import Bonuses, Tags
from ....text.language import Language
from ...decoders.base import on_rows, projection


class SlotFiller(nn.Module):
    """Chooses the number and the fine-grained name of the word in a slot."""

    pretrained: Tensor
    is_pretrained: Tensor
    name_category: Tensor
    own_name: Tensor
    words: Tensor

    def __init__(
        self, language: Language, hidden: int, word_dim: int, dropout: float, tagged: bool = False
    ) -> None:
        super().__init__()
        lexicon, known = language.lexicon, language.name_vectors
        if any(len(vector) != word_dim for vector in known.values()):
            raise ValueError(f"MODEL.CAPTION.WORD_DIM is {word_dim}, unlike the stored vectors'")
        rows = [known.get(name.singular) for name in lexicon.names]
        vectors = [torch.zeros(word_dim) if row is None else torch.tensor(row) for row in rows]
        own_names = [names[0] for _, names in sorted(lexicon.by_category.items())]
        firsts = ([form.split()[0] for form in name[1:]] for name in lexicon.names)
        tables = {  # the language stores these, so the state dict need not
            "pretrained": torch.stack(vectors),
            "is_pretrained": torch.tensor([row is not None for row in rows]),
            "name_category": torch.tensor([name.category for name in lexicon.names]),
            "own_name": torch.tensor(own_names),
            # The first word tells a "fire truck" from a "truck".
            "words": torch.tensor(list(map(language.vocabulary.encode, firsts))),
        }
        for key, table in tables.items():
            self.register_buffer(key, table, persistent=False)
        self.learned = nn.Parameter(0.35 * torch.randn(len(rows), word_dim))  # GloVe's spread
        self.plural = nn.Sequential(projection(2 * hidden, hidden, dropout), nn.Linear(hidden, 2))
        self.name = nn.Sequential(
            projection(2 * hidden, hidden, dropout), nn.Linear(hidden, word_dim)
        )
        if tagged:
            self.trust = nn.Parameter(torch.full((2,), 0.4))

    def vectors(self) -> Tensor:
        """(names, word_dim) pretrained vectors where there are any, and else learned ones."""
        return torch.where(self.is_pretrained[:, None], self.pretrained, self.learned)

    def label_vectors(self, categories: Tensor) -> Tensor:
        """(..., word_dim) the vector of each class's own name."""
        return nn.functional.embedding(self.own_name[categories], self.vectors())

    def evidence(self, tags: Tags | None, bonuses: Bonuses | None = None) -> Tensor | None:
        """(B, 1, 1, names) what tags and a search's bonuses add to each name's score."""
        scores = None if bonuses is None else bonuses.added[:, self.words[:, 0]]
        if tags is not None:
            gains = (tags.gains[:, self.words] * self.trust).sum(-1)
            scores = gains if scores is None else scores + gains
        return None if scores is None else scores[:, None, None]

    def forward(
        self, output: Tensor, region: Tensor, category: Tensor, evidence: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities: (..., 2) of singular and plural, and (..., names) of the names.

        Args:
            output: (..., H) of the decoder at the slot.
            region: (..., H) the vector of the region that it points at.
            category: (...) that region's class. Only its names are possible.
            evidence: (..., names) from the method of that name.
        """
        both = torch.cat([region, output], -1)
        names = (self.name(both) @ self.vectors().T).float()
        names = names if evidence is None else names + evidence
        names = names.masked_fill(self.name_category != category[..., None], MASKED)
        return self.plural(both).float().log_softmax(-1), names.log_softmax(-1)

    def log_probs(
        self,
        output: Tensor,
        region: Tensor,
        category: Tensor,
        plural: Tensor,
        name: Tensor,
        needed: Tensor | None,
        tags: Tags | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        """(..., 2) log-probabilities of a given number and name.

        Args:
            output, region, category: as in `forward`.
            plural, name: (...) the choices.
            needed: as in `on_rows`.
            tags: the images', whose slots are then (B, K, T).
            temperature: that at which they were drawn.
        """

        def pick(plural: Tensor, name: Tensor, *slot: Tensor) -> Tensor:
            both = self(*slot)
            if temperature != 1:
                both = [(x / temperature).log_softmax(-1) for x in both]
            pairs = zip(both, (plural, name), strict=True)
            return torch.cat([x.gather(-1, choice[..., None]) for x, choice in pairs], -1)

        slot = [output, region, category]
        if (evidence := self.evidence(tags)) is not None:
            slot.append(evidence.expand(*category.shape, -1))
        return on_rows(pick, needed, plural.long(), name, *slot)
