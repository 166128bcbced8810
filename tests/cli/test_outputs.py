import argparse
import os
import subprocess
import sys

import pytest

from detcap.cli.outputs import check_arguments, check_outputs
from detcap.utils.files import remove_partial, suffixed, write_whole
from detcap.visualization.drawings import save_drawing
from tests.helpers import ROOT, photo


def check(*paths, inputs=(), overwrite=False):
    check_outputs([("--html", path) for path in paths], inputs, overwrite)


def test_overwrite_replaces_any_file_but_an_input_or_a_photo(tmp_path):
    (tmp_path / "labels").mkdir()
    for name in "notes.html", "labels/a.txt", "damaged.JPG":
        (tmp_path / name).write_text("mine")
    save_drawing(photo(), tmp_path / "drawn.png")
    photo().save(tmp_path / "unsigned.png")
    photo().save(tmp_path / "no_suffix", "JPEG")
    for name in "notes.html", "drawn.png":
        check(tmp_path / name, overwrite=True)
        with pytest.raises(FileExistsError, match="pass --overwrite"):
            check(tmp_path / name)
    for name in "unsigned.png", "no_suffix", "damaged.JPG":
        with pytest.raises(FileExistsError, match="is a photo"):
            check(tmp_path / name, overwrite=True)
    check(tmp_path / "labels/new.json", inputs=[tmp_path / "labels"])
    with pytest.raises(ValueError, match="in the input folder"):
        check(tmp_path / "labels/a.txt", inputs=[tmp_path / "labels"], overwrite=True)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_rewritten_file_has_its_mode_from_the_first_byte(tmp_path, mode):
    (path := tmp_path / "a").touch()
    path.chmod(mode)
    with write_whole(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


@pytest.mark.parametrize("route", ["same", "dots", "symbolic", "hard", "folder"])
def test_an_input_is_refused_by_any_route(tmp_path, route):
    (source := tmp_path / "in.json").write_text("{}")
    (tmp_path / "symbolic").symlink_to(source)
    (tmp_path / "linked").symlink_to(tmp_path)
    os.link(source, tmp_path / "hard")
    names = {"same": "in.json", "dots": "new/../in.json", "folder": "linked/in.json"}
    args = argparse.Namespace(out=f"{tmp_path}/{names.get(route, route)}", opts=[], overwrite=True)
    check_arguments(args, "out")
    args.opts = ["KEY", str(source)]
    with pytest.raises(ValueError, match=r"--out would write .* is the input .*in\.json"):
        check_arguments(args, "out")


@pytest.mark.parametrize("argument", ["config_file", "detector_config"])
def test_the_bases_of_a_config_are_inputs(tmp_path, argument):
    (tmp_path / "sub").mkdir()
    (tmp_path / "own.yaml").write_text("_BASE_: [nbt_R101.yaml, sub/middle.yaml]")
    (tmp_path / "sub/middle.yaml").write_text("_BASE_: ../base.yaml")
    (base := tmp_path / "base.yaml").write_text("_BASE_: own.yaml")  # a circle must end
    args = argparse.Namespace(out=base, overwrite=True, **{argument: f"{tmp_path}/own.yaml"})
    with pytest.raises(ValueError, match=r"is the input .*base\.yaml"):
        check_arguments(args, "out")


def test_outputs_that_cannot_be_written_are_refused_by_name(tmp_path):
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
        check(tmp_path / "g.html")
        file.write(b"whole")
    assert os.listdir(tmp_path) == ["ours"]


def test_long_names_stay_apart_and_within_the_limit():
    names = [suffixed(f"{'é' * 125}{end}", ".png") for end in ("a", "abc", "abd")]
    assert names[0].endswith("éa.png") and len(set(names)) == 3
    assert all(len(name.encode()) <= 255 and name.endswith(".png") for name in names)
