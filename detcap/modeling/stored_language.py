"""Where a model's `Language` comes from, and how it travels with the weights."""

from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..data.vocabulary import new_language
from ..text.language import STATE_KEY, Language
from ..text.tokenizer import DEFAULT_TOKENIZER
from ..utils.stored import read_stored


class StoredLanguage(nn.Module):
    """Puts the language in the state dict as bytes, so that any checkpointer saves it."""

    def __init__(self, language: Language) -> None:
        super().__init__()
        self.language = language

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self.language.to_json().encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        if difference := self.language.difference(Language.from_state_dict({STATE_KEY: state})):
            raise language_mismatch(difference)


def language_mismatch(difference: str = "") -> ValueError:
    """The error for weights that belong to another language."""
    return ValueError(
        "these caption weights were trained with another vocabulary, lexicon or list of classes"
        f"{difference and f' ({difference})'}; set MODEL.WEIGHTS to their checkpoint before "
        "building the model, or build it with `Language.from_state_dict`"
    )


def language_for(cfg: CfgNode) -> Language:
    """The language of MODEL.CAPTION.LANGUAGE, or else that stored in MODEL.WEIGHTS.

    Only with neither is a data set read, which is what serves Detectron2's own trainers.
    """
    if cfg.MODEL.CAPTION.LANGUAGE:
        return Language.from_json(cfg.MODEL.CAPTION.LANGUAGE)
    return stored_language(cfg) or new_language(cfg)


def stored_language(cfg: CfgNode) -> Language | None:
    """The language in MODEL.WEIGHTS, if they have one."""
    weights, tokenizer = cfg.MODEL.WEIGHTS, cfg.MODEL.CAPTION.TOKENIZER
    state = read_stored(weights).get("model", {})
    if STATE_KEY not in state:
        return None
    try:
        stored = Language.from_state_dict(state)
    except ValueError as error:
        raise ValueError(f"cannot read MODEL.WEIGHTS {weights}: {error}") from error
    if tokenizer not in (DEFAULT_TOKENIZER, stored.lexicon.tokenizer):
        raise ValueError(
            f"MODEL.CAPTION.TOKENIZER is {tokenizer!r}, but {weights} was trained with "
            f"{stored.lexicon.tokenizer!r}"
        )
    return stored


def has_heads(state: dict[str, Any], prefix: str) -> bool:
    """Whether a state dict holds caption heads. It is an error if their language is gone."""
    found = any(key.startswith(f"{prefix}caption_heads.") for key in state)
    # Checkpointers drop keys of another size, the stored language among them.
    if found and prefix + STATE_KEY not in state:
        raise language_mismatch()
    return found


def fit_to_language(state: dict[str, Any], model: Any) -> None:
    """Give stored weights rows for the words that the model adds; refuse any other change."""
    if STATE_KEY not in state:
        return
    stored, language = Language.from_state_dict(state), model.language
    if not (difference := language.difference(stored)):
        state[STATE_KEY] = model.caption_language.get_extra_state()  # their lengths may differ
        return
    if language.base is None or language.base.difference(stored):
        raise language_mismatch(difference)
    own = model.state_dict()
    known = len(stored.vocabulary)
    added = len(language.vocabulary) - known
    for key, value in state.items():
        if key.startswith("caption_heads.") and key in own and value.ndim:
            for axis, (new, old) in enumerate(zip(own[key].shape, value.shape, strict=False)):
                if added and new - old == added and old >= known:
                    # Words come first along such an axis, and new ones start as their mean.
                    words, rest = value.split([known, old - known], axis)
                    fresh = words.mean(axis, keepdim=True).repeat_interleave(added, axis)
                    state[key] = value = torch.cat([words, fresh, rest], axis)
    state[STATE_KEY] = own[STATE_KEY]


def check_class_count(language: Language, count: int, key: str) -> None:
    """Refuse a detector with another number of classes than the language; `key` is to blame."""
    if len(language.class_names) != count:
        raise ValueError(
            f"{key} is {count}, but the data or checkpoint has {len(language.class_names)} "
            "classes; set it to that"
        )
