"""What users can ask of a caption, through the input dict."""

import pytest
import torch

from detcap import Guide
from detcap.batching.scene import compose
from tests.helpers import (
    CLASSES,
    FIXED,
    HEADS,
    STOCK,
    assert_same_captions,
    captions_of,
    picture,
    tiny_model,
)

BOX = [10, 10, 40, 40]
MIXED = [
    picture(0),
    picture(1, (60, 90), guides=["dog", "car", Guide(box=BOX)], required=["sunny day", "car"]),
    picture(2, detections=[{"box": BOX, "label": "Mr. Ted", "like": "dog"}], required="Mr. Ted"),
    picture(3, (100, 40), classes=["car"]),
    picture(4, detections=[]),
]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize("path", [(), FIXED, STOCK])
def test_results_do_not_depend_on_the_batch(path):
    model = tiny_model(*path)
    for item, output in zip(MIXED, model(MIXED), strict=True):
        assert_same_captions(output["captions"], model([item])[0]["captions"])


@pytest.mark.parametrize("head, foreign", [("NBT", "guides"), ("CGO", "required")])
def test_results_do_not_depend_on_the_other_heads(model, head, foreign):
    alone = tiny_model(HEADS, [head], seed=1)
    assert not alone.load_state_dict(model.state_dict(), strict=False).missing_keys
    outputs = alone([item | {foreign: None} for item in MIXED])
    for own, joint in zip(outputs, model(MIXED), strict=True):
        assert_same_captions(own["captions"], captions_of(joint, head))


def test_our_own_detections_fed_back_give_the_same_captions(model):
    item = picture(height=128, width=192)
    first = model([item])[0]
    assert len(first["instances"]) > 3
    assert_same_captions(
        model([item | {"detections": first["instances"]}])[0]["captions"], first["captions"]
    )


def test_an_unknown_label_is_printed_while_a_known_one_is_read(model):
    def captions(label, **keys):
        detections = [{"box": BOX, "label": label, **keys}]
        return model([picture(detections=detections, guides=label, required=label)])[0]["captions"][
            :2
        ]

    for novel, known in zip(captions("Mr. Ted", like="dog"), captions("dog"), strict=True):
        (g,) = novel.groundings
        assert (g.word, g.category, g.box) == ("Mr. Ted", "Mr. Ted", tuple(BOX))
        assert novel.substitutions == {"Mr. Ted": "dog"} and not known.substitutions
        assert novel.score == pytest.approx(known.score)


def test_a_class_that_no_caption_named_is_read_as_its_sibling(model):
    item = picture(detections=[{"box": BOX, "label": "bus"}], guides="buses", required="bus")
    nbt, cgo, _ = model([item])[0]["captions"]
    assert (nbt.substitutions, cgo.substitutions) == ({"bus": "car"}, {"buses": "cars"})
    chosen = tiny_model("MODEL.CAPTION.SUBSTITUTES", [["bus", "elephant"]])([item])[0]["captions"]
    assert chosen[0].substitutions == {"bus": "elephant"}


def test_required_words_and_boxes(model):
    detections = [{"box": BOX, "label": "dog"}, {"box": [50, 20, 90, 60], "label": "dog"}]
    required = [Guide(box=[50, 20, 88, 60]), "puppy", "sunny day"]
    caption = model([picture(detections=detections, required=required)])[0]["captions"][0]
    assert "sunny day" in caption.text and not caption.unmet
    assert {g.instance: g.word for g in caption.groundings}.keys() == {0, 1}
    assert ("puppy", 0) in [(g.word, g.instance) for g in caption.groundings]


def test_what_cannot_be_met_is_flagged():
    model = tiny_model("MODEL.CAPTION.MAX_LENGTH", 3)
    items = [picture(detections=[], required=x) for x in (["sunny day", "red car"], Guide(box=BOX))]
    too_long, no_region = (output["captions"][0] for output in model(items))
    assert len(too_long.unmet) == 1 and too_long.unmet[0] not in too_long.text
    assert no_region.unmet == ["box [10.0, 10.0, 40.0, 40.0]"]


