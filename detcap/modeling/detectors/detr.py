"""A frozen DETR from the Hugging Face hub, as a Detectron2 detector."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_resnet_backbone
from torch import Tensor, nn
from torchvision.ops import box_convert

from ...batching.detections import make_instances
from ...batching.images import Input
from ...text.tokenizer import tokenize
from ...utils import hub
from ..backbone.timm_layout import resnet_weights
from .hub_model import HubModel

logger = logging.getLogger(__name__)


def names_detr(name: str) -> bool:
    """Whether MODEL.CAPTION.DETECTOR is a hub reference, or the folder of a downloaded one."""
    return name.startswith(hub.PREFIX) or os.sep in name or os.path.isdir(name)


class HubDetr(HubModel):
    """`transformers`' DETR, with its ResNet run by Detectron2 so that heads can share the pass."""

    pixel_mean: Tensor
    pixel_std: Tensor
    columns: Tensor

    def __init__(self, cfg: CfgNode, class_names: Sequence[str]) -> None:
        reference = cfg.MODEL.CAPTION.DETECTOR
        if not cfg.MODEL.CAPTION.FREEZE_DETECTOR:
            raise ValueError(f"{reference} cannot train; set MODEL.CAPTION.FREEZE_DETECTOR")
        super().__init__(reference, "MODEL.CAPTION.DETECTOR")
        if self.config.get("model_type") != "detr" or self.config.get("dilation"):
            raise ValueError(f"{self.folder} must hold a DETR without dilation")
        self.input_format = cfg.INPUT.FORMAT
        self.score_thresh = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        for key, values in ("pixel_mean", cfg.MODEL.PIXEL_MEAN), ("pixel_std", cfg.MODEL.PIXEL_STD):
            self.register_buffer(key, torch.tensor(values).view(-1, 1, 1), persistent=False)

        with torch.random.fork_rng([]):  # so that the heads' start does not depend on DETR's code
            self.backbone = build_resnet_backbone(cfg, ShapeSpec(channels=3))
        self.detr = self.load_pretrained("DetrForObjectDetection")
        self.detr.model.backbone.model = _AsGiven()
        if "res5" not in self.backbone.output_shape():
            raise ValueError(f"{self.reference} needs res5 in MODEL.RESNETS.OUT_FEATURES")
        state = resnet_weights(self.weights, self)
        self.backbone.load_state_dict({k.removeprefix("backbone."): v for k, v in state.items()})
        self.register_buffer("columns", self._columns(class_names), persistent=False)

    def forward(self, inputs: Sequence[Input]) -> list[dict[str, Any]]:
        """All images must have one size, since DETR attends to whatever pads them."""
        images = torch.stack([item["image"] for item in inputs]).to(self.pixel_mean.device)
        res5 = self.backbone((images - self.pixel_mean) / self.pixel_std)["res5"]
        # The transformer is a small part of the work, and half precision would round its boxes.
        with torch.autocast(res5.device.type, enabled=False):
            output = self.detr(pixel_values=res5.float())
        probs = output.logits.softmax(-1)[..., self.columns] * (self.columns >= 0)
        size = images.shape[2], images.shape[3]
        boxes = box_convert(output.pred_boxes, "cxcywh", "xyxy").clamp(0, 1)
        boxes = boxes * boxes.new_tensor(size[::-1] * 2)
        results = []
        for corners, scores, labels in zip(boxes, *probs.max(-1), strict=True):
            found = make_instances(size, corners, scores, labels)
            found = found[scores.argsort(descending=True, stable=True)]
            results.append({"instances": found[found.scores > self.score_thresh]})
        return results

    def _columns(self, class_names: Sequence[str]) -> Tensor:
        """DETR's label for each of our classes, or -1."""
        theirs = {tuple(tokenize(name)): i for i, name in self.detr.config.id2label.items()}
        columns = [theirs.get(tuple(tokenize(name)), -1) for name in class_names]
        unknown = [name for name, i in zip(class_names, columns, strict=True) if i < 0]
        if len(unknown) == len(class_names):
            raise ValueError(f"{self.reference} knows none of the classes, such as {unknown[0]!r}")
        if unknown:
            logger.warning("%s cannot detect the classes %s", self.reference, unknown)
        return torch.tensor(columns)


class _AsGiven(nn.Module):
    """In the place of DETR's own ResNet, since what it is handed is res5 already."""

    def forward(self, res5: Tensor) -> list[Tensor]:
        return [res5]
