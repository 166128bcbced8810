import pytest
from PIL import Image

from detcap.data.readers import category_names, detections_for, load_detections
from detcap.data.readers.classes import read_class_names
from tests.helpers import write_json


@pytest.fixture
def photos(tmp_path):
    paths = [str(tmp_path / name) for name in ("a.jpg", "b.v2.png", "c.jpg")]
    for path in paths:
        Image.new("RGB", (200, 100)).save(path)
    (tmp_path / "run/labels").mkdir(parents=True)
    return paths


def test_text_and_json_give_the_same_boxes(photos, tmp_path):
    dog = [{"box": pytest.approx([50, 25, 150, 75]), "label": "dog", "score": 0.75}]
    (tmp_path / "run/labels/b.v2.txt").write_text("1 0.5 0.5 0.5 0.5 0.75\r\n")
    (tmp_path / "run/labels/c.txt").touch()
    with pytest.raises(ValueError, match="--classes"):
        detections_for(str(tmp_path / "run"), photos, {})
    assert detections_for(str(tmp_path / "run"), photos, {}, "coco")[1][0]["label"] == "bicycle"
    (tmp_path / "run/data.yaml").write_text("names:\n  0: cat\n  1: dog")
    for folder, corners in ("pixels", (50, 25, 150, 75)), ("shares", (0.25, 0.25, 0.75, 0.75)):
        box = dict(zip(("x1", "y1", "x2", "y2"), corners, strict=True))
        entry = {"name": "dog", "class": 16, "confidence": 0.75, "box": box}
        write_json(tmp_path / folder / "b.v2.json", [entry])
    for path in "run", "run/labels", "run/labels/b.v2.txt", "pixels", "shares", "pixels/b.v2.json":
        assert detections_for(str(tmp_path / path), photos, {}) == [[], dog, []], path
    records = [{"image_id": i, "file_name": path} for i, path in enumerate(photos)]
    assert load_detections(str(tmp_path / "run"), {}, records) == {0: [], 1: dog, 2: []}


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("a.txt", "0 0.1 0.1 0.5 0.1 0.5 0.5 0.9", r"a\.txt: line 1 is not"),
        ("a.txt", "0 50 50 20 20", "from 0 to 1"),
        ("a.txt", "2 0.5 0.5 0.2 0.2", "class 2, but 2 classes"),
        ("other.txt", "0 0.5 0.5 0.2 0.2", "none of these photos"),
    ],
)
def test_what_would_be_misread_is_refused(photos, tmp_path, name, line, message):
    (tmp_path / "run/labels" / name).write_text(line)
    (tmp_path / "run/labels/classes.txt").write_text("cat\ndog")
    with pytest.raises(ValueError, match=message):
        detections_for(str(tmp_path / "run/labels"), photos, {})


@pytest.mark.parametrize(
    "name, text",
    [
        ("data.yaml", "nc: 2\nnames: ['cat', 'dog']"),
        ("run/obj.names", "cat\ndog"),
        ("pets.yml", "names: {0: cat, 1: dog}"),
    ],
)
def test_names_are_found_in_the_folders_above(photos, tmp_path, name, text):
    (tmp_path / "run/labels/a.txt").write_text("1 0.5 0.5 0.5 0.5")
    (tmp_path / "run/args.yaml").write_text("task: detect")
    (tmp_path / name).write_text(text)
    assert detections_for(str(tmp_path / "run/labels"), photos, {})[0][0]["label"] == "dog"
    (tmp_path / name).with_name("classes.txt").write_text("dog\ncat")
    with pytest.raises(ValueError, match=r"differ.*--classes"):
        detections_for(str(tmp_path / "run/labels"), photos, {})


@pytest.mark.parametrize(
    "name, more",
    [
        ("predictions.json", {}),
        ("renamed.json", {"file_name": "a.jpg"}),
        ("renamed.json", {"bbox": [1.125, 2, 30, 40], "score": 0.91234}),
    ],
)
def test_a_validations_classes_count_from_one(photos, tmp_path, name, more):
    def labels(*numbers, classes=None, name=name, more=more):
        entry = {"image_id": "a", "bbox": [1, 2, 30, 40], "score": 0.9} | more
        path = write_json(tmp_path / name, [entry | {"category_id": n} for n in numbers])
        coco = category_names(read_class_names("coco"))
        return [x["label"] for x in detections_for(str(path), photos, coco, classes)[0]]

    with pytest.raises(ValueError, match="--classes"):
        labels(17)
    assert labels(17, classes="coco") == ["dog"]
    assert labels(0, 16, classes="coco") == ["person", "dog"]
    for classes in None, "coco":  # only COCO's own ids go past 80
        assert labels(18, 90, classes=classes) == ["dog", "toothbrush"]
        assert labels(18, classes=classes, name="other.json", more={}) == ["dog"]
    instances = write_json(tmp_path / "boxes.json", {"categories": [{"id": 17, "name": "yak"}]})
    assert labels(17, classes=str(instances)) == ["yak"]
    (tmp_path / "data.yaml").write_text("names: [hen, fox]")
    assert labels(2) == ["fox"]
