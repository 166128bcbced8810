import csv
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from detcap import Captioner, __version__
from detcap.cli.caption import SHIPPED_DIGESTS
from detcap.modeling.base import CaptionModel
from detcap.modeling.tagger import GENDERED
from detcap.utils.stored import read_stored
from tests.helpers import ROOT, photo, run, write_json

NAMES = ["a b.JPG", "one/x.png", "two/x.png", "two/x.webp", "é <b>&.png"]


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(NAMES):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        photo(seed).save(tmp_path / "photos" / name, "PNG")
    return tmp_path / "photos"


@pytest.fixture
def caption(cli, tiny_weights):
    return lambda *args, **options: cli("caption", "--weights", tiny_weights, *args, **options)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_help_imports_nothing_heavy():
    code = "import sys, detcap_cli; detcap_cli.build_parser().format_help(); print(*sys.modules)"
    assert not {"torch", "numpy", "detcap"} & set(run([sys.executable, "-c", code]).split())


def test_the_version_is_the_packages(cli, capfd):
    with pytest.raises(SystemExit):
        cli("--version")
    assert capfd.readouterr().out == f"detcap {__version__}\n"


def test_records_are_the_captioners_and_bad_files_do_not_stop_the_rest(
    caption, photos, tiny_weights, tmp_path
):
    (photos / "broken.jpg").write_bytes(b"")
    (photos / "._a b.JPG").write_bytes(b"")
    for name, size in {"dot.png": (1, 1), "wide.png": (9000, 3), "tall.png": (2, 7000)}.items():
        Image.new("RGB", size).save(photos / name)
    outputs = "--jsonl", "-", "--draw", tmp_path / "drawn", "--html", tmp_path / "g.html"
    output = caption(photos, *outputs, "--batch-size", 3, status=1)
    found = {x["file"].removeprefix(f"{photos}/"): x for x in records(output.out)}
    assert found.pop("broken.jpg").keys() == {"file", "error"} and "is empty" in output.err
    assert found.keys() == {*NAMES, "dot.png", "wide.png", "tall.png"}

    captioner = Captioner.from_pretrained(tiny_weights)
    for name, record in found.items():
        assert list(record) == [
            "file",
            "width",
            "height",
            "captions",
            "detections",
            "keywords",
            "supported",
            "sha256",
        ]
        assert record["sha256"] == hashlib.sha256((photos / name).read_bytes()).hexdigest()
        (written,) = record["captions"]
        assert written.pop("supported", True) == record["supported"]
        assert list(written) == ["text", "score", "confidence", "head", "groundings"]
        assert written["text"] == captioner(photos / name).text
        for word in written["groundings"]:
            assert written["text"][slice(*word["span"])] == word["word"]
            assert {key: word[key] for key in ("category", "score", "box")} in record["detections"]
        assert max(Image.open(tmp_path / "drawn" / f"{name}.png").size) < 1500
    assert any(x["captions"][0]["groundings"] for x in found.values())
    assert (tmp_path / "g.html").read_text().count("<figure>") == 9


