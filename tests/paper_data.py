"""A few generated images, laid out as COCO and Flickr30k Entities are published."""

from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from tests.helpers import photo, write_json

CATEGORIES = [{"id": x["id"], "name": x["name"]} for x in COCO_CATEGORIES if x["isthing"]]
IDS = {x["name"]: x["id"] for x in CATEGORIES}
# Eight images of train2014, then four of val2014.
SHOWN = [
    *(("cup", "car"), ("chair", "oven"), ("cake", "handbag"), ("baseball bat", "horse")),
    *(("zebra", "car"), ("bus", "cup"), ("cup", "chair"), ("horse", "car")),
    *(("zebra", "horse"), ("cup", "cake"), ("bus", "car"), ("oven", "cake")),
]
BOXES = [4, 4, 36, 40], [44, 10, 44, 44]


def write_coco(root, year=2017):
    parts, karpathy = {"train": [], "val": []}, []
    ids = [100 + 7 * i for i in range(len(SHOWN))]
    for i, (image_id, names) in enumerate(zip(ids, SHOWN, strict=True)):
        old = "train2014" if i < 8 else "val2014"
        old_name = f"COCO_{old}_{image_id:012}.jpg"
        part = "train" if i < (8 if year == 2014 else 11) else "val"
        name = old_name if year == 2014 else f"{image_id:012}.jpg"
        (root / f"{part}{year}").mkdir(parents=True, exist_ok=True)
        photo(i).save(root / f"{part}{year}" / name)
        texts = [f"A {names[0]} {x} a {names[1]}." for x in ("near", "and", "by", "with", "on")]
        parts[part].append(
            ({"id": image_id, "file_name": name, "height": 64, "width": 96}, names, texts)
        )
        split = ["train"] * 7 + ["restval", "val", "val", "test", "test"]
        karpathy.append(
            {
                "filepath": old,
                "filename": old_name,
                "cocoid": image_id,
                "imgid": i,
                "split": split[i],
            }
            | {"sentences": [{"raw": text, "tokens": text.split()} for text in texts]}
        )
    for part, images in parts.items():
        listed = {"images": [image for image, *_ in images], "categories": CATEGORIES}
        captions = [{"image_id": x["id"], "caption": t} for x, _, texts in images for t in texts]
        boxes = [
            {"image_id": x["id"], "category_id": IDS[name], "bbox": box}
            for x, names, _ in images
            for name, box in zip(names, BOXES, strict=True)
        ]
        for kind, notes in ("captions", captions), ("instances", boxes):
            notes = [{"id": i, **x} for i, x in enumerate(notes, 1)]
            write_json(
                root / f"annotations/{kind}_{part}{year}.json", listed | {"annotations": notes}
            )
    write_json(root / "dataset_coco.json", {"images": karpathy})
    groups = {"train": ids[:8], "val": ids[8:10], "test": ids[10:]}
    robust = {f"{part}_id": [{"img_id": i} for i in x] for part, x in groups.items()}
    write_json(root / "split_robust_coco.json", robust)
    groups = {"train": ids[:4] + ids[6:8], "val_train": ids[8:10], "test_train": ids[10:]}
    groups |= {"val": ids[8:9], "test": ids[10:11]}
    write_json(root / "split_noc_coco.json", {k: dict.fromkeys(x, 1) for k, x in groups.items()})
    return root


def write_flickr(root, count=24):
    """With 20 training images, each of the two nouns heads 100 phrases."""
    for folder in "flickr30k-images", "Sentences", "Annotations":
        (root / folder).mkdir(parents=True)
    sentence = (
        "[/EN#1/people Two men] , with [/EN#2/animals/other a dog] at [/EN#0/notvisual play] .\n"
    )
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{chain}</name><bndbox>{corners.format(*box)}</bndbox></object>"
        for chain, box in ((1, (5, 5, 20, 40)), (1, (21, 9, 40, 44)), (2, (45, 11, 88, 54)))
    )
    size = "<size><width>96</width><height>64</height></size>"
    images = []
    for i in range(count):
        photo(i).save(root / f"flickr30k-images/{1000 + i}.jpg")
        (root / f"Sentences/{1000 + i}.txt").write_text(sentence * 5)
        (root / f"Annotations/{1000 + i}.xml").write_text(
            f"<annotation>{size}{objects}</annotation>"
        )
        split = "train" if i < count - 4 else "val" if i < count - 2 else "test"
        images.append({"filename": f"{1000 + i}.jpg", "imgid": i, "split": split, "sentences": []})
    write_json(root / "dataset_flickr30k.json", {"images": images})
    return root
