import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from detcap import Caption, CaptionEvaluator
from detcap.batching.detections import make_instances
from detcap.data.catalog import Source, register_source
from detcap.evaluation.boxes import BoxEvaluator
from detcap.evaluation.captions import JointEvaluators
from detcap.evaluation.table import by_head
from tests.helpers import read_json, write_json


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


def test_unseen_images_are_scored_again_without_further_files(tmp_path):
    truth = [{"bbox": [0, 0, 9, 9], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0}]
    records = [{"image_id": i, "annotations": truth, "captions": ["a dog"]} for i in (1, 2)]
    MetadataCatalog.get("dogs").set(thing_classes=["dog"], thing_dataset_id_to_contiguous_id={7: 0})
    parts = [
        BoxEvaluator("dogs", records, str(tmp_path)),
        CaptionEvaluator(output_dir=str(tmp_path), metrics=["ROUGE-L"]),
    ]
    parts[0].unseen = parts[1].unseen = {2}
    (evaluator := JointEvaluators(parts)).reset()
    for record, left, text in zip(records, (20.0, 0.0), ("some cats", "a dog"), strict=True):
        box = torch.tensor([[left, 0, left + 9, 9]])
        found = make_instances((40, 40), box, torch.tensor([0.5 + left / 50]), torch.tensor([0]))
        evaluator.process([record], [{"instances": found, "captions": [Caption(text, 0, "NBT")]}])
    columns = by_head(evaluator.evaluate(), "NBT", ", leaked")
    found = {k: (round(x["bbox"]["AP"]), x["caption"]["ROUGE-L"]) for k, x in columns.items()}
    assert found == {"NBT, leaked": (25, 50), "NBT, unseen": (100, 100)}
    for name in "coco_instances_results.json", "caption_results.json":
        assert len(read_json(tmp_path / name)) == 2
