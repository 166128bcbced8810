"""Reading checkpoints, exported models and the model zoo's pickles, without running their code."""

import json
import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from . import hub
from .files import check_version
from .reading import local_path

CHECKPOINT_VERSION = 1
EXPORT_VERSION = 2
NOTES_VERSION = 1
NOTES_KEY = "detcap"  # in a state dict's metadata, under the branch's name
_FOLDER = Path(__file__).parents[1] / "starter"
SHIPPED = {"starter": _FOLDER / "model.safetensors", "layout": _FOLDER / "layout.safetensors"}


def weights_file(weights: str) -> str:
    """The path or URL that a name of weights stands for.

    It may be a name in `SHIPPED` or a hub model's folder, and may end in Detectron2's
    `?matching_heuristics=True`.
    """
    weights = re.sub(r"\?matching_heuristics=\w*$", "", weights)
    if weights in SHIPPED and not os.path.isfile(weights):
        return str(SHIPPED[weights])
    inside = os.path.join(weights, hub.WEIGHTS)
    return inside if weights and os.path.isfile(inside) else weights


def fetched(weights: str) -> str:
    """`weights_file`, with a local copy in place of `hf://owner/name`. That is never a pickle."""
    weights = weights_file(weights)
    repo = weights.removeprefix(hub.PREFIX).partition("@")[0]
    # Those that are pinned hold no heads, so they are not fetched to be looked at.
    if not weights.startswith(hub.PREFIX) or repo in hub.REVISIONS:
        return weights
    folder = hub.download(weights, option="a folder serves wherever weights are named")
    return os.path.join(folder, hub.WEIGHTS)


def check_exists(weights: str) -> None:
    """Refuse a name that stands for nothing on this disk, unless it is an address."""
    if not os.path.exists(weights_file(weights)) and "://" not in weights:
        raise FileNotFoundError(f"the weights {weights} do not exist")


def check_has_content(weights: str) -> None:
    """Refuse a folder or an empty file as weights."""
    if os.path.isdir(weights):
        raise ValueError(f"the weights {weights} are a folder; name a file, as in model_best.pth")
    if os.path.isfile(weights) and not os.path.getsize(weights):
        raise ValueError(f"the weights {weights} are an empty file; copy or download them again")


def read_stored(weights: str, mapped: bool = True) -> dict[str, Any]:
    """The "model" state dict, and under "detcap" what detcap stored beside it.

    Empty for weights that cannot be detcap's: the zoo's pickles and the hub's backbones.
    `mapped` reads a tensor only when it is used.
    """
    check_has_content(weights := fetched(weights))
    if not weights or weights.startswith(hub.PREFIX) or weights.endswith(".pkl"):
        return {}
    try:
        path = local_path(weights)
        if path.endswith(".safetensors"):
            return _read_export(path)
        data = torch.load(path, "cpu", weights_only=True, mmap=mapped and zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{weights} is damaged, or holds more than tensors and plain values and could run "
            "code. If you trust it, save its state dict alone and use that."
        ) from error
    except (OSError, HTTPException, RuntimeError, EOFError, LookupError, SafetensorError) as error:
        cause = str(error) or "the file ends too early"
        raise ValueError(f"cannot read the weights {weights}: {cause}") from error
    if not isinstance(data, dict):
        raise ValueError(f"{weights} is not a checkpoint")
    version = data.get("detcap", {}).get("version", 0)
    check_version(weights, "checkpoint", version, CHECKPOINT_VERSION)
    if weights.endswith(".pyth") and "model_state" in data:  # pycls' format
        state = {k: x for k, x in data["model_state"].items() if "num_batches_tracked" not in k}
        return {"model": state, "__author__": "pycls", "matching_heuristics": True}
    return data if "model" in data else {"model": data}


def find_branch(state: Mapping[str, Any], name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and notes of the one `CaptionBranch` in a state dict, or in an entry of it."""
    found = [
        (part, key.removesuffix("caption_language._extra_state"))
        for part in (state, *(x for x in state.values() if isinstance(x, Mapping)))
        for key in map(str, part)
        if key.endswith("caption_language._extra_state")
    ]
    if not found:
        raise ValueError(f"{name} has no caption head; train one on it with `detcap fit`")
    part, prefix = found[0]
    notes = [x[NOTES_KEY] for x in getattr(part, "_metadata", {}).values() if NOTES_KEY in x]
    if len(found) > 1 or not notes:
        fault = "holds several sets of heads" if found[1:] else "does not say how it was built"
        raise ValueError(
            f"{name} {fault}; load it into its model, and call the branch's `save_pretrained`"
        )
    check_version(name, "description of heads", notes[0]["version"], NOTES_VERSION)
    keys = (key for key in part if key.startswith(f"{prefix}caption_"))
    return {key.removeprefix(prefix): part[key] for key in keys}, notes[0]


def _read_export(path: str) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        if "detcap" not in (file.metadata() or {}):
            return {}
        about = json.loads(file.metadata()["detcap"])
        check_version(path, "export", about["version"], EXPORT_VERSION)
        names = file.keys()
        return {"model": {name: file.get_tensor(name) for name in names}, "detcap": about}


def read_pickle(weights: str) -> dict[str, Any]:
    """A `.pkl` of NumPy arrays in dicts, as the model zoo's are. Any other object is refused."""
    try:
        with open(local_path(weights), "rb") as file:
            data = _ArraysOnly(file, encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"the weights {weights} are damaged or cut short, or hold more than NumPy arrays "
            f"({error}); download them again or, if you trust them, save their state dict with "
            "torch.save and use that"
        ) from error
    if not isinstance(data, dict):
        raise ValueError(f"{weights} is not a checkpoint")
    return data


def _numeric_dtype(*arguments: Any) -> np.dtype:
    if (dtype := np.dtype(*arguments)).kind not in "biuf":
        raise pickle.UnpicklingError(f"an array of {dtype}")
    return dtype


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # NumPy's own constructors could make an array of forged object pointers.
        allowed = {
            "numpy.ndarray": None,
            "numpy.dtype": _numeric_dtype,
            "numpy._reconstruct": lambda *_: np.empty(0),
            "numpy.scalar": lambda dtype, data: np.frombuffer(_as_bytes(data), dtype)[0],
            "numpy._frombuffer": lambda data, dtype, shape, order: np.frombuffer(
                data, dtype
            ).reshape(shape, order=order),
            "collections.OrderedDict": OrderedDict,
            "_codecs.encode": lambda text, _: _as_bytes(text),
            "__builtin__.bytes": lambda: b"",
        }
        if (key := f"{module.partition('.')[0]}.{name}") not in allowed:
            raise pickle.UnpicklingError(f"{module}.{name}")
        return allowed[key]


def _as_bytes(data: str | bytes) -> bytes:
    """Python 2, and pickle's second protocol, store bytes as Latin-1 text."""
    return data.encode("latin1") if isinstance(data, str) else data
