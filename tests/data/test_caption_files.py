"""Every way of saving the same captions gives the same data set, or says why not."""

import codecs
import csv
import gzip
import io
import json
import tarfile
import tracemalloc
import zipfile

import openpyxl
import pytest

from detcap.data.readers import Keys, load_dataset
from detcap.utils import reading
from tests.helpers import write_json

CAPTIONS = {
    "a.jpg": ['A café, and a "Stop" sign.', "Two dogs; one ball"],
    "sub/é b.png": ["A piñata on a table"],
    "c.jpg": ["No box labels here"],
}
ROWS = [(name, text) for name, texts in CAPTIONS.items() for text in texts]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def archive(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as packed:
            packed.writestr("a.txt", "a dog")
    else:
        with tarfile.open(fileobj=file, mode="w") as packed:
            packed.addfile(tarfile.TarInfo("a.txt"))
    return file.getvalue()


def chat(speaker, text, roles, name, caption):
    turns = zip(roles, ["<image>\nWhat is it?", caption, "Is it day?", "Yes."], strict=False)
    return {"images": [name], "messages": [{speaker: who, text: x} for who, x in turns]}


def parts_chat(name, caption):
    question = [{"type": "image", "image": name}, {"type": "text", "text": "What is it?"}]
    turns = {"user": question, "assistant": [{"type": "text", "text": caption}]}
    return {"messages": [{"role": who, "content": x} for who, x in turns.items()]}


def coco(ids=(1, 2, 3), text=str, name=str):
    images = [{"id": i, "file_name": name(x)} for i, x in zip(ids, CAPTIONS, strict=True)]
    notes = [
        {"image_id": i, "caption": text(x)}
        for i, texts in zip(ids, CAPTIONS.values(), strict=True)
        for x in texts
    ]
    return json.dumps({"images": images, "annotations": notes}, ensure_ascii=False, indent=1)


HEADED = [("file_name", "caption"), *ROWS]
WIDE = [("Image", "Caption 1", "Caption_2"), *((k, *x) for k, x in CAPTIONS.items())]
FILES = {
    "plain.csv": table(HEADED),
    "bom.csv": codecs.BOM_UTF8 + table(HEADED).encode(),
    "cp1252.csv": table(HEADED).encode("cp1252"),
    "utf16.txt": table(HEADED, delimiter="\t").encode("utf-16"),
    "utf16be.csv": table(HEADED).encode("utf-16-be"),
    "mac.csv": table(HEADED, lineterminator="\r"),
    "semicolons.csv": "sep=;\n" + table(HEADED, delimiter=";"),
    "title.csv": table([("Captions, March",), (), *HEADED[:2], ("", ""), *HEADED[2:], ()]),
    "header.csv": table([("ID", " Caption ", "FILE NAME"), *((9, b, a) for a, b in ROWS)]),
    "headless.csv": table(ROWS),
    "joined.csv": table([*HEADED[:3], HEADED[0], *HEADED[3:]]),
    "breaks.csv": table([HEADED[0], *((a, b.replace(" ", "\r\n", 1)) for a, b in ROWS)]),
    "windows.csv": table([HEADED[0], *(("C:\\p\\" + a.replace("/", "\\"), b) for a, b in ROWS)]),
    "upper.csv": table([HEADED[0], *((a.upper(), b) for a, b in ROWS)]),
    "decomposed.csv": table([HEADED[0], *((a.replace("é", "e\u0301"), b) for a, b in ROWS)]),
    "pasted.csv": f"```csv\n{table(HEADED)}```\n",
    "wide.csv": table(WIDE),
    "raw.tsv": "".join(f"{a}\t{b}\n" for a, b in HEADED),
    "kaggle.csv": "image_name| comment_number| comment\n"
    + "".join(f"{a}| 0| {b}\n" for a, b in ROWS),
    "flickr.token": "".join(f"{a}#{i}\t{b}\r\n" for i, (a, b) in enumerate(ROWS)),
    "long.xlsx": workbook(HEADED),
    "wide.xlsx": workbook([("Read me",)], [("Our captions",), (), *WIDE]),
    "sheets.xlsx": workbook(HEADED[:3], [HEADED[0], *HEADED[3:]]),
    "lines.jsonl": "".join(json.dumps({"image": a, "text": b}) + "\r\n\r\n" for a, b in ROWS),
    "lists.jsonl": "\n".join(json.dumps({"file": k, "captions": x}) for k, x in CAPTIONS.items()),
    "list.json": json.dumps([{"file_name": a, "caption": b} for a, b in ROWS], indent=1),
    "repeated.json": "{" + ", ".join(f"{json.dumps(a)}: {json.dumps(b)}" for a, b in ROWS) + "}",
    "cells.tsv": "".join(
        f"{k}\t{json.dumps([{'caption': text} for text in x])}\n" for k, x in CAPTIONS.items()
    ),
    "python_cells.csv": table([HEADED[0], *((a, {"text": b, "score": None}) for a, b in ROWS)]),
    "llava.json": json.dumps([chat("from", "value", ["human", "gpt"], *x) for x in ROWS]),
    "roles.json": json.dumps(
        [chat("role", "content", ["user", "assistant"] * 2, *x) for x in ROWS]
    ),
    "parts.json": json.dumps([parts_chat(*x) for x in ROWS]),
    "uploads.json": json.dumps(
        [{"x": f"/data/upload/7/0a1b2c3d-{a.split('/')[-1]}", "caption": b} for a, b in ROWS]
    ),
    "folder_first.csv": table([("filepath", "filename", "text"), *(("val", *x) for x in ROWS)]),
    "coco.json": coco(),
    "coco_utf16.json": coco().encode("utf-16"),
    "coco_cp1252.json": coco().encode("cp1252"),
    "coco_string_ids.json": coco(ids="123"),
    "coco_float_ids.json": coco(ids=(1.0, 2.0, 3.0)),
    "nul.csv": table([HEADED[0], *((a, b + "\0") for a, b in ROWS)]),
    "coco_breaks.json": coco(text=lambda x: x.replace(" ", "\n", 1) + "\n"),
    "coco_windows.json": coco(name=lambda x: "D:\\p\\" + x.replace("/", "\\")),
}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "images" / "sub").mkdir(parents=True)
    for name in CAPTIONS:
        (tmp_path / "images" / name).touch()
    boxes = {
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "sub/é b.png"}],
        "annotations": [{"image_id": "2", "category_id": 7, "bbox": [1, 2, 3, 4]}],
        "categories": [{"id": 7, "name": "table"}],
    }

    def read(name, content, *keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        paths = tmp_path / name, tmp_path / "images", write_json(tmp_path / "boxes.json", boxes)
        return {
            x["file_name"].removeprefix(f"{paths[1]}/"): x
            for x in load_dataset(*map(str, paths), keys=Keys(*keys)).records
        }

    return read


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_clean_result(load, name):
    records = load(name, FILES[name])
    assert {key: x["captions"] for key, x in records.items()} == CAPTIONS
    assert [len(records[key].get("annotations", "none")) for key in CAPTIONS] == [0, 1, 4]


def test_a_raw_tsv_keeps_a_quotation_mark_that_opens_a_caption(load):
    records = load("x.tsv", 'image\tcaption\na.jpg\t"Stop" says a sign\nc.jpg\ta 5" nail\n')
    assert records["a.jpg"]["captions"] == ['"Stop" says a sign']


def test_other_scripts_survive(load):
    texts = ["一只狗在草地上", "собака на траве", "घास पर कुत्ता"]
    content = table([HEADED[0], *(("a.jpg", x) for x in texts)]).encode("utf-16")
    assert load("x.csv", content)["a.jpg"]["captions"] == texts


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("x.csv", "id,image,caption\n1,a.jpg,a dog, running\n", "line 2 has 4 cells"),
        ("x.csv", 'image,caption\na.jpg,"a dog","a pup"\n', "line 2 has 3 cells"),
        ("x.csv", "image,caption\r\n", "no row below its header"),
        ("x.txt", "A dog runs.\nA cat sits.\n", "which columns"),
        ("x.txt", "Bild Inhalt\na.jpg ein Hund\n", "which columns"),
        ("x.json", '{"images": [], "texts": [{"image_id": 1, "text": "a"}]}', 'give "texts" that'),
        ("x.json.gz", gzip.compress(coco().encode(), mtime=0)[:-20], "not a whole gzip"),
        ("x.csv", 'image,caption\na.jpg,"a dog\nc.jpg,a cat\n', "line 2.*quotation"),
        ("x.csv", 'image,caption\na.jpg,"a dog\nc.jpg,a cat"\n', "line 2 opens a quotation"),
        ("x.csv", "left,right\n1,2\n", "which columns"),
        ("x.csv", "a.jpg,dog,a dog\nc.jpg,a cat\n", "which columns"),
        ("x.csv", "image,caption\na.jpg,a dog\n,a cat\n", "line 3 names no photo"),
        ("x.csv", bytes(range(256)), "not text"),
        ("x.csv", "image,caption\nz.jpg,a dog\n", "no file name in common"),
        ("x.csv", "image,caption\na.jpg," + "dog " * 3000, "limit is 10,000"),
        ("x.token", "a.jpg#0\ta dog\nand a cat\n", "line 2 is not"),
        ("x.token", "a.jpg#0\ta dog\ttrain\n", "line 1 is not"),
        ("x.jsonl", '{"file": "a.jpg", "caption": "a"}\n{"file": "a.jpg"}', "line 2 has no usual"),
        ("x.jsonl", '{"file": "a.jpg", "caption": "a"}\n{"file": "a.j', "line 2 is not valid"),
        ("x.json", "[" * 100_000, "nested too deeply"),
        ("x.json", "", "is empty"),
        ("x.xlsx", FILES["long.xlsx"][:2000], "not a whole xlsx"),
        ("x.csv", 'image_id,caption\n1,"a dog\n2,a cat"\n', "line 2 opens a quotation"),
        ("x.csv", 'caption;photo\n"a dog;gate\na cat";dock\n', "line 2 opens a quotation"),
        ("x.csv", 'image_id, caption\n1, "a dog\n2, a cat"\n', "line 2 opens a quotation"),
        ("x.csv", "image,caption\na.jpg,a dog\nc.jpg,a cat,train\n", "line 3 has 3 cells"),
        ("x.csv", "image,caption,\na.jpg,a dog, 5\n", "line 2 has 3 cells"),
        ("x.csv", "image, caption\na.jpg, a dog, val\nc.jpg, a cat, val\n", "line 2 has 3 cells"),
        ("x.csv", "image,description,alt\na.jpg,a dog,a pup\n", 'any of "description", "alt"'),
        ("x.csv", "file,path,caption\na.jpg,c.jpg,a dog\n", 'any of "file", "path".*--photo-key'),
        ("x.csv", "id,photo,prompt\n1,a.jpg,a dog\n", '"id", "photo", "prompt".*--caption-key'),
        ("x.tsv", 'a.jpg\t[{"caption": "a d', "line 1 has .* broken JSON"),
        (
            "x.json",
            '{"file": "a.jpg", "prompt": "a dog"}',
            'only "file", "prompt"; .*--caption-key',
        ),
        ("x.json", '[{"id": 1, "regions": [{"phrase": "a dog"}]}]', 'only "id", "regions"'),
        (
            "x.json",
            '[{"file": "a.jpg", "text": "a", "file": "c.jpg"}]',
            "entry 0 has a repeated key",
        ),
        ("x.json", coco().replace('"caption"', '"caption": "", "caption"'), "0 has a repeated key"),
        ("x.json", coco().replace('"caption"', '"blurb"'), 'only "image_id", "blurb"'),
        ("x.tar", archive("tar"), "a tar archive; unpack"),
        ("x.tgz", gzip.compress(archive("tar"), mtime=0), "a tar archive; unpack"),
        ("x.zip", archive("zip"), "a zip archive; unpack"),
        ("x.txt", "a" + ".jpg " * 24_000 + "\tb\tc", "which columns"),
        ("x.xls", b"\xd0\xcf\x11\xe0rest", "save it as .xlsx"),
    ],
    ids=lambda value: str(value)[:24] if isinstance(value, str) else "bytes",
)
def test_what_is_ambiguous_is_refused_with_its_cause(load, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load(name, content)


def test_a_name_that_fits_two_photos_is_refused(load, tmp_path):
    for folder in "one", "two":
        (tmp_path / "images" / folder).mkdir()
        (tmp_path / "images" / folder / "d.jpg").touch()
    assert "two/d.jpg" in load("x.csv", "image,caption\na.jpg,x\nC:\\two\\d.jpg,y\n")
    with pytest.raises(ValueError, match=r"may be one/d\.jpg or two/d\.jpg"):
        load("x.csv", "image,caption\na.jpg,x\nd.jpg,y\n")


def test_a_namesake_in_another_folder_is_not_taken_for_a_missing_photo(load):
    assert (
        load("x.csv", "image,caption\na.jpg,x\nelse/é b.png,y\n")["sub/é b.png"]["captions"] == []
    )
    with pytest.raises(ValueError, match=r"both 'one/a\.jpg' and 'two/a\.jpg'"):
        load("x.csv", "image,caption\none/a.jpg,x\ntwo/a.jpg,y\n")


def test_limits_refuse_before_reading(load, tmp_path, monkeypatch):
    monkeypatch.setattr("detcap.data.readers.schema.MAX_BOXES_PER_IMAGE", 0)
    with pytest.raises(ValueError, match="image 2 has more boxes than the limit"):
        load("x.csv", FILES["plain.csv"])
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(reading.MAX_FILE_BYTES + 1)  # sparse
    with pytest.raises(ValueError, match="limit is 4 GB"):
        reading.read_json(str(tmp_path / "huge.json"))
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 5000)
    with pytest.raises(ValueError, match="too large"):
        load("x.csv.gz", gzip.compress(b"a.jpg,a dog\n" * 1000))
    monkeypatch.setattr("detcap.data.readers.schema.MAX_CLASSES", 0)
    with pytest.raises(ValueError, match="1 classes, and the limit is 0"):
        load("x.csv", FILES["plain.csv"])


