import gzip
import itertools
import json
import random
from collections import Counter
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from detcap.batching.training import TargetEncoder
from detcap.data import splits
from detcap.data.builtin import load_all_of_coco
from detcap.data.catalog import Source, register_source
from detcap.text.lexicon import build_lexicon
from tests.helpers import CLASSES, picture, read_json, tiny_model, write_json
from tests.paper_data import write_coco

FIXTURES = Path(__file__).parents[1] / "fixtures"
LEXICON = build_lexicon(CLASSES)


def random_records(seed, count=300):
    rng, records = random.Random(seed), []
    for image_id in range(count):
        shown = rng.sample(range(5), rng.choice([1, 1, 1, 2, 2, 3]))
        named = [c for c in shown if rng.random() < 0.8]
        records.append(
            {
                "image_id": image_id,
                "captions": [" and ".join(f"a {CLASSES[c]}" for c in named) or "a view"],
                "annotations": [{"category_id": c} for c in shown],
                "named": set(named),
            }
        )
    return records


def test_the_published_splits_have_the_papers_sizes(shared):
    robust = splits.read_split(str(shared / "splits/nbt/split_robust_coco.json"))
    held_out = splits.read_split(str(shared / "splits/nbt/split_noc_coco.json"))
    entities = splits.read_split(str(shared / "flickr30k-entities"))
    assert [[len(x) for x in split.parts.values()] for split in (robust, held_out, entities)] == [
        [110_234, 3_915, 9_138],
        [70_194, 20_252, 20_252],
        [29_783, 1_000, 1_000],
    ]
    everything = [{"image_id": i} for part in robust.parts.values() for i in part]
    train = held_out.select(everything, "train")
    assert (len(train), sum("held_out" not in x for x in train)) == (82_783, 70_194)


@pytest.mark.parametrize("seed", range(3))
def test_a_robust_split_tests_unseen_pairs_and_keeps_half_of_each_class(seed, tmp_path):
    records = random_records(seed)
    path = write_json(tmp_path / "split.json", splits.build_robust(records, LEXICON))
    train, val, test = (splits.read_split(str(path)).select(records, x) for x in splits.PARTS)
    assert len(train) + len(val) + len(test) == 300 and len(val) == int(0.3 * len(val + test)) > 0

    def pairs(record):
        return set(itertools.combinations(sorted(record["named"]), 2))

    seen = set().union(*map(pairs, train))
    assert all(pairs(record) - seen for record in val + test)
    kept, total = (Counter(c for x in part for c in x["named"]) for part in (train, records))
    assert all(2 * kept[c] >= total[c] for c in total)
    counts = Counter(pair for record in records for pair in pairs(record))
    assert min(counts, key=lambda pair: (counts[pair], pair)) not in seen


def test_a_held_out_split_hides_captions_but_not_boxes(tmp_path):
    records = random_records(0)
    path = write_json(tmp_path / "split.json", splits.build_held_out(records, LEXICON, [3]))
    train, val, test = (splits.read_split(str(path)).select(records, x) for x in splits.PARTS)
    assert (len(train), len(val), len(test)) == (200, 50, 50)
    assert all(x.get("held_out", False) == (3 in x["named"]) for x in train)
    assert set(read_json(path)["test"]) == {str(x["image_id"]) for x in test if 3 in x["named"]}

    targets = TargetEncoder(tiny_model().language)([picture(held_out=True), picture()])
    assert targets.mask.any((1, 2)).tolist() == [False, True]
    assert targets.mentioned[0].equal(targets.mentioned[1]) and targets.has_boxes.all()


def test_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    for kind in "robust", "held-out":
        split = splits.read_split(str(FIXTURES / f"split_{kind}_v1.json"))
        assert (split.kind, split.parts) == (kind, {"train": {1, 2}, "val": {3}, "test": {4}})
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        splits.read_split(str(write_json(tmp_path / "new.json", {"version": 2})))
    twice = {f"{part}_id": [{"img_id": 1}] for part in splits.PARTS}
    with pytest.raises(ValueError, match="are train and val"):
        splits.read_split(str(write_json(tmp_path / "twice.json", twice)))


@pytest.mark.parametrize("year", [2014, 2017])
def test_karpathys_split_finds_images_by_id_in_either_layout(tmp_path, year):
    root = write_coco(tmp_path / "coco", year)
    split = str(root / "dataset_coco.json")
    source = Source(lambda: load_all_of_coco(str(root), split), (str(root),), split)
    listed = read_json(split)["images"]
    for part, kinds in ("train", ("train", "restval")), ("val", ("val",)), ("test", ("test",)):
        register_source(name := f"karpathy_{year}_{part}", source, part)
        records = DatasetCatalog.get(name)
        assert {x["image_id"]: x["captions"] for x in records} == {
            x["cocoid"]: [s["raw"] for s in x["sentences"]] for x in listed if x["split"] in kinds
        }
        for record in records:
            path = Path(record["file_name"])
            assert path.is_file() and path.parent.name.endswith(str(year)) and record["annotations"]
            assert path.stem.endswith(f"{record['image_id']:012}")
    assert len(MetadataCatalog.get(name).thing_classes) == 80


