"""Each metric on a case that was worked out on paper."""

from collections import Counter

import numpy as np
import pytest
from detectron2.structures import BoxMode
from pycocoevalcap.cider.cider import Cider

from detcap import Caption, Grounding
from detcap.evaluation import mentions, novel, uncertainty
from detcap.evaluation.families import ObjectSettings
from detcap.evaluation.mentions import Captioned
from detcap.evaluation.scores import Scorer
from detcap.text.lexicon import build_lexicon
from tests.helpers import read_json
from tests.paper_data import CATEGORIES

CLASSES = [category["name"] for category in CATEGORIES]
LEXICON = build_lexicon(CLASSES)
LEFT, RIGHT = (0, 0, 10, 10), (20, 0, 30, 10)


def image(boxed, references, *captions):
    boxes = [
        {"category_id": CLASSES.index(name), "bbox": box, "bbox_mode": BoxMode.XYXY_ABS}
        for name, box in (x if isinstance(x, tuple) else (x, LEFT) for x in boxed)
    ]
    captions = [x if isinstance(x, Caption) else Caption(x, 0, "") for x in captions]
    return Captioned({"captions": references, "annotations": boxes}, captions)


def pointing(*words):
    return Caption("", 0, "", [Grounding(name, (0, 0), name, box, None) for name, box in words])


def test_chair():
    images = [
        image(["dog"], ["a dog on a sofa"], "a puppy on a couch"),  # true by box and by reference
        image(["dog"], ["a dog"], "two cats and a cat near a dog"),  # two false of three
        image(["hot dog"], ["lunch"], "hot dogs"),
        image([], ["a view"], "a sunny day"),
    ]
    assert mentions.chair(images, LEXICON) == pytest.approx({"CHAIRs": 25, "CHAIRi": 100 * 2 / 6})


def test_chairs_special_phrases_with_nbts_word_list(shared):
    lexicon = build_lexicon(CLASSES, str(shared / "splits/nbt/coco_class_name.txt"))
    cases = {
        "a baby elephant and an adult zebra": ["elephant", "zebra"],
        "a baby near passenger jets": ["person", "airplane"],
        "home plate by the train tracks": [],
        "a toilet with its seat up": ["toilet"],
    }
    for text, expected in cases.items():
        assert [CLASSES[c] for c in mentions.named(text, lexicon)] == expected


def test_a_given_word_list_is_read_as_chairs_script_reads_it(tmp_path):
    lines = "person, baby, passenger", "chair, seat", "oven, stove, stove top oven", "skis, ski"
    (path := tmp_path / "synonyms.txt").write_text("\n".join(lines))
    lexicon = build_lexicon(CLASSES, str(path))
    given = ObjectSettings(CLASSES, lexicon, chosen=True).chair_lexicon
    cases = {
        "a bus stop by a train station": ["bus", "train"],
        "a ski slope and train tracks": ["skis"],
        "two persons with sheeps": ["person", "sheep"],
        "toilets with seats": ["toilet"],
        "babies elephants and a passenger train": ["elephant", "train"],
        "a stove top oven": ["oven", "oven"],
    }
    for text, expected in cases.items():
        assert [CLASSES[c] for c in mentions.named(text, given)] == expected
    assert not mentions.named("a bus stop", ObjectSettings(CLASSES, LEXICON).chair_lexicon)


def test_chair_is_left_out_where_it_has_nothing_to_count(caplog):
    assert mentions.chair([image(["dog"], ["a dog"], "a view")], LEXICON) == {"CHAIRs": 0}
    assert mentions.chair([image(["dog"], ["ein Hund"], "eine Katze")], LEXICON) == {}
    assert "--synonyms" in caplog.text


def training_pairs(**with_person):
    counts = {(0, CLASSES.index(name)): count for name, count in with_person.items()}
    return mentions.TrainingPairs(Counter(counts), LEXICON)