def test_skipped_rows_are_counted(load, caplog):
    load("x.csv", "image,caption\na.jpg,a dog\nc.jpg,\nc.jpg, \n")
    assert "skipped 2 rows without a caption (line 3; line 4)" in caplog.text


@pytest.mark.parametrize(
    "encoding, texts",
    [
        ("cp1250", ["Żółty łoś stoi na łące.", "Mężczyzna trzyma małą książkę."]),
        ("cp1254", ["Küçük bir köpek bahçede koşuyor.", "Yeşil ağaç güneşte duruyor."]),
        ("cp1252", ["Un garçon mange une crème brûlée.", "La fenêtre est à côté du café."]),
        ("cp1251", ["Собака бежит по траве.", "Кошка спит на окне."]),
        ("gbk", ["一只狗在草地上奔跑。", "一只猫在窗台上睡觉。"]),
    ],
)
def test_a_windows_code_page_is_read_and_named(load, caplog, encoding, texts):
    content = table([HEADED[0], *(("a.jpg", x) for x in texts)], delimiter=";")
    assert load("x.csv", content.encode(encoding))["a.jpg"]["captions"] == texts
    assert "x.csv is not UTF-8; reading it as" in caplog.text


def test_the_encoding_is_told_from_the_whole_file(load):
    content = "image,caption\n" + "c.jpg,a plain caption\n" * 12_000 + "a.jpg,ein Gemälde\n"
    assert load("x.csv", content)["a.jpg"]["captions"] == ["ein Gemälde"]


