"""What a branch notes in its state dict's metadata, so that any checkpoint can give the heads back.

Format 1 has "version"; "config", the JSON of the one that the branch was built from, if any;
"keys", those of MODEL.CAPTION as the branch has them now; "heads", each one's class and arguments;
"map"; and "seen". It adds no key to the state dict, so older checkpoints load as they did.
"""

import contextlib
import inspect
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from torch import nn

from ..batching.images import Input
from ..data.seen import SeenImages, _fingerprints
from ..text.language import Language
from ..utils.stored import NOTES_KEY, NOTES_VERSION
from .decoders import Decoder
from .heads import CAPTION_HEADS_REGISTRY
from .stored_export import PUBLIC, parse_config

# Constructor arguments that a part keeps under another name than their own.
_KEPT_AS = {
    "word_dim": lambda head: head.slots.learned.shape[1],
    "guide_source": lambda head: head.classifier.source,
    "classifier_labels": lambda head: head.classifier.labels,
    "top_k": lambda head: head.classifier.top_k,
    "p_o": lambda head: head.classifier.p_o,
    "words": lambda tagger: len(tagger.prior),
    "hidden_dim": lambda tagger: tagger.words.in_features,
}
_NOT_SETTINGS = "language", "channels", "threshold_dataset"
# Heads alone are the model "boxes in, captions out".
_ALONE = {
    "DETECTOR": "GivenBoxes",
    "FREEZE_DETECTOR": True,
    "DETECTOR_PATH": "auto",
    "GT_TOP_UP_ITERS": 0,
    "SELF_CRITICAL.HEADS": [],
}


class Notes:
    """A branch's past: how it was built, and the images that it learned from.

    Args:
        config, held_out, substitutes, captions_per_image: its arguments.
    """

    def __init__(
        self,
        config: CfgNode | None,
        held_out: Sequence[str],
        substitutes: Sequence[Sequence[str]],
        captions_per_image: int,
    ) -> None:
        self.keys = {
            "HELD_OUT": list(map(str, held_out)),
            "SUBSTITUTES": [list(map(str, pair)) for pair in substitutes],
            "CAPTIONS_PER_IMAGE": int(captions_per_image),
        }
        parts = {} if config is None else {key: config[key] for key in ("MODEL", "INPUT")}
        self.config = _plain(parts)
        if folder := config and config.MODEL.CAPTION.FEATURES:  # a copy is named without its place
            name = os.path.join(os.curdir, os.path.basename(os.path.normpath(folder)))
            self.config["MODEL"]["CAPTION"]["FEATURES"] = _plain(folder) or name
        self.restore({})

    def restore(self, about: Mapping[str, Any]) -> None:
        """Take the record of the weights that are being loaded."""
        self._stored, self._known = about.get("seen"), set[Any]()
        self._fresh: list[int] = []

    def learned_from(self, inputs: Sequence[Input]) -> None:
        """Add images to the record. Each is read once."""
        for item in inputs:
            key = item.get("file_name"), str(item.get("image_id"))
            if item.get("captions") and key not in self._known:
                self._known.add(key)
                self._fresh += _fingerprints(item)

    def seen(self) -> dict[str, Any]:
        """The record as the entry "seen" of a `provenance`, or nothing if there is none."""
        if self._fresh:
            images = SeenImages.from_json(self._stored) if self._stored else SeenImages()
            self._stored, self._fresh = (images | SeenImages(self._fresh)).to_json(), []
        return {"seen": self._stored} if self._stored else {}