def test_confidence_and_keywords_reach_every_output(
    caption, cli, photos, tmp_path, monkeypatch, caplog
):
    def rated(*args):
        outputs = real(*args)
        for x in outputs:
            x["captions"] = [replace(y, confidence=0.25, supported=False) for y in x["captions"]]
            x["keywords"] = ["=dog", "girl", "young", "her", *" ".join(GENDERED).split(), "skier"]
        return outputs

    real = CaptionModel.caption
    monkeypatch.setattr(CaptionModel, "caption", rated)
    options = "--jsonl", (out := tmp_path / "out.jsonl"), "--neutral", "--resume"
    caption(photos / "one", *options)
    caption(photos / "two", *options, "--csv", tmp_path / "t.csv", "--html", tmp_path / "g.html")
    assert "3 of 3 photos have a caption with a confidence under" in caplog.text
    with open(tmp_path / "t.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    for row, record in zip(rows, records(out.read_text()), strict=True):
        assert record["keywords"] == ["=dog", "person", "people", "skier"]
        assert row == {
            "file": record["file"],
            "caption": record["captions"][0]["text"],
            "confidence": "0.2500",
            "keywords": "'=dog, person, people, skier",
        }
    assert (tmp_path / "g.html").read_text().count('data-confidence="0.2500"') == 3
    monkeypatch.setenv("PATH", "")  # without Java, scoring starts sooner
    files = "--captions", tmp_path / "t.csv", "--results", out, "--json", tmp_path / "scores"
    cli("evaluate", *files, "--metrics", "ROUGE-L")
    assert '"ROUGE-L": 100' in (tmp_path / "scores").read_text()


def test_an_existing_file_is_kept_and_any_cut_resumes_to_the_same(caption, photos, tmp_path):
    out = tmp_path / "out.jsonl"
    caption(photos, "--jsonl", out)
    whole = out.read_bytes()
    assert "--resume or --overwrite" in caption(photos, "--jsonl", out, status=2).err
    assert (
        "not in the model"
        in caption(
            photos, "--jsonl", out, "--overwrite", "--guide", "x", "--like", "y", status=2
        ).err
    )
    assert out.read_bytes() == whole
    first = whole.index(b"\n")
    for cut in 0, 3, first, first + 1, len(whole) // 2, len(whole):
        out.write_bytes(whole[:cut])
        caption(photos, "--jsonl", out, "--resume", "--html", tmp_path / "g.html", "--overwrite")
        assert out.read_bytes() == whole
        assert (tmp_path / "g.html").read_text().count("<img") == len(NAMES)
    out.write_text("my notes")
    assert "not a record" in caption(photos, "--jsonl", out, "--resume", status=2).err
    assert out.read_text() == "my notes"


@pytest.mark.parametrize(
    "other", [("--head", "cgo"), ("--beam", 2), ("--neutral",), ("--guide", "dog")]
)
def test_resuming_with_other_options_is_refused(caption, photos, tmp_path, other):
    caption(photos / "one", "--jsonl", out := tmp_path / "out.jsonl")
    before = out.read_bytes()
    error = caption(photos, "--jsonl", out, "--resume", *other, status=2).err
    assert f"{other[0]} was not given" in error and out.read_bytes() == before


def test_weights_count_by_content_on_resuming(caption, cli, photos, tiny_weights, tmp_path):
    caption(photos / "one", "--jsonl", out := tmp_path / "out.jsonl")
    cli("export", tiny_weights, other := tmp_path / "other.safetensors")
    options = photos / "two", "--jsonl", out, "--resume", "--batch-size", 2, "--weights"
    assert "--weights was" in caption(*options, other, status=2).err
    caption(*options, shutil.copy(tiny_weights, tmp_path))
    assert len(records(out.read_text())) == 3


def test_resuming_from_another_folder_repeats_and_misses_nothing(
    caption, photos, tmp_path, monkeypatch
):
    out = tmp_path / "out.jsonl"
    monkeypatch.chdir(photos / "one")
    caption("x.png", "--jsonl", out)
    monkeypatch.chdir(photos / "two")  # here x.png is another photo
    (tmp_path / "link").symlink_to(photos / "one")
    caption("x.png", "../../link", "--jsonl", out, "--resume", "--html", tmp_path / "g.html")
    assert [x["file"] for x in records(out.read_text())] == ["x.png", "../two/x.png"]
    assert (tmp_path / "g.html").read_text().count("<img") == 2


def test_resuming_tries_failed_photos_again(caption, photos, tmp_path):
    (photos / "one/late.png").touch()
    arguments = photos / "one", "--jsonl", (out := tmp_path / "out.jsonl"), "--resume"
    for _ in range(2):
        caption(*arguments, status=1)
        assert sorted("error" in x for x in records(out.read_text())) == [False, True]
    photo().save(photos / "one/late.png")
    caption(*arguments)
    assert ["error" in x for x in records(out.read_text())] == [False, False]


def test_records_without_a_note_of_their_options_resume(caption, photos, tmp_path, monkeypatch):
    old = (ROOT / "tests/fixtures/records_v0.jsonl").read_text()
    (out := tmp_path / "out.jsonl").write_text(old)
    options = "--jsonl", out, "--resume"
    monkeypatch.chdir(tmp_path)
    assert "from the folder in which" in caption("photos", *options, status=2).err
    monkeypatch.chdir(photos)
    assert "captions by NBT" in caption("one", "two", *options, "--head", "cgo", status=2).err
    caption("one", "two", *options)
    assert out.read_text().startswith(old.splitlines()[0])
    assert [x["file"] for x in records(out.read_text())] == NAMES[1:4]

    shutil.copy(ROOT / "tests/fixtures/run_v1.json", tmp_path / ".out.jsonl.run")
    assert "--beam was 2, and is not given" in caption("one", *options, status=2).err


@pytest.fixture
def captioned(monkeypatch):
    """The photos that reach the model. A name put in `stop_at` is met with Ctrl-C."""

    class Seen(list):
        stop_at = None

    def stream(self, photos, **options):
        for result in real(self, photos, **options):
            if os.path.basename(result.file) == seen.stop_at:
                raise KeyboardInterrupt
            seen.append(os.path.basename(result.file))
            yield result

    seen, real = Seen(), Captioner.stream
    monkeypatch.setattr(Captioner, "stream", stream)
    return seen


def contents(folder):
    return {x: x.read_bytes() for x in folder.rglob("[!.]*") if x.is_file()}


@pytest.mark.parametrize("where", ["absolute", "beside", "inside"])
def test_resuming_after_any_changes_gives_a_fresh_runs_records(
    caption, captioned, tmp_path, monkeypatch, where
):
    rng, folder, out = np.random.default_rng(len(where)), tmp_path / "0", tmp_path / "out.jsonl"
    folder.mkdir()
    for seed in range(4):
        photo(seed // 2).save(folder / f"{seed}.png")  # pairs of equal content

    def found(*options):
        monkeypatch.chdir(folder if where == "inside" else tmp_path)
        path = {"absolute": folder, "beside": folder.name, "inside": "."}[where]
        return caption(path, "--jsonl", *options).out

    found(out)
    for step in 1, 2:
        changed, renamed, _, _ = rng.permutation(sorted(folder.iterdir()))
        photo(10 + step).save(changed)
        renamed.rename(folder / f"new{step}.png")
        folder = folder.rename(tmp_path / str(step))
        captioned.clear()
        found(out, "--resume")
        assert captioned == [changed.name]
        assert sorted(out.read_text().splitlines()) == sorted(found("-").splitlines())


def test_the_record_of_a_photo_that_is_gone_stays(caption, photos, tmp_path):
    caption(photos / "two", "--jsonl", out := tmp_path / "out.jsonl")
    before = out.read_bytes()
    shutil.rmtree(photos / "two")
    caption(photos / "one", "--jsonl", out, "--resume")
    assert out.read_bytes().startswith(before) and len(records(out.read_text())) == 3


def test_resuming_completes_texts_and_drawings_and_keeps_typed_ones(caption, photos, tmp_path):
    folder, out = photos / "one", tmp_path / "out.jsonl"
    photo(7).save(folder / "y.png")
    caption(folder, "--jsonl", out, "--draw", tmp_path / "fresh")
    (folder / "y.txt").write_text("corrected")
    options = folder, "--jsonl", out, "--resume", "--txt", "--draw", tmp_path / "late"
    caption(*options, "--overwrite")
    assert (folder / "x.txt").read_text() == records(out.read_text())[0]["captions"][0][
        "text"
    ] + "\n"
    late, fresh = (np.array(Image.open(tmp_path / x / "x.png.png")) for x in ("late", "fresh"))
    assert (late == fresh).mean() > 0.99  # a record's boxes are rounded
    assert (folder / "y.txt").read_text() == "corrected"
    photo(8).save(folder / "z.png")
    (folder / "z.txt").write_text("typed")
    before = contents(tmp_path)
    assert "z.txt, which exists" in caption(*options, status=2).err and contents(tmp_path) == before


def test_two_photos_of_one_stem_cannot_share_a_text(caption, photos):
    error = caption(photos / "two", "--txt", status=2).err
    assert "x.png and" in error and "x.webp" in error


@pytest.mark.parametrize("option", ["--csv", "--coco", "--html", "--jsonl"])
def test_a_file_is_replaced_only_on_request_and_by_a_whole_run(
    caption, captioned, photos, tmp_path, option
):
    caption(photos, option, out := tmp_path / "out")
    out.chmod(0o600)
    whole = out.read_bytes()
    assert "--overwrite" in caption(photos, option, out, status=2).err
    caption(tmp_path / "mistyped", option, out, "--overwrite", status=1)
    caption(photos / "one", option, out, "--overwrite", "--each-object", 1, "--threshold", 1)
    captioned.stop_at = "x.webp"
    caption(photos, option, out, "--overwrite", status=130)
    assert out.read_bytes() == whole
    caption(photos / "one", option, out, "--overwrite")
    assert len(out.read_bytes()) < len(whole) and out.stat().st_mode & 0o777 == 0o600


def test_an_interrupted_run_keeps_what_it_captioned(caption, captioned, photos, tmp_path):
    caption(photos / "one", "--jsonl", out := tmp_path / "out.jsonl")
    captioned.stop_at = "x.webp"
    caption(photos, "--csv", tmp_path / "new.csv", status=130)
    assert len((tmp_path / "new.csv").read_text().splitlines()) == 5
    options = photos, "--jsonl", out, "--beam", 2, "--overwrite"
    caption(*options, status=130)
    captioned.clear()
    captioned.stop_at = None
    caption(*options, "--resume")
    assert captioned == ["x.webp"] and len(records(out.read_text())) == 5
    assert [x.name for x in tmp_path.glob(".*")] == [".out.jsonl.run"]
    assert "--beam was 2" in caption(photos, "--jsonl", out, "--resume", status=2).err


def test_texts_and_drawings_are_replaced_only_by_a_whole_run(caption, captioned, photos, tmp_path):
    folder, records_file = photos / "one", ("--jsonl", tmp_path / "out.jsonl")
    photo(7).save(folder / "y.png")
    options = folder, "--txt", "--draw", tmp_path / "drawn", "--overwrite"
    caption(*options, *records_file, "--guide", "elephant")
    wanted = contents(tmp_path)
    caption(*options, *records_file)
    (folder / "x.txt").write_text("typed")
    (folder / "x.txt").chmod(0o600)
    before, captioned.stop_at = contents(tmp_path), "y.png"
    for more in (), records_file:
        caption(*options, *more, "--guide", "elephant", status=130)
        assert contents(tmp_path) == before and bool(list(tmp_path.rglob("*.new"))) == bool(more)
    captioned.stop_at = None
    caption(*options, *records_file, "--guide", "elephant", "--resume")
    assert contents(tmp_path) == wanted and not list(tmp_path.rglob("*.new"))
    assert (folder / "x.txt").stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("full", ["--csv", "--html"])
def test_if_one_output_fails_no_other_is_replaced(caption, photos, tmp_path, full):
    outputs = {f"--{name}": tmp_path / name for name in ("jsonl", "coco", "csv", "html")}
    for path in outputs.values():
        path.write_text("mine")
    before, options = contents(tmp_path), (outputs | {full: "/dev/full"}).items()
    caption(photos / "one", *(x for pair in options for x in pair), "--overwrite", status=2)
    assert contents(tmp_path) == before


def test_a_file_that_appears_during_the_run_is_kept(caption, photos, monkeypatch):
    text = photos / "one/x.txt"
    monkeypatch.setattr("detcap.cli.caption.keep_freed_memory", lambda: text.write_text("typed"))
    assert ".x.txt.new" in caption(photos / "one", "--txt", status=2).err
    assert text.read_text() == "typed" and text.with_name(".x.txt.new").read_text()


def test_renumbered_photos_do_not_keep_each_others_texts(caption, tmp_path):
    for seed in range(3):
        photo(seed).save(tmp_path / f"{seed}.png")
    options = tmp_path / "*.png", "--jsonl", (out := tmp_path / "out"), "--resume", "--txt"
    caption(*options)
    for seed in 1, 2:
        (tmp_path / f"{seed}.png").rename(tmp_path / f"{seed - 1}.png")
    assert "0.txt, which exists" in caption(*options, status=2).err
    caption(*options, "--overwrite")
    assert out.read_text() == caption(tmp_path / "*.png", "--jsonl", "-").out


def test_a_photo_that_was_away_for_one_run_leaves_no_failure(caption, photos, tmp_path):
    path = photos / "one/x.png"
    caption(*(options := (path, "--jsonl", (out := tmp_path / "out"), "--resume")))
    before = out.read_text()
    path.rename(tmp_path / "away")
    caption(*options, status=1)
    (tmp_path / "away").rename(path)
    caption(*options)
    assert out.read_text() == before


def test_a_photo_at_a_url_is_known_by_its_content(caption, captioned, photos, monkeypatch):
    path, out = photos / "one/x.png", photos / "out.jsonl"
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: path.open("rb"))
    for seed in 1, 1, 2:
        photo(seed).save(path)
        caption("https://photos.invalid/x.png", "--jsonl", out, "--resume")
    (record,) = records(out.read_text())
    assert len(captioned) == 2 and record["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_class_list_beside_labels_is_an_input(caption, photos, tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/x.txt").write_text("1 0.5 0.5 0.4 0.4")
    (names := tmp_path / "data.yaml").write_text("names: [car, elephant]")
    options = photos / "one", "--detections", tmp_path / "labels"
    assert "is the input" in caption(*options, "--csv", names, "--overwrite", status=2).err
    caption(*(options := (*options, "--jsonl", tmp_path / "out", "--resume")))
    names.write_text("names: [elephant, car]")
    assert "class list beside --detections was" in caption(*options, status=2).err


def test_a_gallery_names_photos_from_their_common_folder(caption, photos, tmp_path):
    (photos / "two/broken.jpg").touch()
    caption(photos, "/mistyped/y.jpg", "--html", page := tmp_path / "g.html", status=1)
    html = page.read_text()
    assert "<small>one/x.png<" in html and "cannot read two/broken.jpg" in html
    assert tmp_path.name not in html and "mistyped" not in html


def test_run_notes_know_the_shipped_models_by_their_weights():
    """If this fails, the weights are new: give them a new entry in `SHIPPED_DIGESTS`."""
    found = {}
    for name, digest in SHIPPED_DIGESTS.items():
        tensors = [x.numpy().tobytes() for _, x in sorted(read_stored(name)["model"].items())]
        found[digest] = hashlib.sha256(b"".join(tensors)).hexdigest()[:16]
    assert found == {"0b14c11cd22cad61": "ebccb09cc2c7a89e", "f81e58a9034ea9a1": "c02be52c4a17f0cb"}


def test_no_output_replaces_a_photo(caption, photos):
    first, second = photos / "two/x.png", photos / "two/x.webp"
    before = first.read_bytes()
    for option in ("--html",), ("--overwrite", "--jsonl"), ("--resume", "--jsonl"):
        assert f"{first}, which is a photo" in caption(*option, first, second, status=2).err
        assert "is the input" in caption(photos, *option, first, status=2).err
    assert first.read_bytes() == before


def test_drawing_among_the_photos(caption, photos):
    folder = photos / "one"
    photo().save(folder / f"{'é' * 124}x.png")  # 253 bytes
    for _ in range(2):
        assert len(caption(folder, "--draw", folder, "--overwrite").out.splitlines()) == 2
        assert len(list(folder.iterdir())) == 4
    photo().save(folder / "x.png.png")
    before = (folder / "x.png.png").read_bytes()
    assert "is the input" in caption(folder, "--draw", folder, status=2).err
    assert "is a photo" in caption(folder / "x.png", "--draw", folder, "--overwrite", status=2).err
    assert (folder / "x.png.png").read_bytes() == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("option", ["--jsonl", "--html"])
def test_a_full_disk_names_the_file(caption, photos, option):
    error = caption(photos / "one", option, "/dev/full", status=2).err
    assert "cannot write /dev/full: No space left" in error


def test_an_error_prints_no_escape_code(caption, photos):
    assert "\\x1b[2J do not" in caption(photos, "--weights", "\x1b[2J", status=2).err


def test_bad_weights_name_the_file_and_the_cause(caption, photos, tmp_path):
    (empty := tmp_path / "empty.pth").touch()
    for weights, cause in (empty, "an empty file"), (photos, "a folder"):
        assert f"{weights} are {cause}" in caption(photos, "--weights", weights, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_killed_run_resumes_and_prints_no_strangers_warnings(
    caption, tiny_weights, tmp_path, workers
):
    for seed in range(60):
        photo(seed).save(tmp_path / f"{seed}.png")
    out = tmp_path / "out.jsonl"
    arguments = tmp_path / "*.png", "--jsonl", out, "--workers", workers
    command = [sys.executable, "-m", "detcap_cli", "caption", "--weights", tiny_weights, *arguments]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (out.exists() and out.read_text().count("\n") > 2):
            time.sleep(0.005)
        process.kill()  # the pipe ends only once the workers are gone too
        assert all("photo" in line for line in process.stderr.read().splitlines() if line)
    assert 0 < out.read_text().count("\n") < 60
    caption(*arguments, "--resume")
    assert sorted(x["file"] for x in records(out.read_text())) == sorted(
        map(str, tmp_path.glob("*.png"))
    )


def test_options(caption, photos):

    def captions(*options):
        return records(caption(photos / NAMES[0], "--jsonl", "-", *options).out)[0]["captions"]

    first, second = captions("--guide", "elephant", "--guide", "red car")
    assert first["head"] == "CGO" and "elephant" in first["text"] and "red car" in second["text"]
    assert "wolf" in captions("--guide", "wolf", "--like", "dog")[0]["text"]
    assert "sunny" in captions("--require", "sunny")[0]["text"]
    assert [x["head"] for x in captions("--head", "cgo")] == ["CGO"]
    assert captions("--beam", 1)[0]["score"] < captions("--beam", 8)[0]["score"]
    for options, message in {
        ("--head", "nbt", "--guide", "dog"): "the CGO head",
        ("--head", "lstm"): "use one of",
        ("--like", "dog"): "needs a word",
        ("--guide", "quasar"): "nothing similar",
        ("--beam", 0): "from 1 to",
        ("--device", "abacus"): "cannot use the device",
        ("--resume",): "needs --jsonl",
    }.items():
        assert message in caption(photos, *options, status=2).err


def test_given_detections(caption, photos, tmp_path, caplog):
    shutil.copy(photos / NAMES[0], photos / "COCO_000042.jpg")
    box = {"bbox": [5, 5, 40, 40], "score": 0.9}
    entries = [
        {"image_id": 42, "label": "car", **box},
        {"image_id": 42, "label": "Rex", "like": "dog", **box},
        {"file_name": "two/x.png", "label": "elephant", **box},
    ]
    options = "--each-object", 5, "--jsonl", "-", "--detections"
    output = caption(photos, *options, write_json(tmp_path / "d.json", entries)).out
    found = {
        x["file"].removeprefix(f"{photos}/"): [
            c["groundings"][0]["category"] for c in x["captions"]
        ]
        for x in records(output)
        if x["detections"]
    }
    assert found == {"COCO_000042.jpg": ["car", "Rex"], "two/x.png": ["elephant"]}

    (tmp_path / "again.jsonl").write_text(output)
    assert caption(photos / "two/x.png", *options, tmp_path / "again.jsonl").out in output
    unsure = write_json(tmp_path / "d.json", [entries[0], {**entries[0], "score": 0.2}])
    caption(photos, *options, unsure)
    assert "1 of 2 boxes score under 0.3" in caplog.text
    stranger = write_json(tmp_path / "d.json", [{**entries[0], "image_id": 7}])
    assert "none of these photos" in caption(photos, *options, stranger, status=2).err


def test_own_records_find_their_photos_from_any_folder(caption, tmp_path, monkeypatch):
    (tmp_path / "set/sub").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "sub/a.png"]):
        photo(seed).save(tmp_path / "set" / name)
    monkeypatch.chdir(tmp_path / "set")
    caption(".", "--jsonl", out := tmp_path / "out.jsonl")
    first, second = (x["detections"] for x in records(out.read_text()))
    assert first != second
    for folder, expected in (".", [first, second]), ("set", [first, second]), ("set/sub", [second]):
        monkeypatch.chdir(tmp_path / folder)
        again = records(caption(".", "--detections", out, "--jsonl", "-").out)
        assert [[x["box"] for x in y["detections"]] for y in again] == [
            [x["box"] for x in y] for y in expected
        ]


