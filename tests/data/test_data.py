import json
import re

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from PIL import Image

from detcap import CaptionMapper, CaptionTrainer, register_coco_captions
from detcap.data.build import load_records
from detcap.data.readers import load_detections
from detcap.data.readers.sources import load_dataset
from tests.helpers import tiny_config


@pytest.fixture
def files(tmp_path):
    """Image 1 has a box, 2 has none, and 3 was never labelled."""
    images = [{"id": i, "file_name": f"{i}.png", "width": 96, "height": 96} for i in (1, 2, 3)]
    for image in images:
        pixels = np.arange(96, dtype=np.uint8)[None, :, None].repeat(96, 0).repeat(3, 2)
        Image.fromarray(pixels).save(tmp_path / image["file_name"])
    documents = {
        "captions": {
            "images": images,
            "annotations": [{"id": i, "image_id": i, "caption": "a dog"} for i in (1, 2, 3)],
        },
        "instances": {
            "images": [dict(image) for image in images[:2]],
            "categories": [{"id": 9, "name": "dog"}, {"id": 2, "name": "car"}],
            "annotations": [{"id": 7, "image_id": 1, "category_id": 9, "bbox": [1, 2, 30, 40]}],
        },
    }

    def write(change=lambda captions, instances: None):
        change(**documents)
        for name, document in documents.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(document))
        return str(tmp_path / "captions.json"), str(tmp_path), str(tmp_path / "instances.json")

    return write


def test_changing_the_records_does_not_change_the_next_reading(files):
    register_coco_captions("reread", *files())
    for _ in range(3):
        first = DatasetCatalog.get("reread")[0]
        assert first["captions"] == ["a dog"] and first["annotations"][0]["bbox"] == [1, 2, 30, 40]
        first["captions"].clear()
        first["annotations"][0]["bbox"][0] = 99


def test_records_equal_detectron2s(shared):
    folder = shared / "coco-native"
    captions, boxes = (
        str(folder / "annotations" / f"{x}_train2017.json") for x in ("captions", "instances")
    )
    register_coco_captions("native", captions, folder / "train2017", boxes)
    ours = {record["image_id"]: record for record in DatasetCatalog.get("native")}
    for stock in load_coco_json(boxes, str(folder / "train2017"), "native_stock"):
        record = ours.pop(stock["image_id"])
        assert all(box.pop("area") > 0 for box in record["annotations"])
        assert len(record.pop("captions")) >= 5 and record == stock
    assert not ours
    assert (
        MetadataCatalog.get("native").thing_classes
        == MetadataCatalog.get("native_stock").thing_classes
    )


def test_coco_is_built_in():
    path = MetadataCatalog.get("coco_2014_val_captions").json_file
    assert path.endswith("coco/annotations/instances_val2014.json")
    assert "coco_2017_train_captions" in DatasetCatalog


def test_no_objects_differs_from_not_labelled_and_both_train(files, request):
    register_coco_captions(request.node.name, *files())
    cfg = tiny_config("DATASETS.TRAIN", (request.node.name,), "SOLVER.IMS_PER_BATCH", 3)
    batch = sorted(next(iter(CaptionTrainer.build_train_loader(cfg))), key=lambda x: x["image_id"])
    labels = [x["instances"].gt_classes.tolist() if "instances" in x else None for x in batch]
    assert labels == [[1], [], None]


def edit(name, key, **values):
    return lambda **documents: documents[name][key][0].update(values)


@pytest.mark.parametrize(
    "change, message",
    [
        (
            edit("captions", "annotations", image_id=9),
            'captions.json: annotation 1 refers to image 9, which "images"',
        ),
        (edit("captions", "annotations", caption=[7]), 'annotation 1 has [7] as "caption"'),
        (edit("captions", "images", width=float("inf")), 'image 1 has inf as "width"'),
        (edit("captions", "images", id=2), "image 2 is listed twice"),
        (edit("instances", "annotations", bbox=[1, 2, -3, 4]), '-3.0, 4.0] as "bbox"'),
        (edit("instances", "annotations", bbox=[1, "x", 3, 4]), "annotation 7 has [1, 'x', 3, 4]"),
        (edit("instances", "annotations", bbox=None), 'annotation 7 has no "bbox"'),
        (edit("instances", "annotations", bbox=[0.1, 0.2, 0.5, 0.5]), "normalised to 0..1"),
        (edit("instances", "annotations", iscrowd=2), 'has 2 as "iscrowd"; it must be 0 or 1'),
        (edit("instances", "annotations", segmentation=[1, [2]]), "polygons or RLE"),
        (edit("instances", "annotations", category_id=1), "annotation 7 has category 1"),
        (edit("instances", "images", width=50), "image 1 has width 96"),
        (lambda captions, instances: captions.update(instances), 'has no "caption"'),
        (lambda captions, instances: instances.pop("categories"), 'no list of "categories"'),
    ],
)
def test_bad_files_are_named(files, change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_dataset(*files(change))


def test_a_fault_far_into_a_file_is_placed(files):
    def change(captions, instances):
        instances["annotations"] = [instances["annotations"][0] | {"id": i} for i in range(2500)]
        instances["annotations"][2345]["iscrowd"] = "many"

    with pytest.raises(ValueError, match="annotation 2345 has 'many'"):
        load_dataset(*files(change))


def test_only_training_skips_missing_photos_and_only_a_few(files, tmp_path, request, caplog):
    register_coco_captions(name := request.node.name, *files())
    cfg = tiny_config("DATASETS.TRAIN", (name,))
    (tmp_path / "2.png").unlink()
    assert [x["image_id"] for x in load_records(cfg, name)] == [1, 3] and "2.png" in caplog.text
    with pytest.raises(FileNotFoundError, match="1 of 3 images are missing"):
        load_records(tiny_config("DATASETS.TEST", (name,)), name)
    (tmp_path / "3.png").unlink()
    with pytest.raises(FileNotFoundError, match="check its image folder"):
        load_records(cfg, name)


def test_a_name_cannot_be_reused_for_other_files(files):
    register_coco_captions("twice", *files())
    register_coco_captions("twice", *files())
    with pytest.raises(ValueError, match="already registered"):
        register_coco_captions("twice", *files()[:2])


def test_results_files(tmp_path):
    entry = {"image_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}
    path = tmp_path / "found.json"
    path.write_text(
        json.dumps([entry | {"category_id": 9}, entry | {"label": "Mr. Ted", "like": "dog"}])
    )
    found = load_detections(str(path), {9: "dog"}, [{"image_id": 1}])[1]
    assert [(x["box"], x["label"], x["like"]) for x in found] == [
        ((1, 2, 4, 6), "dog", None),
        ((1, 2, 4, 6), "Mr. Ted", "dog"),
    ]
    with pytest.raises(ValueError, match=r"found\.json.*category 9"):
        load_detections(str(path), {1: "cat"}, [])


@pytest.mark.parametrize(
    "captions, flips, crops",
    [
        (["a dog"], True, False),
        (["a dog", "on the Left-hand side"], False, False),
        ([], True, True),
    ],
)
def test_augmentation_keeps_captions_true(files, captions, flips, crops):
    np.random.seed(0)
    mapper = CaptionMapper(tiny_config("INPUT.CROP.ENABLED", True, "INPUT.CROP.SIZE", [0.5, 0.5]))
    record = load_dataset(*files()).records[0] | {"captions": captions}
    rows = [mapper(record)["image"][0, 0].int() for _ in range(12)]
    assert any(row[0] > row[-1] for row in rows) == flips
    assert any(abs(row[0] - row[-1]) < 95 for row in rows) == crops
