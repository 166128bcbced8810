"""Requests that are too large, or not in pixels, are refused before any work."""

import pytest

from detcap import Guide, SearchOptions
from detcap.modeling import branch
from tests.helpers import SHORT, assert_same_captions, picture, tiny_model

DOG = {"box": [10, 10, 40, 40], "label": "dog"}
SPECK = {"box": [0.1, 0.2, 0.6, 0.9], "label": "dog"}


@pytest.fixture(scope="module")
def encoder():
    return tiny_model().branch.request_encoder


@pytest.mark.parametrize(
    "key, entry, limit",
    [("guides", "dog", 256), ("classes", "dog", 20_000), ("detections", DOG, 10_000)],
)
def test_a_request_may_reach_its_limit_but_not_pass_it(encoder, key, entry, limit):
    request = encoder.read(picture(**{key: [entry] * limit}))
    assert limit in (len(x or ()) for x in (request.guides, request.allowed, request.given))
    with pytest.raises(ValueError, match=f'"{key}" has .* use {limit:,} at most'):
        encoder.read(picture(**{key: [entry] * (limit + 1)}))


@pytest.mark.parametrize(
    "wish",
    [
        {"detections": [SPECK]},
        {"guides": [Guide(box=(0, 0, 1, 1))]},
        {"required": [Guide("dog", box=SPECK["box"])]},
    ],
)
def test_normalised_boxes_are_refused(encoder, wish):
    with pytest.raises(ValueError, match=r"normalised to 0\.\.1"):
        encoder.read(picture(**wish))


def test_one_speck_among_real_boxes_is_a_box(encoder):
    assert len(encoder.read(picture(detections=[DOG, SPECK])).given) == 2


def test_a_search_past_the_limit_is_refused_and_a_batch_past_it_is_split(monkeypatch):
    model, asked = tiny_model(*SHORT), [picture(i, guides=["dog", "car", "bus"]) for i in range(3)]
    with pytest.raises(ValueError, match=r"CGO would follow 4,096 sentences.*3,072 of 20 words"):
        model(asked, SearchOptions(samples=1024))
    with pytest.raises(ValueError, match=r"NBT would follow 800 sentences.*638 of 100 words"):
        model([picture(required=["dog", "car", "bus"])], SearchOptions(100, max_length=100))
    whole = model(asked)
    monkeypatch.setattr(branch, "MAX_SEARCH", 2 * 4 * model.branch.options.beam_size * 21)
    for ours, expected in zip(model(asked), whole, strict=True):
        assert_same_captions(ours["captions"], expected["captions"])
    assert model.path_counts == {"fixed": 1 + 2}