def test_val_is_set_aside_by_image_and_by_name_alone():
    records = [
        {"image_id": i, "file_name": f"a/{i}.jpg", "captions": ["x"][: i % 5]} for i in range(250)
    ]
    parts = splits.set_aside(records, bool).parts
    moved = [x | {"file_name": f"b/{x['image_id']}.jpg"} for x in reversed(records)]
    assert splits.set_aside(moved, bool).parts == parts
    assert (
        len(parts["val"]) == 20 and len(parts["train"]) == 230 and all(i % 5 for i in parts["val"])
    )


@pytest.mark.parametrize("kind", ["robust", "held-out"])
def test_the_command_on_real_annotations(cli, shared, tmp_path, kind):
    files = [shared / f"coco-sample/annotations/{x}_train.json" for x in ("captions", "instances")]
    command = (
        "split",
        kind,
        "--captions",
        files[0],
        "--instances",
        files[1],
        "--out",
        tmp_path / "s",
    )
    cli(*command)
    source = Source.of_files(str(files[0]), "images", str(files[1]), str(tmp_path / "s"))
    for part in splits.PARTS:
        register_source(f"{kind}_{part}", source, part)
    sizes = [len(DatasetCatalog.get(f"{kind}_{part}")) for part in splits.PARTS]
    assert sum(sizes) == 2741 and min(sizes) > 30
    assert "--overwrite" in cli(*command, status=2).err


def test_gzipped_annotations_without_photos_are_split_by_val_and_test_lists(tmp_path):
    images = [{"id": i, "file_name": f"{i:012}.jpg", "height": 4, "width": 6} for i in range(1, 7)]
    annotations = [{"image_id": x["id"], "caption": "a dog"} for x in images]
    document = json.dumps({"images": images, "annotations": annotations})
    (captions := tmp_path / "captions.json.gz").write_bytes(gzip.compress(document.encode()))
    (tmp_path / "my_val_images.txt").write_text("val2014/COCO_val2014_000000000002.jpg 2\n3\n")
    (tmp_path / "my_test_images.txt").write_text("000000000005.jpg\n")
    source = Source.of_files(str(captions), None, split=str(tmp_path))
    for part, ids in ("train", [1, 4, 6]), ("val", [2, 3]), ("test", [5]):
        register_source(f"listed_{part}", source, part)
        assert DatasetCatalog.get(f"listed_{part}") == [
            {"image_id": i, "file_name": f"{i:012}.jpg", "height": 4, "width": 6}
            | {"captions": ["a dog"]}
            for i in ids
        ]


@pytest.fixture
def parts_of(tmp_path, request):
    """The photos of each part. 1.jpg to 6.jpg have the ids 0 to 5, which are Karpathy's imgid."""
    kinds = ["train", "test", "restval", "val", "train", "test"]
    images = [
        {"filename": f"{i + 1}.jpg", "imgid": i, "split": x, "sentences": [{"raw": "a dog"}]}
        for i, x in enumerate(kinds)
    ]
    write_json(tmp_path / "karpathy.json", {"images": images})
    coco = {
        "images": [{"id": x["imgid"], "file_name": x["filename"]} for x in images],
        "annotations": [{"image_id": x["imgid"], "caption": "a dog"} for x in images],
    }
    write_json(tmp_path / "coco.json", coco)
    rows = [f"{x['filename']},a dog,{x['split']}\n" for x in images]
    (tmp_path / "table.csv").write_text("".join(["image,caption,split\n", *rows]))

    def read(captions, split=None):
        source = Source.of_files(
            str(tmp_path / captions), "photos", None, split and str(tmp_path / split)
        )
        for part in splits.PARTS:
            register_source(name := f"{request.node.name}_{part}", source, part)
            yield "".join(Path(x["file_name"]).stem for x in DatasetCatalog.get(name))

    return read


@pytest.mark.parametrize("split", ["karpathy.json", None])
@pytest.mark.parametrize("captions", ["karpathy.json", "table.csv"])
def test_a_files_own_parts_are_kept(parts_of, captions, split):
    assert list(parts_of(captions, split)) == ["135", "4", "26"]


def test_karpathys_split_goes_by_name_where_ids_are_not_cocos(parts_of):
    assert list(parts_of("coco.json", "karpathy.json")) == ["135", "4", "26"]


def test_lists_by_name_and_one_that_fits_nothing(parts_of, tmp_path, caplog):
    (tmp_path / "Set.devImages.txt").write_text("images/4.jpg\r\n")
    (tmp_path / "Set.testImages.txt").write_text("2.jpg 0\n6.JPG\n9.jpg\n")
    assert list(parts_of("coco.json", ".")) == ["135", "4", "26"]
    assert "1 of the 3 test images" in caplog.text
    with pytest.raises(ValueError, match="lists no image of the data set"):
        splits.read_split(str(tmp_path)).among([{"image_id": 0, "file_name": "a.jpg"}])
