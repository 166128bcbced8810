"""Someone's own one-stage detector. The lines that end in `# captions` are all that detcap adds."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.layers import ShapeSpec, batched_nms
from detectron2.modeling import META_ARCH_REGISTRY, detector_postprocess
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from detcap import CGO, NBT, CaptionBranch, Language  # captions

STRIDE, CHANNELS = 8, 64


@META_ARCH_REGISTRY.register()
class GridDetector(nn.Module):
    """Each cell of one feature map predicts a class and its distances to a box's sides."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        (train,) = cfg.DATASETS.TRAIN
        DatasetCatalog.get(train)  # reading a data set fills in its metadata
        classes = MetadataCatalog.get(train).thing_classes
        self.backbone = nn.Sequential(
            *(_conv(3, 16, 2), _conv(16, 32, 2), _conv(32, CHANNELS, 2)),
            *(_conv(CHANNELS, CHANNELS, 1), _conv(CHANNELS, CHANNELS, 1)),
        )
        self.predictor = nn.Conv2d(CHANNELS, 4 + 1 + len(classes), 1)

        sentences = [x["captions"] for x in DatasetCatalog.get(train)]  # captions
        language = Language.from_captions(sentences, classes, f"{cfg.DATA}/lexicon.txt")  # captions
        sizes: Any = {"hidden": 96, "embed": 64, "attention": 64, "dropout": 0}  # captions
        heads = [NBT(language, CHANNELS, **sizes), CGO(language, CHANNELS, **sizes)]  # captions
        shapes = {"map": ShapeSpec(channels=CHANNELS, stride=STRIDE)}  # captions
        self.captions = CaptionBranch(language, shapes, "map", heads, grid_size=2)  # captions

    def forward(self, inputs: list[dict[str, Any]]) -> Any:
        device = self.predictor.weight.device
        images = ImageList.from_tensors([x["image"].to(device) / 64 - 1 for x in inputs], STRIDE)
        features = self.backbone(images.tensor)
        cells = self.predictor(features).flatten(2).mT  # (images, cells, 4 + 1 + classes)
        rows, columns = (torch.arange(n, device=device) for n in features.shape[2:])
        centres = (torch.cartesian_prod(rows, columns).flip(1) + 0.5) * STRIDE
        found = [_detect(*x, centres) for x in zip(cells.detach(), images.image_sizes, strict=True)]

        captions = self.captions({"map": features}, found, inputs)  # captions
        if self.training:
            losses = _losses(cells, centres, [x["instances"].to(device) for x in inputs])
            losses |= captions  # captions
            return losses
        outputs = [
            {"instances": detector_postprocess(own, x["height"], x["width"])}
            for own, x in zip(found, inputs, strict=True)
        ]
        for output, own in zip(outputs, captions, strict=True):  # captions
            output["captions"] = own  # captions
        return outputs


def _conv(inputs: int, outputs: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def _detect(cells: Tensor, size: tuple[int, int], centres: Tensor) -> Instances:
    scores, labels = cells[:, 4:].softmax(-1)[:, 1:].max(-1)
    boxes = Boxes(centres.repeat(1, 2) + cells[:, :4] * STRIDE)
    boxes.clip(size)
    found = Instances(size, pred_boxes=boxes, scores=scores, pred_classes=labels)
    found = found[(scores > 0.1) & boxes.nonempty()]
    return found[batched_nms(found.pred_boxes.tensor, found.scores, found.pred_classes, 0.4)[:20]]


def _losses(cells: Tensor, centres: Tensor, truths: list[Instances]) -> dict[str, Tensor]:
    """A cell belongs to the box whose centre is nearest, if that is within one stride."""
    labels = torch.zeros_like(cells[..., 0], dtype=torch.long)
    offsets = torch.zeros_like(cells[..., :4])
    for i, truth in enumerate(truths):
        if len(truth):
            distance, nearest = torch.cdist(centres, truth.gt_boxes.get_centers()).min(1)
            labels[i] = (truth.gt_classes[nearest] + 1) * (distance < STRIDE)
            offsets[i] = (truth.gt_boxes.tensor[nearest] - centres.repeat(1, 2)) / STRIDE
    errors = (cells[..., :4] - offsets).abs().mean(-1)[labels > 0]
    return {
        "loss_cls": 4 * F.cross_entropy(cells[..., 4:].mT, labels),
        "loss_box": errors.sum() / max(len(errors), 1),
    }
