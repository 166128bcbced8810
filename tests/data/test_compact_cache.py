import shutil

import numpy as np
import pytest
import torch

from detcap.batching.detections import no_detections
from detcap.data.cache import FeatureCache
from detcap.structures import Precomputed
from tests.helpers import FIXTURES


@pytest.mark.parametrize("shape", [(2048, 25, 34), (3, 3, 5), (0, 1, 1)])
def test_values_are_within_half_a_step_in_an_eighth_of_the_space(tmp_path, shape):
    (photo := tmp_path / "photo").write_text("any bytes")
    feature = (torch.randn(shape) * torch.arange(shape[0]).view(-1, 1, 1) / 100).half().float()
    cache = FeatureCache(str(tmp_path / "cache"), {}, compact=True)
    with cache.writer() as add:
        add(str(photo), Precomputed(feature, no_detections((8, 8))), (8, 8))
    cache.reload()
    spread = feature.amax((1, 2), True) - feature.amin((1, 2), True)
    assert ((cache.read(str(photo))[0].feature - feature).abs() <= 0.17 * spread).all()
    size = next(cache.folder.glob("*.data")).stat().st_size
    assert size == cache.entry_bytes(np.roll(shape, -1), 0) <= 0.13 * 2 * 2048 * 25 * 34


def test_format_2_opens_and_is_never_taken_for_format_1(tmp_path):
    """Never regenerate this fixture: it stands for what users have stored."""
    folder = shutil.copytree(FIXTURES / "cache_v2", tmp_path / "cache")
    entry, original = FeatureCache(str(folder), {}, True).read(str(folder / "photo.png"))
    feature, found = entry.feature, entry.instances
    assert feature.tolist() == [[[0, 1, 2], [3, 3, 0]], [[-4, 2, 0], [-2, -4, 2]]]
    assert (original, found.scores.tolist()) == ((4, 6), [0.75])
    with pytest.raises(ValueError, match="COMPACT_CACHE"):
        FeatureCache(str(folder), {})
