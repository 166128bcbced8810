"""`box`: a region is captioned as its crop would be."""

import csv
import json

import pytest
from detectron2.structures import Boxes, Instances
from PIL import Image
from torch import tensor

from detcap import Captioner, Guide
from detcap.predict.result import read_caption
from tests.helpers import photo

BOXES = [(30, 10, 110, 70), (0, 5, 40, 75)]


@pytest.fixture(scope="module")
def captioner(tiny_weights):
    return Captioner.from_pretrained(tiny_weights, "cpu", precision="fp32")


def moved(box, region):
    return pytest.approx([side + shift for side, shift in zip(box, region[:2] * 2, strict=True)])


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"details": True, "guide": "dog"}])
def test_regions_are_the_crops_of_the_upright_photo(captioner, tmp_path, options):
    image, exif = photo(3, (75, 131)), Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path := tmp_path / "turned.png", exif=exif)
    asked = [(30.6, 10.2, 109.1, 70), (-9, 5, 40, 80)]
    first, second = captioner([path, image], box=asked, **options)
    assert (first.width, first.height) == (131, 75) and len(second.captions) == 2
    crops = captioner([image.crop(box) for box in BOXES], **options)
    assert any(x.groundings for x in first.captions)
    for caption, box, crop in zip(first.captions, BOXES, crops, strict=True):
        (alone,) = crop.captions
        assert (caption.text, caption.region) == (alone.text, box)
        assert caption.score == pytest.approx(alone.score, abs=2e-3)
        for ours, theirs in zip(caption.groundings, alone.groundings, strict=True):
            assert ours.box == moved(theirs.box, box) and ours.boxes[0] == ours.box
        for ours, theirs in zip(caption.words, alone.words, strict=True):
            assert ours.attention[0][0] == moved(theirs.attention[0][0], box)
    assert len(first.detections) == sum(len(x.detections) for x in crops)
    assert first.detections[0].box == moved(crops[0].detections[0].box, BOXES[0])


def test_only_what_is_given_inside_the_region_is_named(captioner):
    sides, labels = [[2, 2, 30, 30], [40, 10, 90, 60], [0, 0, 60, 64]], [0, 2, 4]
    given = [{"box": box, "label": label} for box, label in zip(sides, labels, strict=True)]
    fields = {"pred_boxes": Boxes(tensor(sides)), "pred_classes": tensor(labels)}
    for detections in given, Instances((64, 96), scores=tensor([1.0] * 3), **fields):
        result = captioner(photo(), box=(48, 0, 96, 64), detections=detections, each_object=3)
        ((word,),) = (caption.groundings for caption in result.captions)
        assert word.category == "car" and word.box == pytest.approx((48, 10, 90, 60))
        assert [x.category for x in result.detections] == ["car"]
    options = {"guide": Guide("bus", (50, 8, 70, 40)), "detections": []}
    (caption,) = captioner(photo(), box=(48, 4, 96, 64), **options).captions
    assert caption.groundings[0].box == pytest.approx((50, 8, 70, 40))
    with pytest.raises(ValueError, match=r"outside the region \[0, 0, 40, 64\]"):
        captioner(photo(), box=(0, 0, 40, 64), **options)


def test_bad_boxes(captioner):
    for box, message in [
        ([], "four numbers"),
        ("1,2,3,4", "four numbers"),
        ([(0, 0, 9, 9), (1, 2)], "four numbers"),
        ((9, 0, 9, 20), "is empty"),
        ((0, 0, float("nan"), 20), "is empty"),
        ((0.1, 0.1, 0.9, 0.9), "normalised"),
        ((90, 0, 200, 64), "outside the 96x64"),
        ([(0, 0, 9, 9)] * 257, "256 at most"),
    ]:
        with pytest.raises(ValueError, match=message):
            captioner(photo(), box=box)
    small, large = captioner([photo(), photo(0, (64, 200))], box=(120.2, 9.2, 120.4, 9.4))
    assert "outside" in small.error and large.captions[0].region == (120, 9, 121, 10)


def test_every_output_names_the_region(cli, tiny_weights, tmp_path):
    photo(3, (75, 131)).save(path := tmp_path / "a.png")
    command = "caption", path, "--weights", tiny_weights, "--box", "30,10,110,70"
    lines = cli(*command, "--box", "0,5,40,75", "--csv", tmp_path / "t.csv").out.splitlines()
    with open(tmp_path / "t.csv", encoding="utf-8-sig") as file:
        rows = [f"{x['file']} [{x['region']}]: {x['caption']}" for x in csv.DictReader(file)]
    assert rows == lines and lines[1].startswith(f"{path} [0,5,40,75]: ")
    cli(*command, "--jsonl", out := tmp_path / "out", "--html", page := tmp_path / "g.html")
    assert read_caption(json.loads(out.read_text())["captions"][0]).region == BOXES[0]
    assert 'class="box region"' in page.read_text()
    assert "--box was" in cli(*command[:-2], "--jsonl", out, "--resume", status=2).err
