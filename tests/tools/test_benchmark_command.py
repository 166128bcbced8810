"""The command's benchmark, on a repository whose command only notes how it was called."""

import argparse
import subprocess

import benchmark_command
import pytest

from tests.helpers import read_json

COMMAND = """import sys
print({name!r}, len(sys.argv) - 2, file=open({log!r}, "a"))
print(*sys.argv[2:{end}], sep="\\n")
"""


def test_a_revision_and_the_tree_take_turns_and_must_caption_every_photo(tmp_path, monkeypatch):
    def write(name, end=""):
        source = COMMAND.format(name=name, log=str(tmp_path / "log"), end=end)
        (tmp_path / "detcap_cli.py").write_text(source)

    write("old")
    git = "git", "-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false"
    for step in "init -q", "add .", "commit -qm old":
        subprocess.run([*git, *step.split()], cwd=tmp_path, check=True)
    write("new")
    for name in "abc":
        (tmp_path / f"{name}.jpg").touch()
    monkeypatch.setattr(benchmark_command, "ROOT", tmp_path)
    args = argparse.Namespace(photos=tmp_path, against="HEAD", count=[2], repeats=2)
    args.options, args.old_options, args.json = "", "", tmp_path / "rows.json"
    benchmark_command.main(args)
    calls = (tmp_path / "log").read_text().splitlines()
    assert calls == ["old 1", "new 1", *["old 2", "new 2"] * 2]
    (row,) = read_json(args.json)["rows"]
    assert row["photos"] == 2 and row["speedup"] == row["old_s"] / row["new_s"]
    write("lazy", end=3)
    with pytest.raises(SystemExit, match="did not caption every photo"):
        benchmark_command.main(args)
