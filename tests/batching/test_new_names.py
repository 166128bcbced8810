import pytest
import torch

from detcap import Guide, SearchOptions
from detcap.batching.scene import compose
from detcap.text.substitutes import StandIn
from tests.helpers import FIXED, STOCK, TRANSFORMER, captions_of, picture, tiny_model

BOX, OTHER = (10.0, 10.0, 40.0, 40.0), (50.0, 20.0, 90.0, 60.0)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def test_a_word_with_like_is_grounded_in_that_class(model):
    wish, boxes = Guide("wolf", like="dog"), [{"box": BOX, "label": "dog"}]
    output = model([picture(detections=boxes, guides=wish, required=wish)])[0]
    for head in "NBT", "CGO":
        assert [(x.word, x.box) for x in captions_of(output, head)[0].groundings] == [("wolf", BOX)]


def test_each_object_writes_nothing_where_there_is_none(model):
    items = [picture(detections=[]), picture(detections=[{"box": BOX, "label": "dog"}])]
    empty, full = model(items, SearchOptions(each_object=3))
    assert not captions_of(empty, "CGO") and [x.guide for x in captions_of(full, "CGO")] == ["dog"]


def test_an_unknown_word_gets_close_ones(model):
    for wish in "elefant", Guide("mammoth", like="elefant"):
        with pytest.raises(ValueError, match="close words: elephant"):
            model([picture(guides=wish)])


@pytest.mark.parametrize("path", [FIXED, STOCK])
def test_each_input_may_have_its_own_threshold(path):
    forced = "MODEL.CAPTION.NBT.CONSTRAINTS", 2, "MODEL.CAPTION.NBT.CONSTRAINT_MODE", "all"
    model = tiny_model(*forced, *path, "MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.5)
    boxes = [{"box": BOX, "label": x, "score": p} for x, p in (("dog", 0.6), ("car", 0.2))]
    outputs = model([picture(detections=boxes, threshold=x) for x in (0.1, None, 0.7)])
    captions = [captions_of(output, "NBT")[0] for output in outputs]
    named = [sorted(x.category for x in caption.groundings) for caption in captions]
    assert named == [["car", "dog"], ["dog"], []]
    assert [caption.supported for caption in captions] == [True, True, False]
    for bad in 50, "high", float("nan"):
        with pytest.raises(ValueError, match="threshold is"):
            model([picture(threshold=bad)])


def test_a_new_label_is_made_plural():
    model = tiny_model()
    with torch.no_grad():
        model.caption_heads["NBT"].slots.plural[-1].bias.copy_(torch.tensor([-99, 99]))
        model.caption_heads["NBT"].decoder.word_log_probs = without_articles(model)
    boxes = [{"box": box, "label": "wolf", "like": "dog"} for box in (BOX, OTHER)]
    caption = model([picture(detections=boxes, required=Guide(box=BOX))])[0]["captions"][0]
    assert {x.word for x in caption.groundings} == {"wolves"}
    assert {box for x in caption.groundings for box in x.boxes} == {BOX, OTHER}


def without_articles(model):
    usual = model.caption_heads["NBT"].decoder.word_log_probs
    articles = torch.tensor(model.language.vocabulary.encode(["a", "an"]))
    return lambda *arguments: usual(*arguments).index_fill(-1, articles, -torch.inf)


@pytest.mark.parametrize(
    "words, text",
    [
        (["a", "accordion"], "an accordion"),
        (["with", "a", "binoculars"], "with binoculars"),
        (["a", "ripe", "bananas"], "ripe bananas"),
        (["a", "few", "bananas"], "a few bananas"),
        (["a", "bunch", "of", "bananas"], "a bunch of bananas"),
        (["an", "canvas"], "a canvas"),
    ],
)
def test_articles(words, text):
    assert compose(words, {len(words) - 1: None})[0] == text


@pytest.mark.parametrize("decoder", [(), TRANSFORMER])
def test_a_noun_stands_in_for_a_label_and_is_never_printed(decoder):
    model = tiny_model(*decoder)

    def captions(noun):
        boxes = [{"box": BOX, "label": "dawn", "like": StandIn("car", noun)}]
        item = picture(detections=boxes, required=Guide(box=BOX), guides=Guide(box=BOX))
        return model([item, picture()])[0]["captions"][:2]

    for caption, by_class in zip(captions("day"), captions(None), strict=True):
        assert [*caption.substitutions.values(), *by_class.substitutions.values()] == ["day", "car"]
        assert [x.box for x in caption.groundings if x.word.startswith("dawn")] == [BOX]
        assert caption.score != by_class.score
    assert "day" not in captions("day")[0].text.split()
