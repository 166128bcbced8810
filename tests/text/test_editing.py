import re
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from detcap import TOKENIZER_REGISTRY, Caption, Grounding
from detcap.text.editing import neutralise
from detcap.text.language import Language
from detcap.text.lexicon import build_lexicon
from tests.helpers import HEADS, picture, tiny_model


def parse(marked):
    """A caption in which the grounded words stand in brackets."""
    groundings = [
        Grounding(x[1], (x.start() - 2 * i, x.end() - 2 * i - 2), "", (i, 0, 9, 9), i)
        for i, x in enumerate(re.finditer(r"\[(.*?)\]", marked))
    ]
    return Caption(re.sub(r"[][]", "", marked), 0, "", groundings)


@pytest.mark.parametrize(
    "before, after",
    [
        ("a [man] holding his [dog]", "a [person] holding their [dog]"),
        ("an old [woman] and a little [girl]", "a [person] and another [person]"),
        ("two young [men] near an old [bus]", "two [people] near an old [bus]"),
        ("a female [tennis player] swings her [racket]", "a [tennis player] swings their [racket]"),
        ("a [baby elephant] next to her", "a [baby elephant] next to them"),
        ("a [baby] with a small [cat]", "a [person] with a small [cat]"),
        ("a young blond [lady]'s [cup]", "a blond [person]'s [cup]"),
        ("a small [dog] watching [children]", "a small [dog] watching [people]"),
        ("an adult [skier] as he jumps", "a [skier] as the person jumps"),
        ("Young [man] with a [woman]. He smiles.", "[Person] with a [person]. The person smiles."),
        (
            "Studio: An old [lady] by her, with Iron Man.",
            "Studio: A [person] by them, with Iron Man.",
        ),
        ("A [MAN] AND A [BOY].", "A [PERSON] AND ANOTHER [PERSON]."),
        ("a [baby] [girl] with a [cup]", None),
    ],
)
def test_neutral_captions_keep_their_groundings(before, after):
    found = neutralise(parse(before), {"player", "skier", "person", "people"})
    if after is None:  # a word that goes takes its grounding with it
        assert [found.text, *(g.word for g in found.groundings)] == [
            "a person with a cup",
            "person",
            "cup",
        ]
    else:
        assert found == parse(after)


def test_a_word_that_was_asked_for_stays():
    assert neutralise(parse("a [woman] and a [boy]"), (), {"woman"}) == parse(
        "a [woman] and a [person]"
    )


def test_class_names_are_normalised_and_synonyms_accepted(tmp_path):
    (tmp_path / "names").write_bytes("pallet_jack; pump truck\r\nLouse, café".encode("utf-16"))
    classes = ["pallet_jack", "ForkLift", "safety-cone", "Louse", "workmen"]
    lexicon = build_lexicon(classes, str(tmp_path / "names"))
    text = (
        "Pallet jacks, a pump truck, fork lifts, a forklift, safety cones, lice, cafés, a workman"
    )
    assert [m.category for m in lexicon.find(text)] == [0, 0, 1, 1, 2, 3, 3, 4]


def test_a_script_without_spaces():
    DatasetCatalog.register("han", lambda: [{"captions": ["一只狗在汽车旁边", "两只猫。"]}])
    MetadataCatalog.get("han").thing_classes = ["狗", "猫", "汽车", "马", "鸟"]
    options = "DATASETS.TRAIN", ("han",), "MODEL.CAPTION.TOKENIZER", "characters", HEADS, ["CGO"]
    model = tiny_model(*options)
    boxes = [{"box": [5, 5, 50, 50], "label": "汽车"}]
    (caption,) = model([picture(guides="汽车", detections=boxes)])[0]["captions"]
    assert " " not in caption.text and caption.text[slice(*caption.groundings[0].span)] == "汽车"

    stored = Language.from_json(
        (Path(__file__).parents[1] / "fixtures/language_v2.json").read_text()
    )
    assert not stored.difference(model.language) and stored.tokenize("两只猫") == list("两只猫")


def test_a_tokenizer_of_ones_own():
    @TOKENIZER_REGISTRY.register()
    def shouting(text):
        return text.upper().split()

    language = tiny_model("MODEL.CAPTION.TOKENIZER", "shouting").language
    assert "DOG" in language.vocabulary and language.lexicon.find("a dog")[0].category == 0
    with pytest.raises(ValueError, match="'whispering' is not among"):
        Language.from_json(language.to_json().replace("shouting", "whispering"))