def test_a_pair_that_leaked_into_training_counts_only_for_want_of_another():
    both = ["person", "dog"], ["a man with a dog"]
    three = ["person", "dog", "kite"], ["a man with a dog and a kite"]
    images = [image(*both, "a boy and a dog"), image(*three, "a boy and a dog")]
    expected = {"accuracy": 50, "images": 2, "images without a pair": 0}
    assert mentions.robust_accuracy(images, training_pairs(dog=1)) == expected


def test_robust_accuracy(caplog):
    truth = ["person", "dog", "kite"], ["a man with a dog and a kite"]
    images = [
        image(*truth, "puppies and kites"),
        image(*truth, "a man with a dog"),  # only the pair that training had
        image(["person", "dog", "kite"], ["a man with a dog"], "a dog and a kite"),  # not mentioned
    ]
    expected = {"accuracy": 50, "images": 2, "images without a pair": 1}
    assert mentions.robust_accuracy(images, training_pairs(dog=50)) == expected
    assert "1 of 3 images" in caplog.text and "TEST.LEXICON" in caplog.text


def test_coverage_counts_only_what_is_there_and_averages_classes():
    sets = [
        (image(["dog", "dog", "cup"], []).truth, ["a dog", "a puppy and a mug", "a bus"]),
        (image(["dog", "kite"], []).truth, ["a cup"]),
    ]
    averages, recalls = mentions.coverage(sets, LEXICON)
    assert {CLASSES[c]: x for c, x in recalls.items()} == {"dog": 0.5, "kite": 0, "cup": 1}
    assert averages == {"Avg.Num": 1, "Avg.R": 0.5}


def test_uniqueness_is_per_guide():
    texts = {"dog": "aab", "cat": "ccc", "cup": "d"}  # the cup had no other objects for S
    captions = [Caption(x, 0, "", guide=guide) for guide in texts for x in texts[guide]]
    assert mentions.uniqueness([image([], [], *captions)]) == {"Uniq": 1.5}


def test_slots_need_the_class_and_more_than_half_of_the_union():
    words = ("dog", (0, 0, 10, 5.1)), ("dog", (0, 0, 10, 5)), ("dog", RIGHT), ("cat", RIGHT)
    images = [image([("dog", LEFT), ("cat", RIGHT)], [], pointing(*words)), image([], [], "view")]
    expected = {"slots per caption": 2, "slots on a true box": 50}
    assert mentions.slot_accuracy(images, CLASSES) == expected


def test_f1all_and_f1loc():
    dog, cat, cup = (CLASSES.index(name) for name in ("dog", "cat", "cup"))
    case = image(
        [], ["a dog and a cat", "a dog by a cup", "a dog"], pointing(("dog", LEFT), ("cat", LEFT))
    )
    case.truth["phrases"] = [
        [{"category": dog, "box": LEFT}],  # the cat is in the text, unmarked, so it is skipped
        [{"category": dog, "box": RIGHT}, {"category": cup, "box": LEFT}],
        [{"category": cat, "box": LEFT}],
    ]
    # Three classes are marked. Precision: dog 1/2 (skipped once), cat 1/2, or 1/1 for F1loc.
    # Recall: dog 1/2, cat 1/1, cup 0/1, or not counted for F1loc.
    expected = {"F1all": 200 * (1 / 3 * 0.5) / (1 / 3 + 0.5), "F1loc": 50}
    assert mentions.phrase_f1([case], CLASSES, LEXICON) == pytest.approx(expected)


def test_the_novel_word_lists_are_the_benchmarks(shared):
    theirs = read_json(shared / "splits/novel_word_synonyms.json")
    ours = {name.split()[-1]: sorted(words.split()) for name, words in novel._WORDS.items()}
    assert ours == {name: sorted(words) for name, words in theirs.items()}


