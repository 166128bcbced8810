import pickle
import random

import pytest
from pycocoevalcap.cider.cider import Cider

from detcap.text import cider
from detcap.text.cider import CiderD


def sentences(rng, count, words="abcdefg"):
    return [rng.choices(words, k=rng.randrange(12)) for _ in range(count)]


@pytest.mark.parametrize("seed", range(5))
def test_equals_pycocoevalcap(seed, monkeypatch):
    monkeypatch.setattr(cider, "_IMAGES_AT_ONCE", 7)
    rng = random.Random(seed)
    references = [sentences(rng, rng.randint(1, 5)) for _ in range(30)]
    candidates = [[*sentences(rng, 2, "abcdefgxé"), own[0], []] for own in references]
    scorer = pickle.loads(pickle.dumps(CiderD(iter(references))))
    found = list(map(scorer.scores, candidates, references))
    truth = {i: list(map(" ".join, own)) for i, own in enumerate(references)}
    for k in range(4):
        written = {i: [" ".join(own[k])] for i, own in enumerate(candidates)}
        expected = Cider().compute_score(truth, written)[1]
        assert [x[k] for x in found] == pytest.approx(list(expected), abs=1e-9)


def test_scores_images_that_were_not_counted():
    scorer, caption = CiderD([[["a", "dog"]], [["a", "cat"]]]), ["a", "red", "bus", "stops"]
    assert scorer.scores([caption, ["a"]], [caption]) == pytest.approx([10, 0])
    assert scorer.scores([], [caption]) == []
    assert scorer.scores([[]], [[]]) == [0]


def test_needs_references():
    with pytest.raises(ValueError, match="at least one image"):
        CiderD([])
    with pytest.raises(ValueError, match="at least one reference"):
        CiderD([[["a"]]]).scores([["a"]], [])
