"""The record of seen images that weights carry, and the leaks that it finds."""

import json
import random
import shutil

import pytest
from detectron2.data import DatasetCatalog

from detcap import CaptionTrainer, register_coco_captions
from detcap.checkpoint.export import export
from detcap.checkpoint.origin import provenance
from detcap.data.build import training_records
from detcap.data.seen import SeenImages
from detcap.engine.testing import history_of
from detcap.evaluation.leaks import TRAIN2017, TRAINED, find_leaks
from tests.helpers import FIXTURES, config, read_json, start

NO_SETS = "DATASETS.TRAIN", (), "DATASETS.TRAIN_LAYOUTS", (), "DATASETS.TEST", ()


def made_up(number):
    return {"image_id": number, "captions": [f"A cat, number {number}.", "It sits."]}


@pytest.mark.parametrize("seed", range(3))
def test_a_stored_record_is_the_set_of_its_images(seed):
    chosen = set(random.Random(seed).sample(range(3000), 1000 * seed))
    parts = [SeenImages.of(made_up(x) for x in chosen if x % 2 == rest) for rest in (0, 1)]
    stored = json.dumps((parts[0] | parts[1]).to_json())
    seen = SeenImages.from_json(json.loads(stored))
    assert {x for x in range(3000) if made_up(x) in seen} == chosen
    assert len(stored) < 100 + 6 * len(chosen)


def test_format_1_opens():
    """Never regenerate this fixture: it stands for what users have stored."""
    stored = read_json(FIXTURES / "seen_v1.json")
    seen = SeenImages.from_json(stored)
    assert [made_up(x) in seen for x in range(5)] == [True] * 3 + [False] * 2
    assert {"file_name": str(FIXTURES / "checkpoint_v1.pth")} in seen
    with pytest.raises(ValueError, match="upgrade"):
        SeenImages.from_json(stored | {"version": 2})


def test_an_image_is_known_by_its_content_or_by_its_id_and_captions(scenes, tmp_path):
    first, other = sorted(map(str, (scenes / "images").iterdir()))[:2]
    seen = SeenImages.of([made_up(7) | {"file_name": first}])
    assert {"file_name": shutil.copy(first, tmp_path / "renamed.png"), "image_id": 1} in seen
    assert {"image_id": "007", "captions": ["it sits", " a cat number 7\n"]} in seen
    assert {"file_name": other, "image_id": 7, "captions": ["a dog"]} not in seen
    assert made_up(7) | {"image_id": 8} not in seen


def test_the_record_outlives_fine_tuning_and_an_export(make_cfg, scenes, tmp_path):
    """The second run trains on the first's val images, and is scored on its training images."""
    cfg = make_cfg("SOLVER.MAX_ITER", 1)
    (train,), (val,) = cfg.DATASETS.TRAIN, cfg.DATASETS.TEST
    start(cfg).train()
    record = read_json(tmp_path / "inference" / val / "metrics.json")
    assert record["leaks"] == {TRAINED: 0} and not record["leaked"]
    assert "unseen" not in record["results"]

    options = "DATASETS.TRAIN", [val], "DATASETS.TEST", (), "OUTPUT_DIR", tmp_path / "second"
    start(make_cfg(*options, "MODEL.WEIGHTS", tmp_path / "model_final.pth")).train()
    export(str(tmp_path / "second/model_final.pth"), weights := tmp_path / "a.safetensors")
    files = "captions_test.json", "images", "instances_test.json"
    register_coco_captions("toy_fresh", *(scenes / name for name in files))
    mixed = [*DatasetCatalog.get(train)[1:], *DatasetCatalog.get("toy_fresh")]
    DatasetCatalog.register("toy_mixed", lambda: mixed)
    cfg = make_cfg("DATASETS.TRAIN", (), "DATASETS.TEST", ["toy_mixed"], "MODEL.WEIGHTS", weights)
    results = CaptionTrainer.test(cfg, CaptionTrainer.load_trained(cfg))
    record = read_json(tmp_path / "inference/toy_mixed/metrics.json")
    assert record["leaks"] == {TRAINED: 11} and record["leaked"] and record["unseen images"] == 1
    assert results["unseen"]["caption"].keys() == results["caption"].keys()


@pytest.mark.parametrize(
    "weights, counts", [("starter", [2741, 0, 0]), ("layout", [0, 0, 0])], ids=str
)
def test_the_shipped_models_know_their_photos(shared, weights, counts):
    cfg = config("starter/evaluate.yaml", "DATASETS.ROOT", shared, "DATASETS.DECLARE", [], *NO_SETS)
    found = []
    for part in "train", "val", "test":
        captions = shared / f"coco-sample/annotations/captions_{part}.json"
        register_coco_captions(f"toy_{part}_photos", captions, shared / "coco-sample/images")
        found.append(find_leaks(cfg, f"toy_{part}_photos", provenance(cfg, weights)))
    assert [x.counts[TRAINED] for x in found] == counts


def test_detrs_training_set_is_found_under_other_file_names(shared, tmp_path):
    options = "DATASETS.DECLARE", [], *NO_SETS, "OUTPUT_DIR", tmp_path
    cfg = config("starter/evaluate.yaml", *options, "MODEL.WEIGHTS", "layout")
    cfg.MODEL.CAPTION.FEATURES = cfg.MODEL.CAPTION.REGIONS.IN_FEATURE = ""
    cfg.MODEL.CAPTION.TAGGER.WORDS = cfg.MODEL.CAPTION.NAMER.COUNT = 0
    history = history_of(cfg, CaptionTrainer.load_trained(cfg))
    register_coco_captions("toy_small", shared / "coco-train2017-photos/captions.json.gz")
    register_coco_captions("toy_other", shared / "coco-sample/annotations/captions_test.json")
    assert find_leaks(cfg, "toy_small", history).counts[TRAIN2017] == 6385
    assert find_leaks(cfg, "toy_other", history) == ({TRAINED: 0, TRAIN2017: 0}, None)


def test_a_renamed_copy_of_a_test_photo_is_left_out_of_training(make_cfg, scenes, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "data")
    shutil.copy(root / "images/val_00002.png", root / "images/train_00005.png")
    (records,) = training_records(make_cfg("DATASETS.ROOT", root))
    assert len(records) == 11 and not [x for x in records if "00005" in x["file_name"]]
