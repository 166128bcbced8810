"""Captions are written as the training captions were."""

import re

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from detcap import Caption, CaptionCheckpointer, Captioner, Guide, Language
from detcap.text.lexicon import build_lexicon
from detcap.text.tokenizer import detokenize, tokenize, written
from tests.helpers import (
    CAPTIONS,
    CLASSES,
    FIXTURES,
    ROOT,
    photo,
    read_json,
    tiny_config,
    tiny_model,
)
from tests.text.test_editing import parse

SHOP = "H&M Studio: {}. Shot at f/1.8, print $19.99 (20% off)!"
SCENES = "A dog in a studio", "Two cats by the studio's TV", 'A sign says "stop" to a bus'
WRITTEN = [
    *map(SHOP.format, SCENES),
    "A dog with an iPhone, see www.zx.com today.",
    "A bus (汽车).",
]


def learned(captions):
    return Language.from_captions(captions, CLASSES)


def rewritten(language, text):
    return language.spell(Caption(detokenize(language.tokenize(text))[0], 0, "")).text


@pytest.mark.parametrize(
    "text, tokens",
    [
        (SHOP.format("A cat"), "h&m studio : a cat . shot at f/1.8 , print $ 19.99 ( 20 % off ) !"),
        ("The dog\u2019s T-shirt, dog/cat.. ", "the dog 's t-shirt , dog / cat"),
        ('Dogs\' "toys" at 10:30 #cute', "dogs ' “ toys ” at 10:30 #cute"),
        ("两只iPhone猫。", "两 只 iphone 猫"),
        ("बिल्ली 👍🏽 Cafe\u0301", "बिल्ली 👍🏽 café"),
        (" . ", ""),
    ],
)
def test_tokens(text, tokens):
    assert written(text) == tokens.split() == written(detokenize(tokens.split())[0])


@pytest.mark.parametrize(
    "form",
    [
        *(SHOP, "{} #nofilter", "Photo: {}.", "Le Studio présente : {} !", "{} ...", "¡Mira! {} ❤️"),
        *("The Studio presents {} at the studio.", "本店实拍\uff1a一只猫 ({})。"),
    ],
)
@pytest.mark.parametrize("case", [str, str.lower, str.upper])
def test_a_style_carries_over_to_a_new_sentence(form, case):
    scenes = [*CAPTIONS, "a dog in a studio", "the studio with a car", "a car by the dog's bus"]
    language = learned([case(form.format(x)) for x in scenes])
    text = case(form.format("two elephants in the studio near a car's dog"))
    assert rewritten(language, text) == text


def test_slips_are_outvoted_and_a_users_capitals_stay():
    captions = [f"{x.capitalize()}." for x in CAPTIONS] * 6
    language = learned([*captions, *CAPTIONS, "A DOG IN A RED CAR", "A Dog In A Car ."])
    for before, after in [
        ("a dog in a red car ,", "A dog in a red car."),
        ("[hot dog] , [Mr. Ted]'s [car]", "[Hot dog], [Mr. Ted]'s [car]."),
        ("[red Ferrari] . a [dog] ?", "[Red Ferrari]. A [dog]?"),
        ("[iPhone] of [Acme Inc.]", "[iPhone] of [Acme Inc.]"),
        ("", ""),
    ]:
        assert language.spell(parse(before)) == parse(after)


def test_further_training_takes_the_new_style_and_keeps_old_names():
    old = learned(["A dog on TV.", "A cat by a TV."])
    for captions, text in (["A bus!", "A car!"], "A TV!"), (["a bus", "a car"], "a tv"):
        new = old.extended(learned(captions))
        assert rewritten(new, text) == text and not new.difference(old.extended(new))


def test_format_3_opens():
    language = Language.from_json((FIXTURES / "language_v3.json").read_text())
    assert [rewritten(language, text.lower()) for text in WRITTEN] == WRITTEN


def test_the_example_in_the_docs():
    section = (ROOT / "docs/data.md").read_text().partition("## Words")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])


def test_coco_has_the_same_words_and_names_under_both_tokenizers(shared):
    folder = shared / "coco-sample/annotations"
    texts = [x["caption"] for x in read_json(folder / "captions_val.json")["annotations"]]
    classes = [x["name"] for x in read_json(folder / "instances_val.json")["categories"]]
    language, old = Language.from_captions(texts, classes), build_lexicon(classes, "", "words")
    assert language.lexicon.names == old.names
    assert rewritten(language, "a DOG on a beach") == "A dog on a beach."
    for text in texts:
        assert [x.name for x in language.lexicon.find(text)] == [x.name for x in old.find(text)]
        assert re.search(r"[\d&]", text) or language.words(text) == tokenize(text)


def test_a_model_spells_grounds_and_scores(tmp_path):
    captions = [f"{x.capitalize()}." for x in CAPTIONS] + ['A dog\'s car, a "bus".']
    DatasetCatalog.register("written", lambda: [{"captions": captions}])
    MetadataCatalog.get("written").thing_classes = CLASSES
    options = "DATASETS.TRAIN", ("written",), "INPUT.MAX_SIZE_TEST", 160
    CaptionCheckpointer(tiny_model(*options), str(tmp_path), cfg=tiny_config(*options)).save("a")
    captioner = Captioner.from_pretrained(tmp_path / "a.pth", "cpu", precision="fp32")
    boxes = [{"box": [5, 5, 50, 50], "label": "Mr. Ted", "like": "dog"}]
    for option in "guide", "require":
        asked = {option: Guide("Mr. Ted", like="dog")}
        result = captioner(photo(), detections=boxes, details=True, **asked)
        caption = result.captions[0]
        assert re.fullmatch(r'[^a-z].*\."*', caption.text)
        assert "Mr. Ted" in [caption.text[slice(*x.span)] for x in caption.groundings]
        assert "Mr. Ted" in [x.word for x in caption.words]

    texts = 'A dog\'s "car".', 'a dog\'s "car"', "a dog's car"
    full, bare, unquoted = captioner.score(photo(), texts)
    assert full.score == pytest.approx(bare.score) != unquoted.score
    assert [x.word for x in full.words] == ["A", "dog", "'s", '"', "car", '"']
