import json
import sys

import pytest

from detcap.evaluation import java
from tests.helpers import needs_java, read_json, write_json

QUICK = "--metrics", "BLEU", "ROUGE-L", "CIDEr"


@pytest.fixture
def files(tmp_path):
    texts = {1: "a dog runs", 2: "two red cars", 3: "a sunny day"}
    references = {
        "images": [{"id": i} for i in texts],
        "annotations": [{"image_id": i, "caption": x} for i, x in texts.items()],
    }

    def make(*ids):
        results = [{"image_id": i, "caption": "a dog runs"} for i in ids]
        return (
            *("evaluate", "--captions", write_json(tmp_path / "refs.json", references)),
            *("--results", write_json(tmp_path / "results.json", results)),
        )

    return make


@needs_java
def test_published_systems(cli, shared, tmp_path):
    thumb, out = shared / "thumb", tmp_path / "out.json"
    cli(
        *("evaluate", "--captions", thumb / "references.json", "--json", out, *QUICK),
        *("--results", thumb / "VinVL-large.json", "--compare", thumb / "Up-Down.json"),
    )
    found, expected = read_json(out), read_json(thumb / "expected.json")
    del expected["VinVL-large"]["METEOR"]
    assert found["caption"] == pytest.approx(expected["VinVL-large"], abs=1e-3)
    gap = expected["VinVL-large"]["CIDEr"] - expected["Up-Down"]["CIDEr"]
    assert found["comparison"]["difference"] == pytest.approx(gap, abs=2e-3)
    assert 0 < found["comparison"]["low"] < gap < found["comparison"]["high"]
    assert (
        found["interval"]["CIDEr low"] < found["caption"]["CIDEr"] < found["interval"]["CIDEr high"]
    )


@needs_java
def test_several_systems_share_a_table_and_are_tested_against_the_first(cli, shared, tmp_path):
    thumb, names = shared / "thumb", ["Up-Down", "VinVL-large", "Human"]
    paths = [thumb / f"{name}.json" for name in names]
    command = "evaluate", "--captions", thumb / "references.json", "--metrics", "CIDEr"
    output = cli(*command, "--results", *paths, "--json", tmp_path / "o.json").out
    assert output.splitlines()[0].replace("|", " ").split() == [x.name for x in paths]
    found, expected = read_json(tmp_path / "o.json"), read_json(thumb / "expected.json")
    for name, path in zip(names[1:], paths[1:], strict=True):
        test = found["systems"][str(path)]["comparison"]
        gap = expected[name]["CIDEr"] - expected[names[0]]["CIDEr"]
        assert test["low"] < test["difference"] == pytest.approx(gap, abs=2e-3)
    assert found["caption"]["CIDEr"] == pytest.approx(expected[names[0]]["CIDEr"], abs=1e-3)
    fewer = write_json(tmp_path / "fewer.json", read_json(paths[1])[1:])
    assert (
        "the same images" in cli(*command, "--subset", "--results", paths[0], fewer, status=2).err
    )


def test_boxes_and_objects_of_the_sample(cli, shared, tmp_path):
    sample = shared / "coco-sample"
    notes = read_json(sample / "annotations/captions_test.json")["annotations"]
    results = write_json(tmp_path / "r.json", list({x["image_id"]: x for x in notes}.values()))
    cli(
        *(
            "evaluate",
            "--captions",
            sample / "annotations/captions_test.json",
            "--results",
            results,
        ),
        *("--instances", sample / "annotations/instances_test.json", "--held-out"),
        *("--detections", sample / "detections/detr_test.json", "--json", tmp_path / "o.json"),
        *("--metrics", "BLEU"),
    )
    found = read_json(tmp_path / "o.json")
    assert (found["bbox"]["AP"], found["bbox"]["AP50"]) == pytest.approx((34.9, 53.7), abs=0.05)
    # A reference cannot hallucinate, or name an object that no reference names.
    assert (
        found["hallucination"]["CHAIRs"] == 0 == found["novel"]["FP zebra"] < found["novel"]["F1"]
    )


def test_missing_duplicate_and_unknown_ids_are_named(cli, files):
    error = cli(*files(1, 1, 9, 2), status=2).err
    assert "do not have: 9" in error and "one result: 1" in error and "the rest): 3" in error


def test_a_single_image_warns_and_without_java_the_output_says_so(
    cli, files, caplog, monkeypatch, tmp_path
):
    monkeypatch.setenv("PATH", str(tmp_path))
    output = cli(*files("1"), "--subset", "--json", tmp_path / "o.json").out
    assert "CIDEr is left out" in caplog.text and "approximate PTB (Python)" in output
    scores = read_json(tmp_path / "o.json")["caption"]
    assert scores["ROUGE-L"] == 100 and not {"METEOR", "CIDEr"} & set(scores)


