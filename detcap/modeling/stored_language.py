"""Where a model's heads and `Language` come from, and how the language travels with them."""

import hashlib
import logging
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..config import overridden
from ..data.vocabulary import new_language
from ..text.language import STATE_KEY, Language
from ..text.tokenizer import DEFAULT_TOKENIZER, WORDS
from ..utils.stored import read_stored

logger = logging.getLogger(__name__)

NEW_HEADS = "new"
_HEADS = "caption_heads."
_DECODER_SIZES = (
    *("NAME", "LAYERS", "ATTENTION_HEADS"),
    *("EMBED_DIM", "HIDDEN_DIM", "ATTENTION_DIM", "LOCATION_DIM"),
)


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
    """The language of MODEL.CAPTION.LANGUAGE, or else that of the heads' weights.

    Only with neither is a data set read, which is what serves Detectron2's own trainers.
    """
    if cfg.MODEL.CAPTION.LANGUAGE:
        return Language.from_json(cfg.MODEL.CAPTION.LANGUAGE)
    return stored_language(cfg) or new_language(cfg)


def heads_file(cfg: CfgNode, weights: str) -> str:
    """The weights that give the heads, when `weights` give the detector.

    That is MODEL.CAPTION.WEIGHTS if it is set, unless the heads in `weights` were trained from
    it: a recipe's config then also evaluates the checkpoints of its run.
    """
    start = cfg.MODEL.CAPTION.WEIGHTS
    if not start or read_stored(weights).get("detcap", {}).get("heads_start") == start_mark(start):
        return weights
    return start


def start_mark(reference: str) -> str:
    """Stands for a value of MODEL.CAPTION.WEIGHTS in a checkpoint, without telling its folder."""
    return hashlib.sha256(reference.encode(errors="surrogateescape")).hexdigest()[:16]


def with_head_sizes(cfg: CfgNode, weights: str | None = None) -> CfgNode:
    """The config with the sizes of the heads that MODEL.CAPTION.WEIGHTS stands for, if any.

    `weights` takes the place of MODEL.WEIGHTS, as the checkpoint of a resumed run does.
    """
    path = heads_file(cfg, cfg.MODEL.WEIGHTS if weights is None else weights)
    if not cfg.MODEL.CAPTION.WEIGHTS or path == NEW_HEADS:
        return cfg
    stored = read_stored(path)
    if STATE_KEY not in stored.get("model", {}):
        raise ValueError(
            f"MODEL.CAPTION.WEIGHTS {path} is not a model that detcap saved; name layout, an "
            "export or a checkpoint, and give a detector's weights as MODEL.WEIGHTS. `detcap "
            "export` takes the heads out of your own model's checkpoint."
        )
    if not (text := stored.get("detcap", {}).get("config")):
        return cfg
    theirs, sized = CfgNode.load_cfg(text).MODEL.CAPTION, overridden(cfg, [])
    # The first release had one decoder, and no keys for it.
    decoder = {"NAME": "UpDownDecoder", **theirs.DECODER}
    sized.MODEL.CAPTION.DECODER.update({x: decoder[x] for x in _DECODER_SIZES if x in decoder})
    sized.MODEL.CAPTION.WORD_DIM = theirs.WORD_DIM
    # The branch's other children, as "caption_tagger", have their sizes in a node of their name.
    for name in {key.partition(".")[0].removeprefix("caption_").upper() for key in stored["model"]}:
        if isinstance(theirs.get(name), CfgNode) and name in sized.MODEL.CAPTION:
            sized.MODEL.CAPTION[name].update(theirs[name])
    if theirs.get("HEAD_ARGUMENTS"):
        sized.MODEL.CAPTION.HEAD_ARGUMENTS = theirs.HEAD_ARGUMENTS
    if cfg.is_frozen():
        sized.freeze()
    return sized


def load_heads(branch: Any, cfg: CfgNode) -> bool:
    """Load MODEL.CAPTION.WEIGHTS into a new `CaptionBranch`. False if there is nothing to load."""
    path = heads_file(cfg, cfg.MODEL.WEIGHTS)
    is_apart = path != cfg.MODEL.WEIGHTS
    # With a language of its own, a model is built without a look at MODEL.WEIGHTS.
    if path == NEW_HEADS or (cfg.MODEL.CAPTION.LANGUAGE and not is_apart):
        return False
    stored = read_stored(path)
    if is_apart:
        fill_branch(branch, stored["model"], f"MODEL.CAPTION.WEIGHTS {path}")
        logger.info("The caption heads come from %s", path)
    branch.notes.restore(stored.get("detcap", {}))
    return is_apart


def fill_branch(branch: Any, state: dict[str, Any], source: str) -> None:
    """Load stored heads into a new branch, which may have more words and read features too.

    Args:
        branch: a `CaptionBranch`.
        state: may hold other weights too.
        source: what to blame.
    """
    state, own = dict(state), branch.state_dict()
    stored = Language.from_state_dict(state)
    if not branch.language.difference(stored.extended(branch.language)):
        branch.language.base = stored
    fit_to_language(state, branch)
    check_head_shapes(state, own, source)
    # The layers that read features start at zero, so heads without pixels can do without them.
    if missing := [key for key, value in own.items() if key not in state and value.any()]:
        raise ValueError(
            f"{source} lacks {missing[0]}; set MODEL.CAPTION.HEADS to heads that it holds"
        )
    branch.load_state_dict({key: state.get(key, value) for key, value in own.items()})


def check_head_shapes(state: dict[str, Any], own: dict[str, Any], source: str) -> None:
    """Refuse stored tensors that do not fit the model's head of the same name.

    Args:
        state: the stored state dict.
        own: the model's.
        source: the config key and file to blame.
    """
    heads = {key.split(".")[1] for key in own if key.startswith(_HEADS)}
    stored = [key for key in state if key.startswith(_HEADS) and key.split(".")[1] in heads]
    # And those of the branch's other children. The language has its own check.
    others = (key for key in own if key.startswith("caption_") and not key.startswith(_HEADS))
    stored += [key for key in others if key in state and key != STATE_KEY]
    misfits = [key for key in stored if key not in own or state[key].shape != own[key].shape]
    if misfits:
        key = misfits[0]
        wanted = tuple(own[key].shape) if key in own else "none"
        raise ValueError(
            f"{source} holds {len(misfits)} tensors of caption heads that do not fit the config's, "
            f"such as {key}: {tuple(state[key].shape)} where the model has {wanted}. "
            "MODEL.CAPTION.WEIGHTS takes the sizes from a file of heads that read these features "
            f'or none, such as "layout"; with "{NEW_HEADS}" the heads start anew.'
        )


def stored_language(cfg: CfgNode) -> Language | None:
    """The language of the weights that give the heads, if they have one."""
    weights, tokenizer = heads_file(cfg, cfg.MODEL.WEIGHTS), cfg.MODEL.CAPTION.TOKENIZER
    state = {} if weights == NEW_HEADS else read_stored(weights).get("model", {})
    if STATE_KEY not in state:
        return None
    try:
        stored = Language.from_state_dict(state)
    except ValueError as error:
        raise ValueError(f"cannot read the weights {weights}: {error}") from error
    if tokenizer not in (DEFAULT_TOKENIZER, WORDS, stored.lexicon.tokenizer):  # the former default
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
        if key.startswith("caption_") and key in own and key != STATE_KEY:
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
