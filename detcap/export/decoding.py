"""The heads' `decode` as tensor operations, so that an export's user only has to join words."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..batching.scene import COUNTS, GROUPS, QUANTITIES
from ..layers.masks import front
from ..modeling.heads import CGO, NBT, CaptionHead, SequenceHead
from ..modeling.heads.cgo.decoding import printed_name
from ..modeling.namer import Named, Namer
from ..text.inflection import is_plural, plural_of
from ..text.language import Language
from ..text.tokenizer import article
from ..text.vocabulary import END


class DecodedWords(NamedTuple):
    """One image's first caption, word by word."""

    words: Tensor  # (T,) indices into `TensorDecode.words`, padded with END
    regions: Tensor  # (T,) the region of each word, or -1
    score: Tensor


class TensorDecode:
    """Turns what a head's search finds into the words that its `decode` would print.

    Args:
        head: one whose `decode` is NBT's, CGO's or `SequenceHead`'s.
        language: the model's.
        read_as: the class that the decoder reads for each class.
        namer: the model's, if it has one.

    Attributes:
        words: the vocabulary, and then the names that it lacks. A name of two words is one entry.
    """

    def __init__(
        self,
        head: CaptionHead,
        language: Language,
        read_as: Sequence[int],
        namer: Namer | None = None,
    ) -> None:
        builders = {
            NBT.decode: self._slots,
            CGO.decode: self._guide,
            SequenceHead.decode: self._plain,
        }
        if (build := builders.get(type(head).decode)) is None:
            raise ValueError(
                f"the head {type(head).__name__} has a `decode` of its own, which a graph cannot "
                "hold; export another head, or use --format safetensors"
            )
        self._head: Any = head
        self._language, self._read_as = language, list(read_as)
        self.words = list(language.vocabulary.words)
        self._ids = {word: i for i, word in enumerate(self.words)}
        self._names: set[str] = set()
        self._of_head = build()
        self._open = self._forms((x, plural_of(x)) for x in (namer.names if namer else ()))
        self._articles = {word: self._id(word) for word in ("a", "an")}
        self._is_article = self._table(lambda x: x in self._articles)
        self._is_quantity = self._table(lambda x: x in QUANTITIES)
        self._is_count, self._is_group, self._is_of = (
            self._table(each.__contains__) for each in (COUNTS, GROUPS, ["of"])
        )
        self._is_plural = self._table(lambda x: x in self._names and is_plural(x))
        self._article_of = self._table(lambda x: self._articles[article(x)])

    def __call__(self, ids: Any, labels: Tensor, named: Named | None = None) -> DecodedWords:
        """One image's first caption.

        Args:
            ids, named: its rows of the head's search, and of the namer's.
            labels: (R,) its regions' classes.
        """
        words, inserted, regions = self._of_head(ids, labels)
        if named is not None:  # as in `Namer.rename`
            one, several = ((words == named.stand_ins[:, None]) & (regions < 0)).unbind()
            grouped = _shift(self._is_group[words], 2) & _shift(self._is_of[words], 1)
            counted = grouped | _shift(self._is_count[words], 1)
            name = self._open[2 * named.name.clamp(min=0) + (several | counted)]
            words, inserted = torch.where(one | several, name, words), inserted | one | several
            regions = torch.where(one | several, named.region, regions)
        # As in `compose`: an article agrees with a name that was put in, or is dropped.
        is_article = self._is_article[words]
        after_article, plural = _shift(is_article, 1), inserted & self._is_plural[words]
        after_adjective = ~after_article & _shift(is_article, 2)
        after_adjective = after_adjective & ~_shift(self._is_quantity[words], 1)
        dropped = _shift(plural & after_article, -1) | _shift(plural & after_adjective, -2)
        agreeing = _shift(self._article_of[words], -1)
        words = torch.where(is_article & _shift(inserted, -1), agreeing, words)
        kept = (words != END) & (inserted | ~dropped)
        order = front(kept)
        words, regions = words.masked_fill(~kept, END), regions.masked_fill(~kept, -1)
        return DecodedWords(words[order], regions[order], ids.scores[0])

    def _plain(self) -> Callable[..., tuple[Tensor, ...]]:
        """Each builder's function gives (T,) words, whether each was put in, and its region."""

        def decode(ids: Any, labels: Tensor) -> tuple[Tensor, ...]:
            return ids.words[0], ids.words[0] < 0, torch.full_like(ids.words[0], -1)

        return decode

    def _slots(self) -> Callable[..., tuple[Tensor, ...]]:
        language, lexicon = self._language, self._language.lexicon
        forms = self._forms((name.singular, name.plural) for name in lexicon.names)
        own_name = torch.tensor(
            [
                lexicon.by_category[label][0] if read != label or language.is_novel(label) else -1
                for label, read in enumerate(self._read_as)
            ]
        )

        def decode(ids: Any, labels: Tensor) -> tuple[Tensor, ...]:
            slots = ids.actions[0] - len(language.vocabulary)
            is_slot = slots >= 0
            words = ids.actions[0].masked_fill(is_slot, END)
            own = own_name[labels[slots.clamp(min=0)]]
            plural = ids.plural[0] * ~_shift(self._is_article[words], 1)
            names = forms[2 * torch.where(own >= 0, own, ids.names[0]) + plural]
            return torch.where(is_slot, names, words), is_slot, slots.clamp(min=-1)

        return decode

    def _guide(self) -> Callable[..., tuple[Tensor, ...]]:
        language, known = self._language, self._language.vocabulary.words
        # For each class, the ids that the decoder reads for one such object and for several.
        read = torch.stack([self._head.class_words, self._head.plural_words], 1)[self._read_as]
        forms = self._forms(
            [printed_name(language, label, name, _text(ids, known)) for ids in pair]
            for label, (name, pair) in enumerate(zip(language.class_names, read, strict=True))
        )
        several, usual = read[:, 1].clone(), read[:, :, 0].clone()

        def decode(ids: Any, labels: Tensor) -> tuple[Tensor, ...]:
            words, width, label = ids.words[0], ids.widths[0], ids.labels[:1].clamp(min=0)
            place = torch.arange(len(words)) - ids.starts[0]
            in_guide = (place >= 0) & (place < width)
            expected = several[label][0]
            differs = in_guide & (words != expected[place.clamp(0, len(expected) - 1)])
            plural = ~differs.any() & ((expected >= 0).sum() == width)
            first = in_guide & (place == 0)
            is_fine = (words[:, None] != usual[label]).all(1)  # as `printed_name` has it
            name = torch.where(is_fine, words, forms[2 * label + plural])
            words = torch.where(first, name, words.masked_fill(in_guide, END))
            return words, first, torch.where(first, ids.regions[0], -1)

        return decode

    def _forms(self, pairs: Iterable[Sequence[str]]) -> Tensor:
        """The ids of names' singular and plural, in one row."""
        forms = [form for pair in pairs for form in pair]
        self._names.update(forms)
        return torch.tensor([self._id(form) for form in forms])

    def _id(self, word: str) -> int:
        if word not in self._ids:
            self._ids[word] = len(self.words)
            self.words.append(word)
        return self._ids[word]

    def _table(self, function: Callable[[str], int]) -> Tensor:
        return torch.tensor([function(word) for word in self.words])


def _text(ids: Tensor, words: Sequence[str]) -> str:
    return " ".join(words[i] for i in ids.tolist() if i >= 0)


def _shift(values: Tensor, steps: int) -> Tensor:
    """(T,) values moved later by some steps, or earlier, with zeros in the gap."""
    return F.pad(values, (max(steps, 0), max(-steps, 0)))[max(-steps, 0) :][: len(values)]
