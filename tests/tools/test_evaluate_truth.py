import pytest
from evaluate_truth import kendall_tau_c, wording


def test_tau_c_is_stuarts():
    # Of the 15 pairs, 10 agree and 2 disagree; there are 3 levels.
    assert kendall_tau_c([1, 2, 4, 3, 5, 6], [1, 1, 2, 3, 2, 3]) == pytest.approx(
        2 * (10 - 2) * 3 / (36 * 2)
    )


def test_only_references_that_agree_can_be_contradicted():
    texts = ["A man on top of a horse.", "A woman.", "A girl.", "A person.", "A boy."]
    references = [["his horse"], ["a man", "a person"], ["a man", "a woman"], ["a man"], ["a dog"]]
    assert list(wording(texts, references).values())[:3] == [2, 1, 20]