def test_novel_f1_and_domains():
    references = {
        1: ["a red bus stops", "traffic"],
        2: ["Busses, parked in rows."],
        3: ["two minibuses"],
        4: ["a sofa in a room"],
        5: ["a dog runs"],
    }
    written = {1: "a bus stops", 2: "cars in rows", 3: "two bus", 4: "a room", 5: "a dog runs"}
    held_out = {name: CLASSES.index(name) for name in ("bus", "couch")}
    f1, _, domains = novel.novel_f1(references, written, held_out, LEXICON)
    assert domains == {"bus": [1, 2], "couch": [4]}
    assert [f1[f"{key} bus"] for key in ("F1", "TP", "FP", "FN")] == [50, 1, 1, 1]
    assert (f1["F1 couch"], f1["F1"]) == (0, 25)

    def cider(texts):
        plain = {
            i: [x.lower().replace(",", "").rstrip(".") for x in y] for i, y in references.items()
        }
        return 100 * Cider().compute_score(plain, {i: [x] for i, x in texts.items()})[1]

    scorer, each = Scorer(references, ["CIDEr"]), cider(written)
    assert novel.domain_scores(scorer, written, domains) == pytest.approx(
        {
            "out-of-domain CIDEr": (each[:2].mean() + each[3]) / 2,
            "in-domain CIDEr": each[[2, 4]].mean(),
        }
    )
    each = cider(written | {1: "a bus stops bus", 2: "cars in rows bus", 4: "a room couch"})
    (appended,) = novel.appended_cider(scorer, written, domains).values()
    assert appended == pytest.approx((each[:2].mean() + each[3]) / 2)


def test_references_and_captions_have_their_own_words():
    references = {1: ["two buses"], 2: ["a racquet"], 3: ["a bus/taxi lane"], 4: ["my puppy"]}
    written = {1: "buses", 2: "a racquet", 3: "a bus.", 4: "dogs"}
    held_out = {name: CLASSES.index(name) for name in ("bus", "tennis racket", "dog")}
    f1, _, domains = novel.novel_f1(references, written, held_out, LEXICON)
    assert domains == {"bus": [1, 3], "tennis racket": [], "dog": [4]}
    assert [f1[key] for key in ("TP bus", "FN bus", "FP tennis racket", "F1 dog")] == [1, 1, 1, 100]


def test_a_class_that_no_one_names_does_not_lower_a_perfect_f1(caplog):
    held_out = {name: CLASSES.index(name) for name in ("bus", "zebra")}
    f1, ends, _ = novel.novel_f1({1: ["a bus"]}, {1: "a bus"}, held_out, LEXICON)
    assert f1["F1"] == ends["F1 low"] == 100 and "F1 zebra" not in f1 and "zebra" in caplog.text
    assert "F1" not in novel.novel_f1({1: ["a dog"]}, {1: "a dog"}, held_out, LEXICON)[0]


def test_f1_intervals_agree_with_resampling_the_images():
    rng = np.random.default_rng(0)
    true = rng.random((600, 2)) < [0.3, 0.1]
    said = true ^ (rng.random((600, 2)) < 0.08)
    drawn = rng.integers(600, size=(2000, 600))
    f1 = 200 * (true & said)[drawn].sum(1) / (true[drawn].sum(1) + said[drawn].sum(1))
    expected = [np.percentile(x, [2.5, 97.5]) for x in (*f1.T, f1.mean(1))]
    found = uncertainty.f1_intervals(true & said, true.astype(int) + said)
    assert found == pytest.approx(np.array(expected), abs=1)


def test_intervals_agree_with_normal_theory_and_pairing_narrows_them():
    rng = np.random.default_rng(0)
    first = rng.normal(80, 40, 900)
    second = first - rng.normal(1, 3, 900)
    half = 1.96 * first.std() / 30
    expected = {"low": first.mean() - half, "high": first.mean() + half}
    assert uncertainty.interval(dict(enumerate(first))) == pytest.approx(expected, abs=0.25)

    found = uncertainty.compare(dict(enumerate(first)), dict(reversed(list(enumerate(second)))))
    assert found["difference"] == pytest.approx((first - second).mean())
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 * 3 / 30, rel=0.15)
    assert found["p"] < 0.01 and uncertainty.compare({1: 2, 2: 5}, {1: 2, 2: 5})["p"] == 1
