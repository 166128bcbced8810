"""Sampling against exact probabilities, and `SearchOptions` through a whole model."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from detcap import SearchOptions
from detcap.modeling.search.sampling import draw_index
from tests.helpers import (
    FIXED,
    assert_same_captions,
    captions_of,
    picture,
    tiny_model,
    with_short_left_parts,
)

HEADS = "NBT", "CGO", "UpDown"


@pytest.fixture(scope="module")
def model():
    return with_short_left_parts(tiny_model())


@pytest.mark.parametrize(
    "options, weights",
    [
        ({}, [0, 0.1, 0.5, 0, 0.15, 0.25, 0]),
        ({"temperature": 0.5}, [0, 0.01, 0.25, 0, 0.0225, 0.0625, 0]),
        ({"top_p": 0.7}, [0, 0, 0.5, 0, 0, 0.25, 0]),
        ({"top_p": 0.01}, [0, 0, 1, 0, 0, 0, 0]),
    ],
)
def test_evenly_spread_noise_gives_the_distribution(options, weights):
    noise = torch.cat([torch.arange(2000) / 2000, torch.tensor([1 - 2**-24])])
    log_probs = torch.tensor([0, 0.1, 0.5, 0, 0.15, 0.25, 0]).log().expand(len(noise), -1)
    counts = draw_index(log_probs, noise, SearchOptions(**options)).bincount(minlength=7).numpy()
    assert counts / len(noise) == pytest.approx(np.divide(weights, sum(weights)), abs=2e-3)
    assert not counts[np.equal(weights, 0)].any()


def test_the_narrowest_sampling_is_greedy_search(model):
    inputs = [picture(0, guides="dog"), picture(1)]
    sampled = model(inputs, SearchOptions(max_length=9, samples=1, top_p=1e-6))
    for ours, greedy in zip(sampled, model(inputs, SearchOptions(1, 9)), strict=True):
        assert_same_captions(ours["captions"], greedy["captions"])


def test_a_seed_repeats_an_images_samples_in_any_batch(model):
    options = SearchOptions(max_length=9, samples=4, temperature=2, seed=3)
    item = picture(guides="hot dog")
    (alone,) = model([item], options)
    among = model([picture(1, guides=["dog", "car"]), item], options)[1]
    assert_same_captions(among["captions"], alone["captions"])
    (other,) = model([item], replace(options, seed=4))
    for head in HEADS:
        texts, others = ({c.text for c in captions_of(x, head)} for x in (alone, other))
        assert len(texts) > 1 and texts != others and "<" not in "".join(texts)
    assert all("hot dog" in c.text for c in captions_of(alone, "CGO"))


def test_n_best_are_distinct_and_start_with_the_best(model):
    inputs = [picture(guides="dog", required="car")]
    best, three = (model(inputs, SearchOptions(3, 9, n_best=n))[0] for n in (1, 3))
    for head in HEADS:
        captions = captions_of(three, head)
        assert captions[0].score >= captions_of(best, head)[0].score - 1e-4
        assert captions[0].score > captions[1].score > captions[2].score
    assert all("car" in c.text for c in captions_of(three, "NBT"))


def test_n_best_differ_in_their_text_not_only_in_their_boxes(model):
    boxes = [{"box": (x, 8, x + 20, 40), "label": "dog"} for x in (0, 24, 48, 72)]
    options = SearchOptions(4, 3, n_best=4)
    with mock.patch.object(model.caption_heads["NBT"].decoder, "word_log_probs") as words:
        count = len(model.language.vocabulary)
        words.side_effect = lambda x, _: -torch.arange(count).expand(*x.shape[:2], -1) - 5.0
        captions = captions_of(model([picture(detections=boxes)], options)[0], "NBT")
    assert captions[0].groundings and len({x.text for x in captions}) == 4


def test_options_key_a_graph_but_seeds_do_not(graph_device):
    model = tiny_model(*graph_device, "MODEL.CAPTION.HEADS", ["UpDown"])
    eager = tiny_model(*graph_device, *FIXED, "MODEL.CAPTION.HEADS", ["UpDown"])
    eager.execution.cuda_graph = False
    drawn = [SearchOptions(max_length=4, samples=3, temperature=2, seed=seed) for seed in (1, 2)]
    for options in *drawn, SearchOptions(1, 4):
        ours, theirs = (x([picture()], options)[0]["captions"] for x in (model, eager))
        assert_same_captions(ours, theirs)
    assert len(model.graphs) == 2


def test_what_cannot_be_searched_is_refused(model):
    with pytest.raises(ValueError, match="need the beam search"):
        model([picture(required="dog")], SearchOptions(samples=2))
    with pytest.raises(ValueError, match="max_length is 1, but a guide has 2 words"):
        model([picture(guides="hot dog")], SearchOptions(max_length=1))
