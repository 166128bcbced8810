import json
import math
import sys

import pytest
from detectron2.data import DatasetCatalog

from detcap import Caption, CaptionEvaluator, register_coco_captions
from detcap.evaluation import java, scores
from detcap.evaluation.java import tokenize_ptb
from detcap.evaluation.tokenization import tokenize_approximately
from tests.helpers import needs_java, write_json

QUICK = ["BLEU", "ROUGE-L", "CIDEr"]
REFERENCES = {1: ["a dog runs on the grass"], 2: ["two red cars are parked"]}
WRITTEN = {1: "a dog runs on grass", 2: "two red cars"}


def evaluate(references, written, *args, **options):
    evaluator = CaptionEvaluator(*args, **options)
    for image, text in written.items():
        item = {"image_id": image, "captions": references[image]}
        evaluator.process([item], [{"captions": [Caption(text, 0.0, "NBT")]}])
    return evaluator.evaluate()


def references_in(path):
    references = {}
    for entry in json.loads(path.read_text())["annotations"]:
        references.setdefault(entry["image_id"], []).append(entry["caption"])
    return references


@needs_java
@pytest.mark.parametrize("system", ["Human", "Up-Down", "Unified-VLP", "VinVL-base", "VinVL-large"])
def test_scores_equal_pycocoevalcap(shared, system, monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE")  # 0,5
    folder = shared / "thumb"
    written = {
        x["image_id"]: x["caption"] for x in json.loads((folder / f"{system}.json").read_text())
    }
    expected = json.loads((folder / "expected.json").read_text())[system]
    if system != "Human":  # METEOR is slow to start
        del expected["METEOR"]
    metrics = QUICK + ["METEOR"] * ("METEOR" in expected)
    result = evaluate(references_in(folder / "references.json"), written, metrics=metrics)
    assert result["caption"] == pytest.approx(expected, abs=1e-3)


@needs_java
def test_line_breaks_do_not_shift_captions():
    captions = [f"one{gap}two" for gap in "\n\r\v\f\u2028\u2029"] + ["", "🐕", "Café (x)."]
    assert tokenize_ptb(captions) == ["one two"] * 6 + ["", "", "café -lrb- x -rrb-"]


@needs_java
def test_the_tokenizer_without_java_nearly_agrees(shared):
    path = shared / "coco-sample" / "annotations" / "captions_train.json"
    captions = [text for texts in references_in(path).values() for text in texts]
    pairs = zip(tokenize_ptb(captions), tokenize_approximately(captions), strict=True)
    assert sum(a == b for a, b in pairs) >= 0.995 * len(captions)


def test_without_java_only_meteor_is_lost(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = evaluate(REFERENCES, WRITTEN)["caption"]
    assert result["BLEU-1"] == pytest.approx(100 * math.exp(1 - 11 / 8), abs=1e-3)
    assert "CIDEr" in result and "METEOR" not in result and "approximate" in caplog.text


def test_predictions_are_written_before_any_metric_runs(monkeypatch, caplog, tmp_path):
    seen = []

    def failing(*corpora):
        seen.append(json.loads((tmp_path / "caption_results.json").read_text()))
        raise MemoryError

    monkeypatch.setattr(scores.Bleu, "compute_score", lambda *args, **_: failing(*args))
    result = evaluate(REFERENCES, WRITTEN, output_dir=str(tmp_path), metrics=QUICK)["caption"]
    assert seen == [[{"image_id": i, "caption": text} for i, text in WRITTEN.items()]]
    assert result.keys() == {"ROUGE-L", "CIDEr"} and "BLEU failed" in caplog.text


def test_an_unknown_metric_is_refused():
    with pytest.raises(ValueError, match="CAPTION_METRICS is 'WMD'"):
        CaptionEvaluator(metrics=["WMD"])


@pytest.mark.parametrize(
    ("script", "cause"), [("time.sleep(60)", "no answer"), ("sys.exit('no heap')", "no heap")]
)
def test_a_hung_or_broken_java_costs_only_meteor(monkeypatch, caplog, tmp_path, script, cause):
    (tmp_path / "java").write_text(f"#!{sys.executable} -S\nimport sys, time\n{script}\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if cause == "no answer":
        monkeypatch.setattr(java, "START_SECONDS", 0.1)
    result = evaluate(REFERENCES, WRITTEN)["caption"]
    assert "CIDEr" in result and "METEOR" not in result
    assert sum(cause in line for line in caplog.messages) == 2  # the tokenizer, and METEOR


def test_other_document_frequencies_give_one_image_its_score_among_all(tmp_path, caplog):
    references = REFERENCES | {i: [f"a dog number {i}"] for i in range(3, 60)}
    rows = [{"file_name": f"{i}.jpg", "caption": x[0]} for i, x in references.items()]
    path = str(write_json(tmp_path / "all.json", rows))
    whole = scores.Scorer(references, ["CIDEr"]).score(WRITTEN).by_image["CIDEr"][1]
    one = evaluate(references, {1: WRITTEN[1]}, metrics=["CIDEr"], document_frequencies=path)
    assert one["caption"]["CIDEr"] == pytest.approx(whole) and whole > 100
    assert "unreliable" not in caplog.text


@pytest.mark.parametrize("images", [[1], [1, 2]])
def test_cider_is_left_out_where_a_perfect_caption_would_score_0(images, caplog):
    references, written = dict.fromkeys(images, REFERENCES[1]), dict.fromkeys(images, WRITTEN[1])
    result = evaluate(references, written, metrics=["ROUGE-L", "CIDEr"])
    assert list(result["caption"]) == ["ROUGE-L"] and "interval" not in result
    assert "CIDEr is left out" in caplog.text and "TEST.DOCUMENT_FREQUENCIES" in caplog.text


def test_the_first_argument_is_a_data_set_as_in_cocoevaluator(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = scenes / "captions_val.json", scenes / "images", scenes / "instances_val.json"
    register_coco_captions("toy_named", *files)
    references = {x["image_id"]: x["captions"] for x in DatasetCatalog.get("toy_named")}
    written = {image: texts[0] for image, texts in references.items()}
    result = evaluate(references, written, "toy_named", metrics=[])
    assert {"hallucination", "coverage", "recall"} <= set(result) and not any(tmp_path.iterdir())
    with pytest.raises(ValueError, match="output_dir="):
        CaptionEvaluator(str(tmp_path))


@pytest.mark.parametrize("option", ["lexicon", "document_frequencies"])
def test_files_are_checked_at_once(tmp_path, option):
    with pytest.raises(ValueError, match=f"TEST.{option.upper()}: .*absent.txt"):
        CaptionEvaluator(**{option: str(tmp_path / "absent.txt")})


def test_wording():
    written = dict(enumerate(["A dog.", "a dog", "a man with a", "a cat next to .", "a sofa"]))
    result = evaluate({image: ["a pet"] for image in written}, written, metrics=["BLEU"])
    assert result["wording"] == {"distinct": 80, "end on an article or preposition": 40}


@pytest.mark.parametrize(
    ("reference", "written", "bleu"),
    [
        ("一名工人从货架旁边走过。", "一名工人从货架前面走过。", 100 * 9 / 11),
        ("一名 工人 从 货架 旁边 走过", "一名工人从货架前面走过", 100 * 9 / 11),
        ("犬が走る", "猫 が 走る", 75),
        ("แมวนอน", "แมว นอน", 100),
        ("A dog runs.", "startseq a dog runs endseq", 100),
        ("<START> A dog runs . <END>", "[CLS] a dog runs</s><pad><pad>", 100),
        (
            "A dog runs.",
            "a dog runs<|im_end|><|eot_id|> <end_of_turn><\uff5cend\u2581of\uff5c>",
            100,
        ),
        ("the start of a race", "the end of a race", 80),
    ],
)
def test_unspaced_scripts_and_sentence_markers(reference, written, bleu):
    result = evaluate({1: [reference]}, {1: written}, metrics=["BLEU"])
    assert result["caption"]["BLEU-1"] == pytest.approx(bleu, abs=1e-3)
