import copy
import json
import pickle

import numpy as np
import pytest
import torch
from detectron2.data import detection_utils
from detectron2.structures import BoxMode
from fit_box_noise import fit_box_noise

from detcap.data.box_noise import BoxNoise
from detcap.data.build import _set_captions_aside
from detcap.data.layouts import LayoutMapper, true_boxes
from tests.helpers import ROOT

NAMES = ["person", "dog", "quokka"]


def box(bbox, label, mode=BoxMode.XYWH_ABS, **more):
    return {"bbox": bbox, "bbox_mode": mode, "category_id": label, **more}


def record(*captions):
    boxes = [
        box([10, 20, 60, 50], 0),
        box([150, -5, 260, 40], 2, BoxMode.XYXY_ABS),
        box([0, 0, 50, 50], 1, iscrowd=1),
        box([300, 0, 50, 50], 1),
    ]
    image = {"image_id": 1, "file_name": "absent.jpg", "height": 100, "width": 200}
    return {**image, "annotations": boxes, "captions": list(captions)}


def test_true_boxes_are_detectron2s():
    given = record("a person")
    found = pickle.loads(pickle.dumps(LayoutMapper(NAMES, "detr", is_train=False)))(given)
    assert given == record("a person") and "annotations" not in found
    objects = [
        detection_utils.transform_instance_annotations(x, [], (100, 200))
        for x in copy.deepcopy(given["annotations"])
        if not x.get("iscrowd")
    ]
    expected = detection_utils.filter_empty_instances(
        detection_utils.annotations_to_instances(objects, (100, 200))
    )
    truth, detected = found["instances"], found["precomputed"].instances
    assert found["precomputed"].feature is None
    assert detected.image_size == truth.image_size == (100, 200)
    for boxes in (truth.gt_boxes, detected.pred_boxes):
        assert torch.equal(boxes.tensor, expected.gt_boxes.tensor)
    assert truth.gt_classes.tolist() == detected.pred_classes.tolist() == [0, 2]
    assert detected.scores.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("caption", "edges"),
    [("a bright day", {10, 130}), ("on the Left.", {10}), ("the right-hand dog", {10})],
)
def test_mirrors_unless_a_side_is_named(caption, edges):
    given = record(caption) | {"phrases": [[{"box": [10, 20, 70, 70]}]]}
    found = [LayoutMapper(NAMES)(given) for _ in range(20)]
    assert {x["instances"].gt_boxes.tensor[0, 0].item() for x in found} == edges
    for x in found:
        assert x["phrases"][0][0]["box"] == x["instances"].gt_boxes.tensor[0].tolist()
        assert x["phrases"][0][0]["box"] == x["precomputed"].instances.pred_boxes.tensor[0].tolist()


@pytest.mark.parametrize(("key", "cause"), [("annotations", "labelled"), ("height", "height")])
def test_names_an_unusable_record(key, cause):
    with pytest.raises(ValueError, match=f"absent.jpg has no .*{cause}"):
        LayoutMapper(NAMES)({k: v for k, v in record().items() if k != key})


@pytest.mark.parametrize("labelled", [record()["annotations"], []])
def test_noisy_boxes_are_valid(labelled):
    mapper = pickle.loads(pickle.dumps(LayoutMapper(NAMES, "detr")))
    for _ in range(300):
        found = mapper(record() | {"annotations": labelled})["precomputed"].instances
        assert (
            found.pred_boxes.nonempty().all() and found.pred_boxes.inside_box((100, 200), 1).all()
        )
        assert found.scores.tolist() == sorted(found.scores.tolist(), reverse=True)
        assert all(0.2999 < score <= 1 for score in found.scores.tolist())
        assert set(found.pred_classes.tolist()) <= {0, 1, 2}


def test_fit_recovers_a_known_detector(tmp_path):
    """It finds 90% of people and 40% of dogs, and sees a quokka beside 30% of dogs."""
    records, detections = [], {}
    for i in range(800):
        label = i % 2
        records.append(record() | {"image_id": i, "annotations": [box([10, 20, 60, 50], label)]})
        # A miss is a score under 0.3, so a class that is often missed also scores low.
        score = 0.3 ** (np.log(np.random.random()) / np.log((0.1, 0.6)[label]))
        detections[i] = [{"label": NAMES[label], "box": (10, 20, 70, 70), "score": score}]
        if label and np.random.random() < 0.3:
            detections[i].append({"label": "quokka", "box": (150, 10, 170, 30), "score": 0.5})
    (path := tmp_path / "noise.json").write_text(
        json.dumps(fit_box_noise(records, detections, NAMES), allow_nan=False)
    )
    noise = BoxNoise(NAMES[::-1], str(path))  # classes go by name
    boxes = true_boxes(records[0])[0] / [200, 100, 200, 100]
    for label, expected in ((2, [0, 0, 0.9]), (1, [0.3, 0.4, 0])):
        found = [noise(boxes, np.array([label])) for _ in range(800)]
        shares = [np.mean([k in labels for _, _, labels in found]) for k in range(3)]
        assert shares == pytest.approx(expected, abs=0.08)
        assert np.allclose(np.vstack([b[labels == label] for b, _, labels in found]), boxes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [([], "not a fit"), ({"box_noise_version": 1}, "damaged"), ({"box_noise_version": 9}, "upgr")],
)
def test_refuses_other_files(tmp_path, content, cause):
    (path := tmp_path / "noise.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"noise.json.*{cause}"):
        BoxNoise(NAMES, str(path))


def test_a_stored_fit_opens_and_large_boxes_are_found_more_often():
    noise = BoxNoise(NAMES, str(ROOT / "tests/fixtures/box_noise_v1.json"))

    def found(side):
        box, label = np.array([[0.1, 0.1, 0.1 + side, 0.1 + side]]), np.array([2])
        return np.mean([2 in noise(box, label)[2] for _ in range(300)])

    assert found(0.02) < 0.8 < 0.9 < found(0.6)


def test_features_are_simulated_from_captions_that_are_not_trained_on():
    captions = list("abcde")
    item = {"captions": captions, "phrases": [[x] for x in captions]}
    aside = _set_captions_aside(item)
    assert len(aside) == 3 and sorted(aside + item["captions"]) == captions == list("abcde")
    assert item["phrases"] == [[x] for x in item["captions"]]
    assert item["source_captions"] == aside
    assert _set_captions_aside(only := {"captions": ["a"]}) == [] and only["captions"] == ["a"]
