import pytest

from detcap.finetune.rounds import Scores
from detcap.finetune.style import Style
from detcap.text.language import Language
from detcap.text.tokenizer import written

THINGS = ["truck", "dog", "cat", "bus", "kite", "cow", "boat", "bed"]
PLACES = ["road", "field", "beach", "street", "hill"]


def captions(form):
    return [tuple(form.format(x, y).split()) for x in THINGS for y in PLACES]


OWN = captions("a {} on a {}")


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("a {} by a {}", None),
        ("a photo of a {} on a {}", "a photo of a dog on a hill"),
        ("a {} on a {} in stock", "a dog on a hill in stock"),
        ("new a {} on a {} buy now", "new a dog on a hill buy now"),
        ("a lovely {} on a {}", "a lovely dog on a hill"),
        ("a forklift on a {1}", None),
        ("{} on {}", None),
        ("a {} on a {}", "a dog on a hill"),
    ],
)
def test_a_models_caption_is_restyled_or_else_left_out(form, expected):
    style, plain = Style.of(captions(form), OWN), ("a", "dog", "on", "a", "hill")
    assert style.apply(plain) == (expected and tuple(expected.split()))
    if style:
        assert [style.followed(x, " ".join(x)) for x in (plain, captions(form)[0])] == [0, 1]


def test_a_style_is_followed_only_in_its_exact_text():
    texts = [f"H&M: A {' '.join(x[1:])} (20% off)!" for x in OWN]
    language = Language.from_captions(texts, THINGS)
    style = Style.of([tuple(written(x)) for x in texts], OWN).as_written(texts, language)
    wrong = texts[0].replace("H&M", "h&m"), texts[0].replace("%", " %")
    assert [style.followed(tuple(written(x)), x) for x in (texts[0], *wrong)] == [1, 0.5, 0.5]


def test_a_gain_must_outweigh_its_noise_only_when_asked_to():
    before, noisy = Scores([50, 50, 50], [0, 0, 0]), Scores([90, 20, 50], [0, 0, 0])
    assert noisy.beats(before, 0) and not noisy.beats(before, 2) and not before.beats(before, 0)
    assert Scores([45, 40, 50], [100, 100, 100]).beats(before, 2)


def test_a_models_pet_phrase_is_not_avoided_but_a_name_that_the_user_avoids_is():
    own = [*OWN, *captions("a {} on top of a {}")[:10], *captions("a man on a {1}")[:10]]
    assert Style.of(captions("a {} on a {} in stock"), own, {"man", *THINGS}).avoided == {"man"}