@pytest.mark.parametrize(
    "content, captions",
    [
        ("image,caption\na.jpg,[blurred] a dog\na.jpg,[1]\n", ["[blurred] a dog", "[1]"]),
        ("image,caption\na.jpg,\"['a dog'\n 'a pup']\"\n", ["a dog", "a pup"]),  # NumPy's
        ('image,caption\na.jpg,a dog , " Rex " , runs\n', ['a dog , " Rex " , runs']),
        ('image,caption\na.jpg,"Stop" says a sign, in red\n', ['"Stop" says a sign, in red']),
        ("image,caption\na.jpg,5,000 ants, running,,\n", ["5,000 ants, running"]),
        ('image_id,caption\na.jpg,"a dog,\nrunning, wet"\n', ["a dog, running, wet"]),
        ("image_id,caption\n1.0,a dog\n", ["a dog"]),
        ('a.jpg#0\t"a ""big"" dog"\n', ['a "big" dog']),
        ("a.jpg,a dog, running\na.jpg,a pup\n", ["a dog, running", "a pup"]),
        ("image| n| comment\na.jpg| 0| a dog\na.jpg| 1  2 dogs\n", ["a dog", "2 dogs"]),
    ],
)
def test_rows_that_scripts_write_without_a_csv_library(load, content, captions):
    assert load("x.csv", content)["a.jpg"]["captions"] == captions


