"""Exported weights tell nothing of their author's machine, and load on any other."""

import pytest
import torch
import yaml

from detcap import Captioner
from detcap.checkpoint.export import export, stored_config
from detcap.utils import hub
from detcap.utils.files import file_digest
from detcap.utils.stored import read_stored
from tests.helpers import hub_file, photo


def rewritten(weights, path, change, state=(), **about):
    """A copy of a checkpoint whose config has passed through `change`."""
    stored = torch.load(weights)
    change(values := yaml.safe_load(stored["detcap"]["config"]))
    stored["detcap"] |= {"config": yaml.safe_dump(values), **about}
    stored["model"].update(state)
    torch.save(stored, path)
    return str(path)


@pytest.mark.parametrize(
    "place",
    [
        "/home/secret/a.pth",
        "https://me:secret@host/a.pth?key=secret",
        "s3://b/a.pth#secret",
        r"C:\secret\a.pth",
    ],
)
def test_no_place_travels_under_any_key(tiny_weights, tmp_path, place):
    def fill(node):
        for key, value in node.items():
            if isinstance(value, dict):
                fill(value)
            elif value in ("", []) and key not in ("HELD_OUT", "SUBSTITUTES", "CLASSES"):
                node[key] = place if value == "" else [place]

    def change(values):
        fill(values)
        values["MODEL"]["CAPTION"] |= {"DETECTOR": "", "FEATURES": "", "DETR": place}
        values["MODEL"]["OTHER"] = {"FILE": place, "NORM": "LN", "DEPTH": 3}
        values |= {"OUTPUT_DIR": place, "TRACKER": {"KEY": "secret"}}
        values["MODEL"]["OTHER"]["VECTORS"] = glove
        values["DATASETS"]["TRAIN"] = ["secret_photos"]

    glove = "https://nlp.stanford.edu/data/glove.6B.zip"
    source = rewritten(tiny_weights, tmp_path / "a.pth", change, origin=place, seen="kept")
    export(source, out := tmp_path / "a.safetensors", half=False)
    assert b"secret" not in out.read_bytes()
    assert {"FILE": "", "NORM": "LN", "DEPTH": 3, "VECTORS": glove} == stored_config(
        str(out)
    ).MODEL.OTHER
    assert read_stored(str(out))["detcap"].items() >= {"origin": "a.pth", "seen": "kept"}.items()
    ours, theirs = (Captioner.from_pretrained(x, "cpu")(photo()) for x in (out, tiny_weights))
    assert ours == theirs


@pytest.mark.parametrize("name", ["starter", "layout"])
def test_all_that_shapes_a_model_travels(name, tmp_path):
    export(name, out := tmp_path / "a.safetensors")
    ours, theirs = stored_config(str(out)), stored_config(name)
    ours.MODEL.WEIGHTS = theirs.MODEL.WEIGHTS
    assert (ours.MODEL, ours.INPUT) == (theirs.MODEL, theirs.INPUT)


@pytest.mark.parametrize(
    "key, known",
    [("DETECTOR", hub.USUAL_DETR), ("FEATURES", hub.USUAL_DINOV2), ("FEATURES", hub.USUAL_SIGLIP)],
)
def test_a_local_copy_of_a_hub_model_gets_its_name_back(tiny_weights, tmp_path, key, known):
    def exported(digest):
        def change(values):
            values["MODEL"]["CAPTION"][key] = "/home/secret/copy/"

        state = {"x._extra_state": torch.tensor(list(bytes.fromhex(digest)), dtype=torch.uint8)}
        export(
            rewritten(tiny_weights, tmp_path / "a.pth", change, state), tmp_path / "a.safetensors"
        )
        return stored_config(str(tmp_path / "a.safetensors")).MODEL.CAPTION[key]

    assert exported("00" * 32) == "./copy"
    assert exported(file_digest(hub_file(known[0]))) == f"hf://{known[0]}"


@pytest.mark.parametrize(
    "key, value",
    [
        ("MODEL.CAPTION.BEAM_SIZE", 0),
        ("MODEL.CAPTION.BEAM_SIZE", "wide"),
        ("MODEL.CAPTION.DECODER.HIDDEN_DIM", 24),
        ("MODEL.CAPTION.DECODER.NAME", "Missing"),
        ("MODEL.CAPTION.CGO.GUIDE_SOURCE", "nowhere"),
        ("MODEL.WEIGHTS", "layout"),
        ("INPUT.FORMAT", "XYZ"),
    ],
)
def test_a_value_with_which_the_model_cannot_run_is_refused(
    cli, tiny_weights, tmp_path, key, value
):
    out = tmp_path / "a.safetensors"
    assert key in cli("export", tiny_weights, out, "--set", key, value, status=2).err
    assert not out.exists()
