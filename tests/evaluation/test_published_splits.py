"""Novel-object F1 and robust accuracy against NBT's split files, on annotations alone."""

import gzip
import json
import uuid

import pytest
from detectron2.data import DatasetCatalog

from detcap import Caption, CaptionEvaluator
from detcap.data.catalog import Source, register_source
from detcap.evaluation import novel
from detcap.text.lexicon import build_lexicon
from tests.helpers import read_json, write_json


def test_the_true_images_are_the_published_ones(shared):
    split, references = read_json(shared / "splits/nbt/split_noc_coco.json"), {}
    with gzip.open(shared / "coco-train2017-layouts/captions_train2017.json.gz") as file:
        for entry in json.load(file)["annotations"]:
            if (image := str(entry["image_id"])) in split["test_train"]:
                references.setdefault(image, []).append(entry["caption"])
    names = novel.PAPERS_CLASSES
    arguments = {name: i for i, name in enumerate(names)}, build_lexicon(names)
    domains = novel.novel_f1(references, dict.fromkeys(references, ""), *arguments)[2]
    ours = {image for images in domains.values() for image in images}
    published = split["test"].keys() & references.keys()
    # In these references, one published image names none of the eight.
    assert ours <= published and len(published - ours) == 1 and len(ours) > 2600


@pytest.mark.parametrize("words", ["beside the split", "given", "none"])
def test_robust_accuracy_uses_the_splits_own_words(tmp_path, caplog, words):
    texts = {1: "a dog", 2: "a dog by a bowl", 3: "a dog by a plate"}
    images = [{"id": i, "file_name": f"{i}.jpg", "height": 20, "width": 20} for i in texts]
    captions = [{"image_id": i, "caption": text} for i, text in texts.items()]
    boxes = [{"image_id": i, "category_id": c, "bbox": [0, 0, 9, 9]} for i in texts for c in (1, 2)]
    classes = [{"id": 1, "name": "dog"}, {"id": 2, "name": "bowl"}]
    files = {
        "captions": {"images": images, "annotations": captions},
        "instances": {"images": images, "annotations": boxes, "categories": classes},
        "split": {f"{x}_id": [{"img_id": i}] for i, x in enumerate(("train", "val", "test"), 1)},
    }
    paths = {key: str(write_json(tmp_path / f"{key}.json", x)) for key, x in files.items()}
    lexicon = tmp_path / ("coco_class_name.txt" if words == "beside the split" else "words.txt")
    lexicon.write_text("dog\nbowl, plate\n")
    register_source(name := uuid.uuid4().hex, Source.of_files(images=None, **paths), "test")
    evaluator = CaptionEvaluator(
        metrics=[], dataset_name=name, lexicon=str(lexicon) if words == "given" else ""
    )
    output = {"captions": [Caption("dogs and bowls", 0, "NBT")]}
    evaluator.process(DatasetCatalog.get(name), [output])
    assert evaluator.evaluate()["robust"].get("accuracy") == (None if words == "none" else 100)
    assert ("leaves out 1 of 1" in caplog.text) == (words == "none")
