import argparse
import json
import os
import subprocess
import sys

import pytest

from detcap.utils import outputs
from detcap.utils.files import remove_partial, suffixed, write_whole
from detcap.utils.outputs import Output, check_arguments, check_outputs
from detcap.visualization.drawings import save_drawing
from detcap.visualization.gallery import open_gallery
from tests.helpers import ROOT, photo, tiny_config

FIXTURES = ROOT / "tests/fixtures"
KINDS = "AUDIT SCORES SPLIT TABLE METRICS RECORDS EXPORT RUN_CONFIG GALLERY DRAWING"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Files, each with the one kind that may replace it."""
    folder = tmp_path_factory.mktemp("samples")
    texts = [
        ("AUDIT", json.dumps({"a": {"counts": {}, "faults": {}}})),
        ("SCORES", json.dumps({"version": 1, "images": 2, "tokenizer": "", "files": {}})),
        ("TABLE", json.dumps({"version": 1, "weights": "", "rows": {}})),
        ("METRICS", '{"iteration": 19}\n{"iter'),
        ("RUN_CONFIG", tiny_config().dump()),
        (None, "_BASE_: x.yaml\nMODEL:\n  CAPTION: {}\n"),
        (None, json.dumps({"images": [], "annotations": []})),
        (None, json.dumps({"a.jpg": {"caption": "a dog"}})),
        (None, json.dumps({"file": "a.jpg", "captions": ["a dog"]})),
        (None, "<!doctype html><title>Holidays</title>"),
        (None, "[" * 10_000),
    ]
    found = {folder / str(number): kind for number, (kind, _) in enumerate(texts)}
    for path, (_, text) in zip(found, texts, strict=True):
        path.write_text(text)
    with open_gallery(folder / "g"):
        save_drawing(photo(), folder / "d")
    photo().save(folder / "unsigned", "PNG", compress_level=3)
    found |= {folder / "g": "GALLERY", folder / "d": "DRAWING", folder / "unsigned": "DRAWING"}
    for path in folder / "x.png", folder / "x.jpg":
        photo().save(path)
        found[path] = None
    return found | {
        FIXTURES / "split_robust_v1.json": "SPLIT",
        FIXTURES / "split_held-out_v1.json": "SPLIT",
        FIXTURES / "export_v1.safetensors": "EXPORT",
        FIXTURES / "records_v0.jsonl": "RECORDS",
        FIXTURES / "checkpoint_v1.pth": None,
    }


@pytest.mark.parametrize("name", KINDS.split())
def test_each_kind_knows_its_own_files_and_no_others(samples, name):
    found = [path for path in samples if getattr(outputs, name).matches(path)]
    assert found == [path for path, kind in samples.items() if kind == name]


@pytest.mark.parametrize("route", ["same", "dots", "symbolic", "hard", "folder"])
def test_an_input_is_refused_by_any_route_even_if_of_the_right_kind(tmp_path, route):
    (source := tmp_path / "in.json").write_bytes((FIXTURES / "split_robust_v1.json").read_bytes())
    (tmp_path / "symbolic").symlink_to(source)
    (tmp_path / "linked").symlink_to(tmp_path)
    os.link(source, tmp_path / "hard")
    names = {"same": "in.json", "dots": "new/../in.json", "folder": "linked/in.json"}
    args = argparse.Namespace(out=f"{tmp_path}/{names.get(route, route)}", opts=[])
    check_arguments(args, out=outputs.SPLIT)
    args.opts = ["KEY", str(source)]
    with pytest.raises(ValueError, match=r"--out would write .* is the input .*in\.json"):
        check_arguments(args, out=outputs.SPLIT)


def test_outputs_that_cannot_be_written_are_refused_by_name(tmp_path):
    def check(*paths):
        check_outputs([Output("--html", path, outputs.GALLERY) for path in paths], [])

    (tmp_path / "empty").touch()
    check(tmp_path / "empty", tmp_path / "new/g.html", os.devnull)
    assert os.listdir(tmp_path) == ["empty"]
    for paths, message in {
        (tmp_path,): "is a folder",
        (tmp_path / "a", tmp_path / "b/../a"): "writes too",
        (tmp_path / "empty/g.html",): r"g\.html: Not a directory",
        (tmp_path / ("x" * 300),): "xxx: File name too long",
    }.items():
        with pytest.raises((OSError, ValueError), match=message):
            check(*paths)


def test_only_a_killed_writers_partial_file_is_removed(tmp_path):
    code = (
        "import runpy, sys\n"
        "with runpy.run_path(sys.argv[1])['write_whole'](sys.argv[2]): input('writing\\n')"
    )
    command = [sys.executable, "-c", code, ROOT / "detcap/utils/files.py", tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        remove_partial(tmp_path)
        assert len(list(tmp_path.glob(".*.part"))) == 1
        process.kill()
    with write_whole(tmp_path / "ours") as file:
        check_outputs([Output("--html", tmp_path / "g.html", outputs.GALLERY)], [])
        file.write(b"whole")
    assert os.listdir(tmp_path) == ["ours"]


def test_long_names_stay_apart_and_within_the_limit():
    names = [suffixed(f"{'é' * 125}{end}", ".png") for end in ("a", "abc", "abd")]
    assert names[0].endswith("éa.png") and len(set(names)) == 3
    assert all(len(name.encode()) <= 255 and name.endswith(".png") for name in names)
