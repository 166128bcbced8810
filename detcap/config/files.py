"""Finding config files, and merging files and overrides into a config."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from .checks import one_of


def find_config(path: str, shipped: bool = False) -> str:
    """A file, or else (with `shipped`, only) the name of one of the configs that detcap ships."""
    package = Path(__file__).parents[1]
    folders = [package / "configs", package.parent / "configs"]  # in a wheel, in a checkout
    for folder in folders if shipped else [Path(), *folders, *(x.parent for x in folders)]:
        if (folder / path).is_file():
            return str(folder / path)
    raise FileNotFoundError(
        f"--config-file {path!r} does not exist, and is not one of detcap's, such as nbt_R101.yaml"
    )


def merge_file(cfg: CfgNode, path: str) -> None:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"the config {path} does not exist")
    try:
        cfg.merge_from_file(path)
    except (AssertionError, KeyError, yaml.YAMLError) as error:  # yacs asserts on a bad key
        raise ValueError(f"bad config {path}: {error}") from None


def overridden(cfg: CfgNode, options: Sequence[Any]) -> CfgNode:
    """A copy with `KEY VALUE ...` overrides, whether or not the config is frozen."""
    cfg = cfg.clone()
    cfg.defrost()
    try:
        cfg.merge_from_list(list(options))
    except (AssertionError, KeyError) as error:  # how yacs reports a bad key
        raise ValueError(f"bad config or override: {error}") from None
    return cfg


def merge_options(node: CfgNode, options: Mapping[str, Any], name: str) -> None:
    """Set the keys of a node from nested mappings, such as LazyConfig's."""
    for key, value in options.items():
        one_of(f"a key of {name}", key, node)
        if isinstance(node[key], CfgNode):
            merge_options(node[key], value, f"{name}.{key}")
        else:
            node[key] = list(value) if isinstance(node[key], list) else value


def silence_telemetry() -> None:
    """iopath 0.1.9 logs a harmless traceback when a second file is opened through it."""
    logging.getLogger("iopath.common.file_io").addFilter(_is_not_telemetry)


def _is_not_telemetry(record: logging.LogRecord) -> bool:
    return "telemetry" not in record.getMessage()
