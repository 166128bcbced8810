"""Backbone weights from a ResNet with torchvision's layout, as timm and DETR publish them."""

import re
from typing import Any

import torch
from detectron2.modeling import ResNet
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .folding import trunk_of

_MEAN, _STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]


def resnet_weights(path: str, model: Any) -> dict[str, Tensor]:
    """The file's ResNet under the names of `model`'s, which must be set up to match it."""
    trunk = trunk_of(model.backbone)
    try:
        source = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    anchor = "layer1.0.conv1.weight"
    roots = [key.removesuffix(anchor) for key in source if key.endswith(anchor)]
    if len(roots) != 1 or not isinstance(trunk, ResNet):
        raise ValueError(f"{path} must hold one ResNet in timm's layout, for a ResNet backbone")
    weights = {
        _rename(key.removeprefix(roots[0])): value
        for key, value in source.items()
        if re.match(re.escape(roots[0]) + r"(conv1|bn1|layer\d)\.(?!.*num_batches)", key)
    }

    prefix = next(name for name, module in model.named_modules() if module is trunk)
    # A C4 model keeps res5 in its ROI heads.
    stages = {key.split(".")[0] for key in trunk.state_dict()}
    weights = {
        f"{prefix if key.split('.')[0] in stages else 'roi_heads'}.{key}": value
        for key, value in weights.items()
        if key.split(".")[0] in stages
        or hasattr(getattr(model, "roi_heads", None), key.split(".")[0])
    }
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    wanted = {key for key in state if key.startswith(f"{prefix}.") and "num_batches" not in key}
    misfits = (wanted - set(weights)) | {
        key for key, value in weights.items() if key not in state or state[key].shape != value.shape
    }
    if misfits:
        raise ValueError(
            f"{path} holds another ResNet than the config's ({len(misfits)} weights differ, such "
            f"as {min(misfits)}); check MODEL.RESNETS.DEPTH"
        )
    _check_conventions(path, model)
    return weights


def _rename(key: str) -> str:
    key = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", key)
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    key = key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    return key if key.startswith("res") else f"stem.{key}"


def _check_conventions(path: str, model: Any) -> None:
    """Refuse settings under which the weights would load, but give poor features."""

    def differs(values: Tensor, expected: list[float]) -> bool:
        return not torch.allclose(values.flatten().float().cpu(), torch.tensor(expected), atol=0.1)

    blocks = [m for m in trunk_of(model.backbone).modules() if hasattr(m, "conv3")]
    checks = {
        "INPUT.FORMAT RGB": model.input_format != "RGB",
        f"MODEL.PIXEL_MEAN {_MEAN}": differs(model.pixel_mean, _MEAN),
        f"MODEL.PIXEL_STD {_STD}": differs(model.pixel_std, _STD),
        "MODEL.RESNETS.STRIDE_IN_1X1 False": any(b.conv1.stride != (1, 1) for b in blocks),
    }
    if wrong := [setting for setting, failed in checks.items() if failed]:
        raise ValueError(f"the ResNet in {path} needs {', '.join(wrong)}")
