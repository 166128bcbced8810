import torch
from detectron2.data import DatasetCatalog

from detcap.batching.detections import make_instances
from detcap.data.catalog import Source, register_source
from detcap.evaluation.boxes import BoxEvaluator
from tests.helpers import write_json


def test_classes_in_the_detectors_order_and_masks_without_labels(tmp_path):
    boxes = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 40, "width": 40}],
        "annotations": [{"image_id": 1, "category_id": c, "bbox": [0, 0, 9, 9]} for c in (3, 8)],
        "categories": [{"id": 3, "name": "cat"}, {"id": 8, "name": "dog"}],
    }
    captions = write_json(tmp_path / "c.json", [{"file": "a.jpg", "caption": "pets"}])
    files = captions, tmp_path, write_json(tmp_path / "b.json", boxes)
    register_source("reordered", Source.of_files(*map(str, files), None, ["dog", "cow", "cat"]))
    evaluator = BoxEvaluator("reordered", DatasetCatalog.get("reordered"), str(tmp_path))

    found = make_instances(
        (40, 40), torch.tensor([[0.0, 0, 9, 9]]), torch.ones(1), torch.tensor([0])
    )
    found.pred_masks = torch.ones(1, 40, 40, dtype=torch.bool)
    evaluator.reset()
    evaluator.process([{"image_id": 1}], [{"instances": found}])
    results = evaluator.evaluate()
    assert list(results) == ["bbox"]
    assert (round(results["bbox"]["AP-dog"]), results["bbox"]["AP-cat"]) == (100, 0)
