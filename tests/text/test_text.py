import zipfile

import numpy as np
import pytest
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from detcap.text.language import Language
from detcap.text.lexicon import build_lexicon
from detcap.text.substitutes import Substitutes
from detcap.text.tokenizer import article, detokenize, tokenize
from detcap.text.vectors import read_phrase_vectors

COCO = [category["name"] for category in COCO_CATEGORIES if category["isthing"]]


@pytest.fixture(scope="module")
def lexicon():
    return build_lexicon(COCO)


@pytest.mark.parametrize(
    "text, words",
    [
        ("A dog's bowl, (empty).", ["a", "dog", "'s", "bowl", "empty"]),
        ("Don\u2019t\r\nwalk -- t-shirt", ["don't", "walk", "t-shirt"]),
        ("Cafe\u0301 犬 कुत्ता 🐕", ["café", "犬", "कुत्ता"]),
        ("<end> ...", ["end"]),
    ],
)
def test_tokenize(text, words):
    assert tokenize(text) == words


def test_detokenize_gives_spans():
    assert detokenize(["a", "hot dog", "'s", "bun"]) == (
        "a hot dog's bun",
        [(0, 1), (2, 9), (9, 11), (12, 15)],
    )


def test_article():
    assert {article(w) for w in ["elephant", "Umbrella", "hour", "suv", "éclair", "umpire"]} == {
        "an"
    }
    assert {article(w) for w in ["dog", "unicorn", "ewe", "utensil", "one", "tv"]} == {"a"}


@pytest.mark.parametrize(
    "text, expected",
    [
        ("two women eat hot dogs", [("women", "person", True), ("hot dogs", "hot dog", True)]),
        ("a dog's teddy bear", [("dog", "dog", False), ("teddy bear", "teddy bear", False)]),
        ("knives and buses", [("knives", "knife", True), ("buses", "bus", True)]),
        ("a train station with a racket", [("racket", "tennis racket", False)]),
    ],
)
def test_mentions(lexicon, text, expected):
    words = tokenize(text)
    found = [
        (" ".join(words[m.start : m.end]), COCO[m.category], m.plural)
        for m in lexicon.mentions(words)
    ]
    assert found == expected


def test_every_class_and_name_is_found_as_itself(lexicon):
    assert [lexicon.lookup(name).category for name in COCO] == list(range(80))
    for name in lexicon.names:
        assert {lexicon.lookup(form).category for form in name[1:]} == {name.category}


def test_other_classes_get_a_lexicon_of_their_own():
    names = build_lexicon(["pallet_jack", "Goose", "shelves", "Boeing 747"]).names
    assert [name[1:] for name in names] == [
        ("pallet jack", "pallet jacks"),
        ("goose", "geese"),
        ("shelf", "shelves"),
        ("boeing 747", "boeing 747s"),
    ]


def test_nbts_own_file(shared):
    lexicon = build_lexicon(COCO, str(next((shared / "splits").rglob("coco_class_name.txt"))))
    owners = {"surfboard": "surfboard", "cattle": "cow", "ewe": "sheep", "recliner": "couch"}
    assert {word: COCO[lexicon.lookup(word).category] for word in owners} == owners


@pytest.mark.parametrize(
    "content, message", [(None, "cannot read"), ("boat, ship", "no line starts")]
)
def test_a_bad_lexicon_file(tmp_path, content, message):
    if content:
        (tmp_path / "names.txt").write_text(content)
    with pytest.raises(ValueError, match=message):
        build_lexicon(["dog"], str(tmp_path / "names.txt"))


def language(held_out=()):
    classes = ["dog", "cat", "car", "bus"]
    images = [["a dog in a car"] * 2, ["a red bus", "a rare red bus"], ["two cats"] * 2]
    return Language.from_captions(
        images, classes, build_lexicon(classes), min_count=2, held_out=held_out
    )


def test_the_vocabulary_leaves_out_rare_words_and_held_out_images():
    assert "red" in language().vocabulary and "rare" not in language().vocabulary
    assert "red" not in language([3]).vocabulary
    assert [language([3]).trained_name(c) for c in range(4)] == ["dog", "cats", "car", None]


def test_substitutes_by_vectors_and_by_super_category(tmp_path):
    known = language([3])
    with pytest.raises(ValueError, match="nothing similar to 'bus'"):
        Substitutes(known).words_for("bus")
    known.supercategories = ["animal", "animal", "vehicle", "vehicle"]
    assert Substitutes(known).words_for("bus") == "car"

    path = tmp_path / "vectors.txt"
    path.write_text("dog 1 0 0\ncat 1 1 0\ncar 0 1 0\nbus 9 0 0\nschooner 0 2 1\nidea 0 0 1\n")
    known.supercategories = []
    known.name_vectors = read_phrase_vectors(str(path), known.class_names, 3)
    substitutes = Substitutes(Language.from_json(known.to_json()), vectors_path=str(path))
    assert [substitutes.words_for(w) for w in ("bus", "schooner")] == ["dog", "car"]
    with pytest.raises(ValueError, match="nothing similar to 'idea'"):
        substitutes.words_for("idea")
    with pytest.raises(ValueError, match="never named 'bus'"):
        Substitutes(known, [["dog", "bus"]])


def test_real_glove_as_text_and_zip(shared, tmp_path):
    text = shared / "glove.6B.300d.subset.txt"
    rows = {line.split()[0]: np.float32(line.split()[1:]) for line in text.read_text().splitlines()}
    with zipfile.ZipFile(tmp_path / "glove.zip", "w") as archive:
        archive.writestr("glove.6B.50d.txt", "dog" + " 0" * 50)
        archive.write(text, "glove.6B.300d.txt")
    for path in text, tmp_path / "glove.zip":
        found = read_phrase_vectors(str(path), ["dog", "hot dog", "qqq dog"], 300)
        assert found.keys() == {"dog", "hot dog"}
        np.testing.assert_allclose(found["hot dog"], (rows["hot"] + rows["dog"]) / 2)


@pytest.mark.parametrize(
    "content, message",
    [("dog 1 2 3", "line 1 has 3 numbers"), ("a 1 2\ndog 1 x", "line 2"), ("", "no vectors")],
)
def test_bad_vectors(tmp_path, content, message):
    (tmp_path / "v.txt").write_text(content)
    with pytest.raises(ValueError, match=rf"v\.txt: .*{message}.*WORD_VECTORS"):
        read_phrase_vectors(str(tmp_path / "v.txt"), ["dog"], 2)
