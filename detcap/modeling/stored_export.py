"""Weights and their config as one file that can go to strangers.

Format 1 is a safetensors file of a model's state dict. Its metadata entry "detcap" is JSON with
"version", the "config" as YAML, and the weights' `provenance`. Format 2 holds heads without their
model: it adds "map", the channels and stride that they read, and MODEL.CAPTION.HEAD_ARGUMENTS.
"""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg
from safetensors.torch import save
from torch import Tensor

from ..config import add_detcap_config
from ..utils.files import StrPath, strings_in, write_whole
from ..utils.stored import EXPORT_VERSION

logger = logging.getLogger(__name__)

# Exports keep a config's numbers, but its text only under these keys: any text for the names of
# classes, and else plain names, which cannot be a folder or an address.
_CLASS_KEYS = re.compile(r"MODEL\.CAPTION\.(HELD_OUT|SUBSTITUTES|REGIONS\.CLASSES)")
_NAME_KEYS = re.compile(
    r"MODEL\.(?!WEIGHTS$|CAPTION\.).+|INPUT\.(?!BOX_NOISE$).+|MODEL\.CAPTION\.(HEADS|SOURCE"
    r"|HEAD_ARGUMENTS|TOKENIZER|DETECTOR_PATH|PRECISION|(REGIONS|DECODER|NBT)\..+"
    r"|CGO\.(?!THRESHOLD_DATASET$).+)"
)
_PLAIN_NAME = re.compile(r"[\w.+ -]+")
# Published weights and word vectors may be named anywhere.
PUBLIC = re.compile(
    r"(hf://|detectron2://|https://(dl\.fbaipublicfiles\.com|nlp\.stanford\.edu)/)[\w./@+-]+"
)


def default_config() -> CfgNode:
    """Detectron2's defaults with detcap's."""
    add_detcap_config(cfg := get_cfg())
    return cfg


def parse_config(text: str, weights: str) -> CfgNode:
    """The YAML that is stored in `weights`, over the defaults."""
    cfg = default_config()
    cfg.set_new_allowed(True)  # Detectron2's releases, and other projects, have keys of their own
    try:
        cfg.merge_from_other_cfg(CfgNode.load_cfg(text))
    except yaml.YAMLError as error:
        raise ValueError(f"the config in {weights} is not plain YAML: {error}") from None
    return cfg


def shareable(node: CfgNode, defaults: Mapping[str, Any], prefix: str = "") -> CfgNode:
    """A copy in which all text that is not allowed has its default, or else is empty.

    Args:
        node: a config, or a part of one.
        defaults: the same part of `default_config`.
        prefix: the part's key, with a full stop.
    """
    copy = CfgNode()
    for name, value in node.items():
        key = prefix + name
        texts = [x for x in strings_in(value) if x and not PUBLIC.fullmatch(x)]
        is_own_part = name not in defaults and key.startswith("MODEL.")  # another project's key
        may_name = is_own_part or _NAME_KEYS.fullmatch(key)
        if isinstance(value, CfgNode):
            copy[name] = shareable(value, defaults.get(name, {}), f"{key}.")
        elif _CLASS_KEYS.fullmatch(key) or all(
            may_name and _PLAIN_NAME.fullmatch(x) for x in texts
        ):
            copy[name] = value
        else:
            copy[name] = defaults.get(name, type(value)())
            if is_own_part:
                logger.warning("%s may be a path, so it is left empty; --set keeps a value", key)
    return copy


def write_export(
    target: StrPath, cfg: CfgNode, state: Mapping[str, Tensor], about: dict[str, Any], half: bool
) -> None:
    """Write the file, in the oldest format that holds its content.

    Args:
        target: the file.
        cfg: stored as it is.
        state: the weights.
        about: the other entries of the metadata.
        half: store matrices in fp16.
    """

    def small(tensor: Tensor) -> Tensor:
        # Vectors stay as they are: they weigh little, and a norm's variance can leave fp16's range.
        fits = tensor.is_floating_point() and tensor.ndim > 1 and tensor.half().isfinite().all()
        return (tensor.half() if half and fits else tensor.clone()).contiguous().cpu()

    is_new = "map" in about or cfg.MODEL.CAPTION.get("HEAD_ARGUMENTS")
    about = about | {"version": EXPORT_VERSION if is_new else 1, "config": cfg.dump()}
    tensors = {key: small(value) for key, value in state.items()}
    with write_whole(target) as file:
        file.write(save(tensors, {"detcap": json.dumps(about)}))
