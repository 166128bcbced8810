"""Box AP against a data set's records, so that it needs no file in COCO's format."""

import json
import os
import tempfile
import uuid
from collections.abc import Sequence
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import BoxMode

from ..data.coco import Record


class BoxEvaluator(COCOEvaluator):
    """Leaves out the images whose boxes were never labelled."""

    def __init__(self, dataset_name: str, records: Sequence[Record], output_dir: str) -> None:
        metadata = MetadataCatalog.get(dataset_name)
        classes = metadata.thing_classes
        labels = metadata.get("thing_dataset_id_to_contiguous_id")
        labels = labels or {label: label for label in range(len(classes))}
        name = uuid.uuid4().hex
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "truth.json")
            with open(path, "w") as file:
                json.dump(_as_coco(records, classes, labels), file, default=bytes.decode)
            MetadataCatalog.get(name).set(
                json_file=path, thing_classes=classes, thing_dataset_id_to_contiguous_id=labels
            )
            try:
                super().__init__(name, output_dir=output_dir)
            finally:
                MetadataCatalog.remove(name)

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            if item["image_id"] in self._coco_api.imgs:
                super().process([item], [output])


def _as_coco(
    records: Sequence[Record], classes: Sequence[str], labels: dict[int, int]
) -> dict[str, Any]:
    ids = {label: category_id for category_id, label in labels.items()}
    images, boxes = [], []
    for record in (record for record in records if "annotations" in record):
        size = {key: record[key] for key in ("height", "width") if key in record}
        images.append({"id": record["image_id"], **size})
        for annotation in record["annotations"]:
            box = BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYWH_ABS)
            entry = {
                "id": len(boxes) + 1,
                "image_id": record["image_id"],
                "category_id": ids[annotation["category_id"]],
                "bbox": [float(side) for side in box],
                "area": float(annotation.get("area", box[2] * box[3])),
                "iscrowd": annotation.get("iscrowd", 0),
            }
            if "segmentation" in annotation:
                entry["segmentation"] = annotation["segmentation"]
            if points := annotation.get("keypoints"):
                entry["keypoints"] = [v if i % 3 == 2 else v - 0.5 for i, v in enumerate(points)]
                entry["num_keypoints"] = sum(visible > 0 for visible in points[2::3])
            boxes.append(entry)
    categories = [{"id": ids[label], "name": name} for label, name in enumerate(classes)]
    return {"info": {}, "images": images, "annotations": boxes, "categories": categories}
