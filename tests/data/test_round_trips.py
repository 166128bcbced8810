"""Random data sets, written in every format, are read back equal."""

import csv
import gzip
import io
import json
import random

import numpy as np
import openpyxl
import pytest
from pycocotools import mask as mask_utils

from detcap.data.readers.sources import load_dataset
from tests.helpers import write_json

WORDS = ["dog", "Café", "5,000", "it's", '"big"', "red,", ";", "[sic]", "#1", "狗", "\\n", "50%"]


def random_captions(rng):
    def caption():
        return " ".join(["Some", *rng.choices(WORDS, k=rng.randint(1, 6)), "here."])

    names = [
        f"{rng.choice(['', 'cam1/', 'cam2/'])}p{n:x}_z.jpg" for n in rng.sample(range(999), 12)
    ]
    return {name: [caption() for _ in range(rng.randint(1, 3))] for name in names}


def pairs(data):
    return [(name, text) for name, texts in data.items() for text in texts]


def stem(name):
    return name.removesuffix(".jpg")


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def workbook(data):
    book = openpyxl.Workbook()
    for row in [("photo", "caption"), *pairs(data)]:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def lines(pattern, name=str, header=""):
    return lambda data: header + "".join(pattern.format(name(a), b) + "\n" for a, b in pairs(data))


def coco(data, repeat=False):
    ids = {name: 7 * i for i, name in enumerate(data)}
    names = [name for name, _ in pairs(data)] if repeat else data
    return {
        "images": [{"id": ids[name], "file_name": name} for name in names],
        "annotations": [{"image_id": ids[name], "caption": text} for name, text in pairs(data)],
    }


def karpathy(data):
    return {
        "images": [
            {"filename": k, "imgid": i, "split": "train", "sentences": [{"raw": x} for x in texts]}
            for i, (k, texts) in enumerate(data.items())
        ]
    }


def textcaps(data):
    rows = [
        {"image_id": "x", "image_path": a, "caption_str": b, "reference_strs": data[a]}
        for a, b in pairs(data)
    ]
    return {"dataset_name": "random", "data": rows}


FORMATS = {
    "coco": coco,
    "coco, an image for each caption": lambda x: coco(x, repeat=True),
    "karpathy": karpathy,
    "list under a key": textcaps,
    "list": lambda x: [{"image": a, "caption": b} for a, b in pairs(x)],
    "map": lambda x: x,
    "map by stem, of objects": lambda x: {stem(k): [{"caption": c} for c in x[k]] for k in x},
    "json lines": lambda x: "\n".join(json.dumps({"file": k, "captions": x[k]}) for k in x),
    "json lines of objects": lambda x: "\n".join(
        json.dumps({"file_name": k, "captions": [{"id": 1, "caption": c} for c in x[k]]}) for k in x
    ),
    "csv": lambda x: table([("file_name", "caption"), *pairs(x)]),
    "csv without a header": lambda x: table(pairs(x)),
    "csv, all quoted": lambda x: table([("image", "text"), *pairs(x)], quoting=csv.QUOTE_ALL),
    "semicolons": lambda x: table([("image", "caption"), *pairs(x)], delimiter=";"),
    "wide": lambda x: table(
        [("image", "caption 1", "caption 2", "caption 3"), *((k, *x[k]) for k in x)]
    ),
    "python lists": lambda x: table([("image", "captions"), *x.items()]),
    "numpy lists": lambda x: table([("image", "captions"), *((k, np.array(x[k])) for k in x)]),
    "json lists": lambda x: table([("raw", "filename"), *((json.dumps(x[k]), k) for k in x)]),
    "xlsx": workbook,
    "unquoted commas": lines("{},{}", header="image,caption\n"),
    "unquoted tabs": lines("{}\t{}"),
    "bars": lines("{}| 0| {}", header="image_name| comment_number| comment\n"),
    "tokens": lines("{}#0\t{}"),
    "tokens with a language": lines("{}#zhc#3 {}"),
    "name and caption": lines("{} {}"),
    "stem and caption": lines("{} {}", stem),
}


