"""What users stored with each release opens, and means the same. fixtures/ has the records."""

import pytest
from detectron2.config import CfgNode
from safetensors.torch import load_file

from tests import released
from tests.helpers import FIXTURES, hub_file, read_json, shipped_with

RECORD = FIXTURES / "a38ffc1"


def test_every_config_key_keeps_its_default():
    old, new = read_json(RECORD / "config_keys.json"), released.config_keys()
    changed = {"MODEL.CAPTION.TOKENIZER": "'written'"}  # with an upgrade step in the changelog
    assert {key: new.get(key) for key in old} == old | changed


def test_a_dumped_config_loads():
    cfg = released.default_config()
    cfg.merge_from_file(RECORD / "dumped.yaml")
    stored = CfgNode.load_cfg((RECORD / "dumped.yaml").read_text())
    assert cfg.MODEL.CAPTION.HELD_OUT and cfg.SOLVER.CAPTION.PARTS == stored.SOLVER.CAPTION.PARTS
    assert cfg.MODEL.CAPTION.CGO.THRESHOLD_DATASET == stored.MODEL.CAPTION.CGO.THRESHOLD_DATASET


@pytest.mark.parametrize("name", released.RUNS)
@pytest.mark.parametrize("release", ["a38ffc1", "d006d88"])
def test_a_checkpoint_resumes_and_takes_the_same_step(release, name, tmp_path):
    record = FIXTURES / release
    model, moves = released.next_step(record / f"{name}.pth", tmp_path)
    assert released.parameter_order(model) == read_json(record / "parameter_order.json")[name]
    stored = load_file(record / "next_step.safetensors")[name].float()
    expected = stored.split([len(move) for move in moves.values()])
    assert sum(bool(x.any()) for x in expected) > 50
    for (key, ours), theirs in zip(moves.items(), expected, strict=True):
        # Adam turns rounding noise in a near-zero gradient into a visible step.
        assert (ours - theirs).abs().mean() <= 0.01 * theirs.abs().mean() + 1e-6, key


def assert_close(found, expected):
    """The same in all that was recorded, up to rounding."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_close(found[key], value)
        assert bool(found) == bool(expected)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    else:
        assert found == pytest.approx(expected, abs=0.02)


def test_the_starter_writes_the_same_captions_and_boxes(old_starter):
    expected = read_json(RECORD / "starter.json")
    found = released.starter_captions(old_starter, released.portrait(), "tie")
    assert_close(found, expected["grace_hopper.jpg"])


@pytest.mark.parametrize("name, guide", released.COCO_PHOTOS.items())
def test_the_starter_does_so_on_coco_photos(shared, old_starter, name, guide):
    found = released.starter_captions(old_starter, shared / "coco-sample/images" / name, guide)
    assert_close(found, read_json(RECORD / "starter.json")[name])


@pytest.mark.parametrize("name", ["starter", "layout"])
def test_the_models_that_it_shipped_write_the_same_captions_and_boxes(shared, tmp_path, name):
    if name == "starter":
        hub_file("facebook/dinov2-small")
    captioner = shipped_with("d006d88", name.replace("starter", "model"), tmp_path)
    expected = read_json(FIXTURES / "d006d88" / f"{name}.json")
    for photo, guide in released.COCO_PHOTOS.items():
        found = released.starter_captions(captioner, shared / "coco-sample/images" / photo, guide)
        assert_close(found, expected[photo])
