"""No detector: every input brings regions that were extracted beforehand, with their features."""

import math
import os
from collections.abc import Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances
from region_files import Place, open_region_files, read_regions
from torch import Tensor
from torch.nn import functional as F

from detcap import DETECTOR_REGISTRY, Detector
from detcap.batching.images import Input, Size
from detcap.config import within
from detcap.data.declarations import InputSource
from detcap.data.layouts import true_boxes
from detcap.layers.boxes import area, pairwise_iou, take
from detcap.modeling.regions import OwnPooling
from detcap.structures import Maps, Precomputed, Record

LISTED = "regions"


class RegionMapper:
    """Gives a record that has a "source" its "precomputed", and its true "instances" if it has any.

    The regions have class 0 and score 1. The feature map is a list of them: (channels + 4, N, 1),
    with each region's box in the last four channels.
    """

    def __init__(self, channels: int) -> None:
        self._channels = channels

    def __call__(self, record: Record) -> Record:
        record = dict(record)
        place = record.pop("source")
        features, boxes, size = read_regions(place, self._channels)
        if boxes is None and (record.get("detections") is not None or not len(features)):
            raise ValueError(f'{place.path} has no "boxes" to match detections with')
        if record.get("height") and record.get("width"):
            stated = record["height"], record["width"]
        elif size or boxes is None:
            stated = size or (1000, 1000)
        else:
            stated = math.ceil(boxes[:, 3].max(initial=1)), math.ceil(boxes[:, 2].max(initial=1))
        height, width = record["height"], record["width"] = stated
        frame = np.array([width, height] * 2)
        if boxes is None:
            boxes = _tiles(len(features)) * frame
        elif size:
            boxes = boxes * frame / np.array(size[::-1] * 2)
        elif len(boxes) and boxes.max() < 1.1:
            boxes = boxes * frame
        corners = torch.tensor(boxes.clip(0, frame), dtype=torch.float32)
        found = Instances(
            stated,
            pred_boxes=Boxes(corners),
            scores=torch.ones(len(corners)),
            pred_classes=torch.zeros(len(corners), dtype=torch.long),
        )
        listed = torch.cat([torch.tensor(features, dtype=torch.float32), corners], 1)
        listed = listed if len(listed) else listed.new_zeros(1, listed.shape[1])
        record["precomputed"] = Precomputed(listed.T[..., None], found)
        if "annotations" in record:
            truth, labels = map(torch.from_numpy, true_boxes(record))
            record["instances"] = Instances(stated, gt_boxes=Boxes(truth), gt_classes=labels)
            del record["annotations"]
        return record


def _tiles(count: int) -> np.ndarray:
    """Boxes side by side, for regions whose places were not stored."""
    edges = np.linspace(0, 1, count + 1)
    return np.stack([edges[:-1], np.zeros(count), edges[1:], np.ones(count)], 1)


class RegionSource(InputSource):
    """The files of DATASETS.REGION_FEATURES."""

    class_names = ("object",)
    has_classes = False

    def locate(self, cfg: CfgNode, name: str, records: Sequence[Record]) -> list[Place]:
        root = os.path.expanduser(cfg.DATASETS.ROOT)
        paths = [os.path.join(root, os.path.expanduser(x)) for x in cfg.DATASETS.REGION_FEATURES]
        if not paths:
            raise ValueError("GivenRegions needs the files of DATASETS.REGION_FEATURES")
        return open_region_files(paths).locate(records, name)

    def mapper(self, cfg: CfgNode, is_train: bool) -> RegionMapper:
        return RegionMapper(cfg.MODEL.CAPTION.REGIONS.CHANNELS)


@DETECTOR_REGISTRY.register()
class GivenRegions(Detector):
    """Stands in for the detector behind DATASETS.REGION_FEATURES. Its one map is "regions"."""

    source = RegionSource()

    def __init__(self, cfg: CfgNode, class_names: Sequence[str] = ()) -> None:
        super().__init__()
        options, key = cfg.MODEL.CAPTION, "MODEL.CAPTION"
        if options.FEATURES or options.REGIONS.IN_FEATURE != LISTED:
            raise ValueError(f'GivenRegions needs {key}.REGIONS.IN_FEATURE "{LISTED}" alone')
        self._channels = within(f"{key}.REGIONS.CHANNELS", options.REGIONS.CHANNELS, 1)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {LISTED: RegionList(channels=self._channels)}

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        raise ValueError(
            "this model reads region features, not photos; evaluate it with "
            "`projects/bottom_up/main.py train --eval-only` and DATASETS.REGION_FEATURES"
        )


class RegionList(OwnPooling):
    """The shape of a map that lists regions."""

    def pool(self, feature: Tensor, boxes: Tensor, frame: Tensor, size: int, grid: bool) -> Tensor:
        """Pooled features, (B, N, size * size, channels).

        Args:
            feature: (B, channels + 4, regions, 1) features and boxes, padded by repeating the last.
            boxes: (B, N, 4). Each gets the features of the region that it overlaps most.
            frame: not needed, since the regions' boxes are in pixels too.
            size: the cells along each side of a box.
            grid: cut the one box into cells instead. Each is the mean of the regions, weighted by
                the share of them that lies in it.
        """
        rows = feature[..., 0].mT
        features, own = rows[..., :-4], rows[..., -4:]
        if not grid:
            return take(features, pairwise_iou(boxes, own).argmax(-1))[:, :, None]
        edges = torch.linspace(0, 1, size + 1, device=boxes.device)[:, None] * boxes[:, :, None, 2:]
        clipped = edges.clamp(own[:, :, None, :2], own[:, :, None, 2:])  # (B, regions, size + 1, 2)
        widths, heights = clipped.diff(dim=2).unbind(-1)
        real = F.pad((rows[:, 1:] != rows[:, :-1]).any(-1), (1, 0), value=True)
        weights = (heights[..., None] * widths[:, :, None]).flatten(2).mT
        weights = weights * (real / area(own).clamp(min=1e-6))[:, None]
        return (F.normalize(weights, p=1, dim=-1) @ features)[:, None]
