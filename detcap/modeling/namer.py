"""Naming a photo's subject from a long list, where the heads never learned its name."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from ..batching.scene import Scene, renamed
from ..layers.boxes import area
from ..structures import Caption, Regions, Requests
from ..text.language import Language
from ..text.vocabulary import UNK

_BYTES = 32
# The heads use the vocabulary's commonest words well enough by themselves.
_COMMON = 1000
# The stand-in is the tagger's favourite among this many nouns that are nearest to the name.
_NEAREST = 8
# Under these log-odds, most names that it gave to COCO's training photos were in no caption.
_LEAST_LOG_ODDS = -0.3


class Named(NamedTuple):
    """Each photo's subject, where a `Namer` has found one."""

    name: Tensor  # (B,) index into `Namer.names`, or -1
    log_odds: Tensor  # (B,) that the name is right
    stand_ins: Tensor  # (B, 2) the words that the heads write for it, singular and plural; or -1
    region: Tensor  # (B,) the region that shows it best, or -1


class Namer(nn.Module):
    """NBT's choice of a fine-grained name, opened to any name that an image-text encoder embeds.

    The heads do not see the regions that show the subject, and write a noun that they know. That
    noun is then replaced by the name, with the best of those regions for its box.

    Args:
        language: the model's.
        channels: of the regions' features, which must be unit vectors in the names' space.
        count, thresh: see MODEL.CAPTION.NAMER.
    """

    codes: Tensor
    letters: Tensor
    says: Tensor
    of_name: Tensor
    of_region: Tensor
    scale: Tensor
    vectors: Tensor
    apart: Tensor
    is_open: Tensor
    forms: Tensor
    categories: Tensor
    class_rows: Tensor

    def __init__(self, language: Language, channels: int, count: int, thresh: float = 0.7) -> None:
        super().__init__()
        self.language, self.count, self.thresh = language, count, thresh
        stored = {
            "codes": torch.zeros(count, channels, dtype=torch.int8),  # the vectors, each scaled
            "letters": torch.zeros(count, _BYTES, dtype=torch.uint8),
            "says": torch.arange(count),  # the name that is printed for each, or -1 for a rival
            "scale": torch.ones(()),  # the encoder's, from a cosine to a logit
            "of_name": torch.zeros(3),  # logistic regressions on `name_features`
            "of_region": torch.zeros(6),  # and on `region_features`
        }
        for key, value in stored.items():
            self.register_buffer(key, value)
        self._index()

    @classmethod
    def from_config(cls, cfg: CfgNode, language: Language, channels: int) -> "Namer | None":
        """None unless the config gives it names."""
        options = cfg.MODEL.CAPTION.NAMER
        if options.COUNT and not cfg.MODEL.CAPTION.TAGGER.WORDS:
            raise ValueError("MODEL.CAPTION.NAMER.COUNT needs a tagger; set it to 0")
        return cls(language, channels, options.COUNT, options.THRESH) if options.COUNT else None

    def set_names(self, names: Sequence[str], vectors: Tensor, says: Sequence[str]) -> None:
        """Take a list of names.

        Args:
            names: as many as it was built for.
            vectors: (names, channels) their embeddings.
            says: for each, the name that is printed in its place, or "" if it is only a rival.
        """
        rows = [list(name.encode().ljust(_BYTES, b"\0")) for name in names]
        self.letters.copy_(torch.tensor(rows))
        self.codes.copy_((127 * vectors / vectors.abs().amax(1, keepdim=True)).round())
        self.says.copy_(torch.tensor([names.index(x) if x else -1 for x in says]))
        self._index()

    def name_features(self, photos: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For (B, channels) photos: the best name, (B, 3) its evidence, and if it stands out."""
        logits = photos @ self.vectors.T * self.scale
        rows = torch.where(self.says < 0, torch.arange(self.count, device=logits.device), self.says)
        shares = logits.softmax(1)
        shares = torch.zeros_like(shares).scatter_add(1, rows.expand_as(shares), shares)
        share, name = shares.max(1)
        evidence = torch.stack([torch.ones_like(share), logits.amax(1), share.logit(1e-4)], 1)
        open_share = (shares * self.is_open).sum(1).clamp(max=1)
        return name, evidence, self.is_open[name] & (open_share > self.thresh)

    def region_features(self, regions: Regions, name: Tensor) -> Tensor:
        """(B, R, 6) the evidence that a region shows the (B,) name, and not its own class."""
        wanted, features = self.vectors[name][:, None], regions.features.float()
        own = self.class_rows[regions.labels.clamp(max=len(self.class_rows) - 1)]
        fit, rival = ((features * x).sum(-1) * self.scale for x in (wanted, self.vectors[own]))
        whole = (regions.grid.float().mean(1, keepdim=True) * wanted).sum(-1) * self.scale
        size = (area(regions.boxes) + 1e-3).log()
        alike = (self.apart[name][:, None] * self.apart[own]).sum(-1)
        is_person = (regions.labels == self._person).float()
        columns = torch.ones_like(fit), fit - rival, fit - whole, size, alike, is_person
        return torch.stack(columns, -1)

    def forward(self, regions: Regions, requests: Requests) -> tuple[Named, Tensor]:
        """Each photo's subject, and (B, R) all the regions that show it."""
        assert regions.tags is not None
        with torch.autocast(regions.mask.device.type, enabled=False):
            name, evidence, found = self.name_features(regions.grid.float().mean(1))
            log_odds = evidence @ self.of_name
            found = found & (log_odds > _LEAST_LOG_ODDS)
            found = found & _asks_nothing(regions, requests, len(self.class_rows))
            shows = self.region_features(regions, name) @ self.of_region
            covered = regions.mask & (shows > 0) & found[:, None]
            stand_ins = self._stand_ins(name, regions, regions.mask & ~covered)
        found = found & (stand_ins[:, 0] >= 0)
        covered = covered & found[:, None]
        region = shows.masked_fill(~covered, -torch.inf).argmax(1).masked_fill(~covered.any(1), -1)
        name, stand_ins = name.masked_fill(~found, -1), stand_ins.masked_fill(~found[:, None], -1)
        return Named(name, log_odds, stand_ins, region), covered

    def passes_over(self, photo: Tensor) -> set[str]:
        """Its names that are not the subject of a (channels,) photo; none if it is turned off."""
        if self.thresh >= 1:
            return set()
        name, _, found = self.name_features(photo[None])
        best = int(name) if found else None
        return {x for x, says in zip(self.names, self.says.tolist(), strict=True) if says != best}

    def subject(self, named: Named) -> dict[str, float]:
        """The name that was found for one image, if any, with its log-odds."""
        return {self.names[named.name]: float(named.log_odds)} if named.name >= 0 else {}

    def rename(self, caption: Caption, named: Named, scene: Scene) -> Caption:
        """A head's caption with the name in place of its stand-in; `named` is one image's."""
        if named.name < 0:
            return caption
        words, region = self.language.vocabulary.words, int(named.region)
        forms = [words[x] if x >= 0 else None for x in named.stand_ins.tolist()]
        thing = scene.regions[region] if region >= 0 else None
        return renamed(caption, forms, self.names[named.name], thing)

    def _stand_ins(self, name: Tensor, regions: Regions, remaining: Tensor) -> Tensor:
        assert regions.tags is not None
        # A word for a class that keeps a region would be written for that region.
        taken = (regions.labels[..., None] == self.categories) & remaining[..., None]
        unfit = (self.forms[:, 0] < 0) | taken.any(1)
        nearness = (self.apart[name] @ self.apart.T).masked_fill(unfit, -torch.inf)
        nearness, rows = nearness.topk(min(_NEAREST, self.count))
        forms = self.forms[rows].masked_fill(nearness[..., None] == -torch.inf, -1)
        logits = regions.tags.logits.gather(1, forms.flatten(1).clamp(min=0)).view_as(forms)
        best = logits.masked_fill(forms < 0, -torch.inf).amax(2).argmax(1)
        return forms.gather(1, best[:, None, None].expand(-1, 1, 2))[:, 0]

    def _index(self) -> None:
        """Derive from the stored list all that depends on the language."""
        language, vocabulary = self.language, self.language.vocabulary
        self.names = _spelled(self.letters)
        rows, says = {name: row for row, name in enumerate(self.names)}, self.says.tolist()
        person, mentions = (
            language.lexicon.lookup("person"),
            map(language.lexicon.lookup, self.names),
        )
        categories = [-1 if mention is None else mention.category for mention in mentions]
        self._person, forms, is_open = person.category if person else -1, [], []
        for row, (name, category) in enumerate(zip(self.names, categories, strict=True)):
            usable = says[row] == row and not (person and category == self._person)
            ids = vocabulary.encode(language.tokenize(name))
            is_open.append(usable and (UNK in ids or max(ids, default=0) >= _COMMON))
            is_noun = usable and len(ids) == 1 and UNK < ids[0] < 2 * _COMMON
            plurals = vocabulary.encode([f"{name}s", f"{name}es", f"{name[:-1]}ies"])
            plural = next((x for x in plurals if x != UNK), -1)
            forms.append([ids[0], plural] if is_noun else [-1, -1])
        own = (language.lexicon.own_name(c).singular for c in range(len(language.class_names)))
        vectors = F.normalize(self.codes.float(), dim=1)
        tables = {
            "vectors": vectors,
            # All names share much. Without that, a vague word is no longer near to every other.
            "apart": F.normalize(vectors - vectors.mean(0), dim=1),
            "is_open": torch.tensor(is_open),
            "forms": torch.tensor(forms),
            "categories": torch.tensor(categories),
            "class_rows": torch.tensor([rows.get(name, 0) for name in own]),
        }
        for key, table in tables.items():
            self.register_buffer(key, table.to(self.codes.device), persistent=False)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._index()


def stored_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The unit vector of each name that the namer in a model's state dict holds."""
    letters, codes = (state.get(f"caption_namer.{key}") for key in ("letters", "codes"))
    if letters is None or codes is None:
        return {}
    return dict(zip(_spelled(letters), F.normalize(codes.float(), dim=1), strict=True))


def _spelled(letters: Tensor) -> list[str]:
    return [bytes(row).rstrip(b"\0").decode() for row in letters.tolist()]


def _asks_nothing(regions: Regions, requests: Requests, classes: int) -> Tensor:
    """(B,) the images whose inputs leave the choice of names to the model."""
    asked = requests.guides.mask, requests.required.mask, ~requests.allowed
    own = torch.cat([*asked, regions.mask & (regions.labels >= classes)], 1).any(1)
    if requests.banned is not None:
        own = own | requests.banned.any(1)
    return ~own & all(not options.each_object for _, options in requests.searches)
