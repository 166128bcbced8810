import pytest
import torch

from detcap import CaptionMapper, Regions
from detcap.batching.training import TargetEncoder
from detcap.data.readers import flickr
from detcap.modeling.heads.visual_words import build_template
from detcap.text.language import Language
from detcap.text.lexicon import build_lexicon
from tests.helpers import tiny_config
from tests.paper_data import write_flickr


def test_the_native_files(shared):
    records = flickr.read_entities(str(shared / "flickr30k-entities"), "photos")
    (record,) = (x for x in records if x["image_id"] == 3194034449)
    caption = record["captions"][0]
    assert (
        caption == "Three men dressed in centurion costumes are sitting in front of the building ."
    )
    assert (len(records), record["height"], record["width"]) == (10, 333, 500)
    # The union of three men's boxes, with one taken from the minima only.
    assert record["phrases"][0][0] == {"noun": "man", "end": 9, "box": (46, 83, 378, 304)}
    assert [p["noun"] for p in record["phrases"][0]] == ["man", "costume", "building"]
    assert [p["noun"] for p in record["phrases"][2]] == ["man", "step", "attire"]  # no "entrance"
    classes = flickr.mine_classes(records, 5)
    assert "man" in classes and "attire" not in classes

    lexicon = build_lexicon(classes)
    for record in flickr.label(records, classes).records:
        for caption, phrases in zip(record["captions"], record["phrases"], strict=True):
            for phrase in phrases:
                assert lexicon.find(caption[: phrase["end"]])[-1].category == phrase["category"]


@pytest.mark.parametrize("flipped", [False, True])
def test_a_word_points_at_its_own_phrases_box(tmp_path, flipped, monkeypatch):
    root = write_flickr(tmp_path, 1)
    (root / "Sentences/1000.txt").write_text("[/EN#1/x A dog] , chasing [/EN#2/x another dog] .")
    records = flickr.read_entities(str(root), str(root / "flickr30k-images"))
    (record,) = flickr.label(records, ["dog"]).records
    monkeypatch.setattr("numpy.random.uniform", lambda *_: float(not flipped))
    item = CaptionMapper(tiny_config("INPUT.MIN_SIZE_TRAIN", (128,), "INPUT.MAX_SIZE_TRAIN", 999))(
        record
    )
    language = Language.from_captions(
        [item["captions"]], ["dog"], build_lexicon(["dog"]), min_count=1
    )
    targets = TargetEncoder(language)([item])
    assert (targets.boxes[0, 0, 0] > 0.5) == flipped

    ones = torch.ones(1, 2)
    regions = Regions(None, targets.boxes, ones, 0 * ones.long(), ones.bool(), None, None)
    strong = build_template(regions, targets).positives[0, 0, [1, 5]]
    weak = build_template(regions, targets._replace(word_boxes=None)).positives[0, 0, [1, 5]]
    assert strong.tolist() == [[True, False], [False, True]] and weak.all()


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("Sentences/1000.txt", "[/EN#1/people A man runs", r"1000\.txt: line 1"),
        ("Annotations/1000.xml", "<annotation><size>", r"1000\.xml is not"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, content, message):
    (write_flickr(tmp_path, 1) / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        flickr.read_entities(str(tmp_path), "")