def test_flagged_and_null_captions_are_left_out_and_counted(load, caplog):
    document = json.loads(coco())
    document["annotations"] += [
        {"image_id": 1, "caption": "spam", "is_rejected": True},
        {"image_id": 1, "caption": "too blurred", "is_precanned": 1, "is_rejected": 0},
        {"image_id": 2, "caption": None},
        {"image_id": 2, "caption": float("nan")},
    ]
    assert {k: x["captions"] for k, x in load("x.json", json.dumps(document)).items()} == CAPTIONS
    assert "skipped 2 empty" in caplog.text and "left out 2 captions" in caplog.text


def test_a_test_servers_file_gives_images_without_captions_or_labels(tmp_path):
    image = {"id": 4, "file_name": "4.jpg", "height": 5, "width": 6, "domain": "out-domain"}
    document = {"info": {}, "images": [image], "categories": [{"id": 3, "name": "dog"}]}
    path = str(write_json(tmp_path / "image_info_test.json", document))
    image["image_id"] = image.pop("id")
    for instances in None, path:
        assert load_dataset(path, None, instances).records == [image | {"captions": []}]


def test_yolo_labels_beside_the_photos_are_not_captions(tmp_path):
    (tmp_path / "a.jpg").touch()
    (tmp_path / "a.txt").write_text("3 0.5 0.5 0.25 0.125\n")
    with pytest.raises(ValueError, match="YOLO's boxes"):
        load_dataset(str(tmp_path), str(tmp_path))


