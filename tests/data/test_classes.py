"""Classes are known by their ids, whatever their names."""

import pytest
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog

from detcap.data.audit import Audit, audit_photos
from detcap.data.catalog import Source, register_source
from detcap.data.readers.sources import load_dataset
from detcap.finetune.own_detector import detector_classes
from detcap.text.lexicon import build_lexicon
from tests.helpers import write_json


@pytest.fixture
def files(tmp_path):
    """As Roboflow exports it: category 0 is the parent, and has a class's name."""
    boxes = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 50, "width": 50}],
        "categories": [
            {"id": 2 * i, "name": x} for i, x in enumerate(["cat", "cat", "dog", "cow"])
        ],
        "annotations": [{"image_id": 1, "category_id": i, "bbox": [1, 2, 3, 4]} for i in (2, 4)],
    }
    captions = write_json(tmp_path / "captions.json", {"a.jpg": ["a cat and a dog"]})
    return str(captions), None, str(write_json(tmp_path / "boxes.json", boxes))


@pytest.mark.parametrize(
    "classes, names, ids",
    [
        ([], ["unused 0", "cat", "dog", "cow"], [0, 2, 4, 6]),
        (["cat", "cat", "dog", "cow"], ["unused 0", "cat", "dog", "cow"], [0, 2, 4, 6]),
        (["cat", "dog", "cow"], ["cat", "dog", "cow"], [2, 4, 6]),
        (["dog", "hen", "cat"], ["dog", "hen", "cat"], [4, None, 2]),
    ],
)
def test_a_parent_with_a_classs_name_moves_no_label(files, request, classes, names, ids):
    register_source(name := request.node.name, Source.of_files(*files, None, classes))
    (record,), metadata = DatasetCatalog.get(name), MetadataCatalog.get(name)
    assert (metadata.thing_classes, metadata.thing_category_ids) == (names, ids)
    assert [names[box["category_id"]] for box in record["annotations"]] == ["cat", "dog"]
    found = build_lexicon(names).find(record["captions"][0])
    assert [names[mention.category] for mention in found] == ["cat", "dog"]


def test_boxes_of_a_class_that_the_detector_lacks_are_refused(files):
    with pytest.raises(ValueError, match="has boxes of 'dog'"):
        load_dataset(*files, ["cat", "cow"])


def test_a_detectors_spare_classes_come_last(files, tmp_path):
    detector = get_cfg()
    detector.MODEL.ROI_HEADS.NUM_CLASSES = 6
    with pytest.raises(ValueError, match=r"has 6 classes.*pass --classes"):
        detector_classes(detector, files[2], None)
    (listed := tmp_path / "classes.txt").write_text("ant\ncat\ndog\ncow\n")
    dataset = load_dataset(*files, detector_classes(detector, files[2], str(listed)))
    names = [category["name"] for category in dataset.categories]
    assert names == ["ant", "cat", "dog", "cow", "unused 4", "unused 5"]
    detector.MODEL.ROI_HEADS.NUM_CLASSES, detector.DATASETS.TRAIN = 80, ("coco_2017_train",)
    with pytest.raises(ValueError, match="pass --classes"):  # its class 1 may well be "bicycle"
        detector_classes(detector, files[2], None)


@pytest.mark.parametrize(
    "box, count, is_fault",
    [([5, 5, 9, 0], 9, False), ([40, 5, 30, 9], 1, False), ([40, 5, 30, 9], 9, True)],
)
def test_a_few_odd_boxes_are_no_fault(files, box, count, is_fault):
    (record,), audit = load_dataset(*files).records, Audit()
    sound = record["annotations"][0]
    record["annotations"] = [sound] * 200 + [sound | {"bbox": box}] * count
    audit_photos([record], audit, decode=False)
    found = [sum(map(len, x.values())) for x in (audit.faults, audit.notes)]
    assert found == ([count, 0] if is_fault else [0, count])