def test_classes_name_the_numbers_of_detections(caption, photos, tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/x.txt").write_text("1 0.5 0.5 0.4 0.4")
    (names := tmp_path / "mine.list").write_text("car\nelephant")
    options = photos / "one", "--jsonl", "-", "--detections", tmp_path / "labels"
    assert "--classes" in caption(*options, status=2).err
    (record,) = records(caption(*options, "--classes", names).out)
    assert record["detections"][0]["category"] == "elephant"


def test_too_many_guides_times_samples_are_refused(caption, photos):
    options = *(["--guide", "dog"] * 64), "--sample", 1024
    assert "3,072" in caption(photos / "one", *options, status=1).err


def test_export(cli, caption, photos, tiny_weights, tmp_path):
    cli("export", tiny_weights, small := tmp_path / "half.safetensors")
    cli("export", tiny_weights, exact := tmp_path / "exact.safetensors", "--fp32")
    assert small.stat().st_size < 0.6 * exact.stat().st_size
    assert "--overwrite" in cli("export", tiny_weights, exact, status=2).err
    options = photos, "--jsonl", "-"
    assert cli("caption", "--weights", exact, *options).out == caption(*options).out
    scores = [
        [x["detections"][0]["score"] for x in records(cli("caption", "--weights", w, *options).out)]
        for w in (small, exact)
    ]
    np.testing.assert_allclose(*scores, atol=0.02)
