import numpy as np
import pytest
import torch

from detcap.data.build import LAYOUT_FEATURES_REGISTRY
from detcap.structures import Precomputed


@pytest.fixture
def simulated_features(project):
    return project("starter", "simulated_features", LAYOUT_FEATURES_REGISTRY)


def test_the_errors_are_those_of_fits_that_left_each_photo_out(simulated_features, monkeypatch):
    monkeypatch.setattr(simulated_features, "_PENALTIES", np.array([0.5]))
    rng = np.random.default_rng(0)
    inputs, targets = (x - x.mean(0) for x in (rng.normal(size=(12, 20)), rng.normal(size=(12, 3))))
    penalty = 0.5 * (inputs**2).sum() / 12

    def fit(x, y):
        centred = x - x.mean(0)
        weights = np.linalg.solve(centred.T @ centred + penalty * np.eye(20), centred.T @ y)
        return weights, y.mean(0) - x.mean(0) @ weights

    weights, errors = simulated_features._ridge(inputs, targets)
    np.testing.assert_allclose(weights, fit(inputs, targets)[0], atol=1e-9)
    for i in range(12):
        weights, offset = fit(np.delete(inputs, i, 0), np.delete(targets, i, 0))
        np.testing.assert_allclose(errors[i], targets[i] - inputs[i] @ weights - offset, atol=1e-9)


def test_draws_have_the_mean_and_spread_of_photos_with_such_captions(simulated_features):
    rng = np.random.default_rng(0)
    places = rng.integers(2, size=400)
    features = rng.normal(size=(400, 2)) * (0.5, 2) + np.outer(places, (6, 0)) + 1
    records = [
        {"file_name": i, "captions": [f"A dog in the {('snow', 'park')[place]}."]}
        for i, place in enumerate(places)
    ]

    class Cache(dict):
        def read(self, photo):
            return Precomputed(torch.tensor(self[photo])[:, None, None], None), None

    simulator = LAYOUT_FEATURES_REGISTRY.get("FeatureSimulator")(
        records, Cache(enumerate(features))
    )
    np.random.seed(0)
    for text, mean in ("a dog in the snow", (1, 1)), ("a zebra dog in the park", (7, 1)):
        draws = np.stack([simulator([text]) for _ in range(1500)])
        np.testing.assert_allclose(draws.mean(0), mean, atol=0.3)
        np.testing.assert_allclose(draws.std(0), (0.5, 2), rtol=0.15)
    assert simulator([]).isfinite().all()
