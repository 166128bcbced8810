"""DETR for the inputs that bring no boxes, loaded only once there is one."""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.structures import Instances
from torch import Tensor

from ...batching.detections import no_detections
from ...batching.images import Input, Size, image_sizes
from ...config import add_detcap_config
from ...structures import Maps, PaddedDetections
from .base import DETECTOR_REGISTRY, Detector
from .detr import FROZEN, Detr, HubDetr


@DETECTOR_REGISTRY.register()
class DetrOnDemand(Detector):
    """Like `GivenBoxes`, but MODEL.CAPTION.DETR finds the boxes of an input that brings none.

    It has no maps and nothing in the state dict, so it suits heads trained with `GivenBoxes`.
    """

    on_demand = True
    stored_as = "GivenBoxes"

    def __init__(self, cfg: CfgNode, class_names: Sequence[str]) -> None:
        super().__init__()
        self._reference, self._class_names = cfg.MODEL.CAPTION.DETR, list(class_names)
        self._reversed = cfg.INPUT.FORMAT == "BGR"
        self._device = torch.device(cfg.MODEL.DEVICE)
        self._loaded: list[Detr] = []  # in a list, so that it is no child module

    def load(self) -> Detr:
        """The DETR. The first call downloads and builds it."""
        if not self._loaded:
            with torch.inference_mode(False), torch.autocast(self._device.type, enabled=False):
                detr = HubDetr(_detr_config(self._reference), self._class_names)
                self._loaded.append(Detr(detr).requires_grad_(False).eval().to(self._device))
        return self._loaded[0]

    def prepare(self) -> None:
        self.load()

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        found = [no_detections(size) for size in image_sizes(inputs)]
        if rows := [i for i, item in enumerate(inputs) if item.get("detections") is None]:
            images = [
                inputs[i]["image"].flip(0) if self._reversed else inputs[i]["image"] for i in rows
            ]
            _, detected = self._ready().detect([{"image": image} for image in images], shape)
            for i, instances in zip(rows, detected, strict=True):
                found[i] = instances
        return {}, [instances.to(self._device) for instances in found]

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        return FROZEN if training else None

    def detect_fixed(
        self, images: Tensor, sizes: Tensor, candidates: int
    ) -> tuple[Maps, PaddedDetections, Tensor]:
        images = images.flip(1) if self._reversed else images
        _, found, crowded = self._ready().detect_fixed(images, sizes, candidates)
        return {}, found, crowded

    def refresh(self, device: torch.device) -> bool:
        if device != self._device:
            self._device, self._loaded = device, [detr.to(device) for detr in self._loaded]
        return any(detr.refresh(device) for detr in self._loaded)

    def _ready(self) -> Detr:
        if not self._loaded:  # so the refresh before this batch has missed it
            self.load().refresh(self._device)
        return self.load()


def _detr_config(reference: str) -> CfgNode:
    cfg = get_cfg()
    add_detcap_config(cfg)
    cfg.INPUT.FORMAT = "RGB"
    cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    cfg.MODEL.RESNETS.STRIDE_IN_1X1, cfg.MODEL.RESNETS.OUT_FEATURES = False, ["res5"]
    cfg.MODEL.CAPTION.DETECTOR, cfg.MODEL.CAPTION.FREEZE_DETECTOR = reference, True
    return cfg
