import pytest
from detectron2.config import get_cfg

from detcap.finetune.own_detector import detector_classes
from tests.helpers import write_json
from tests.paper_data import CATEGORIES

COCO = [category["name"] for category in CATEGORIES]


def names(tmp_path, listed, count=80, trained_on="coco_2017_train", classes=None):
    detector = get_cfg()
    detector.MODEL.ROI_HEADS.NUM_CLASSES, detector.DATASETS.TRAIN = count, (trained_on,)
    categories = [{"id": i, "name": name} for i, name in enumerate(listed)]
    path = write_json(tmp_path / "boxes.json", {"categories": categories})
    return detector_classes(detector, str(path), classes)


@pytest.mark.parametrize(
    ("listed", "trained_on"),
    [
        (["pallet", "crate"], "own"),
        (["dog", "cat"], "coco_2017_train"),
        (sorted(COCO), "coco_2017_train"),
    ],
)
def test_the_detectors_classes_are_never_guessed(tmp_path, listed, trained_on):
    with pytest.raises(ValueError, match="pass --classes"):
        names(tmp_path, listed, trained_on=trained_on)


def test_the_instances_or_else_the_option_name_them(tmp_path):
    assert names(tmp_path, COCO) == names(tmp_path, ["pallet", "crate"], 2) == []
    assert names(tmp_path, ["dog", "cat"], classes="coco") == COCO
    (path := tmp_path / "classes.txt").write_text("crate\npallet\n")
    assert names(tmp_path, ["pallet"], 3, classes=str(path)) == ["crate", "pallet", "unused 2"]
