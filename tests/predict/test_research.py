import csv
import io
import json
import math
import pickle

import numpy as np
import pytest
import torch

from detcap import Captioner
from tests.helpers import photo, tiny_config, tiny_model

BOXES = [
    {"box": (2, 2, 30, 30), "label": "dog", "score": 0.9},
    {"box": (40, 5, 70, 40), "label": "dog", "score": 0.8},
    {"box": (50, 30, 95, 60), "label": "hot dog", "score": 0.7},
]


@pytest.fixture(scope="module", params=["UpDownDecoder", "TransformerDecoder"])
def captioner(request):
    options = "MODEL.CAPTION.DECODER.NAME", request.param, "INPUT.MAX_SIZE_TEST", 160
    return Captioner(tiny_model(*options), tiny_config(*options))


def test_scoring_the_plain_heads_captions_gives_the_searchs_scores(captioner):
    found = captioner(photo(), head="updown", n_best=3, detections=BOXES).captions
    scored = captioner.score(photo(), [x.text for x in found], head="updown", detections=BOXES)
    assert len({x.text for x in found}) == 3
    assert [x.score for x in scored] == pytest.approx([x.score for x in found], abs=1e-3)


@pytest.mark.parametrize("head", ["nbt", "cgo", "updown"])
def test_a_text_keeps_its_spelling_and_its_object_words_get_boxes(captioner, head):
    text = "Ünë Dog, a HOT DOG and a puppy near a bus; a third dog!"
    (caption,) = captioner.score(photo(), text, head=head, detections=BOXES)
    assert caption.text == text
    assert [text[slice(*x.span)] for x in caption.groundings] == ["Dog", "HOT DOG", "puppy"]
    first, food, second = (tuple(map(round, x.box)) for x in caption.groundings)
    assert food == BOXES[2]["box"] and {first, second} == {x["box"] for x in BOXES[:2]}
    assert [x.word for x in caption.words][:4] == ["Ünë", "Dog", ",", "a"]
    assert caption.score < sum(math.log(x.probability) for x in caption.words)  # the end token


def test_a_score_does_not_depend_on_the_other_texts(captioner):
    texts = [f"{'a red ' * n}dog" for n in range(1, 11)]
    together = captioner.score(photo(), texts, detections=BOXES)
    for i in 0, 9:
        (alone,) = captioner.score(photo(), texts[i], detections=BOXES)
        assert alone.score == pytest.approx(together[i].score, abs=1e-3)


@pytest.mark.parametrize("text", ["", "?!", "dog " * 101])
def test_a_text_without_words_or_with_too_many_is_refused(captioner, text):
    with pytest.raises(ValueError, match="1 to 100 words"):
        captioner.score(photo(), ["a dog", text])


def test_details_describe_the_same_caption(captioner):
    plain = captioner(photo(), detections=BOXES, require="dog")
    result = captioner(photo(), detections=BOXES, require="dog", details=True)
    words = result.captions[0].words
    assert result.text == plain.text == " ".join(x.word for x in words)
    for word in words:
        weights = [weight for _, weight in word.attention]
        assert len(weights) == 3 and weights == sorted(weights, reverse=True)
        assert 0 < sum(weights) < 1.001
    assert result.draw_attention().width > 200
    assert len(result.to_dict()["captions"][0]["words"]) == len(words)
    with pytest.raises(ValueError, match="details=True"):
        plain.draw_attention()


@pytest.mark.parametrize("head", ["nbt", "cgo", "updown"])
def test_seeded_samples_repeat_whatever_the_batch(captioner, head):
    def texts(photos, seed):
        results = captioner(photos, head=head, samples=4, seed=seed, temperature=3.0, batch_size=2)
        return [x.text for x in results[-1].captions]

    alone = texts([photo()], 1)
    assert len(set(alone)) > 1 and alone == texts([photo(1), photo()], 1) != texts([photo()], 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": 4.0}, "whole number"),
        ({"seed": 1}, "for samples"),
        ({"samples": 2, "n_best": 2}, "give one"),
        ({"samples": 2, "top_p": 0}, "top_p"),
        ({"samples": 2, "require": "dog"}, "beam search"),
        ({"n_best": 4, "beam": 2}, "at least that"),
    ],
)
def test_bad_options_are_refused_and_leave_no_trace(captioner, options, message):
    with pytest.raises(ValueError, match=message):
        captioner(photo(), **options)
    assert captioner(photo(), beam=4).text


def test_every_form_of_a_photo_gives_one_result(captioner):
    photo().save(file := io.BytesIO(), "PNG")
    array = np.array(photo())
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    expected = captioner(photo()).captions
    for form in file.getvalue(), io.BytesIO(file.getvalue()), tensor, tensor / 255:
        assert captioner(form).captions == expected
    assert [x.captions for x in captioner.stream(array)] == [expected]
    assert [x.captions for x in captioner(tensor[None])] == [expected]
    assert "cannot read the bytes" in captioner([b"no photo"])[0].error
    with pytest.raises(ValueError, match="from 0 to 1"):
        captioner(tensor.float())


def test_results_and_functions_give_detections_and_a_captioner_pickles(captioner, tiny_weights):
    first = captioner(photo(), detections=BOXES)
    copy = pickle.loads(pickle.dumps(captioner))
    for given in first, first.detections, first.to_dict()["detections"]:
        again = copy(photo(), detections=given)
        assert again.text == first.text and len(again.detections) == 3
    own = Captioner.from_pretrained(
        tiny_weights, detector=lambda _: ([(1, 2, 30, 40)], ["bus"], [0.9])
    )
    assert [x.category for x in own(photo()).detections] == ["bus"]


def test_the_command_writes_other_tools_formats(cli, tiny_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "=1+1.png", "000000000042.png":
        photo().save(name)
    model = "--weights", tiny_weights, "--precision", "fp32", "--head", "updown"
    outputs = "--csv", "a.csv", "--coco", "a.json", "--txt", "--n-best", 2
    cli("caption", "000000000042.png", "=1+1.png", *model, *outputs)
    with open("a.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [x["file"] for x in rows] == ["000000000042.png"] * 2 + ["./=1+1.png"] * 2
    assert (tmp_path / "=1+1.txt").read_text().splitlines() == [x["caption"] for x in rows[2:]]

    assert "--overwrite" in cli("caption", "000000000042.png", *model, *outputs, status=2).err
    cli("caption", "000000000042.png", *model, *outputs, "--overwrite")
    (entry,) = json.loads((tmp_path / "a.json").read_text())
    assert (entry["image_id"], entry["caption"]) == (42, rows[0]["caption"])
    (tmp_path / "theirs.csv").write_text("file,caption\na.jpg,typed by hand\n")
    assert "exists" in cli("caption", "=1+1.png", *model, "--csv", "theirs.csv", status=2).err