def make_photos(root, names):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True, parents=True)
        (root / name).touch()
    return str(root)


def read_back(captions, root):
    records = load_dataset(str(captions), root).records
    return {x["file_name"].removeprefix(f"{root}/"): x["captions"] for x in records}


@pytest.mark.parametrize("kind", FORMATS)
def test_captions(tmp_path, kind):
    for seed in range(12):
        data = random_captions(rng := random.Random(seed))
        content = FORMATS[kind](data)
        if isinstance(content, dict | list):
            content = json.dumps(content, indent=rng.choice([None, 1]), ensure_ascii=seed % 2)
        if isinstance(content, str):
            content = content.replace("\r\n", "\n").replace("\n", rng.choice(["\n", "\r\n"]))
            content = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        (path := tmp_path / "captions").write_bytes(gzip.compress(content) if seed % 3 else content)
        assert read_back(path, make_photos(tmp_path / str(seed), data)) == data, seed


@pytest.mark.parametrize("beside", [True, False])
def test_a_text_file_for_each_photo(tmp_path, beside):
    data = random_captions(random.Random(0))
    root, folder = make_photos(tmp_path / "photos", data), "photos" if beside else "texts"
    make_photos(tmp_path / folder, [f"{stem(name)}.txt" for name in data])
    for name, texts in data.items():
        (tmp_path / folder / f"{stem(name)}.txt").write_text("\n".join(texts), encoding="utf-8")
    assert read_back(tmp_path / folder, root) == data


def random_box(rng):
    """A rectangle, the annotation that some exporter writes for it, and its outline if any."""
    x, y, width, height = box = [rng.randint(2, 20) for _ in range(4)]
    outline = [x, y, x + width, y, x + width, y + height, x, y + height]
    rle = mask_utils.frPyObjects([outline], 48, 64)[0]
    rle["counts"] = rle["counts"].decode()
    forms = [
        ({"bbox": box}, None),
        ({"bbox": list(map(str, box)), "iscrowd": "0", "segmentation": []}, None),
        ({"bbox": box, "iscrowd": None, "segmentation": None, "area": None}, None),
        ({"bbox": box, "iscrowd": False, "segmentation": outline}, [outline]),
        ({"segmentation": [outline]}, [outline]),
        ({"bbox": [], "segmentation": np.reshape(outline, (4, 2)).tolist()}, [outline]),
        ({"bbox": None, "segmentation": rle}, rle),
    ]
    return box, *rng.choice(forms)


@pytest.mark.parametrize("seed", range(10))
def test_boxes(tmp_path, seed):
    data = random_captions(rng := random.Random(seed))
    ids = rng.sample(range(50), 4)
    document = coco(data) | {"categories": [{"id": i, "name": f"c{i}"} for i in ids]}
    document["annotations"], expected = [], {}
    for image in document["images"]:
        image["height"], image["width"] = rng.choice([(48, 64), ("48", "64"), (0, 0), (None, None)])
        expected[image["file_name"]] = 48 if image["height"] else None, (boxes := [])
        for _ in range(rng.randrange(4)):
            (box, entry, shape), category = random_box(rng), rng.choice(ids)
            spell = rng.choice([int, str, float])
            entry |= {"image_id": spell(image["id"]), "category_id": spell(category)}
            document["annotations"].append(entry)
            boxes.append((box, f"c{category}", 0, shape))
    captions = write_json(tmp_path / "captions.json", rng.choice([coco(data), data]))
    dataset = load_dataset(str(captions), None, str(write_json(tmp_path / "boxes.json", document)))
    names = [category["name"] for category in dataset.categories]

    def plain(x):
        return x["bbox"], names[x["category_id"]], x["iscrowd"], x.get("segmentation")

    assert {
        x["file_name"]: (x.get("height"), list(map(plain, x["annotations"])))
        for x in dataset.records
    } == expected
