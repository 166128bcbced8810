"""Box AP against a data set's records, so that it needs no file in COCO's format."""

import contextlib
import copy
import io
import json
import math
import os
import tempfile
import uuid
from collections.abc import Collection, Sequence
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import BoxMode
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..data.readers import load_detections
from ..data.readers.coco import CocoSet
from ..structures import Record
from ..utils.reading import id_key
from .table import UNSEEN


class BoxEvaluator(COCOEvaluator):
    """`COCOEvaluator` on records. Images whose boxes were never labelled are left out.

    Args:
        dataset_name: its metadata name the classes.
        records: the data set's images and true boxes.
        output_dir: the folder for the predictions.
    """

    unseen: Collection[Any] | None = None
    """Image ids. If set, the results have the scores of these images too, under "unseen"."""

    def __init__(self, dataset_name: str, records: Sequence[Record], output_dir: str) -> None:
        metadata = MetadataCatalog.get(dataset_name)
        classes = metadata.thing_classes
        labels = metadata.get("thing_dataset_id_to_contiguous_id")
        labels = labels or {label: label for label in range(len(classes))}
        name = uuid.uuid4().hex
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "truth.json")
            with open(path, "w") as file:  # `json.dump` takes five times as long
                file.write(json.dumps(_as_coco(records, classes, labels), default=bytes.decode))
            MetadataCatalog.get(name).set(
                json_file=path, thing_classes=classes, thing_dataset_id_to_contiguous_id=labels
            )
            try:
                super().__init__(name, output_dir=output_dir)
            finally:
                MetadataCatalog.remove(name)

    def _eval_predictions(self, predictions: list[Record], img_ids: Any = None) -> None:
        unseen = set(self.unseen or ())
        # A copy, since scoring renumbers the classes in place.
        part = copy.deepcopy([x for x in predictions if x["image_id"] in unseen])
        of_unseen: dict[str, Any] = {}
        if part:
            quiet = copy.copy(self)
            quiet._output_dir, quiet._results = None, of_unseen
            COCOEvaluator._eval_predictions(quiet, part, [x["image_id"] for x in part])
        super()._eval_predictions(predictions, img_ids)
        if self.unseen is not None:
            self._results[UNSEEN] = of_unseen

    def _tasks_from_predictions(self, predictions: Any) -> list[str]:
        """Masks and keypoints are scored only where the labels have them too."""
        needs, boxes = {"segm": "segmentation", "keypoints": "keypoints"}, self._coco_api.anns
        tasks = super()._tasks_from_predictions(predictions)
        return [x for x in tasks if all(needs.get(x, "bbox") in box for box in boxes.values())]

    def _derive_coco_results(self, coco_eval: Any, iou_type: str, class_names: Any = None) -> Any:
        """pycocotools orders classes by id, which need not be the detector's order."""
        names = [category["name"] for _, category in sorted(self._coco_api.cats.items())]
        return super()._derive_coco_results(coco_eval, iou_type, names)

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            if item["image_id"] in self._coco_api.imgs:
                super().process([item], [output])


def score_detections(
    path: str, dataset: CocoSet, only: Collection[Any], classes: str | None = None
) -> dict[str, float]:
    """Box AP of a results file.

    Args:
        path: the detections, in any format that `load_detections` reads.
        dataset: the true boxes.
        only: the ids of the images to score. Those without box labels are left out.
        classes: names for the file's class numbers, as `load_detections` takes them.
    """
    ids = {id_key(record["image_id"]) for record in dataset.records}
    categories = {category["id"]: category["id"] for category in dataset.categories}
    found = load_detections(path, categories, dataset.records, classes=classes)
    if unknown := [image for image in found if image not in ids]:
        raise ValueError(f"{path} has {len(unknown)} unknown image ids, such as {unknown[:10]}")
    records = [x for x in dataset.records if x["image_id"] in only]
    if not any(x.get("annotations") for x in records):
        raise ValueError(f"cannot score {path}: --instances has no box on the scored images")
    names = [category["name"] for category in dataset.categories]
    labels = {category_id: label for label, category_id in enumerate(categories)}
    by_name = dict(zip(names, categories, strict=True))
    given = {x["label"] for boxes in found.values() for x in boxes}
    if strange := sorted(given - by_name.keys() - categories.keys(), key=str):
        raise ValueError(
            f"{path} has the labels {strange[:10]}, which are not among the classes of the true "
            f"boxes, {names[:10]}; rename or remove them"
        )
    truth = COCO()
    truth.dataset = _as_coco(records, names, labels)
    results = [
        {
            "image_id": image["id"],
            "category_id": by_name.get(x["label"], x["label"]),
            "bbox": BoxMode.convert(list(x["box"]), BoxMode.XYXY_ABS, BoxMode.XYWH_ABS),
            "score": x["score"],
        }
        for image in truth.dataset["images"]
        for x in found.get(id_key(image["id"]), ())
    ]
    metrics = "AP", "AP50", "AP75", "APs", "APm", "APl"
    if not results:
        return dict.fromkeys(metrics, 0.0)
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    values = zip(metrics, evaluation.stats, strict=False)
    return {metric: 100 * float(x) if x >= 0 else math.nan for metric, x in values}


def _as_coco(
    records: Sequence[Record], classes: Sequence[str], labels: dict[int, int]
) -> dict[str, Any]:
    ids = {label: category_id for category_id, label in labels.items()}
    images: list[Record] = []
    boxes: list[Record] = []
    for record in (record for record in records if "annotations" in record):
        size: Record = {key: record[key] for key in ("height", "width") if key in record}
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
