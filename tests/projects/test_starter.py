import importlib
from argparse import Namespace

import numpy as np
import pytest
import torch

from detcap import Captioner, Language
from detcap.data.build import LAYOUT_FEATURES_REGISTRY
from detcap.data.toy import write_toy_scenes
from detcap.engine import experiment
from tests.helpers import ROOT, photo
from tests.open_models import save_siglip


@pytest.fixture
def simulated(project):
    return project("starter", "simulated_features", LAYOUT_FEATURES_REGISTRY)


def test_the_errors_are_those_of_fits_that_left_each_photo_out(simulated):
    rng = np.random.default_rng(0)
    inputs, targets, root = (rng.normal(size=x) for x in ((12, 20), (12, 3), (20, 20)))
    prior = root @ root.T / 20

    def fit(x, y):
        return np.linalg.solve(x.T @ x + np.linalg.inv(prior), x.T @ y)

    weights, errors = simulated.ridge(*map(torch.from_numpy, (inputs, targets, prior)))
    np.testing.assert_allclose(weights, fit(inputs, targets), atol=1e-6)
    for i in range(12):
        weights = fit(np.delete(inputs, i, 0), np.delete(targets, i, 0))
        np.testing.assert_allclose(errors[i], targets[i] - inputs[i] @ weights, atol=1e-6)


def test_draws_have_the_mean_and_spread_of_photos_with_such_captions(simulated):
    places = torch.randint(2, (2000,))
    features = torch.randn(2000, 2) + places[:, None] * torch.tensor([6, 0]) + 1
    captions = [[f"A dog in the {('snow', 'park')[place]}."] for place in places]
    language = Language.from_captions(captions, ["dog"])
    bridge = simulated.Bridge(language, simulated.word_ids(language, captions), features)
    for text, mean in ("a dog in the snow", (1, 1)), ("the dog in a park", (7, 1)):
        draws = bridge.draw(simulated.word_ids(language, [[text]] * 1500), noise=1)
        np.testing.assert_allclose(draws.mean(0), mean, atol=0.2)
        np.testing.assert_allclose(draws.std(0), 1, rtol=0.1)
    assert bridge([[]]).isfinite().all()


@pytest.mark.slow
def test_the_recipe_runs_from_layouts_to_a_model_that_rates_its_captions(
    simulated, tmp_path, monkeypatch
):
    write_toy_scenes(tmp_path, train=12, val=4, test=1)
    monkeypatch.chdir(tmp_path)
    main, fit_tagger = map(importlib.import_module, ("main", "fit_tagger"))
    monkeypatch.setattr(fit_tagger, "STEPS", 30)
    files = {"IMAGES": "images", "CAPTIONS": "captions_{}.json", "INSTANCES": "instances_{}.json"}
    names = {part: f"toy_recipe_{part}" for part in ("train", "val")}
    declared = [
        {"NAME": name, **{key: x.format(part) for key, x in files.items()}}
        for part, name in names.items()
    ]
    usual = {"DATASETS.ROOT": str(tmp_path), "DATASETS.DECLARE": declared, "MODEL.DEVICE": "cpu"}
    usual |= {"DATASETS.TRAIN": [names["train"]], "DATASETS.DETECTION_FILES_TEST": ()}
    usual |= {"SOLVER.MAX_ITER": 2, "SOLVER.WARMUP_ITERS": 1, "DATASETS.TEST": ()}
    usual |= {"MODEL.CAPTION.MIN_WORD_COUNT": 1, "MODEL.CAPTION.DECODER.HIDDEN_DIM": 20}
    seeing = {"MODEL.CAPTION.FEATURES": str(save_siglip(tmp_path / "siglip"))}
    seeing |= {"DATASETS.TRAIN_LAYOUTS": [names["train"]], "MODEL.CAPTION.TAGGER.WORDS": 20}
    seeing |= {"MODEL.CAPTION.TAGGER.HIDDEN_DIM": 8, "INPUT.MIN_SIZE_TEST": 64}

    def arguments(stage, options):
        opts = [x for pair in (usual | options).items() for x in pair]
        path = str(ROOT / "configs" / "starter" / f"{stage}.yaml")
        return Namespace(config_file=path, opts=opts, resume=False, eval_only=False)

    experiment.main(arguments("1_layouts", {}), main.StarterTrainer)
    first = {"MODEL.WEIGHTS": "output/starter/1_layouts/model_final.pth"}
    with pytest.raises(ValueError, match="hold no tagger"):
        experiment.main(arguments("4_tags", seeing | first), main.StarterTrainer)
    val = {"DATASETS.TEST": [names["val"]], "MODEL.CAPTION.SOURCE": "ground_truth"}
    fit_tagger.main(arguments("4_tags", seeing | first | val))
    for stage in "4_tags", "5_tags_cgo":
        experiment.main(arguments(stage, seeing), main.StarterTrainer)

    before, after = (f"output/starter/{x}/model_final.pth" for x in ("4_tags", "5_tags_cgo"))
    old, new = (torch.load(path)["model"] for path in (before, after))
    assert all(
        torch.equal(x, new[key]) for key, x in old.items() if "NBT" in key or "tagger" in key
    )
    start, learned = (new[f"caption_heads.{x}.classes.weight"] for x in ("NBT.decoder", "CGO.left"))
    assert 0 < (start - learned).abs().max() < 0.05
    result = Captioner.from_pretrained(after, "cpu")(photo(), detections=[])
    assert 0 < result.captions[0].confidence < 1 and result.keywords
