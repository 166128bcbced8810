"""`--files-from`, and what keeps its memory from growing."""

import io
import json
import os
import random
import shutil
import sys

import pytest

from detcap.cli.formats import Writers
from detcap.data.readers import detections_for
from detcap.data.readers.large_detections import detections_on_disk
from detcap.utils.disk import DiskDict
from detcap.utils.files import file_digest
from tests.helpers import photo, write_json


@pytest.fixture
def caption(cli, tiny_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate([" a*.png", "b.png", os.fsdecode(b"\xe9.png")]):
        photo(seed).save(name)
    return lambda *args, **options: cli("caption", "--weights", tiny_weights, *args, **options)


def test_a_list_gives_the_records_of_its_paths(caption, tmp_path, monkeypatch):
    names = "b.png", os.fsdecode(b"\xe9.png"), " a*.png", "gone.png"
    expected = caption(*names, "--jsonl", "-", status=1).out
    text = b"\xef\xbb\xbf\xe9.png\r\n\n a*.png\n./b.png\ngone.png"
    (tmp_path / "list").write_bytes(text)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    for source in "list", "-":
        assert caption("b.png", "--files-from", source, "--jsonl", "-", status=1).out == expected
    (tmp_path / "boxes").write_text(expected)
    options = "--detections", "boxes", "--jsonl", "-"
    listed = caption("b.png", "--files-from", "list", *options, status=1).out
    assert listed == caption(*names, *options, status=1).out


def test_bad_lists(caption, tmp_path):
    assert "--files-from" in caption(status=2).err
    assert "cannot read list" in caption("--files-from", "list", status=2).err
    for text, message in (b"\n", "no photos in list"), (b"b.png\nb.png\0", "line 2 is not a path"):
        (tmp_path / "list").write_bytes(text)
        assert message in caption("--files-from", "list", status=2).err
    (tmp_path / "list").write_text("b.png")
    options = "--files-from", "list", "--csv", "list", "--overwrite"
    assert "is the input" in caption(*options, status=2).err


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd")
@pytest.mark.parametrize("workers", [1, 2])
def test_a_pipe_is_answered_line_by_line(caption, monkeypatch, workers):
    """Each line is written only once the one before has its result."""
    (ours, theirs), lines, add = os.pipe(), [b" a*.png\n", b"\xe9.png\n"], Writers.add
    os.write(theirs, b"b.png\n")

    def answer(self, result):
        add(self, result)
        if not lines:
            raise KeyboardInterrupt
        os.write(theirs, lines.pop())

    monkeypatch.setattr(Writers, "add", answer)
    options = "--files-from", f"/dev/fd/{ours}", "--workers", workers, "--jsonl", "-"
    assert len(caption(*options, "--batch-size", 2, status=130).out.splitlines()) == 3
    os.close(ours), os.close(theirs)


def test_boxes_from_the_disk_are_those_of_the_whole_file(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    photos = ["COCO_val2014_000000000042.jpg", "x/7.png", "y/7.png", "v1.2.JPG", "0.png", "no.png"]
    photos += ["upload/3/0123abcd-cat.png", "renamed.png"]
    for seed, name in enumerate(photos):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        photo(seed).save(name, "PNG")
    names = [{"image_id": x} for x in (42, 0, 42, 99)]
    names += [{"file_name": x} for x in ("y\\7.png", "x/7", "V1.2", "cat.png")]
    box = {"score": 0.9, "category_id": 3}
    entries = [x | box | {"bbox": [i, 5, 20, 20]} for i, x in enumerate(names)]
    record = {"file": "old.png", "width": 48, "height": 32, "sha256": file_digest("renamed.png")}
    entries.append(record | {"detections": [{"category": "dog", "score": 1, "box": [1, 1, 9, 9]}]})
    write_json(tmp_path / "list.json", entries)
    (tmp_path / "lines").write_text("".join(f"{json.dumps(x)}\n" for x in entries))
    (tmp_path / "wide.json").write_text(json.dumps(entries), "utf-16")
    expected = detections_for("list.json", photos, {3: "car"})
    assert list(map(len, expected)) == [2, 1, 1, 1, 1, 0, 1, 1]
    for path in "list.json", "lines", "wide.json":
        found = detections_on_disk(path, photos, {3: "car"})
        assert [found[x] for x in photos] == expected
        assert f"{path} has no entry for 1" in caplog.text
        assert isinstance(found, DiskDict) == (path != "wide.json")
    shutil.copy("x/7.png", "0042.png")
    for others, message in (["no.png"], "names none"), ([photos[0], "0042.png"], "may be"):
        with pytest.raises(ValueError, match=message):
            detections_on_disk("lines", others, {3: "car"})


def test_a_dict_on_the_disk_is_a_dict():
    ours, plain = DiskDict(), {}
    for step in range(600):
        key = random.choice([str, int, lambda x: (x, "\udce9")])(random.randrange(60))
        assert ours.pop(key, None) == plain.pop(key, None)
        if step % 4:
            ours[key] = plain[key] = [step]
    assert list(ours.items()) == list(plain.items()) and len(ours) == len(plain) > 64
