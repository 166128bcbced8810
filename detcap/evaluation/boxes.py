"""Box AP for data sets in which only some images have box labels."""

import contextlib
import io
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator

from ..data.coco import Record


class BoxEvaluator(COCOEvaluator):
    def __init__(self, dataset_name: str, output_dir: str) -> None:
        try:
            super().__init__(dataset_name, output_dir=output_dir)
        except (ValueError, KeyError) as error:
            path = MetadataCatalog.get(dataset_name).json_file
            raise ValueError(
                f"pycocotools cannot read {path} ({error!r}); it needs UTF-8 without a "
                'byte-order mark, and an "id" in each annotation'
            ) from error
        # pycocotools asks for these only once the whole set has been predicted.
        dataset = self._coco_api.dataset
        dataset.setdefault("info", {})
        for number, box in enumerate(dataset["annotations"], 1):
            box.setdefault("iscrowd", 0)
            box.setdefault("area", box["bbox"][2] * box["bbox"][3])
            box["id"] = number  # it miscounts boxes whose id is zero or repeated
        with contextlib.redirect_stdout(io.StringIO()):
            self._coco_api.createIndex()

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            if item["image_id"] in self._coco_api.imgs:
                super().process([item], [output])
