from types import SimpleNamespace

import fit_objects
import torch

from detcap.predict.objects import rules
from detcap.text.language import Language
from tests.helpers import photo


def test_weights_are_fitted_to_a_detector_that_sees_each_dog(tmp_path):
    torch.manual_seed(0)
    photo().resize((200, 200)).save(tmp_path / "a.png")
    record = {"file_name": tmp_path / "a.png", "width": 200, "height": 200, "captions": ["a dog"]}
    record["annotations"] = [{"bbox": [0, 0, 200, 200], "bbox_mode": 0, "category_id": 1}]
    language = Language.from_captions(record["captions"], ["person", "dog"])

    def look(_):
        scores = 0.1 * torch.rand(2, 82)
        scores[1, 1] = 0.8
        boxes = torch.tensor([[0, 0, 0.5, 0.5], [0, 0, 1, 1]])
        return rules.Evidence(2, boxes, scores, torch.zeros(3, 82))

    catalog = SimpleNamespace(things=[f"thing {i}" for i in range(80)], look=look)
    cases = list(fit_objects.cases([record] * 4, 4, catalog, language))
    assert {x.seen.classes for x in cases if x.is_subject} == {1}
    figures = fit_objects.measure(cases[32:], fit_objects.fit(cases[:32], 1))
    for kind in fit_objects.LISTS:
        assert (figures[f"{kind}: subject found"], figures[f"{kind}: false thing"]) == (100, 0)
