"""Reading a caption's likely words off the features of a whole photo (Fang et al., 2015)."""

import re
from collections.abc import Collection, Mapping

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import within
from ..layers.masks import one_hot
from ..structures import Bonuses, Tags
from ..text.language import Language
from ..text.vocabulary import END, UNK
from .search.penalties import FORBIDDEN, is_content

_KEY = "MODEL.CAPTION.TAGGER"
# Both lists are model-labelled.
GENDERED = (
    "man men boy boys guy guys male males gentleman gentlemen he his him himself father dad son "
    "brother husband groom businessman businessmen cowboy cowboys policeman fireman dude mans mens",
    "woman women girl girls lady ladies female females she her hers herself mother mom daughter "
    "sister wife bride womans",
)
# The log-odds that `insist` raises a word to. A search gives it half of that as a bonus.
_SURE = 2.0
_KEYWORDS = 8


def gendered_words(language: Language) -> Tensor:
    """(2, V) which words are male, and which female."""
    lists = [set(each.split()) for each in GENDERED]
    return torch.tensor([[x in each for x in language.vocabulary.words] for each in lists])


def doubt_of(logits: Tensor) -> Tensor:
    """How far log-odds fall under those of a word that one caption in twenty has, smoothly."""
    return F.softplus(-3 - logits)


