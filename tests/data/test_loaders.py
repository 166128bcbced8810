import itertools

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.samplers import RandomSubsetTrainingSampler

from detcap.config import overridden
from detcap.data.build import build_train_loader, training_records
from detcap.data.catalog import Records
from detcap.data.samplers import build_sampler
from detcap.data.vocabulary import new_language
from tests.helpers import photo, tiny_config

WORDS = ["zero", "one", "two", "three", "four", "five"]


@pytest.fixture
def train(tmp_path):
    records = [
        {"image_id": i, "file_name": str(tmp_path / f"{i}.png"), "captions": [f"a dog {word}"]}
        for i, word in enumerate(WORDS)
    ]
    for record in records:
        photo().save(record["file_name"])
    return records


def register(name, records):
    DatasetCatalog.register(f"toy_{name}", lambda: records)
    MetadataCatalog.get(f"toy_{name}").set(thing_classes=["dog"])
    return f"toy_{name}"


def test_images_that_are_evaluated_on_are_not_trained_on(train, tmp_path, caplog):
    (tmp_path / "link.png").symlink_to(train[0]["file_name"])
    linked = {"image_id": "x", "file_name": str(tmp_path / "link.png"), "captions": ["other"]}
    copied = train[1] | {"file_name": "elsewhere.png"}
    same_id_only = {"image_id": 3, "file_name": "3.png", "captions": ["a cat"]}
    options = "DATASETS.TRAIN", (register("train", train),), "MODEL.CAPTION.MIN_WORD_COUNT", 1
    options += "DATASETS.TEST", (register("test", [linked, same_id_only]),)
    options += "TEST.ROWS_DATASET", register("rows", [copied]), "SOLVER.IMS_PER_BATCH", 3
    options += "MODEL.CAPTION.CGO.THRESHOLD_DATASET", register("thresholds", train[2:3])

    cfg = tiny_config(*options)
    assert [x["image_id"] for x in training_records(cfg)[0]] == [3, 4, 5]
    assert {x["image_id"] for x in next(iter(build_train_loader(cfg)))} == {3, 4, 5}
    assert set(WORDS) & set(new_language(cfg).vocabulary.words) == set(WORDS[3:])
    assert "Leaving 3 of the 6 images" in caplog.text

    assert len(training_records(tiny_config(*options, "DATASETS.KEEP_TEST_IMAGES", True))[0]) == 6
    with pytest.raises(ValueError, match=r"none is left.*DATASETS.KEEP_TEST_IMAGES"):
        training_records(tiny_config(*options, "DATASETS.TEST", ("toy_train",)))


def draw(name, sets, seed, *options, weights=()):
    cfg = overridden(tiny_config(), ["DATALOADER.SAMPLER_TRAIN", name, *options])
    cfg.DATASETS.TRAIN, cfg.DATASETS.TRAIN_REPEAT_FACTOR = "ab"[: len(sets)], list(weights)
    cfg.DATALOADER.RANDOM_SUBSET_RATIO = 0.5
    np.random.seed(seed)
    return list(
        itertools.islice(build_sampler(cfg, cfg.DATASETS.TRAIN, list(map(Records.of, sets))), 120)
    )


@pytest.mark.parametrize(
    "kind", ["", "RandomSubset", "RepeatFactor", "Weighted", "WeightedCategory"]
)
@pytest.mark.parametrize("seed", [-1, 3])
def test_a_resume_reshuffles_the_same_images(kind, seed):
    sets = [[{"annotations": [{"category_id": 0}]}] * 20]
    first, same, resumed = (
        draw(f"{kind}TrainingSampler", sets, x, "SEED", seed) for x in (1, 1, 2)
    )
    assert first == same != resumed and set(first) == set(resumed)


def test_the_subset_is_detectron2s_and_weights_repeat_a_data_set():
    ours = draw("RandomSubsetTrainingSampler", [[{}] * 20], 7, "SEED", 3)
    np.random.seed(3)
    assert set(ours) == set(itertools.islice(RandomSubsetTrainingSampler(20, 0.5), 10))
    drawn = draw("WeightedTrainingSampler", [[{}] * 3, [{}]], 0, weights=[("b", 3)])
    assert np.bincount(drawn).tolist() == [20, 20, 20, 60]
