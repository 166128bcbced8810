"""Which photo a result, a detection or a split means."""

import json
import os
import random

import pytest
from PIL import Image

from detcap.data import matching
from detcap.data.matching import PhotoIndex
from detcap.data.readers import (
    Keys,
    category_names,
    detections_for,
    load_dataset,
    load_detections,
    match_results,
)
from detcap.utils.files import file_digest
from tests.helpers import write_json

BOX = {"bbox": [1, 2, 30, 40], "score": 0.9}


def by_brute_force(paths, name):
    """The positions of the best fits."""
    wanted, fits = name.split("/")[::-1], {}
    for position, path in enumerate(paths):
        parts = path.split("/")[::-1]
        if all(a == b for a, b in zip(parts, wanted, strict=False)):
            fit = min(len(parts), len(wanted)), len(parts) == len(wanted)
            fits.setdefault(fit, []).append(position)
    return fits[max(fits)] if fits else []


@pytest.mark.parametrize("seed", range(5))
def test_the_index_equals_a_search_of_all_paths(seed):
    rng = random.Random(seed)

    def path():
        return "/".join([*rng.choices("abc", k=rng.randrange(4)), rng.choice("uvwxyz") + ".jpg"])

    index = PhotoIndex(paths := sorted({path() for _ in range(20)}))
    for name in (path() for _ in range(200)):
        if len(best := by_brute_force(paths, name)) > 1:
            with pytest.raises(ValueError, match="may be"):
                index.find(name, "here")
        else:
            assert index.find(name, "here") == (best[0] if best else None)


def test_the_work_is_linear_when_a_name_repeats(monkeypatch):
    calls, parts = [], matching._parts
    monkeypatch.setattr(matching, "_parts", lambda path: calls.append(path) or parts(path))
    index = PhotoIndex(paths := [f"cam{i}/0001.jpg" for i in range(500)])
    assert [index.find(f"/old/{path}", "here") for path in paths] == list(range(500))
    assert len(calls) < 10 * 500


@pytest.mark.parametrize(
    "name, path, fits",
    [
        ("42", "000042.png", True),
        ("42", "COCO_val2014_000000000042.jpg", True),
        ("42", "IMG0042.JPG", True),
        ("42", "gate_jpg.rf.9c1e07ab42.jpg", False),
        ("42", "6f1c2a9e-77b0-4c1d-9a55-3e0fd2b1ca42.jpg", False),
        ("42", "deadbeef42.jpg", False),
        ("gate", "photos/Gate.jpg", True),
        ("val2014/COCO_val2014_000000000042.jpg", "train2017/000000000042.jpg", True),
        ("000000000042.jpg", "val2014/COCO_val2014_000000000042.jpg", True),
        ("../photos/a.jpg", "/data/photos/a.jpg", True),
        ("cam1/0001.jpg", "cam2/0001.jpg", False),
    ],
)
def test_what_fits(name, path, fits):
    assert PhotoIndex([path]).find(name, "here") == (0 if fits else None)


@pytest.fixture
def labels(tmp_path):
    def read(entries, photos, names=None):
        path = write_json(tmp_path / "found.json", [BOX | x for x in entries])
        return [
            [x["label"] for x in boxes] for boxes in detections_for(str(path), photos, names or {})
        ]

    return read


def test_cameras_keep_their_own_boxes(labels, tmp_path, monkeypatch):
    entries = [{"file_name": f"{x}/0001.jpg", "label": x} for x in ("cam1", "cam2")]
    assert labels(entries, ["cam2/0001.jpg", "cam1/0001.jpg"]) == [["cam2"], ["cam1"]]
    assert labels(entries, ["day/cam2/0001.jpg"]) == [["cam2"]]
    with pytest.raises(ValueError, match="none of these photos"):
        labels(entries[:1], ["cam2/0001.jpg"])
    with pytest.raises(ValueError, match=r"both 'cam1/0001\.jpg' and 'cam2/0001\.jpg'"):
        labels(entries, ["0001.jpg"])


