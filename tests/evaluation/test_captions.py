import json
import math

import pytest

from detcap import Caption, CaptionEvaluator
from detcap.evaluation import scores
from detcap.evaluation.ptb import tokenize_approximately, tokenize_ptb
from tests.helpers import needs_java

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
def test_scores_equal_pycocoevalcap(shared, system):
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
    result = evaluate(REFERENCES, WRITTEN, str(tmp_path), metrics=QUICK)["caption"]
    assert seen == [[{"image_id": i, "caption": text} for i, text in WRITTEN.items()]]
    assert result.keys() == {"ROUGE-L", "CIDEr"} and "BLEU failed" in caplog.text


def test_an_unknown_metric_is_refused():
    with pytest.raises(ValueError, match="CAPTION_METRICS is 'WMD'"):
        CaptionEvaluator(metrics=["WMD"])
