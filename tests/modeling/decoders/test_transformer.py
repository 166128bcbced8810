"""The Transformer's cache, prefix and packing, against its own plain teacher forcing."""

import pytest
import torch

from detcap import Decoded, Guide, Regions, SearchOptions
from detcap.layers.masks import one_hot
from detcap.modeling.decoders import DecoderSizes, TransformerDecoder
from detcap.modeling.search.beam import reorder
from tests.helpers import (
    FIXED,
    TRANSFORMER,
    assert_same_captions,
    picture,
    random_boxes,
    tiny_model,
    with_short_left_parts,
)

BOXES = [{"box": [10, 10, 40, 40], "label": "dog"}, {"box": [50, 20, 90, 60], "label": "car"}]
GUIDES = ["hot dog", Guide("dog", before=["car", "hot dog"]), Guide(box=[50, 20, 90, 60])]
ASKING = [picture(0, detections=BOXES, guides=GUIDES), picture(1), picture(2, detections=[])]
SEARCHES = {
    "greedy": (SearchOptions(1, 6), None),
    "n-best": (SearchOptions(4, 6, repetition_penalty=2, length_bonus=1, n_best=3), None),
    "constrained": (SearchOptions(2, 6, repetition_penalty=1, n_best=2), ["car", "sunny day"]),
    "samples": (SearchOptions(max_length=6, samples=3, temperature=2, top_p=0.9, seed=1), None),
}


@pytest.fixture
def decoder():
    sizes = DecoderSizes(6, 5, hidden=16, attention=8, location=8, layers=2, attention_heads=2)
    decoder = TransformerDecoder(sizes, 9).eval().requires_grad_(False)
    for weight in decoder.features.parameters():
        weight.normal_()
    return decoder


def regions(counts=(3, 1, 0)):
    shape = len(counts), max(counts)
    mask = torch.arange(shape[1]) < torch.tensor(counts)[:, None]
    parts = torch.randn(*shape, 6), random_boxes(*shape), torch.rand(shape), torch.randint(5, shape)
    return Regions(*parts, mask, mask.long(), torch.randn(shape[0], 4, 6))


def test_steps_equal_teacher_forcing_also_after_reordering(decoder):
    memory, tokens = decoder.encode(regions()), torch.randint(9, (3, 4, 5))
    state, outputs = decoder.start(memory, 4, 5), torch.zeros(3, 4, 5, 16)
    for t in range(5):
        decoded, state = decoder.step(memory, decoder.embed(tokens[..., t]), state)
        outputs[:, :, t], parents = decoded.output, torch.randint(4, (3, 4))
        state = reorder(state, parents)
        for history in tokens, outputs:
            history[:, :, : t + 1] = history[torch.arange(3)[:, None], parents, : t + 1]
    forced = decoder(memory, decoder.embed(tokens)).output
    torch.testing.assert_close(outputs, forced, atol=1e-5, rtol=0)


def test_a_word_sees_only_its_own_images_regions_and_its_own_past(decoder):
    seen, tokens = regions(), torch.randint(9, (3, 2, 5))
    together = decoder(decoder.encode(seen), decoder.embed(tokens)).output
    for i, count in enumerate(seen.mask.sum(1)):
        own = Regions(*(x[i : i + 1, :count] for x in seen[:6]), seen.grid[i : i + 1])
        alone = decoder(decoder.encode(own), decoder.embed(tokens[i : i + 1, 1:, :3])).output
        torch.testing.assert_close(alone[0, 0], together[i, 1, :3], atol=1e-5, rtol=0)
    for field in "features", "boxes", "scores", "labels", "grid":
        changed = seen._replace(**{field: getattr(regions(), field)})
        other = decoder(decoder.encode(changed), decoder.embed(tokens)).output
        assert (other - together)[0].abs().max() > 1e-3, field


def test_skipping_the_padding_changes_nothing(decoder):
    memory, tokens = decoder.encode(regions()), torch.randint(9, (3, 3, 7))
    needed = torch.arange(7) < torch.tensor([[7, 1, 3], [0, 2, 0], [0, 0, 0]])[..., None]
    packed, whole = (decoder.score(memory, tokens, needed=x)[needed] for x in (needed, None))
    torch.testing.assert_close(packed, whole, atol=1e-5, rtol=0)


def without_a_cache(monkeypatch):
    """Each step then reads its whole sentence again, by teacher forcing."""

    def start(self, memory, sentences, steps):
        read = torch.zeros(len(memory.mask), sentences, steps, self.embed_dim)
        return torch.zeros(read.shape[:2], dtype=torch.long), read

    def step(self, memory, embedded, state):
        now = one_hot(state[0], state[1].shape[2])[..., None]
        read = torch.where(now, embedded[:, :, None], state[1])
        return Decoded((self(memory, read).output * now).sum(2)), (state[0] + 1, read)

    monkeypatch.setattr(TransformerDecoder, "start", start)
    monkeypatch.setattr(TransformerDecoder, "step", step)


@pytest.mark.parametrize("search", SEARCHES)
def test_every_head_finds_the_same_without_the_cache(search, monkeypatch):
    model, (options, required) = with_short_left_parts(tiny_model(*TRANSFORMER)), SEARCHES[search]
    inputs = [item | {"required": required} for item in ASKING]
    cached = model(inputs, options)
    assert {c.head for c in cached[0]["captions"]} == {"NBT", "CGO", "UpDown"}
    assert len(cached[0]["captions"]) == 5 * options.count
    without_a_cache(monkeypatch)
    for ours, plain in zip(cached, model(inputs, options), strict=True):
        assert_same_captions(ours["captions"], plain["captions"])


@pytest.mark.parametrize("search", ["constrained", "samples"])
def test_a_replay_equals_eager_code(search, graph_device):
    model, (options, required) = tiny_model(*TRANSFORMER, *graph_device), SEARCHES[search]
    eager = tiny_model(*TRANSFORMER, *graph_device, *FIXED, "MODEL.CAPTION.CUDA_GRAPH", False)
    model([ASKING[0] | {"required": required}], options)
    guides = ["car", "sunny day", Guide("bus", before=["dog"])]
    other = [
        picture(5, detections=BOXES[::-1], guides=guides, required=required and ["dog", "red car"])
    ]
    assert_same_captions(model(other, options)[0]["captions"], eager(other, options)[0]["captions"])
    assert len(model.graphs) == 1


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"HIDDEN_DIM \(now 16\).*ATTENTION_HEADS"):
        tiny_model(*TRANSFORMER, "MODEL.CAPTION.DECODER.ATTENTION_HEADS", 3)
