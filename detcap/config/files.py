"""Finding config files, and merging files and overrides into a config."""

import contextlib
import io
import logging
import os
import re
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


def named_config(name: str) -> str | None:
    """The file of a config that detcap or Detectron2's model zoo ships, if there is one."""
    name = re.sub(r"^detectron2://|^(\.\./)*configs/", "", name)
    name = name if name.endswith((".yaml", ".py")) else f"{name}.yaml"
    with contextlib.suppress(FileNotFoundError):
        return find_config(name, shipped=True)
    from detectron2 import model_zoo

    with contextlib.suppress(RuntimeError):
        return model_zoo.get_config_file(name)
    return None


def merge_file(cfg: CfgNode, path: str) -> None:
    """Detectron2's `merge_from_file`, in which a `_BASE_` may also be a `named_config`."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"the config {path} does not exist")
    silence_telemetry()
    vars(cfg)["load_yaml_with_base"] = _WithNamedBases.load_yaml_with_base
    try:
        cfg.merge_from_file(path)
    except (AssertionError, KeyError, yaml.YAMLError) as error:  # yacs asserts on a bad key
        raise ValueError(f"bad config {path}: {error}") from None
    except RecursionError:
        raise ValueError(f"bad config {path}: its _BASE_ files include each other") from None
    finally:
        del vars(cfg)["load_yaml_with_base"]


class _WithNamedBases(CfgNode):
    """Opens each file with the names in its `_BASE_` turned into paths."""

    @classmethod
    def _open_cfg(cls, filename: str) -> io.StringIO:
        with super()._open_cfg(filename) as file:
            root = yaml.compose(file, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"bad config {filename}: it must map keys to values")
        for bases in (value for key, value in root.value if key.value == "_BASE_"):
            for base in bases.value if isinstance(bases, yaml.SequenceNode) else [bases]:
                base.value = _base_path(str(base.value), filename)
        return io.StringIO(yaml.serialize(root))


def _base_path(base: str, child: str) -> str:
    if any(x.startswith(("http://", "https://")) for x in (base, child)):
        return base
    path = os.path.join(os.path.dirname(child), os.path.expanduser(base))
    if os.path.isfile(path) and not os.path.samefile(path, child):
        return base
    if named := named_config(base):
        return os.path.abspath(named)
    raise FileNotFoundError(
        f"{child}: its _BASE_ {base} is no file beside it, and no config of detcap or of "
        "Detectron2's model zoo, such as COCO-Detection/faster_rcnn_R_101_FPN_3x.yaml"
    )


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