@pytest.fixture
def cameras(tmp_path, monkeypatch):
    """Photos that all differ, seen from inside cam1."""
    for shade, name in enumerate(["cam1/a.png", "cam1/sub/a.png", "cam2/a.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (200, 100), shade).save(tmp_path / name)
    monkeypatch.chdir(tmp_path / "cam1")


@pytest.mark.parametrize(
    "name, photo, fits",
    [
        ("cam1/a.png", "a.png", True),
        ("cam2/a.png", "a.png", False),
        ("sub/a.png", "a.png", False),
        ("a.png", "sub/a.png", False),
        ("day2/sub/a.png", "sub/a.png", False),
        ("/mnt/cam1/a.png", "../cam2/a.png", False),
        ("/mnt/cam2/a.png", "a.png", False),
        ("D:\\old\\cam2\\a.png", "../cam2/a.png", True),
        ("/mnt/cam1/a.png", "a.png", True),
    ],
)
def test_boxes_go_to_no_other_photo(labels, cameras, name, photo, fits):
    entries = [{"file_name": name, "label": "dog"}]
    if fits:
        assert labels(entries, [photo]) == [["dog"]]
    else:
        with pytest.raises(ValueError, match="none of these photos"):
            labels(entries, [photo])


@pytest.mark.parametrize("folder, start", [(".", ""), ("..", "cam1/"), ("../empty", "../cam1/")])
def test_own_records_match_from_any_folder(labels, cameras, monkeypatch, folder, start):
    os.makedirs(folder, exist_ok=True)
    monkeypatch.chdir(folder)
    names = ["a.png", "sub/a.png"]
    entries = [{"file": x, "detections": [{"category": x, "box": [1, 2, 3, 4]}]} for x in names]
    for wanted in names, names[:1], names[1:]:
        assert labels(entries, [start + x for x in wanted]) == [[x] for x in wanted]


def test_own_records_know_their_photos_by_content(labels, cameras):
    def record(name, photo):
        about = {"file": name, "sha256": file_digest(photo), "width": 200, "height": 100}
        return about | {"detections": [{"category": name, "box": [1, 2, 3, 4]}]}

    entries = [record("a.png", "../cam2/a.png"), record("old/b.png", "a.png")]
    assert labels(entries, ["a.png", "../cam2/a.png"]) == [["old/b.png"], ["a.png"]]
    with pytest.raises(ValueError, match=r"another photo than a\.png"):
        labels(entries[:1], ["a.png"])


def test_boxes_are_scaled_to_their_photo_or_refused(cameras, tmp_path):
    def boxes(entry):
        path = write_json(tmp_path / "found.json", [{"file": "a.png", **entry}])
        return [list(x["box"]) for x in detections_for(str(path), ["a.png"], {})[0]]

    own = {"detections": [{"category": "dog", "box": [40, 20, 400, 200]}]}
    assert boxes(own | {"width": 400, "height": 200}) == [[20, 10, 200, 100]]
    assert boxes(BOX | {"label": "dog", "width": 100, "height": 50}) == [[2, 4, 62, 84]]
    assert boxes(BOX | {"label": "dog", "width": 30, "height": 40}) == [[1, 2, 31, 42]]
    with pytest.raises(ValueError, match="100x200 picture, and its photo is 200x100"):
        boxes(own | {"width": 100, "height": 200})


def test_a_hashs_last_digit_is_no_id(labels):
    with pytest.raises(ValueError, match=r'found\.json names none.*"file_name"'):
        labels([{"image_id": 1, "label": "dog"}], ["ab93c1.jpg", "07fe2.jpg"])


def test_a_classs_name_decides_and_else_the_models_own_ids(labels):
    entries = [
        {"file": "a.jpg", "category_id": 16, "category_name": x} for x in ("dog", "16", None)
    ]
    names = category_names(["cat", "bird", "spare"], [4, 16, None])
    assert names == {4: "cat", 16: "bird"}
    assert labels(entries, ["a.jpg"], names) == [["dog", "bird", "bird"]]


def test_normalised_and_too_many_boxes_are_refused(labels, monkeypatch):
    entry = {"file": "a.jpg", "label": "dog"}
    with pytest.raises(ValueError, match=r"found\.json.*normalised to 0\.\.1"):
        labels([entry | {"bbox": [0.1, 0.2, 0.5, 0.6]}], ["a.jpg"])
    assert labels([entry, entry | {"bbox": [0.1, 0.2, 0.5, 0.6]}], ["a.jpg"]) == [["dog"] * 2]
    monkeypatch.setattr("detcap.data.readers.schema.MAX_BOXES_PER_IMAGE", 2)
    with pytest.raises(ValueError, match=r"'a\.jpg' has more boxes than the limit"):
        labels([entry] * 3, ["a.jpg"])


def references(names, ids=None, **more):
    return [
        {"image_id": image, "file_name": name, "captions": ["x"]} | {k: more[k][i] for k in more}
        for i, (image, name) in enumerate(zip(ids or names, names, strict=True))
    ]


@pytest.fixture
def matched(tmp_path):
    """The names of the photos that results with these keys get, in their order."""

    def match(records, key, values, subset=False):
        entries = [{key: value, "caption": str(i)} for i, value in enumerate(values)]
        found = match_results(str(write_json(tmp_path / "results.json", entries)), records, subset)
        names = {x["image_id"]: x["file_name"] for x in records}
        return [names[image] for image in sorted(found, key=lambda x: found[x]["caption"])]

    return match


def test_results_by_id_name_stem_number_or_imgid(matched):
    names = ["0002.jpg", "0001.jpg"]
    assert matched(references(names, [1, 2]), "image_id", [1, 2]) == names
    assert matched(references(names), "image_id", [2, 1]) == names
    assert matched(references(names, [0, 1]), "image_id", [2, 1]) == names
    assert matched(references(names, [1, 2]), "image_id", ["0002", "0001"]) == names
    assert matched(references(names, [1, 2]), "file_name", names) == names
    assert matched(references(names, imgid=[0, 1]), "image_id", [0, 1]) == names


def test_results_that_are_ambiguous_or_for_other_photos_are_refused(matched):
    with pytest.raises(ValueError, match="may be the ids"):
        matched(references(["1.jpg", "2.jpg"], imgid=[0, 1]), "image_id", [1], subset=True)
    with pytest.raises(ValueError, match=r"do not have: 'cam1/1\.jpg'"):
        matched(references(["cam2/1.jpg"]), "file", ["cam1/1.jpg"])
    with pytest.raises(ValueError, match='only "id", "caption"; choose with --photo-key'):
        matched(references(["1.jpg"]), "id", [1])


def test_a_results_caption_has_a_limit(tmp_path):
    path = write_json(tmp_path / "results.json", [{"file": "a.jpg", "caption": "a" * 10_001}])
    with pytest.raises(ValueError, match=r"entry 0 has a caption of 10,001.*limit"):
        match_results(str(path), references(["a.jpg"]), False)


def test_detections_by_stem_get_their_records_ids(tmp_path):
    entries = [BOX | {"image_id": x, "category_id": 1} for x in ("gate", "dock", "dock")]
    path = str(write_json(tmp_path / "found.json", entries))
    found = load_detections(path, {1: "dog"}, references(["dock.jpg", "gate.jpg"], [5, 6]))
    assert {image: len(boxes) for image, boxes in found.items()} == {5: 2, 6: 1}


@pytest.fixture
def result_of(tmp_path):
    """The one caption that a results file gives 7.jpg."""

    def read(content, *keys):
        (path := tmp_path / "results").write_text(content)
        return match_results(str(path), references(["7.jpg"]), False, Keys(*keys))["7.jpg"][
            "caption"
        ]

    return read


@pytest.mark.parametrize(
    "content",
    [
        '{"0007": "a dog"}',
        '{"7": ["a dog"]}',
        '{"test": [{"image_id": 7, "caption": "a dog", "time": "Mon Jan 1 10:00 2024"}]}',
        '{"7": {"caption": "a dog", "score": 1}}',
        '{"annotations": [{"image_id": 7, "caption": "a dog"}], "images": [{"id": 7}]}',
        '[{"image_id": 7, "name": "ours", "file_name": null, "caption": "a dog"}]',
        '[{"image": "7.jpg", "prediction": "a dog", "references": ["a pup on a mat"]}]',
        '{"image_id": 7, "prompt": "Say what it shows", "caption": "a dog", "gt": "a pup on it"}',
        '{"file": "7.jpg", "caption": "a dog"}\n{"file": "8.jpg", "error": "unreadable"}',
        "\ufefffile,caption\r\nphotos/7.jpg,a dog\r\n",
        '7\t[{"caption": "a dog", "conf": 0.5}]',
    ],
)
def test_results_in_any_format_of_references(result_of, content):
    assert result_of(content) == "a dog"


@pytest.mark.parametrize("key", ["prediction", "generated_caption", "blip_caption", "ours"])
def test_a_reference_is_not_scored_for_the_prediction_beside_it(result_of, key):
    as_json = json.dumps([{"image": "7.jpg", "caption": "a pup", key: "a dog on grass"}])
    for content in as_json, f"image,caption,{key}\n7.jpg,a pup,a dog on grass":
        with pytest.raises(ValueError, match=f'any of "caption", "{key}"; .*--caption-key'):
            result_of(content)
        assert result_of(content, key) == "a dog on grass"


def test_an_optional_key_is_for_the_files_that_have_it(result_of, tmp_path):
    assert result_of('{"7": "a dog"}', "prompt", "bild", True) == "a dog"
    path = write_json(
        tmp_path / "both.json", [{"file": "7.jpg", "caption": "x", "prediction": "y"}]
    )
    (record,) = load_dataset(str(path), None, keys=Keys("prediction", optional=True)).records
    assert record["captions"] == ["x"]
    with pytest.raises(ValueError, match="more than one result"):
        result_of('{"7": "a dog", "7": "a cat"}')


@pytest.mark.parametrize("key", ["img_id", "id"])
def test_the_rows_own_ids_are_kept(matched, tmp_path, key):
    def match(names, ids=(0, 1)):
        rows = [{"image": x, key: i, "caption": "x"} for i, x in zip(ids, names, strict=True)]
        path = write_json(tmp_path / "references.json", rows)
        return matched(load_dataset(str(path), None).records, "image_id", ids)

    for ids in (0, 1), ("k", "l"):
        assert match(["f3a9.jpg", "0b1c.jpg"], ids) == ["f3a9.jpg", "0b1c.jpg"]
    for names in ["val/1.jpg", "val/0.jpg"], ["1", "0"]:
        with pytest.raises(ValueError, match="may be the ids"):
            match(names)
