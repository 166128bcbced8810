import importlib
from argparse import Namespace
from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.structures import Instances

from detcap import Caption, Captioner, Language, Precomputed
from detcap.data.build import LAYOUT_FEATURES_REGISTRY
from detcap.data.toy import write_toy_scenes
from detcap.engine import experiment
from detcap.modeling.self_critical import Sample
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
    careful = seeing | {"MODEL.WEIGHTS": after}
    experiment.main(arguments("7_tags_careful", careful), main.StarterTrainer)
    after = "output/starter/7_tags_careful/model_final.pth"
    assert not torch.equal(
        start, torch.load(after)["model"]["caption_heads.NBT.decoder.classes.weight"]
    )
    result = Captioner.from_pretrained(after, "cpu")(photo(), detections=[])
    assert 0 < result.captions[0].confidence < 1 and result.keywords


@pytest.fixture
def claims(project):
    return project("starter", "claims", LAYOUT_FEATURES_REGISTRY)


REFERENCES = [
    "A brown dog lying next to a bowl on the street.",
    "A puppy rests with a man and a woman by a tree.",
]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("A dog laying on the side of a street near a bowl.", {}),
        ("A dog in front of a tree in a park.", {}),
        ("A dog in a bowl.", {"place": 1}),
        ("A dog with a street.", {"place": 1}),
        ("A dog on top of a street.", {"on top": 1}),
        ("A brown dog and a white bowl.", {"true colour": 1, "colour": 1}),
        ("A dog standing by a tree.", {"posture": 1}),
        ("A bowl sitting by a tree.", {}),
        ("Two people and a dog.", {}),
        ("Three people and a dog.", {"count": 1}),
        ("Two bowls.", {"count": 1}),  # there are two, but the head saw one
        ("A couple of dogs.", {"count": 1}),
        ("A man and a woman.", {"repeat": 1}),
        ("A man and a child.", {}),
        ("Trees and trees.", {"repeat": 1}),
        ("A old dog and an owner.", {"article": 1}),
    ],
)
def test_a_caption_is_charged_for_what_its_references_contradict(claims, text, expected):
    true, found = Counter(dog=1, person=2, bowl=2), Counter(dog=1, person=3, bowl=1)
    assert claims.faults(text, REFERENCES, true, found) == expected


def test_a_plural_after_an_article_is_found_however_common(claims):
    texts = ["Two signs by a sign.", "A street signs.", "A man sits on a pole."]
    reward = claims.CarefulCider([texts] * 3, ["dog"])
    assert reward.false_plurals("A street signs on a pole with a red signs.") == 2
    assert reward.false_plurals("A man sits on a pole with signs and a street sign.") == 0


def test_the_careful_reward_reads_all_references_and_charges_for_odd_words(claims):
    reward = claims.CarefulCider([["A dog with balloons.", "A balloon by a dog."]] * 200, ["dog"])
    assert [reward.odd_words(x) for x in ("A dog with balloons.", "A dog.")] == [0, 0]
    assert reward.odd_words("A balloons.") == 1 and reward.odd_words("A dog with.") == 1

    none = Instances((9, 9), gt_classes=torch.zeros(0).long(), scores=torch.zeros(0))
    none.pred_classes = none.gt_classes
    item = {"instances": none, "precomputed": Precomputed(None, none), "captions": ["A dog."]}
    item["source_captions"] = ["A dog by a kennel."]
    sample = Sample(Caption("Dog in kennel", 0, "NBT"), item, cider=2, absent=1, ungrounded=0)
    costs = 0.35 + claims.COSTS["place"] + claims.COSTS["odd"] * reward.odd_words("Dog in kennel")
    assert reward(sample) == pytest.approx(2 - costs)