def write_notes(branch: Any, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """A hook for `state_dict`."""
    pooler, options = branch.region_pooler, branch.options
    keys = {
        "HEADS": list(branch.caption_heads),
        "BEAM_SIZE": options.beam_size,
        "MAX_LENGTH": options.max_length,
        "REPEAT_PENALTY": options.repetition_penalty,
        "WORD_BONUS": options.length_bonus,
        "TOP_BEAMS": branch.top_beams,
        "SOURCE": branch.source,
        "GENDERED": branch.gendered,
        "GRAD_SCALE": pooler.grad_scale,
        "REGIONS.IN_FEATURE": pooler.in_feature,
        "REGIONS.MAX_PER_IMAGE": pooler.max_regions,
        "REGIONS.SCORE_THRESH": pooler.score_thresh,
        "REGIONS.SCORE_THRESH_TEST": pooler.test_score_thresh,
        "REGIONS.NMS_THRESH": pooler.nms_thresh,
        "REGIONS.GRID_SIZE": pooler.grid_size,
    }
    for name, child in branch.named_children():
        if name.startswith("caption_"):  # as "caption_tagger", which has the node TAGGER
            node = name.removeprefix("caption_").upper()
            keys |= {f"{node}.{key.upper()}": x for key, x in _arguments(child).items()}
    heads = {name: [type(x).__name__, _arguments(x)] for name, x in branch.caption_heads.items()}
    shape = {"channels": pooler.shape.channels, "stride": pooler.shape.stride}
    notes = _plain({"version": NOTES_VERSION, "keys": keys, "heads": heads, "map": shape})
    # Apart, since the name of a class may look like a path.
    notes["keys"] |= branch.notes.keys | {"REGIONS.CLASSES": list(map(str, branch.classes))}
    metadata[NOTES_KEY] = notes | {"config": json.dumps(branch.notes.config), **branch.notes.seen()}


def config_of(notes: Mapping[str, Any], language: Language, weights: str) -> CfgNode:
    """The config of a model that has the noted heads and no detector.

    Args:
        notes: from `write_notes`.
        language: the heads'.
        weights: where both come from, for messages.
    """
    cfg = parse_config(notes["config"], weights)
    cfg.MODEL.META_ARCHITECTURE, options = "CaptionedDetector", cfg.MODEL.CAPTION
    options.WEIGHTS = options.LANGUAGE = ""
    options.pop("HEAD_ARGUMENTS", None)
    options.TOKENIZER = language.lexicon.tokenizer
    if notes["keys"]["REGIONS.IN_FEATURE"] != options.REGIONS.IN_FEATURE:
        options.FEATURES = ""
    for key, value in (notes["keys"] | _ALONE).items():
        _set(options, key, value)

    # Arguments become their usual keys, the first head's last. What those cannot say is listed.
    known = dict(CAPTION_HEADS_REGISTRY)
    for kind, arguments in reversed(notes["heads"].values()):
        nodes = ["DECODER", *(x.__name__ for x in getattr(known.get(kind), "__mro__", ()))]
        for name, value in arguments.items():
            special = {"decoder": "DECODER.NAME", "word_dim": "WORD_DIM"}.get(name)
            usual = (f"{node}.{name.upper()}{end}" for node in nodes for end in ("", "_DIM"))
            for key in [special] if special else usual:
                _set(options, key, value)
    for name, (kind, arguments) in notes["heads"].items():
        if kind not in known and name in known:  # a function that builds it is registered
            continue
        if kind not in known:
            raise ValueError(
                f"{weights}: the head {name} is a {kind}, which is not in CAPTION_HEADS_REGISTRY; "
                "register that class first, and use `save_pretrained`"
            )
        given = arguments
        if hasattr(known[kind].__init__, "__wrapped__"):  # `configurable`, so it takes arguments
            given = known[kind].from_config(cfg, ShapeSpec(**notes["map"]), language)
        own = {key: x for key, x in arguments.items() if key not in given or given[key] != x}
        if own or kind != name:
            entry = {"NAME": name, "TYPE": kind, "ARGUMENTS": own}
            options.setdefault("HEAD_ARGUMENTS", []).append(entry)
    return cfg


def _arguments(part: nn.Module) -> dict[str, Any]:
    """The constructor's arguments, as far as the part keeps them in attributes of their names."""
    found: dict[str, Any] = {}
    for kind in type(part).__mro__[: type(part).__mro__.index(nn.Module)]:
        names = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
        for name in names:
            value = vars(part).get(name)
            if value is None and name in _KEPT_AS:
                with contextlib.suppress(AttributeError):
                    value = _KEPT_AS[name](part)
            if name not in _NOT_SETTINGS and isinstance(value, int | float | str | list | tuple):
                found[name] = value
        decoder = next((x for x in part.children() if isinstance(x, Decoder)), None)
        if decoder is not None and "decoder" in names:
            sizes = list(decoder.sizes._asdict().items())[2:]
            found |= {"decoder": type(decoder).__name__, **dict(sizes)}
        if not any(x.kind == x.VAR_KEYWORD for x in names.values()):
            break  # it passes nothing on to its parent
    return found


def _set(node: CfgNode, key: str, value: Any) -> None:
    """Set a key, if the config has it. YAML must then read back the type that the key has."""
    *path, name = key.split(".")
    for part in path:
        node = node.get(part)
        if not isinstance(node, CfgNode):
            return
    if name in node:
        node[name] = float(value) if isinstance(node[name], float) else value


def _plain(value: Any) -> Any:
    """As JSON would give it back, with "" for paths and for what JSON cannot hold."""
    if isinstance(value, Mapping):
        return {str(key): _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, str):
        is_place = ("/" in value or "\\" in value or "{" in value) and not PUBLIC.fullmatch(value)
        return "" if is_place else str(value)
    if hasattr(value, "item") and not getattr(value, "ndim", 0):  # NumPy's numbers
        return value.item()
    return value if value is None or isinstance(value, int | float) else ""
