"""Reading and writing trained heads apart from their model."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_backbone
from torch import Tensor, nn

from ..config import one_of, overridden
from ..text.language import STATE_KEY, Language
from ..utils import hub
from ..utils.files import StrPath, write_whole
from ..utils.stored import check_exists, find_branch, read_stored
from .backbone.folding import feature_shapes
from .stored_classes import with_classes
from .stored_export import default_config, parse_config, shareable, write_export
from .stored_language import fill_branch
from .stored_notes import config_of

Shapes = dict[str, ShapeSpec]
_Branch = Callable[..., Any]  # `CaptionBranch`, or a subclass
_USE_LAYOUT = 'The heads of "layout" fit any model.'
_OUR_CARD = "<!-- detcap writes this card anew at each save. Delete this line to keep your own. -->"
_CARD = """---
library_name: detcap
pipeline_tag: image-to-text
tags: [detectron2, grounded-captioning]
---
{mark}

# Caption heads for detcap

They write a sentence about a photo, and tie its object words to a detector's boxes.

- Heads: {heads}, with {size:,} weights and a vocabulary of {words:,} words.
- They read {reads}.
- {record}

```python
from detcap import CaptionBranch

branch = CaptionBranch.from_pretrained("hf://OWNER/NAME").eval()  # or this folder
captions = branch(features, instances, batched_inputs)
```

The detector's classes, in order:

    {classes}

Captions can be false, and can repeat the biases of the captions that the heads learned from.
"""


@dataclass(frozen=True)
class StoredHeads:
    """Heads as a file holds them."""

    name: str
    """For messages."""
    cfg: CfgNode
    state: dict[str, Tensor]
    about: dict[str, Any]
    """The other entries of an export's metadata."""

    @classmethod
    def read(cls, weights: StrPath) -> "StoredHeads":
        """From whatever names weights, someone's own checkpoint included."""
        check_exists(name := os.fspath(weights))
        stored = read_stored(name)
        about = stored.get("detcap", {})
        if not about.get("config") or STATE_KEY not in stored["model"]:
            return cls.of(stored.get("model", {}), name)
        return cls(name, parse_config(about["config"], name), stored["model"], about)

    @classmethod
    def of(cls, state: Mapping[str, Any], name: str) -> "StoredHeads":
        """From a state dict that has a branch's notes."""
        state, notes = find_branch(state, name)
        cfg = config_of(notes, Language.from_state_dict(state), name)
        about = {"origin": "GivenBoxes", "train2017": False}
        about |= {key: notes[key] for key in ("map", "seen") if key in notes}
        return cls(name, cfg, state | {"caption_steps": torch.tensor(0)}, about)

    def for_classes(
        self,
        kind: _Branch,
        class_names: Sequence[str],
        like: Mapping[str, str | None],
        synonyms: StrPath = "",
    ) -> "StoredHeads":
        """These heads for other classes.

        Args:
            kind: the class of the branch.
            class_names, like, synonyms: as in `CaptionBranch.from_pretrained`.
        """
        cfg = self._for_building()
        options = cfg.MODEL.CAPTION
        options.HELD_OUT, options.SUBSTITUTES, options.REGIONS.CLASSES = [], [], []
        shapes = {options.REGIONS.IN_FEATURE: ShapeSpec(channels=8, stride=32)}  # any will do

        def build(language: Language) -> dict[str, Tensor]:
            with torch.random.fork_rng([]):
                return kind(cfg, shapes, language).state_dict()

        state = with_classes(self.state, build, class_names, like, os.fspath(synonyms))
        return replace(self, cfg=cfg, state=state)

    def build(
        self,
        kind: _Branch,
        input_shape: Shapes | None = None,
        in_feature: str | None = None,
        heads: Sequence[str] | None = None,
        sentences: Iterable[str | Sequence[str]] | None = None,
        **arguments: Any,
    ) -> Any:
        """A branch with these weights.

        Args:
            kind: its class.
            input_shape, in_feature, heads, sentences, arguments: as in `from_pretrained`.
        """
        cfg, language = self._for_building(), Language.from_state_dict(self.state)
        options = cfg.MODEL.CAPTION
        shapes, options.REGIONS.IN_FEATURE = self._map_among(input_shape, in_feature)
        if options.REGIONS.IN_FEATURE and not self.cfg.MODEL.CAPTION.REGIONS.IN_FEATURE:
            options.GENDERED = True  # they will learn to see
        if heads is not None:
            names = [heads] if isinstance(heads, str) else heads
            options.HEADS = [one_of(f"a head of {self.name}", x, options.HEADS) for x in names]
        if sentences is not None:
            found = Language.from_captions(sentences, language.class_names, language.lexicon)
            language = language.extended(found)
        branch = kind(cfg, shapes, language, **arguments)
        fill_branch(branch, self.state, self.name)
        branch.notes.restore(self.about)
        return branch

    def shared(self) -> "StoredHeads":
        """Without whatever could tell of this machine."""
        cfg = shareable(self.cfg, default_config())
        for key in "DETECTOR", "FEATURES":  # the notes hold no place, so these name none
            cfg.MODEL.CAPTION[key] = self.cfg.MODEL.CAPTION[key]
        cfg.OUTPUT_DIR = ""
        return replace(self, cfg=cfg)

    def _for_building(self) -> CfgNode:
        return overridden(self.cfg, ["MODEL.CAPTION.SELF_CRITICAL.HEADS", []])

    def _map_among(self, shapes: Shapes | None, in_feature: str | None) -> tuple[Shapes, str]:
        """The maps to build the branch for, and the one that it is to read."""
        name, stored = self.cfg.MODEL.CAPTION.REGIONS.IN_FEATURE, self._stored_map()
        encoder = self.cfg.MODEL.CAPTION.FEATURES
        if name and encoder and name not in (shapes or {}):
            raise ValueError(
                f"the heads of {self.name} read the features of {encoder}, which only detcap's own "
                f"models compute; use them through `Captioner`. {_USE_LAYOUT}"
            )
        if name and shapes is None and stored is None:
            raise ValueError(f"the heads of {self.name} read the map {name!r}; pass input_shape")
        if shapes is None:
            shapes = {name: stored} if name else {}
        if in_feature is None:
            coarsest = max(shapes, key=lambda x: shapes[x].stride or 0, default="")
            in_feature = name if name in shapes else coarsest
        channels = shapes[one_of("in_feature", in_feature, shapes)].channels if in_feature else 0
        if name and stored and channels != stored.channels:
            raise ValueError(
                f"the heads of {self.name} read {stored.channels} channels, but the map "
                f"{in_feature!r} has {channels}; choose another in_feature. {_USE_LAYOUT}"
            )
        return shapes, in_feature

    def _stored_map(self) -> ShapeSpec | None:
        options = self.cfg.MODEL.CAPTION
        if "map" in self.about:
            return ShapeSpec(**self.about["map"])
        if not options.REGIONS.IN_FEATURE or self.cfg.MODEL.META_ARCHITECTURE != "CaptionRCNN":
            return None
        return feature_shapes(build_backbone(self.cfg)).get(options.REGIONS.IN_FEATURE)


