"""A frozen DETR from the Hugging Face hub, as a detector."""

import logging
import os
from collections.abc import Sequence

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_resnet_backbone
from detectron2.structures import Instances
from torch import Tensor
from torchvision.ops import box_convert

from ...batching.detections import no_detections, to_instances
from ...batching.images import Input, Size, image_sizes
from ...config import add_detcap_config
from ...data.declarations import DETECTOR_REGISTRY
from ...layers.boxes import extents, take
from ...structures import Maps, PaddedDetections
from ...text.tokenizer import tokenize
from ...utils import hub
from ..backbone.timm_layout import resnet_weights
from ..encoders.hub_model import HubModel, without_initialisation
from .base import Detector, FoldedBackbone
from .detr_transformer import Transformer, unsupported, weight_name

logger = logging.getLogger(__name__)

_FROZEN = "DETR is frozen, and in training sees each image alone"


def names_detr(name: str) -> bool:
    """Whether MODEL.CAPTION.DETECTOR is a hub reference, or the folder of a downloaded one."""
    return name.startswith(hub.PREFIX) or os.sep in name or os.path.isdir(name)


class Detr(HubModel, Detector):
    """A DETR, with its ResNet run by Detectron2 so that heads can share the pass.

    Its shapes are fixed, since it has a box for every query.
    """

    pixel_mean: Tensor
    pixel_std: Tensor
    columns: Tensor

    def __init__(self, cfg: CfgNode, class_names: Sequence[str]) -> None:
        reference = cfg.MODEL.CAPTION.DETECTOR
        if not cfg.MODEL.CAPTION.FREEZE_DETECTOR:
            raise ValueError(f"{reference} cannot train; set MODEL.CAPTION.FREEZE_DETECTOR")
        super().__init__(reference, "MODEL.CAPTION.DETECTOR")
        if self.config.get("model_type") != "detr" or "id2label" not in self.config:
            raise ValueError(f"{self.folder} must hold a DETR, and its config.json the labels")
        if setting := unsupported(self.config):
            raise ValueError(f"{self.folder} must hold a DETR without {setting}")
        self.origin, self._folded = reference, FoldedBackbone()
        self.input_format = cfg.INPUT.FORMAT
        self.score_thresh = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        for key, values in ("pixel_mean", cfg.MODEL.PIXEL_MEAN), ("pixel_std", cfg.MODEL.PIXEL_STD):
            self.register_buffer(key, torch.tensor(values).view(-1, 1, 1), persistent=False)

        with without_initialisation():
            self.backbone = build_resnet_backbone(cfg, ShapeSpec(channels=3))
        if "res5" not in self.backbone.output_shape():
            raise ValueError(f"{self.reference} needs res5 in MODEL.RESNETS.OUT_FEATURES")
        state = {
            k.removeprefix("backbone."): x for k, x in resnet_weights(self.weights, self).items()
        }
        self.backbone.load_state_dict({k: x.float() for k, x in state.items()}, assign=True)
        channels = self.backbone.output_shape()["res5"].channels
        weights = {weight_name(key): x for key, x in self.read_weights("").items()}
        self.transformer = self.load_into(lambda: Transformer(self.config, channels), weights)
        self.register_buffer("columns", self._columns(class_names), persistent=False)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.backbone.output_shape()

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        """All images must have one size, since DETR attends to whatever pads them."""
        images = torch.stack([item["image"] for item in inputs]).to(self.pixel_mean.device)
        sizes = image_sizes(inputs)
        with torch.no_grad():
            maps, found, _ = self.detect_fixed(images, torch.tensor(sizes, device=images.device), 0)
        return maps, to_instances(found, sizes)

    def detect_fixed(
        self, images: Tensor, sizes: Tensor, candidates: int
    ) -> tuple[Maps, PaddedDetections, Tensor]:
        maps = self._folded.runner(self.backbone)(self.normalise(images))
        found = self.find(maps["res5"], sizes)
        return maps, found, torch.zeros_like(found.mask[:, 0])

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        return _FROZEN if training else None

    def refresh(self, device: torch.device) -> bool:
        return self._folded.refresh(self.backbone, device)

    def normalise(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) pixels as the ResNet takes them."""
        return (images - self.pixel_mean) / self.pixel_std

    def find(self, res5: Tensor, sizes: Tensor) -> PaddedDetections:
        """A detection for each query, best first, in images of (B, 2) heights and widths."""
        # The transformer is a small part of the work, and half precision would round its boxes.
        with torch.autocast(res5.device.type, enabled=False):
            logits, boxes = self.transformer(res5.float())
        scores, labels = (logits.softmax(-1)[..., self.columns] * (self.columns >= 0)).max(-1)
        boxes = box_convert(boxes, "cxcywh", "xyxy").clamp(0, 1) * extents(sizes)
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        return PaddedDetections(
            take(boxes, order), scores, labels.gather(1, order), scores > self.score_thresh
        )

    def _columns(self, class_names: Sequence[str]) -> Tensor:
        """DETR's label for each of our classes, or -1."""
        theirs = {tuple(tokenize(name)): int(i) for i, name in self.config["id2label"].items()}
        columns = [theirs.get(tuple(tokenize(name)), -1) for name in class_names]
        unknown = [name for name, i in zip(class_names, columns, strict=True) if i < 0]
        if len(unknown) == len(class_names):
            raise ValueError(f"{self.reference} knows none of the classes, such as {unknown[0]!r}")
        if unknown:
            logger.warning("%s cannot detect the classes %s", self.reference, unknown)
        return torch.tensor(columns)


