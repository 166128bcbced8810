"""Nothing that commit a38ffc1 released may break. Its record is in fixtures/a38ffc1/."""

import pytest
from detectron2.config import CfgNode
from safetensors.torch import load_file

from tests import released
from tests.helpers import FIXTURES, ROOT, read_json

RECORD = FIXTURES / "a38ffc1"
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def breaks(old, new):
    """The parameters on account of which a call of the old signature fails or differs today."""
    found = [x for i, x in enumerate(old) if x[1] in POSITIONAL and x[:2] != (new + old)[i][:2]]
    today = {name: default for name, _, default in new}
    open_ended = any(kind == "VAR_KEYWORD" for _, kind, _ in new)
    for name, kind, default in old:
        if name in today:
            found += [name] * (default not in (None, today[name]))
        elif kind in POSITIONAL or not open_ended:
            found.append(name)
    known = {name for name, _, _ in old}
    required = [x for x, kind, default in new if default is None and not kind.startswith("VAR")]
    return found + [name for name in required if name not in known]


def test_a_changed_signature_is_noticed():
    old = released.parameters(lambda a, b=1, *, c=2: 0)
    assert not breaks(old, released.parameters(lambda a=0, b=1, d=3, *, c=2: 0))
    for new in (
        lambda a, *, b=1, c=2: 0,
        lambda a, d=3, b=1, *, c=2: 0,
        lambda a, b=2, *, c=2: 0,
        lambda a, b=1: 0,
        lambda a, b=1, *, c=2, d: 0,
    ):
        assert breaks(old, released.parameters(new))


def test_every_exported_name_takes_its_arguments():
    old, new = read_json(RECORD / "signatures.json"), released.signatures()
    assert not old.keys() - new.keys()
    assert not {name: x for name in old if (x := breaks(old[name] or [], new[name] or []))}


def test_every_flag_is_taken():
    old, new = read_json(RECORD / "flags.json"), released.flags()
    assert not old.keys() - new.keys()
    for flag, was in old.items():
        now = new[flag]
        assert now["required"] <= was["required"] and was["default"] in (None, now["default"]), flag
        assert now["nargs"] == was["nargs"] or (was["nargs"] is None and now["nargs"] != 0), flag
        assert not now["choices"] or set(was["choices"] or [None]) <= set(now["choices"]), flag
    assert not [
        flag
        for flag, now in new.items()
        if now["required"] and flag not in old and f"{flag.split()[0]} --help" in old
    ]


def test_every_config_key_keeps_its_default():
    old, new = read_json(RECORD / "config_keys.json"), released.config_keys()
    assert {key: new.get(key) for key in old} == old


def test_a_dumped_config_loads():
    cfg = released.default_config()
    cfg.merge_from_file(RECORD / "dumped.yaml")
    stored = CfgNode.load_cfg((RECORD / "dumped.yaml").read_text())
    assert cfg.MODEL.CAPTION.HELD_OUT and cfg.SOLVER.CAPTION.PARTS == stored.SOLVER.CAPTION.PARTS
    assert cfg.MODEL.CAPTION.CGO.THRESHOLD_DATASET == stored.MODEL.CAPTION.CGO.THRESHOLD_DATASET


def test_the_projects_that_test_projects_runs_are_the_released_ones():
    old, new = read_json(RECORD / "projects.json"), released.project_hashes(ROOT)
    assert {path: new.get(path) for path in old} == old


@pytest.mark.parametrize("name", released.RUNS)
def test_a_checkpoint_resumes_and_takes_the_same_step(name, tmp_path):
    model, moves = released.next_step(RECORD / f"{name}.pth", tmp_path)
    assert released.parameter_order(model) == read_json(RECORD / "parameter_order.json")[name]
    stored = load_file(RECORD / "next_step.safetensors")[name].float()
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
