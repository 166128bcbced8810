"""A small model with random weights, and pictures for it."""

from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

from ..batching.images import Input, Size
from ..config import add_detcap_config, find_config, merge_file, overridden
from ..modeling.meta_arch import CaptionRCNN
from ..text.language import Language

CLASSES = ["dog", "cat", "car", "bus", "boat"]
CAPTIONS = ["a dog sits near two cars", "a cat on a red bus", "a boat on a sunny day"]
_LEVELS = ["p3", "p4"]


def small_config(device: torch.device, **options: Any) -> CfgNode:
    """The toy detector with NBT and CGO. `options` are keys under MODEL.CAPTION."""
    cfg = get_cfg()
    add_detcap_config(cfg)
    merge_file(cfg, find_config("toy/nbt.yaml", shipped=True))
    cfg.MODEL.DEVICE, cfg.MODEL.RESNETS.NORM = str(device), "FrozenBN"
    cfg.MODEL.RPN.IN_FEATURES = cfg.MODEL.ROI_HEADS.IN_FEATURES = _LEVELS
    cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[24], [64]]
    cfg.SOLVER.DETECTOR_OPTIMIZER, cfg.SOLVER.WARMUP_ITERS = "SGD", 4
    keys = cfg.MODEL.CAPTION
    keys.HEADS, keys.MAX_LENGTH, keys.DECODER.DROPOUT = ["NBT", "CGO"], 8, 0.2
    keys.LEXICON, keys.LANGUAGE = "", Language.from_captions(CAPTIONS, CLASSES).to_json()
    pairs = [(f"MODEL.CAPTION.{key}", value) for key, value in options.items()]
    return overridden(cfg, [x for pair in pairs for x in pair])


def small_model(cfg: CfgNode) -> CaptionRCNN:
    """Always the same weights, scaled so that it detects things and its words depend on them."""
    torch.manual_seed(0)
    model = CaptionRCNN(cfg)
    with torch.no_grad():
        model.roi_heads.box_predictor.cls_score.weight.mul_(60)
        for parameter in model.caption_heads.parameters():
            parameter.mul_(3)
    return model.to(cfg.MODEL.DEVICE).eval()


def picture(seed: int, size: Size = (96, 128)) -> Input:
    """An input of random patches, with true boxes and captions."""
    generator = torch.Generator().manual_seed(seed)
    image = F.interpolate(torch.rand(1, 3, 9, 11, generator=generator), size)[0] * 255
    boxes = Boxes(random_boxes(generator, 3) * torch.tensor(size[::-1] * 2))
    labels = torch.randint(len(CLASSES), (3,), generator=generator)
    truth = Instances(size, gt_boxes=boxes, gt_classes=labels)
    return {"image": image.byte(), "instances": truth, "captions": CAPTIONS}


def random_boxes(generator: torch.Generator, *shape: int) -> Tensor:
    """(*shape, 4) boxes inside the unit square."""
    start, sides = torch.rand(2, *shape, 2, generator=generator)
    return torch.cat([0.5 * start, 0.5 * start + 0.05 + 0.45 * sides], -1)