@pytest.mark.parametrize(
    "content",
    [
        "bild,text,prompt\na.jpg,no,a dog\n",
        workbook([("Bild", "Prompt"), ("a.jpg", "a dog")]),
        '{"bild": "a.jpg", "file": "c.jpg", "caption": "no", "prompt": "a dog"}',
        '{"rows": [{"data": {"bild": "a.jpg"}, "regions": [{"prompt": "a dog"}]}]}',
        '{"images": [{"id": 1, "bild": "a.jpg"}], '
        '"annotations": [{"image_id": 1, "prompt": "a dog"}]}',
    ],
    ids=["csv", "xlsx", "one line", "nested", "coco"],
)
def test_the_users_keys_decide(load, content):
    assert load("x", content, "prompt", "bild")["a.jpg"]["captions"] == ["a dog"]
    with pytest.raises(ValueError, match="--caption-key"):
        load("x", content, "promt", "bild")


def test_a_caption_file_wins_over_tags(tmp_path, caplog):
    texts = {"a.txt": "dog, grass", "a.caption": "A dog runs.", "b.txt": "A cat sits."}
    for name, text in (texts | {"a.jpg": "", "b.jpg": ""}).items():
        (tmp_path / name).write_text(text)
    records = load_dataset(str(tmp_path), str(tmp_path)).records
    assert [x["captions"] for x in records] == [["A dog runs."], ["A cat sits."]]
    assert "passed over 1 .txt" in caplog.text


def test_an_imagefolders_metadata_is_read(tmp_path):
    files = {
        "train/metadata.jsonl": '{"file_name": "a.jpg", "text": "a dog"}',
        "test/metadata.csv": "file_name,text\na.jpg,a cat",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
        (tmp_path / name).with_name("a.jpg").touch()
    records = load_dataset(str(tmp_path), str(tmp_path)).records
    assert [(x["image_id"], x["split"], *x["captions"]) for x in records] == [
        ("test/a.jpg", "test", "a cat"),
        ("train/a.jpg", "train", "a dog"),
    ]


def test_a_missing_photo_is_not_its_listed_namesake(load):
    records = load("x.csv", "image,caption\na.jpg,x\nsub/a.jpg,y\n")
    assert (records["a.jpg"]["captions"], records["sub/a.jpg"]["captions"]) == (["x"], ["y"])


def test_formatting_and_packing_take_no_memory(load, monkeypatch):
    book = openpyxl.Workbook()
    for number, row in enumerate([HEADED[0], *[("a.jpg", "a dog")] * 100], 1):
        book.active.append(row)
        book.active.cell(number, 16_384).number_format = "0.0"
    book.save(file := io.BytesIO())
    packed = gzip.compress(bytes(20_000_000), 1)
    tracemalloc.start()
    try:
        assert len(load("x.xlsx", file.getvalue())["a.jpg"]["captions"]) == 100
        monkeypatch.setattr(reading, "MAX_FILE_BYTES", 19_000_000)
        with pytest.raises(ValueError, match="too large"):
            load("x.gz", packed)
        monkeypatch.setattr(reading, "SMALL_BYTES", 1000)
        with pytest.raises(ValueError, match="over 100 times its size"):
            load("x.gz", packed)
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()
