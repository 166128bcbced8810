"""A checkpoint's weights and config as one small file for inference."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode
from safetensors import safe_open

from ..config import overridden
from ..modeling.branch import CaptionBranch
from ..modeling.detectors.detr import names_detr
from ..modeling.stored_export import PUBLIC, default_config, parse_config, shareable, write_export
from ..modeling.stored_heads import StoredHeads
from ..text.language import STATE_KEY
from ..utils import hub
from ..utils.files import StrPath
from ..utils.stored import check_exists, fetched, read_stored, weights_file
from .origin import provenance

logger = logging.getLogger(__name__)


def stored_config(weights: str) -> CfgNode:
    """The config that a checkpoint or an export was trained with, set to load it."""
    check_exists(weights := fetched(weights))
    stored = read_stored(weights)
    about = stored.get("detcap", {})
    if not about.get("config") or STATE_KEY not in stored["model"]:
        raise ValueError(f"{weights} {_why_no_model(weights, stored)}")
    cfg = parse_config(about["config"], weights)
    options = cfg.MODEL.CAPTION
    if "map" in about and options.REGIONS.IN_FEATURE and not options.FEATURES:
        raise ValueError(
            f"{weights} holds heads that read the map {options.REGIONS.IN_FEATURE!r}, but not the "
            "model that gives it. Put them into that with `CaptionBranch.from_pretrained` or "
            "MODEL.CAPTION.WEIGHTS."
        )
    cfg.MODEL.WEIGHTS, options.WEIGHTS = weights, ""
    return cfg


def export(weights: str, target: StrPath, half: bool = True, overrides: Sequence[str] = ()) -> None:
    """Write a checkpoint as an export. Of a model that has no config, that holds the heads alone.

    Args:
        weights: a checkpoint, an export, "starter" or "layout".
        target: the file to write.
        half: store matrices in fp16.
        overrides: `KEY VALUE ...` for the stored config, such as a search chosen on val.
    """
    heads = StoredHeads.read(weights)
    if "map" in heads.about:
        heads = heads.shared()
        heads = replace(heads, cfg=overridden(heads.cfg, overrides))
        if not heads.cfg.MODEL.CAPTION.FEATURES:
            heads.build(CaptionBranch)  # refuses heads that would not load
        write_export(target, heads.cfg, heads.state, heads.about, half)
        return
    own = heads.cfg
    own.MODEL.WEIGHTS, own.MODEL.CAPTION.WEIGHTS = weights_file(weights), ""
    cfg = shareable(own, default_config())
    for key in "DETECTOR", "DETR", "FEATURES":
        if f"MODEL.CAPTION.{key}" not in overrides[::2]:
            cfg.MODEL.CAPTION[key] = _hub_model(key, own.MODEL.CAPTION[key], heads.state)
    cfg.OUTPUT_DIR, cfg.SOLVER.LAYOUTS_PER_BATCH = "", 0  # since no data set is named
    about = provenance(own, weights)
    origin = re.split("[?#]", about["origin"])[0].rstrip("/")
    about["origin"] = origin if PUBLIC.fullmatch(origin) else re.split(r"[/\\@]", origin)[-1]
    write_export(target, overridden(cfg, overrides), heads.state, about, half)


def _hub_model(key: str, reference: str, state: Mapping[str, torch.Tensor]) -> str:
    """The value of a key of MODEL.CAPTION, with the hub's name in place of a local copy's."""
    is_model = names_detr(reference) if key == "DETECTOR" else bool(reference)
    if not is_model or reference.startswith(hub.PREFIX):
        return reference
    if key == "DETR":  # the heads were not trained on this one, so any copy will do
        return default_config().MODEL.CAPTION.DETR
    # A hub model's only entry in the state dict is the hash of its weights.
    digests = [x.tolist() for x in state.values() if x.shape == (32,)]
    usual = [hub.USUAL_DETR] if key == "DETECTOR" else [hub.USUAL_SIGLIP, hub.USUAL_DINOV2]
    for repo, digest in usual:
        if list(bytes.fromhex(digest)) in digests:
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
        "it, or take out the heads alone with `detcap export`."
    )
