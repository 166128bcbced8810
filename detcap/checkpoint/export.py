"""A checkpoint's weights and config as one small file for inference.

Format 1 is a safetensors file of the model's state dict. Its metadata entry "detcap" is JSON with
"version", the "config" as YAML, and the weights' `provenance`.
"""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from safetensors import safe_open
from safetensors.torch import save

from ..config import add_detcap_config, overridden
from ..modeling.detectors.detr import names_detr
from ..text.language import STATE_KEY
from ..utils import hub
from ..utils.files import StrPath, strings_in, write_whole
from ..utils.stored import EXPORT_VERSION, read_stored, weights_file
from .origin import provenance

logger = logging.getLogger(__name__)

# Exports go to strangers. They keep a config's numbers, but its text only under these keys: any
# text for the names of classes, and else plain names, which cannot be a folder or an address.
_CLASS_KEYS = re.compile(r"MODEL\.CAPTION\.(HELD_OUT|SUBSTITUTES|REGIONS\.CLASSES)")
_NAME_KEYS = re.compile(
    r"MODEL\.(?!WEIGHTS$|CAPTION\.).+|INPUT\.(?!BOX_NOISE$).+|MODEL\.CAPTION\.(HEADS|SOURCE"
    r"|TOKENIZER|DETECTOR_PATH|PRECISION|(REGIONS|DECODER|NBT)\..+|CGO\.(?!THRESHOLD_DATASET$).+)"
)
_PLAIN_NAME = re.compile(r"[\w.+ -]+")
# Published weights and word vectors may be named anywhere.
_PUBLIC = re.compile(
    r"(hf://|detectron2://|https://(dl\.fbaipublicfiles\.com|nlp\.stanford\.edu)/)[\w./@+-]+"
)


def stored_config(weights: str) -> CfgNode:
    """The config that a checkpoint or an export was trained with, set to load it."""
    weights = weights_file(weights)
    if not os.path.exists(weights) and "://" not in weights:
        raise FileNotFoundError(f"the weights {weights} do not exist")
    stored = read_stored(weights)
    text = stored.get("detcap", {}).get("config")
    if not text or STATE_KEY not in stored["model"]:
        raise ValueError(f"{weights} {_why_no_model(weights, stored)}")
    cfg = _default_config()
    cfg.set_new_allowed(True)  # Detectron2's releases, and other projects, have keys of their own
    try:
        cfg.merge_from_other_cfg(CfgNode.load_cfg(text))
    except yaml.YAMLError as error:
        raise ValueError(f"the config in {weights} is not plain YAML: {error}") from None
    cfg.MODEL.WEIGHTS, cfg.MODEL.CAPTION.WEIGHTS = weights, ""
    return cfg


def export(weights: str, target: StrPath, half: bool = True, overrides: Sequence[str] = ()) -> None:
    """Write a checkpoint as an export.

    Args:
        weights: a checkpoint, an export, "starter" or "layout".
        target: the file to write.
        half: store matrices in fp16.
        overrides: `KEY VALUE ...` for the stored config, such as a search chosen on val.
    """
    own, state = stored_config(weights), read_stored(weights)["model"]
    cfg = _shareable(own, _default_config())
    for key in "DETECTOR", "DETR", "FEATURES":
        if f"MODEL.CAPTION.{key}" not in overrides[::2]:
            cfg.MODEL.CAPTION[key] = _hub_model(key, own.MODEL.CAPTION[key], state)
    cfg.OUTPUT_DIR, cfg.SOLVER.LAYOUTS_PER_BATCH = "", 0  # since no data set is named
    about = provenance(own, weights)
    origin = re.split("[?#]", about["origin"])[0].rstrip("/")
    about["origin"] = origin if _PUBLIC.fullmatch(origin) else re.split(r"[/\\@]", origin)[-1]
    about |= {"version": EXPORT_VERSION, "config": overridden(cfg, overrides).dump()}

    def small(tensor: torch.Tensor) -> torch.Tensor:
        # Vectors stay as they are: they weigh little, and a norm's variance can leave fp16's range.
        fits = tensor.is_floating_point() and tensor.ndim > 1 and tensor.half().isfinite().all()
        return (tensor.half() if half and fits else tensor.clone()).contiguous()

    tensors = {key: small(value) for key, value in state.items()}
    with write_whole(target) as file:
        file.write(save(tensors, {"detcap": json.dumps(about)}))


def _default_config() -> CfgNode:
    add_detcap_config(cfg := get_cfg())
    return cfg


def _shareable(node: CfgNode, defaults: Mapping[str, Any], prefix: str = "") -> CfgNode:
    """A copy in which all text that is not allowed has its default, or else is empty."""
    copy = CfgNode()
    for name, value in node.items():
        key = prefix + name
        texts = [x for x in strings_in(value) if x and not _PUBLIC.fullmatch(x)]
        is_own_part = name not in defaults and key.startswith("MODEL.")  # another project's key
        may_name = is_own_part or _NAME_KEYS.fullmatch(key)
        if isinstance(value, CfgNode):
            copy[name] = _shareable(value, defaults.get(name, {}), f"{key}.")
        elif _CLASS_KEYS.fullmatch(key) or all(
            may_name and _PLAIN_NAME.fullmatch(x) for x in texts
        ):
            copy[name] = value
        else:
            copy[name] = defaults.get(name, type(value)())
            if is_own_part:
                logger.warning("%s may be a path, so it is left empty; --set keeps a value", key)
    return copy


def _hub_model(key: str, reference: str, state: Mapping[str, torch.Tensor]) -> str:
    """The value of a key of MODEL.CAPTION, with the hub's name in place of a local copy's."""
    is_model = names_detr(reference) if key == "DETECTOR" else bool(reference)
    if not is_model or reference.startswith(hub.PREFIX):
        return reference
    if key == "DETR":  # the heads were not trained on this one, so any copy will do
        return _default_config().MODEL.CAPTION.DETR
    repo, digest = hub.USUAL_DETR if key == "DETECTOR" else hub.USUAL_DINOV2
    # A hub model's only entry in the state dict is the hash of its weights.
    if any(x.shape == (32,) and x.tolist() == list(bytes.fromhex(digest)) for x in state.values()):
        return hub.PREFIX + repo
    folder = os.path.join(os.curdir, os.path.basename(os.path.normpath(reference)))
    message = "The export needs a copy of %s as %s; to name another place, --set MODEL.CAPTION.%s"
    logger.warning(message, reference, folder, key)
    return folder


def _why_no_model(weights: str, stored: Mapping[str, Any]) -> str:
    """The reason that no model can be built from a file."""
    state = stored.get("model", {})
    keys = [
        *state,
        *(f"{k}.{x}" for k, part in state.items() if isinstance(part, dict) for x in part),
    ]
    if not stored and weights.endswith(".safetensors") and os.path.isfile(weights):
        with safe_open(weights, "pt") as file:
            keys = file.keys()
    prefixes = [x.partition("caption_heads.")[0] for x in map(str, keys) if "caption_heads." in x]
    if not prefixes:
        return "has no caption head; train one on it with `detcap fit`"
    cause = (
        f"has its caption heads inside {prefixes[0][:-1]!r}" if prefixes[0] else "holds no config"
    )
    return (
        f"{cause}, so detcap cannot build its model. Build that yourself and load the file into "
        "it, or save one of detcap's own models with `CaptionCheckpointer(model, cfg=cfg)`."
    )