def save_heads(branch: Any, folder: StrPath, half: bool) -> None:
    """Write a branch's weights and model card, once they are known to load again.

    Args:
        branch: a `CaptionBranch`.
        folder, half: as in its `save_pretrained`.
    """
    weights, card = Path(folder, hub.WEIGHTS), Path(folder, "README.md")
    if weights.exists() and "map" not in read_stored(str(weights)).get("detcap", {}):
        raise FileExistsError(f"{weights} is not from `save_pretrained`; choose another folder")
    heads, pooler = StoredHeads.of(branch.state_dict(), "the branch").shared(), branch.region_pooler
    try:
        with torch.random.fork_rng([]):
            again = heads.build(type(branch), {pooler.in_feature: pooler.shape}, pooler.in_feature)
        _compare(branch, again)
    except (ValueError, TypeError) as error:
        raise ValueError(
            "these heads would not load as they are. Each must be registered, be `configurable`, "
            "keep each constructor argument in an attribute of that name, and have no part that "
            f"was replaced later. The difference: {error}"
        ) from error
    os.makedirs(folder, exist_ok=True)
    write_export(weights, heads.cfg, heads.state, heads.about, half)
    if not card.exists() or _OUR_CARD.encode() in card.read_bytes():
        with write_whole(card) as file:
            file.write(_card(branch, "seen" in heads.about).encode())


def _compare(branch: nn.Module, again: nn.Module) -> None:
    """Refuse any difference in the classes and public settings of the parts that are stored."""
    theirs = dict(again.named_modules())
    for name, part in branch.named_modules():
        if not name.startswith("caption_"):
            continue
        if type(part) is not type(other := theirs.get(name)):
            raise ValueError(f"{name} is a {type(part).__name__}, not a {type(other).__name__}")
        for key, value in vars(part).items():
            is_setting = key[0] != "_" and key not in ("training", "threshold_dataset")
            if (
                is_setting
                and isinstance(value, int | float | str)
                and value != (x := vars(other).get(key))
            ):
                raise ValueError(f"{name}.{key} is {value!r}, not {x!r}")


def _card(branch: Any, has_record: bool) -> str:
    shape = branch.region_pooler.shape
    pixels = f", and a feature map of {shape.channels} channels from the model they trained in"
    return _CARD.format(
        mark=_OUR_CARD,
        heads=", ".join(type(head).__name__ for head in branch.caption_heads.values()),
        size=sum(x.numel() for x in branch.parameters()),
        words=len(branch.language.vocabulary),
        reads="the classes, places and scores of boxes" + pixels * bool(shape.channels),
        record="The file has fingerprints of their training images, so evaluation can find leaks."
        if has_record
        else "There is no record of their training images.",
        classes=json.dumps(branch.language.class_names, ensure_ascii=False),
    )
