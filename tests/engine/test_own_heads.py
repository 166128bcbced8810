"""Subclasses of NBT and CGO, under other names, are treated as the originals are."""

import pytest

from detcap import CAPTION_HEADS_REGISTRY, CGO, NBT, Captioner, CaptionTrainer
from tests.helpers import HEADS, assert_same_captions, photo, start, tiny_config, tiny_model


@CAPTION_HEADS_REGISTRY.register()
class Pointing(NBT):
    pass


@CAPTION_HEADS_REGISTRY.register()
class Guided(CGO):
    pass


@pytest.mark.parametrize(
    "options, head",
    [
        ({"require": "car"}, "Pointing"),
        ({"guide": "hot dog"}, "Guided"),
        ({"each_object": 2, "beam": 1}, "Guided"),
        ({"head": "guided"}, "Guided"),
    ],
)
def test_a_captioner_takes_them(options, head):
    own, usual = (
        Captioner(tiny_model(HEADS, names), tiny_config())
        for names in (["Pointing", "Guided"], ["NBT", "CGO"])
    )
    captions = own(photo(), **options).captions
    assert {caption.head for caption in captions} == {head}
    options = {"head": "cgo"} if "head" in options else options
    assert_same_captions(captions, usual(photo(), **options).captions)


def test_a_twin_gets_the_same_scores(make_cfg):
    cfg = make_cfg(HEADS, ["NBT", "Pointing"], "MODEL.CAPTION.NBT.CONSTRAINTS", 2)
    cfg.MODEL.CAPTION.SOURCE = "ground_truth"
    model = CaptionTrainer.build_model(cfg)
    model.caption_heads["Pointing"].load_state_dict(model.caption_heads["NBT"].state_dict())
    results = CaptionTrainer.test(cfg, model)
    families = [name for name in results if not name.endswith("_Pointing")]
    assert {"caption", "grounding"} <= set(families) and results["caption"]["BLEU-1"] > 0
    for family in families:
        assert results[f"{family}_Pointing"] == pytest.approx(results[family], nan_ok=True)


def test_a_subclass_of_cgo_gets_thresholds(make_cfg):
    cfg = make_cfg(HEADS, ["CGO", "Guided"], "SOLVER.MAX_ITER", 1)
    cfg.MODEL.CAPTION.CGO.THRESHOLD_DATASET = cfg.DATASETS.TEST[0]
    start(cfg).train()
    heads = CaptionTrainer.load_trained(cfg, resume=True).caption_heads
    usual, own = (heads[name].classifier.thresholds for name in ("CGO", "Guided"))
    assert (own != 0.5).all() and (usual != 0.5).all() and (own != usual).all()
