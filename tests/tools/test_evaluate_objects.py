import json

import evaluate_objects
from torchvision.ops import box_area

from detcap.predict.objects import rules
from tests.helpers import photo, write_json
from tests.open_models import save_owl


def test_names_count_as_whole_words_in_either_number():
    assert evaluate_objects.names_any("two Wolves", ["fox", "wolf"])
    assert not evaluate_objects.names_any("a beer in a cartoon", ["bee", "cart"])


def test_absent_names_are_in_no_reference():
    names = ["ant", "bee", "cod", "doe", "eel", "fox", "gnu"]
    absent = evaluate_objects.absent_names(names, ["two foxes", "a bee"], 1)
    assert absent == ["gnu", "ant", "cod", "doe", "eel"]


def test_the_figures_when_the_first_thing_is_seen_everywhere(
    tiny_weights, tmp_path, monkeypatch, capsys
):
    def first(seen, _):
        return [rules.Thing(0, int(box_area(seen.boxes).argmax()), 9.0)]

    monkeypatch.setattr(rules, "find_things", first)
    for seed, name in enumerate("ab"):
        photo(seed).save(tmp_path / f"{name}.png")
    names = {"a.png": {"names": ["okapi"]}, "b.png": {"names": ["harp"]}}
    captions = {
        "images": [{"id": i, "file_name": name} for i, name in enumerate(names)],
        "annotations": [{"id": i, "image_id": i, "caption": "a dog"} for i in range(2)],
    }
    arguments = tmp_path, write_json(tmp_path / "names.json", names), "--weights", tiny_weights
    arguments += "--others", tmp_path, write_json(tmp_path / "captions.json", captions)
    arguments += "--object-detector", save_owl(tmp_path / "owl"), "--object-classifier", "none"
    evaluate_objects.main(list(map(str, arguments)))
    figures = json.loads(capsys.readouterr().out)
    assert [figures[f"{key}: % named"] for key in ("plain", "lvis", "own")] == [0, 0, 50]
    assert figures["absent: % gained"] == 100
    evaluate_objects.main([*map(str, arguments[:4]), "--lists", "plain"])
    assert {key.split(":")[0] for key in json.loads(capsys.readouterr().out)} == {"plain"}
