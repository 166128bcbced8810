import dataclasses

import numpy as np
import pytest

from detcap import SearchOptions


@pytest.mark.parametrize(
    "options, message",
    [
        ({"beam_size": 0}, "beam_size is 0; it must be from 1 to 10000"),
        ({"beam_size": 2.5}, "whole number"),
        ({"max_length": True}, "whole number"),
        ({"temperature": "1"}, "must be a number"),
        ({"length_bonus": float("nan")}, "length_bonus is nan"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"n_best": 4}, "beam_size must be at least that"),
        ({"n_best": 2, "samples": 2}, "give one"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        SearchOptions(**options)


def test_equal_options_are_one_frozen_key():
    options = SearchOptions(np.int64(2), length_bonus=1)
    assert repr(options) == repr(SearchOptions(2, length_bonus=1.0))
    assert len({options, SearchOptions(2, length_bonus=1.0), SearchOptions(2)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.beam_size = 5
