"""Finding config files, and reading them without running code."""

import ast
import contextlib
import io
import logging
import os
import re
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import detectron2
import yaml
from detectron2.config import CfgNode

# The zoo is read as files, since importing it needs `pkg_resources`, which setuptools has dropped.
_ZOO = Path(detectron2.__file__).with_name("model_zoo")
_ZOO_URL = "https://dl.fbaipublicfiles.com/detectron2"
_WEB = "http://", "https://"
# The expression for the anchors in the zoo's RetinaNet, without its spaces, for any base sizes.
_ANCHORS = re.compile(
    re.escape("[[x,x*2**(1.0/3),x*2**(2.0/3)]forxin[") + r"((?:\d+(?:\.\d*)?(?:,|(?=\])))+)\]\]"
)


def find_config(path: str, shipped: bool = False) -> str:
    """The path of a config file, or of the one of that name that detcap ships.

    With `shipped`, only detcap's own are considered.
    """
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
    path = _ZOO / "configs" / name
    return str(path) if path.is_file() else None


def zoo_weights(name: str) -> str | None:
    """The URL of the model zoo's trained weights for a config's name, if it has any."""
    name = re.sub(r"^detectron2://|^(\.\./)*configs/|\.(yaml|py)$", "", name)
    table = next(
        ast.literal_eval(node.value)
        for node in ast.walk(ast.parse((_ZOO / "model_zoo.py").read_bytes()))
        if isinstance(node, ast.Assign)
        and ast.unparse(node.targets[0]) == "CONFIG_PATH_TO_URL_SUFFIX"
    )
    return f"{_ZOO_URL}/{name}/{table[name]}" if name in table else None


def merge_file(cfg: CfgNode, path: str) -> None:
    """Merge a YAML file into a config, as `cfg.merge_from_file` does, but run no code from it.

    A `_BASE_` may also be the name of a config that detcap or the model zoo ships.
    """
    if not os.path.isfile(path):
        raise FileNotFoundError(f"the config {path} does not exist")
    silence_telemetry()
    vars(cfg)["load_yaml_with_base"] = _PlainFiles.load_yaml_with_base
    try:
        cfg.merge_from_file(path, allow_unsafe=False)
    except (AssertionError, KeyError, yaml.YAMLError) as error:  # yacs asserts on a bad key
        raise ValueError(f"bad config {path}: {error}") from None
    except RecursionError:
        raise ValueError(f"bad config {path}: its _BASE_ files include each other") from None
    finally:
        del vars(cfg)["load_yaml_with_base"]


def config_files(name: str) -> list[str]:
    """The local files of a config that is given by its path or name: itself, then its bases."""
    first = name if os.path.isfile(name) else named_config(name)
    files = [first] if first else []
    for file in files:  # it grows
        with contextlib.suppress(OSError, ValueError, yaml.YAMLError):  # `merge_file` says why
            bases = filter(os.path.isfile, _read(file).get("_BASE_", ()))
            files += [x for x in bases if not any(os.path.samefile(x, y) for y in files)]
    return files


class _PlainFiles(CfgNode):
    """Hands Detectron2 each file as plain YAML."""

    @classmethod
    def _open_cfg(cls, filename: str) -> io.StringIO:
        return io.StringIO(yaml.safe_dump(_read(filename), sort_keys=False))


def _read(path: str) -> dict[str, Any]:
    """One file's values, with its `_BASE_` as a list of whole paths."""
    if path.endswith(".py"):
        raise ValueError(
            f"{path} is a LazyConfig, which is Python code, and detcap's commands read only YAML; "
            "build its model in a script, and call `attach_caption_heads` on it"
        )
    try:
        # A URL is not cached: Detectron2's cache would confuse two hosts, and never expire.
        with urlopen(path, timeout=60) if path.startswith(_WEB) else open(path, "rb") as file:
            values = yaml.load(file, _Loader)
    except yaml.reader.ReaderError as error:
        raise ValueError(
            f"the config {path} is not UTF-8 text (at position {error.position}); name a YAML "
            "file, saved as UTF-8"
        ) from None
    except OSError as error:
        raise OSError(f"cannot read the config {path}: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"bad config {path}: it must map keys to values")
    if "_BASE_" in values:
        bases = values["_BASE_"] if isinstance(values["_BASE_"], list) else [values["_BASE_"]]
        values["_BASE_"] = [_base_path(str(base), path) for base in bases]
    return values


class _Loader(yaml.SafeLoader):
    """Of Python's tags it knows tuples and RetinaNet's anchors, and computes those itself."""

    def construct_python(self, tag: str, node: Any) -> Any:
        if tag == "tuple":
            return self.construct_sequence(node, deep=True)
        if tag in ("object/apply:eval", "object/apply:builtins.eval"):
            code = "".join(map(str, self.construct_sequence(node)))
            if match := _ANCHORS.fullmatch("".join(code.split())):
                sizes = yaml.safe_load(f"[{match[1].replace(',', ', ')}]")
                return [[x, x * 2 ** (1.0 / 3), x * 2 ** (2.0 / 3)] for x in sizes]
        problem = f"!!python/{tag} would run code; write the value itself in its place"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.construct_python)


def _base_path(base: str, child: str) -> str:
    if base.startswith(_WEB) or child.startswith(_WEB):
        return base
    path = os.path.join(os.getcwd(), os.path.dirname(child), os.path.expanduser(base))
    if os.path.isfile(path) and not os.path.samefile(path, child):
        return path
    if named := named_config(base):
        return os.path.abspath(named)
    raise FileNotFoundError(
        f"{child}: its _BASE_ {base} is no file beside it, and no config of detcap or of "
        "Detectron2's model zoo, such as COCO-Detection/faster_rcnn_R_101_FPN_3x.yaml"
    )


def silence_telemetry() -> None:
    """Hide the harmless traceback that iopath 0.1.9 logs when it opens a second file."""
    logging.getLogger("iopath.common.file_io").addFilter(_is_not_telemetry)


def _is_not_telemetry(record: logging.LogRecord) -> bool:
    return "telemetry" not in record.getMessage()
