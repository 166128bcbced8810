"""Reading checkpoints and exported models. Neither format can run code."""

import json
import os
import pickle
import re
import zipfile
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from . import hub
from .files import check_version
from .reading import local_path

CHECKPOINT_VERSION = 1
EXPORT_VERSION = 1
GRAPH_VERSION = 1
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
    weights = weights_file(weights)
    check_has_content(weights)
    if not weights or weights.startswith(hub.PREFIX) or weights.endswith((".pkl", ".pyth")):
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
    return data if "model" in data else {"model": data}


def _read_export(path: str) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        if "detcap" not in (file.metadata() or {}):
            return {}
        about = json.loads(file.metadata()["detcap"])
        check_version(path, "export", about["version"], EXPORT_VERSION)
        names = file.keys()
        return {"model": {name: file.get_tensor(name) for name in names}, "detcap": about}