class WordTagger(nn.Module):
    """Gives each word the chance that a caption of the photo has it. Training leaves it as it is.

    Args:
        language: the model's.
        channels: of the photo's features.
        words, hidden_dim, prompts, doubt_cost, gender_margin: see MODEL.CAPTION.TAGGER.
    """

    prior: Tensor
    calibration: Tensor
    is_content: Tensor
    class_words: Tensor
    genders: Tensor

    def __init__(
        self,
        language: Language,
        channels: int,
        words: int,
        hidden_dim: int = 384,
        prompts: int = 16,
        doubt_cost: float = 0.0,
        gender_margin: float = 1.75,
    ) -> None:
        super().__init__()
        if not channels:
            raise ValueError(f"{_KEY}.WORDS needs features; set MODEL.CAPTION.REGIONS.IN_FEATURE")
        vocabulary = language.vocabulary
        self.language, self.doubt_cost, self.gender_margin = language, doubt_cost, gender_margin
        self.prompts = within(f"{_KEY}.PROMPTS", prompts, 1, words)
        self.embed = nn.Linear(channels, hidden_dim)
        self.refine = nn.Sequential(
            nn.Linear(hidden_dim, 2 * hidden_dim), nn.ReLU(), nn.Linear(2 * hidden_dim, hidden_dim)
        )
        self.words = nn.Linear(hidden_dim, within(f"{_KEY}.WORDS", words, 3, len(vocabulary)))
        self.requires_grad_(False)
        self.register_buffer("prior", torch.zeros(words))  # log-odds in any photo's caption
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))  # a slope and an offset

        content = torch.tensor(list(map(is_content, vocabulary.words[:words])))
        lexicon, class_words = language.lexicon, torch.zeros(words, len(language.class_names))
        for name in lexicon.names:
            # A name's rarest word, so that "hot dog" does not count as "dog" does.
            for word in (max(vocabulary.encode(form.split())) for form in name[1:]):
                class_words[word if UNK < word < words else END, name.category] = 1
        class_words[END] = 0
        genders = gendered_words(language)
        tables = {"is_content": content, "class_words": class_words, "genders": genders}
        for key, table in tables.items():
            self.register_buffer(key, table, persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode, language: Language, channels: int) -> "WordTagger | None":
        """None unless the config gives it words."""
        options = {key.lower(): value for key, value in cfg.MODEL.CAPTION.TAGGER.items()}
        return cls(language, channels, **options) if options["words"] else None

    def logits(self, features: Tensor) -> Tensor:
        """(B, words) log-odds, from (B, channels) features."""
        hidden = self.embed(features)
        return self.words(hidden + self.refine(hidden)) + self.prior

    def forward(self, features: Tensor) -> Tags:
        """The tags of (B, channels) features. Zeros, as a layout has, favour no word."""
        with torch.autocast(features.device.type, enabled=False):
            features = features.detach().float()
            seen = features.abs().amax(1, keepdim=True) > 0
            return self._tags(torch.where(seen, self.logits(features), self.prior), seen)

    def insist(self, tags: Tags, words: Tensor) -> tuple[Tags, Bonuses]:
        """Steer a search to one of (B, 2) words, or -1: tags that are sure of it, and bonuses."""
        logits, chosen = tags.logits[:, : len(self.prior)], one_hot(words, len(self.prior)).any(1)
        lack = (_SURE - logits.masked_fill(~chosen, -30).amax(1, keepdim=True)).clamp(min=0)
        with torch.autocast(logits.device.type, enabled=False):
            tags = self._tags(logits + chosen * lack, tags.best[:, :1] >= 0)
        once = self._widen(chosen)
        return tags, Bonuses(self.bonuses(tags.logits).masked_fill(once, _SURE / 2), once)

    def bonuses(self, logits: Tensor) -> Tensor:
        """(B, V) what a search adds to each word, given `Tags.logits`."""
        logits = logits[:, : len(self.prior)]
        shares = ((self._widen(logits.sigmoid())[:, None] * self.genders).sum(2) + 1e-6).log()
        unclear = shares - shares.flip(1) < self.gender_margin
        forbidden = (unclear[..., None] & self.genders).any(1)
        doubts = self._widen(doubt_of(logits) * self.is_content)
        return FORBIDDEN * forbidden - self.doubt_cost * doubts

    def ignore(self, words: Collection[str]) -> None:
        """Have no opinion on these words from now on, as befits those of a fixed phrase."""
        ids = [x for x in self.language.vocabulary.encode(words) if x < len(self.prior)]
        self.words.weight[ids], self.words.bias[ids] = 0, 0

    def confidence(self, text: str, logits: Tensor, names: Mapping[str, float]) -> float:
        """How well a photo bears a text out, from 0 to 1. The arguments are those of `support`."""
        slope, offset = self.calibration.tolist()
        log_odds = slope * self.support(text, logits, names) + offset
        # A text is no surer than its rare name, whose gain is large even if it is a guess.
        return float(torch.tensor([log_odds, *self._split(text, names)[1]]).min().sigmoid())

    def support(self, text: str, logits: Tensor, names: Mapping[str, float]) -> float:
        """The mean gain of a text's distinct content words.

        Args:
            text: any sentence.
            logits: (V,) its photo's `Tags.logits`.
            names: the log-odds of rare names, which count as the tagger's rarest word would.
        """
        (words, of_names), prior = self._split(text, names), self.prior.cpu()
        gains = [log_odds - float(prior[-1]) for log_odds in of_names]
        ids = sorted({x for x in self.language.vocabulary.encode(words) if x < len(prior)})
        gains += filter(None, ((logits[ids] - prior[ids]) * self.is_content[ids].cpu()).tolist())
        return sum(gains) / max(len(gains), 1)

    def keywords(self, logits: Tensor, names: Collection[str] = ()) -> list[str]:
        """Any `names`, and then the words that say most about a photo with these (V,) logits."""
        logits = logits[: len(self.prior)].to(self.prior.device)
        allowed = self.is_content & (self.bonuses(logits[None])[0, : len(logits)] > FORBIDDEN)
        telling = (logits.sigmoid() * (logits - self.prior)).masked_fill(~allowed, -torch.inf)
        best = telling.topk(min(_KEYWORDS, int(allowed.sum()))).indices.tolist()
        return list(dict.fromkeys([*names, *(self.language.vocabulary.words[i] for i in best)]))

    def _split(self, text: str, names: Mapping[str, float]) -> tuple[list[str], list[float]]:
        """A text's other tokens, and the log-odds of each of the names that it has."""
        tokenize, found = self.language.tokenize, []
        words = f" {' '.join(tokenize(text))} "
        for name, log_odds in names.items():
            words, count = re.subn(f" {re.escape(' '.join(tokenize(name)))}(e?s)? ", " ", words)
            found += [log_odds] * bool(count)
        return words.split(), found

    def _tags(self, logits: Tensor, seen: Tensor) -> Tags:
        gains, chances = logits - self.prior, logits.sigmoid()
        telling = (chances * gains).masked_fill(~self.is_content, -torch.inf)
        best = telling.topk(self.prompts).indices.masked_fill(~seen, -1)
        now, usual = (x @ self.class_words + 1e-6 for x in (chances, self.prior.sigmoid()))
        return Tags(self._widen(logits), self._widen(gains), best, (now / usual).log())

    def _widen(self, values: Tensor) -> Tensor:
        return F.pad(values, (0, len(self.language.vocabulary) - values.shape[1]))