def test_an_input_is_not_written_over(cli, files, tmp_path):
    command = *files(1, 2, 3), "--metrics", "BLEU", "--json"
    assert "is the input" in cli(*command, tmp_path / "results.json", status=2).err
    other = write_json(tmp_path / "other.json", {"images": []})
    assert "--overwrite" in cli(*command, other, status=2).err
    assert read_json(other) == {"images": []}
    cli(*command, other, "--overwrite")
    assert read_json(other)["images"] == 3


def test_spice_explains_what_it_needs_and_reads_what_its_jar_writes(
    cli, files, monkeypatch, tmp_path
):
    """The jar itself needs CoreNLP, so a script stands in for Java."""
    command = *files(1, 2, 3), "--json", tmp_path / "o.json", "--metrics", "SPICE"
    monkeypatch.setenv("DETCAP_CORENLP", str(tmp_path))
    assert "CoreNLP 3.6.0" in cli(*command, status=2).err
    for name in java._CORENLP:
        (tmp_path / name).touch()
    scores = [{"image_id": i, "scores": {"All": {"f": i / 10}}} for i in (2, 0, 1)]
    monkeypatch.setenv("DETCAP_JAVA8", str(script := tmp_path / "java"))
    for version, status in ("17.0", 2), ("1.8.0", 0):
        script.write_text(
            f"#!{sys.executable}\nimport sys\nprint('version \"{version}\"', file=sys.stderr)\n"
            "if '-out' in sys.argv:\n"
            f"    open(sys.argv[sys.argv.index('-out') + 1], 'w').write({json.dumps(scores)!r})\n"
        )
        script.chmod(0o755)
        assert ("not Java 8" in cli(*command, status=status).err) == bool(status)
    assert read_json(tmp_path / "o.json")["caption"] == pytest.approx({"SPICE": 10})


def test_an_overlong_caption_is_refused(cli, files, tmp_path):
    command = files(1)
    write_json(tmp_path / "results.json", [{"image_id": 1, "caption": "dog " * 3000}])
    assert "10,000" in cli(*command, "--subset", status=2).err


def test_document_frequencies_of_another_file(cli, files, tmp_path):
    other = tmp_path / "other.csv"
    other.write_text("file_name,caption\na.jpg,a boat\nb.jpg,a kite\n")
    options = "--subset", "--metrics", "CIDEr", "--document-frequencies", other
    cli(*files(1), *options, "--json", tmp_path / "o.json")
    # "a dog runs" equals its reference, and has no 4-gram.
    assert read_json(tmp_path / "o.json")["caption"]["CIDEr"] == pytest.approx(750)
    assert "other.csv" in cli(*files(1), *options, "--json", other, status=2).err


def test_nocaps_domains(cli, tmp_path):
    domains = ["in-domain", "near-domain", "out-domain", "out-domain"]
    texts = ["a dog runs", "two red cars", "an old harp", "one tall tree"]
    references = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "domain": x} for i, x in enumerate(domains)],
        "annotations": [{"id": i, "image_id": i, "caption": x} for i, x in enumerate(texts)],
    }
    written = ["a dog runs", "two red vans", "an old harp", "some green grass"]
    results = [{"image_id": i, "caption": x} for i, x in enumerate(written)]
    cli(
        *("evaluate", "--captions", write_json(tmp_path / "nocaps.json", references), *QUICK),
        *("--results", write_json(tmp_path / "r.json", results), "--json", tmp_path / "o.json"),
    )
    found = read_json(tmp_path / "o.json")["domain"]
    bleu = [found[f"{name}-domain BLEU-1"] for name in ("in", "near", "out-of")]
    assert bleu == pytest.approx([100, 200 / 3, 50], abs=1e-3)
    assert found["out-of-domain images"] == 2 and found["out-of-domain CIDEr"] == pytest.approx(375)


def test_detections_by_file_stem_and_class_name(cli, tmp_path):
    images = [{"id": 7, "file_name": "dock.jpg", "height": 120, "width": 160}]
    box = {"bbox": [10, 10, 50, 50], "category_id": 3}
    content = {
        "captions": {"images": images, "annotations": [{"image_id": 7, "caption": "a dog"}]},
        "results": [{"image_id": 7, "caption": "a dog"}],
        "instances": {
            "images": images,
            "annotations": [{"image_id": 7, **box}],
            "categories": [{"id": 3, "name": "dog"}],
        },
    }
    command = ["evaluate", "--overwrite", "--metrics", "BLEU", "--json", tmp_path / "o.json"]
    for key, value in content.items():
        command += [f"--{key}", write_json(tmp_path / f"{key}.json", value)]
    for name, status in ("dog", 0), ("wolf", 2):
        found = [{"image_id": "dock", "score": 0.9, "category_name": name, **box}]
        path = write_json(tmp_path / "found.json", found)
        assert ("'wolf'" in cli(*command, "--detections", path, status=status).err) == bool(status)
    assert read_json(tmp_path / "o.json")["bbox"]["AP"] == pytest.approx(100)
