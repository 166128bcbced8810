import itertools

import pytest
import torch

from detcap import SearchOptions
from detcap.modeling.search.beam import beam_search
from detcap.modeling.search.penalties import Penalties
from detcap.text.vocabulary import END, Vocabulary
from tests.helpers import FIXED, assert_same_captions, picture, tiny_model


@pytest.mark.parametrize("seed", range(8))
def test_a_wide_beam_finds_what_brute_force_does_and_reports_the_models_score(seed):
    torch.manual_seed(seed)
    table = (2 * torch.randn(5, 6, 6)).log_softmax(-1)  # action 5 is past the vocabulary, a cat
    table[:, 2, 2] += seed  # "a a"
    aliases = torch.tensor([[4]])
    penalties = Penalties(Vocabulary(["<end>", "<unk>", "a", "dog", "cat"]))
    options = SearchOptions(repetition_penalty=1.5, length_bonus=0.9)

    def plain(words):
        return sum(
            table[t, a, b] for t, (a, b) in enumerate(itertools.pairwise([END, *words, END]))
        )

    def penalised(words):
        return (
            plain(words)
            + 0.9 * len(words)
            - 1.5 * sum(max(sum(map(words.count, w)) - 1, 0) for w in ([3], [4, 5]))
            - 1.5 * list(itertools.pairwise(words)).count((2, 2))
        )

    sentences = (x for n in range(1, 5) for x in itertools.product(range(2, 6), repeat=n))
    best = max(sentences, key=penalised)
    step = penalties(lambda last, x, t: (table[t, last], x), (torch.zeros(1, 1),), options, aliases)
    found = beam_search(*step, beam_size=400, max_length=4)
    assert tuple(x for x in found.actions[0, 0].tolist() if x != END) == best
    assert penalties.log_probs(found, options, aliases)[0, 0] == pytest.approx(
        plain(best).item(), abs=1e-4
    )


def test_penalised_searches_are_captured(graph_device):
    keys = "MODEL.CAPTION.REPEAT_PENALTY", 50.0, "MODEL.CAPTION.WORD_BONUS", 1.0
    model, inputs = tiny_model(*graph_device, *keys), [picture(required="dog")]
    eager = tiny_model(*graph_device, *keys, *FIXED, "MODEL.CAPTION.CUDA_GRAPH", False)
    captions = model(inputs)[0]["captions"]
    assert len(model.graphs) == 1
    assert_same_captions(captions, eager(inputs)[0]["captions"])
    words = [x for x in captions[-1].text.split() if x not in ("a", "an", "and", "in", "two")]
    assert (
        len(words) == len(set(words))
        and captions != tiny_model(*graph_device)(inputs)[0]["captions"]
    )
