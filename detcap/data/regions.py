"""Model inputs from stored region features, with no photo."""

import math

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from ..structures import Precomputed, Record
from .layouts import true_boxes
from .readers.bottom_up import read_regions


class RegionMapper:
    """Gives a record that has "regions" its "precomputed", and its true "instances" if it has any.

    The regions have class 0 and score 1. The feature map is a list of them: (channels + 4, N, 1),
    with each region's box in the last four channels.
    """

    def __init__(self, channels: int) -> None:
        self._channels = channels

    def __call__(self, record: Record) -> Record:
        record = dict(record)
        place = record.pop("regions")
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
