"""Requests that are too large, or not in pixels, are refused before any work."""

import pytest

from detcap import Guide
from tests.helpers import picture, tiny_model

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