@DETECTOR_REGISTRY.register()
class DetrOnDemand(Detector):
    """Like `GivenBoxes`, but MODEL.CAPTION.DETR finds the boxes of an input that brings none.

    It has no maps and nothing in the state dict, so it suits heads trained with `GivenBoxes`.
    DETR is loaded only once it is needed.
    """

    on_demand = True
    stored_as = "GivenBoxes"

    def __init__(self, cfg: CfgNode, class_names: Sequence[str]) -> None:
        super().__init__()
        self.origin, self._class_names = cfg.MODEL.CAPTION.DETR, list(class_names)
        self._reversed = cfg.INPUT.FORMAT == "BGR"
        self._device = torch.device(cfg.MODEL.DEVICE)
        # In a list, so that the model's weights are the same before and after it is loaded.
        self.loaded: list[Detr] = []

    def load(self) -> Detr:
        """The DETR. The first call downloads and builds it."""
        if not self.loaded:
            with torch.inference_mode(False), torch.autocast(self._device.type, enabled=False):
                detr = Detr(_usual_config(self.origin), self._class_names)
                self.loaded.append(detr.requires_grad_(False).eval().to(self._device))
        return self.loaded[0]

    def prepare(self) -> None:
        self.load()

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        found = [no_detections(size) for size in image_sizes(inputs)]
        if rows := [i for i, item in enumerate(inputs) if item.get("detections") is None]:
            images = [{"image": self._rgb(inputs[i]["image"])} for i in rows]
            for i, instances in zip(rows, self._ready().detect(images, shape)[1], strict=True):
                found[i] = instances
        return {}, [instances.to(self._device) for instances in found]

    def detect_fixed(
        self, images: Tensor, sizes: Tensor, candidates: int
    ) -> tuple[Maps, PaddedDetections, Tensor]:
        _, found, crowded = self._ready().detect_fixed(self._rgb(images), sizes, candidates)
        return {}, found, crowded

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        return _FROZEN if training else None

    def refresh(self, device: torch.device) -> bool:
        if device != self._device:
            self._device, self.loaded = device, [detr.to(device) for detr in self.loaded]
        return any(detr.refresh(device) for detr in self.loaded)

    def _rgb(self, images: Tensor) -> Tensor:
        return images.flip(-3) if self._reversed else images

    def _ready(self) -> Detr:
        if not self.loaded:  # so the refresh before this batch has missed it
            self.load().refresh(self._device)
        return self.load()


def _usual_config(reference: str) -> CfgNode:
    cfg = get_cfg()
    add_detcap_config(cfg)
    cfg.INPUT.FORMAT = "RGB"
    cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    cfg.MODEL.RESNETS.STRIDE_IN_1X1, cfg.MODEL.RESNETS.OUT_FEATURES = False, ["res5"]
    cfg.MODEL.CAPTION.DETECTOR, cfg.MODEL.CAPTION.FREEZE_DETECTOR = reference, True
    return cfg
