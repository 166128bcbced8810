"""Both searches against enumeration, on a random recurrent model with a tiny vocabulary."""

import itertools

import pytest
import torch

from detcap.modeling.search.beam import beam_search
from detcap.modeling.search.constrained import constrained_search
from detcap.text.vocabulary import END

ACTIONS, LENGTH, WORDS = 5, 4, (2, 3, 4)
WIDE = len(WORDS) ** LENGTH * 2


class Model:
    def __init__(self, seed, rows=2):
        torch.manual_seed(seed)
        self.read, self.mix = torch.randn(ACTIONS, 6), torch.randn(6, 6)
        self.write, self.start = torch.randn(6, ACTIONS), torch.randn(rows, 1, 6)

    def step(self, last, state, t):
        hidden = (state[0] @ self.mix + self.read[last]).tanh()
        return (hidden @ self.write).log_softmax(-1), (hidden,)

    def score(self, row, sentence):
        state, total = (self.start[row, 0],), 0.0
        for last, action in itertools.pairwise([END, *sentence, END]):
            log_probs, state = self.step(last, state, 0)
            total += log_probs[action].item()
        return total

    def best(self, row, accept=lambda sentence: True):
        every = (s for n in range(1, LENGTH + 1) for s in itertools.product(WORDS, repeat=n))
        return max(filter(accept, every), key=lambda s: self.score(row, s))

    def search(self, function=beam_search, *args, beam_size=WIDE, **options):
        start = (self.start,)
        return function(self.step, start, *args, beam_size=beam_size, max_length=LENGTH, **options)


def words(found, row):
    return tuple(a for a in found.actions[row, 0].tolist() if a != END)


def holds(sentence, phrases):
    """Whether the phrases occur without overlapping."""
    for starts in itertools.product(range(len(sentence)), repeat=len(phrases)):
        spans = [range(i, i + len(p)) for i, p in zip(starts, phrases, strict=True)]
        apart = len(set().union(*spans)) == sum(map(len, spans))
        if apart and all(
            sentence[s.start : s.stop] == p for s, p in zip(spans, phrases, strict=True)
        ):
            return True
    return False


def padded(*rows):
    count = max(map(len, rows))
    return torch.tensor(
        [[[*p, -1, -1, -1][:3] for p in [*row, (), (), ()][:count]] for row in rows]
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("eager", [False, True])
def test_a_wide_beam_is_exhaustive(seed, eager):
    model = Model(seed)
    found = model.search(eager=eager)
    for row in range(2):
        assert words(found, row) == model.best(row)
        assert found.scores[row, 0].item() == pytest.approx(
            model.score(row, model.best(row)), abs=1e-4
        )


@pytest.mark.parametrize("seed", range(5))
def test_a_beam_of_one_is_greedy(seed):
    model, sentence = Model(seed, rows=1), []
    state = (model.start[0, 0],)
    while len(sentence) < LENGTH:
        log_probs, state = model.step(sentence[-1] if sentence else END, state, 0)
        action = max([*WORDS, END] if sentence else WORDS, key=lambda a: log_probs[a])
        if action == END:
            break
        sentence.append(action)
    assert words(model.search(beam_size=1), 0) == tuple(sentence)


@pytest.mark.parametrize("seed", range(3))
def test_prefixes_and_limits(seed):
    model = Model(seed)
    found = model.search(
        prefix=torch.tensor([[4, 2, 2], [-1, -1, -1]]), limits=torch.tensor([4, 1])
    )
    assert words(found, 0) == model.best(0, lambda s: s[:3] == (4, 2, 2))
    assert words(found, 1) == model.best(1, lambda s: len(s) == 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "rows",
    [
        ([(2,)], [(3, 4)]),
        ([(2,), (3,)], [(4,)]),
        ([(2,), (3,), (4,)], []),
        ([(2, 2), (2,)], [(3, 3, 4), (2,)]),
    ],
)
def test_a_wide_constrained_beam_is_exhaustive(seed, rows):
    model = Model(seed)
    found, positions = model.search(constrained_search, padded(*rows), beam_size=2 * WIDE)
    for row, phrases in enumerate(rows):
        sentence = words(found, row)
        assert sentence == model.best(row, lambda s, phrases=phrases: holds(s, phrases))
        assert found.scores[row, 0].item() == pytest.approx(model.score(row, sentence), abs=1e-4)
        for phrase, at in zip(phrases, positions[row, 0].tolist(), strict=False):
            assert sentence[at : at + len(phrase)] == phrase


@pytest.mark.parametrize("seed", range(10))
def test_a_narrow_beam_still_meets_what_fits(seed):
    fits, too_long = [(2, 3), (4,), (4,)], [(2, 2, 2), (3, 3)]
    found, positions = Model(seed).search(constrained_search, padded(fits, too_long), beam_size=1)
    assert holds(words(found, 0), fits)
    assert (positions[1] >= 0).sum() == 1
