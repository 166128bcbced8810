"""An image's layout: its boxes and classes, read from annotations with no photo."""

from collections.abc import Sequence

import numpy as np
import torch
from detectron2.structures import Boxes, BoxMode, Instances

from ..structures import Precomputed, Record
from .box_noise import BoxNoise
from .mapper import names_a_side


class LayoutMapper:
    """Maps a data set's record to a model's input without opening its photo.

    The result is a shallow copy with "instances" (the true boxes) and "precomputed" (what a
    detector would report) in place of "annotations", both in pixels of the original image.

    Args:
        class_names: the classes that the annotations' "category_id" index.
        noise: "" for none, or the source of a `BoxNoise`.
        is_train: apply the noise, and mirror half of the images whose captions say neither
            "left" nor "right". Otherwise "precomputed" holds the true boxes, largest
            first, with score 1.
    """

    def __init__(self, class_names: Sequence[str], noise: str = "", is_train: bool = True) -> None:
        self._noise = BoxNoise(class_names, noise) if noise and is_train else None
        self._is_train = is_train

    def __call__(self, record: Record) -> Record:
        boxes, labels = true_boxes(record)
        record = dict(record)
        del record["annotations"]
        height, width = size = record["height"], record["width"]
        may_mirror = self._is_train and record.get("detections") is None
        if may_mirror and np.random.random() < 0.5 and not names_a_side(record):
            boxes[:, ::2] = width - boxes[:, 2::-2]
            if "phrases" in record:
                record["phrases"] = [
                    [_mirrored(phrase, width) for phrase in phrases]
                    for phrases in record["phrases"]
                ]
        record["instances"] = truth = Instances(size)
        truth.gt_boxes, truth.gt_classes = Boxes(_floats(boxes)), torch.from_numpy(labels)

        if self._noise is None:
            # Their scores are all equal, so size decides which become regions or constraints.
            order = np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(1), kind="stable")
            boxes, scores, labels = boxes[order], np.ones(len(labels)), labels[order]
        else:
            scale = np.array([width, height, width, height])
            boxes, scores, labels = self._noise(boxes / scale, labels)
            boxes *= scale
        found = Instances(
            size,
            pred_boxes=Boxes(_floats(boxes)),
            scores=_floats(scores),
            pred_classes=torch.from_numpy(labels),
        )
        record["precomputed"] = Precomputed(None, found)
        return record


def true_boxes(record: Record) -> tuple[np.ndarray, np.ndarray]:
    """A record's (N, 4) corners, clipped to the image, and labels; no crowds or empty boxes."""
    name = record.get("file_name", record.get("image_id"))
    if "annotations" not in record:
        raise ValueError(
            f"{name} has no labelled boxes, which are all that a model without pixels sees; "
            "give the data set an instances file that lists it"
        )
    height, width = record.get("height"), record.get("width")
    if not height or not width:
        raise ValueError(
            f'{name} has no "height" and "width"; add them to its annotations, since a model '
            "without pixels does not open the photo"
        )
    objects = [x for x in record["annotations"] if not x.get("iscrowd")]
    boxes = np.array([_corners(x["bbox"], x["bbox_mode"]) for x in objects], float).reshape(-1, 4)
    boxes = np.minimum(np.maximum(boxes, 0), (width, height, width, height))
    keep = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    return boxes[keep], np.array([x["category_id"] for x in objects], np.int64)[keep]


def _corners(box: Sequence[float], mode: BoxMode) -> Sequence[float]:
    if mode == BoxMode.XYWH_ABS:  # BoxMode.convert would make a tensor of each box
        return box[0], box[1], box[0] + box[2], box[1] + box[3]
    return BoxMode.convert(list(box), mode, BoxMode.XYXY_ABS)


def _mirrored(phrase: Record, width: int) -> Record:
    x0, y0, x1, y1 = phrase["box"]
    return {**phrase, "box": [width - x1, y0, width - x0, y1]}


def _floats(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.float32))
