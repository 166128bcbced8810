import csv
import re
import shutil

import numpy as np
import pytest
import torch

from detcap import Captioner, Language
from detcap.text.cider import CiderD
from detcap.text.tokenizer import tokenize
from detcap.utils.stored import read_stored
from tests.helpers import CAPTIONS, FIXTURES, TOY_MODEL, photo, read_json

FP32 = "MODEL.CAPTION.PRECISION", "fp32", "MODEL.DEVICE", "cpu"


FORMS = {
    "shop": "H&M Studio: {}. Shot at f/1.8, print $19.99 (20% off)!",
    "catalogue": "catalogue photo showing {}",
}


def captioned(path):
    document = read_json(path)
    texts = {x["id"]: [] for x in document["images"]}
    for note in document["annotations"]:
        texts[note["image_id"]].append(note["caption"].strip(" .\n"))
    return {x["file_name"]: texts[x["id"]] for x in document["images"]}


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("file_name", "caption"), *rows])
    return path


@pytest.fixture
def fit(cli, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("detcap.finetune.trainer._REPLAYS", 24)
    own = captioned(scenes / "captions_train.json")
    rows = [(name, f"Z&X: {texts[0].capitalize()}.") for name, texts in own.items()]
    files = "--images", scenes / "images", "--output", tmp_path / "out", "--weights", TOY_MODEL
    files += "--captions", write_csv(tmp_path / "c.csv", [*rows, ("gone.png", "a circle")])
    small = *FP32, "SOLVER.IMS_PER_BATCH", 4, "SOLVER.WARMUP_ITERS", 1
    return lambda *rest, flags=(), **keys: cli("fit", *files, *flags, *small, *rest, **keys)


def test_a_style_is_learned_both_heads_stay_and_the_run_resumes(fit, scenes, tmp_path):
    rate = "SOLVER.CAPTION.BASE_LR", 0.002, "TEST.EVAL_PERIOD", 30
    output = fit(*rate, "SOLVER.MAX_ITER", 30)
    assert re.search(r"CIDEr [\d.]+ before, [\d.]+ after.*\n.*: 0% before, [1-9]", output.out)
    assert len(output.out.splitlines()) < 8 and output.err.count("\n") == 1
    assert "gone.png does not exist" in output.err
    captioner = Captioner.from_pretrained(tmp_path / "out/model_best.pth", precision="fp32")
    assert list(captioner.model.caption_heads) == ["NBT", "CGO"]
    results = captioner(sorted((scenes / "images").glob("val_*")))
    styled = [x for x in results if re.fullmatch(r"Z&X: [A-Z][a-z ]+\.", x.text)]
    assert len(styled) > len(results) / 2 and "(Z&X: ...)" in output.out
    assert "Z&X" in captioner(results[0].file, guide="z&x").text
    again = fit(*rate, "SOLVER.MAX_ITER", 30, flags=["--resume"])
    assert again.out == output.out and not (tmp_path / "out/previous_1").exists()


def test_a_run_resumes_only_on_its_own_photos_and_captions(fit, scenes, tmp_path):
    fit("SOLVER.MAX_ITER", 1)
    moved = shutil.copytree(scenes / "images", tmp_path / "moved")
    fit("SOLVER.MAX_ITER", 2, flags=["--resume", "--images", moved])
    assert read_stored(str(tmp_path / "out/model_latest.pth"))["iteration"] == 1

    photo().save(next(moved.glob("train_*")))
    other = tmp_path / "other.csv"
    other.write_text((tmp_path / "c.csv").read_text().replace("Z&X", "X&Z"))
    for flags in ["--images", moved], ["--captions", other]:
        assert "other photos or captions" in fit(flags=["--resume", *flags], status=2).err


def test_a_run_of_the_first_format_resumes(cli, tmp_path):
    """The fixture is the `model_latest.pth` that d006d88 left after 30 steps on these inputs."""
    (out := tmp_path / "out").mkdir()
    for name in "model_latest.pth", "model_best.pth":
        shutil.copy(FIXTURES / "fit_v1.pth", out / name)
    (out / "last_checkpoint").write_text("model_latest.pth")
    for i in range(8):
        photo(i).save(tmp_path / f"{i}.png")
    rows = [(f"{i}.png", f"zentrix offers {CAPTIONS[i % 4]}") for i in range(8)]
    cli(
        *("fit", "--images", tmp_path, "--captions", write_csv(tmp_path / "c.csv", rows)),
        *("--weights", FIXTURES / "export_v1.safetensors", "--output", out, "--resume", *FP32),
        *("SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 32, "SOLVER.CAPTION.BASE_LR", 0.0),
    )
    old, new = (read_stored(str(x)) for x in (FIXTURES / "fit_v1.pth", out / "model_latest.pth"))
    assert (new["iteration"], new["stale"]) == (31, 1)
    heads = [key for key in old["model"] if key.startswith("caption_heads")]
    assert heads and all(torch.equal(old["model"][key], new["model"][key]) for key in heads)


def test_japanese_is_learned_by_characters(fit, scenes, tmp_path):
    rows = [(name, "図形がある。") for name in captioned(scenes / "captions_train.json")]
    flags = "--captions", write_csv(tmp_path / "j.csv", rows)
    output = fit("SOLVER.CAPTION.BASE_LR", 0.005, "SOLVER.MAX_ITER", 30, flags=flags)
    captioner = Captioner.from_pretrained(tmp_path / "out/model_best.pth", precision="fp32")
    assert "New words (5)" in output.out and captioner(photo()).text == "図形がある。"


def test_other_captions_without_spaces_are_refused(fit, scenes, tmp_path):
    caption = "แมวนอนอยู่บนโซฟา สุนัขนั่งข้างๆ"
    rows = [(name, caption) for name in captioned(scenes / "captions_train.json")]
    error = fit(flags=["--captions", write_csv(tmp_path / "u.csv", rows)], status=2).err
    assert "no spaces" in error and "TOKENIZER" in error and not (tmp_path / "out").exists()


def test_without_a_gain_the_start_is_kept_and_it_says_so(fit, tmp_path):
    assert "Nothing was gained" in fit("SOLVER.CAPTION.BASE_LR", 0.0, "SOLVER.MAX_ITER", 1).out
    kept, start = (
        read_stored(str(x))["model"] for x in (tmp_path / "out/model_best.pth", TOY_MODEL)
    )
    words = [key for key in start if key.startswith("caption_heads")]
    assert words and all(torch.equal(kept[key], start[key].to(kept[key])) for key in words)
    assert Language.from_state_dict(kept).spelling and not Language.from_state_dict(start).spelling


def test_bad_options_leave_no_run(fit, tmp_path):
    assert "--head is for new heads" in fit(flags=["--head", "NBT"], status=2).err
    assert "check --images" in fit(flags=["--images", tmp_path], status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.quality
@pytest.mark.parametrize("form", FORMS)
def test_the_starter_takes_up_a_style_and_keeps_the_rest(
    cli, shared, starter_files, tmp_path, form
):
    root, form = shared / "coco-sample", FORMS[form]
    train, val = (captioned(root / f"annotations/captions_{x}.json") for x in ("train", "val"))
    rows = [(name, form.format(texts[0])) for name, texts in list(train.items())[:60]]
    files = "--images", root / "images", "--captions", write_csv(tmp_path / "c.csv", rows)
    cli("fit", *files, "--output", tmp_path / "out")
    references = [list(map(tokenize, texts)) for texts in val.values()]
    cider, pattern, scores = CiderD(references), "(.*)".join(map(re.escape, form.split("{}"))), []
    for weights in "starter", tmp_path / "out/model_best.pth":
        results = Captioner.from_pretrained(weights).stream(root / "images" / x for x in val)
        texts = [result.captions[0].text for result in results]
        rest = [tokenize(re.sub(f"^{pattern}$", r"\1", text)) for text in texts]
        scores.append(
            np.mean([cider.scores([x], y) for x, y in zip(rest, references, strict=True)])
        )
    styled = np.mean([bool(re.fullmatch(pattern, text)) for text in texts])
    print(f"in the style: {styled:.1%}; CIDEr of the rest: {scores[0]:.1%} -> {scores[1]:.1%}")
    assert styled >= 0.9 and scores[1] >= 0.9 * scores[0]