def test_the_inference_threshold_drops_words_and_leaves_training_alone():
    forced = "MODEL.CAPTION.NBT.CONSTRAINTS", 2, "MODEL.CAPTION.NBT.CONSTRAINT_MODE", "all"
    boxes = [{"box": BOX, "label": x, "score": p} for x, p in (("dog", 0.9), ("car", 0.89))]
    named, losses = [], []
    for threshold in 0.0, 0.9, 1.0:
        model = tiny_model(*forced, "MODEL.CAPTION.REGIONS.SCORE_THRESH_TEST", threshold, *FIXED)
        caption = model([picture(detections=boxes)])[0]["captions"][0]
        named.append(sorted(g.category for g in caption.groundings))
        losses.append(model.train()([picture()]))
    assert named == [["car", "dog"], ["dog"], []] and losses[0] == losses[2]


def test_sources_and_class_subsets():
    forced = "MODEL.CAPTION.NBT.CONSTRAINTS", 3, "MODEL.CAPTION.NBT.CONSTRAINT_MODE", "all"

    def groundings(*options, **keys):
        return tiny_model(*forced, *options)([picture(**keys)])[0]["captions"][0].groundings

    truth = picture()["instances"]
    oracle = {(g.category, g.box) for g in groundings("MODEL.CAPTION.SOURCE", "ground_truth")}
    rows = zip(truth.gt_classes.tolist(), truth.gt_boxes.tensor.tolist(), strict=True)
    assert oracle == {(CLASSES[c], tuple(box)) for c, box in rows}
    assert groundings("MODEL.CAPTION.SOURCE", "none") == []
    both = [{"box": BOX, "label": "dog"}, {"box": BOX, "label": "car"}]
    assert [g.category for g in groundings(detections=both, classes=["car"])] == ["car"]
    subset = groundings("MODEL.CAPTION.REGIONS.CLASSES", ["dog"], detections=both)
    assert [g.category for g in subset] == ["dog"]


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"guides": "a dog in a red car"}, "1 to 4 words"),
        ({"guides": ""}, "1 to 4 words"),
        ({"guides": "schooner"}, "nothing similar to 'schooner'.*like"),
        ({"guides": Guide("schooner", like="yawl")}, "'yawl' is not in the model's vocabulary"),
        ({"guides": Guide(box=[200, 0, 300, 50])}, "outside the 96x64 image"),
        ({"guides": Guide(box=[30, 0, 10, 50])}, "is empty"),
        ({"guides": Guide(box=[0, 0, float("nan"), 5])}, "is empty"),
        ({"guides": Guide("dog", before=["car"] * 7)}, "longer than 6"),
        ({"guides": [7]}, "must be a word"),
        ({"required": ["dog"] * 4}, "3 at most"),
        ({"classes": ["unicorn"]}, "'unicorn' is not among"),
        ({"detections": [{"box": BOX}]}, '"box" and "label"'),
        ({"detections": [{"box": BOX, "label": 9}]}, "neither a name nor"),
        ({"detections": [{"box": BOX, "label": "schooner"}]}, "nothing similar"),
        ({"detections": [{"box": BOX, "label": "dog", "score": 90}]}, "from 0 to 1"),
    ],
)
def test_bad_requests_name_the_image(model, keys, message):
    with pytest.raises(ValueError, match=rf"0\.jpg: .*{message}"):
        model([picture(**keys)])


def test_a_request_for_an_absent_head_is_refused():
    with pytest.raises(ValueError, match="needs the CGO head"):
        tiny_model(HEADS, ["NBT"])([picture(guides="dog")])


def test_articles_agree_with_inserted_words():
    text, _ = compose(["a", "elephant", "near", "an", "hot dog"], {1: None, 4: None})
    assert text == "an elephant near a hot dog"


def test_outputs_carry_no_gradients(model):
    assert torch.is_grad_enabled() and not model([picture()])[0]["instances"].scores.requires_grad
