import itertools
import random

import numpy as np
import pytest
import torch

from detcap import Guide, SearchOptions
from detcap.modeling.decoders import DecoderSizes
from detcap.modeling.heads.cgo.classifier import ObjectChooser
from detcap.modeling.heads.cgo.targets import draw, leftwards
from detcap.text.vocabulary import END, UNK
from tests.helpers import CLASSES, HEADS, picture, regions_and_requests, tiny_model
from tests.in_numpy import InNumPy, UpDownInNumPy, normalised, sigmoid

CGO = "MODEL.CAPTION.CGO"
ONLY = HEADS, ["CGO"]
DETECTIONS = [
    {"label": "dog", "box": [10, 10, 40, 40], "score": 0.95},
    {"label": "car", "box": [50, 20, 90, 60], "score": 0.8},
    {"label": "dog", "box": [0, 40, 30, 64], "score": 0.7},
    {"label": "hot dog", "box": [60, 0, 90, 15], "score": 0.6},
]


@pytest.mark.parametrize(
    "position, expected",
    [
        (4, "car dog hot | a eats dog a <end>"),
        (1, "car dog hot dog | a <end>"),
        (8, "cars | two near dog hot a eats dog a <end>"),
    ],
)
def test_lstm_l_reads_s_and_the_guide_backwards(position, expected):
    model = tiny_model(*ONLY)
    targets = model.branch.targets([picture(captions=["a dog eats a hot dog near two cars"])])
    guide = (torch.arange(10) == position)[None, None]
    tokens, scored = (
        x[0, 0] for x in leftwards(targets, guide, model.caption_heads["CGO"].class_words)
    )
    first = int(scored.nonzero()[0])
    parts = [
        [model.language.vocabulary.words[i] for i in x] for x in (tokens[:first], tokens[scored])
    ]
    assert " ".join([*parts[0], "|", *parts[1]]) == expected


@pytest.mark.parametrize(
    "position, span, left, labelled, hinted",
    [
        (4, 2, "car dog hot | a eats dog a", [3], True),
        (4, 2, "car dog hot | a eats dog a", [3], False),
        (1, 1, "car dog hot dog | a", [0, 2], True),  # either dog may be meant
        (8, 1, "cars | two near dog hot a eats dog a", [1], True),
    ],
)
def test_the_losses_are_the_papers(position, span, left, labelled, hinted, monkeypatch):
    """LSTM-L on the words left of the guide given S, LSTM-R by Eq. 10, and the classifier."""
    texts, names = ["a dog eats a hot dog near two cars", "a sunny day"], ["dog", "car", "hot dog"]
    model, item = tiny_model(*ONLY), picture(boxes=4, captions=texts, detections=DETECTIONS)
    item["instances"].gt_boxes.tensor[:] = torch.tensor([x["box"] for x in DETECTIONS])
    item["instances"].gt_classes[:] = torch.tensor([CLASSES.index(x["label"]) for x in DETECTIONS])
    head, regions = model.caption_heads["CGO"], regions_and_requests(model, [item])[0]
    # Chance picks this guide, and whether LSTM-R is told its region.
    monkeypatch.setattr(
        torch, "rand", lambda n, device: (torch.arange(n[-1]) == position) + torch.zeros(n)
    )
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.2 if hinted else 0.8))
    computed = {k: x.item() for k, x in head(regions, model.branch.targets([item])).items()}

    net, encode = InNumPy(head), model.language.vocabulary.encode

    def surprise(side, text, hinted_inputs):
        decoder, words = UpDownInNumPy(net, side, regions), [END, *encode(text.split()), END]
        hint = net.linear(f"{side}.hint", decoder.regions[labelled].mean(0))
        return [
            -np.log(decoder.read(last, hint * (t in hinted_inputs))[word])
            for t, (last, word) in enumerate(itertools.pairwise(words))
        ]

    prompt = left.split().index("|")
    guide = range(position + 1, position + 1 + span * hinted)
    right = surprise("right", texts[0], guide) + surprise("right", texts[1], ())
    pooled = normalised(regions.features[0, :4].numpy()).max(0)
    hidden = net.project("classifier.hidden", pooled, normalised(regions.grid[0].numpy().mean(0)))
    best = [max([0] + [x["score"] for x in DETECTIONS if x["label"] == c]) for c in CLASSES]
    there = sigmoid(net.linear("classifier.logits", hidden) + net.w["classifier.trust"] * best)
    expected = {
        "left": np.mean(surprise("left", left.replace("|", ""), range(99))[prompt:]),
        "right": np.mean(right),
        "classifier": -np.log(np.where(np.isin(CLASSES, names), there, 1 - there)).mean(),
    }
    assert computed == pytest.approx(expected, rel=1e-4)


def test_guides_are_drawn_evenly():
    drawn = draw(torch.tensor([True, False, True, True]).expand(3000, -1))
    assert (drawn.sum(1) == 1).all() and not draw(torch.zeros(3, dtype=torch.bool)).any()
    assert drawn.float().mean(0).tolist() == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.03)


@pytest.mark.parametrize("seed", range(12))
def test_the_guide_is_in_every_caption(seed):
    rng = random.Random(seed)
    limit, beam = rng.randint(2, 9), rng.randint(1, 4)
    model = tiny_model(
        *ONLY, "MODEL.CAPTION.MAX_LENGTH", limit, "MODEL.CAPTION.BEAM_SIZE", beam, seed=seed
    )
    with torch.no_grad():
        for decoder in model.caption_heads["CGO"].left, model.caption_heads["CGO"].right:
            decoder.words.bias[END] += rng.choice([-20, 0, 20])
            decoder.words.bias[UNK] += 20
    choices = [
        ("dog", None),
        ("hot dog", None),
        ("cars", None),
        ("sunny", None),
        ("bus", None),
        ("Mr. Ted", "puppy"),
    ]
    wishes = [
        [
            Guide(word, like=like, before=rng.sample(CLASSES, rng.randint(0, 3)))
            for word, like in rng.sample(choices, n)
        ]
        for n in (1, 3)
    ]
    outputs = model([picture(i, guides=guides) for i, guides in enumerate(wishes)])
    for guides, output in zip(wishes, outputs, strict=True):
        for guide, caption in zip(guides, output["captions"], strict=True):
            assert f" {guide.word} " in f" {caption.text} " and caption.guide == guide.word
            assert "<" not in caption.text and not caption.unmet
            assert len(caption.text.replace("Mr. Ted", "puppy").split()) <= limit


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_search_scores_are_teacher_forced_scores(seed):
    model = tiny_model(seed=seed)
    item = picture(detections=DETECTIONS, guides=Guide("hot dog", before=["car", "dog"]))
    regions, requests = regions_and_requests(model, [item])
    head = model.caption_heads["CGO"]
    found = head.search(regions, requests)
    words, start = found.words[0, 0], int(found.starts)
    words = words[: int((words != END).sum()) + 1]

    memory = head.right.encode(regions)
    reads_guide = torch.isin(torch.arange(len(words)), torch.tensor([start + 1, start + 2]))
    hints = head.right.hint(memory.regions[0, 3]) * reads_guide[:, None]
    assert head.right.score(memory, words[None, None], hints).sum() == pytest.approx(
        found.scores.item(), abs=1e-4
    )

    memory = head.left.encode(regions)
    prompt = model.language.vocabulary.encode(["dog", "car", "dog", "hot"])
    tokens = torch.tensor([[[*prompt, *words[:start].flip(0), END]]])
    scores = head.left.score(memory, tokens, head.left.hint(memory.regions[0, 3]))
    assert scores[0, 0, 4:].sum() == pytest.approx(found.left_scores.item(), abs=1e-4)

    plain = model.caption_heads["UpDown"]
    found = plain.search(regions, requests)
    scores = plain.decoder.score(plain.decoder.encode(regions), found.words)
    assert scores[(found.words == END).cumsum(-1) <= 1].sum() == pytest.approx(
        found.scores.item(), abs=1e-4
    )


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_wide_beams_are_exhaustive_on_both_sides(seed):
    model = tiny_model(
        *ONLY, "MODEL.CAPTION.MAX_LENGTH", 3, "MODEL.CAPTION.BEAM_SIZE", 500, seed=seed
    )
    head, vocabulary = model.caption_heads["CGO"], model.language.vocabulary
    regions, requests = regions_and_requests(model, [picture(guides="sunny")])

    def best(decoder, prefix):
        """The likeliest continuation, within three words in all."""
        rests = [
            s
            for n in range(4 - len(prefix))
            for s in itertools.product(range(2, len(vocabulary)), repeat=n)
        ]
        tokens = torch.tensor([[*prefix, *rest, *[END] * 4][:4] for rest in rests])
        scores = decoder.score(decoder.encode(regions), tokens[None])[0]
        return list(rests[(scores * ((tokens == END).cumsum(-1) <= 1)).sum(-1).argmax()])

    guide = vocabulary.encode(["sunny"])
    half = best(head.left, guide)[::-1] + guide
    words = head.search(regions, requests).words[0, 0]
    assert words[words != END].tolist() == half + best(head.right, half)


@pytest.mark.parametrize(
    "scores, expected",
    [
        ([0.99, 0.95, 0.4, 0.7], 2),
        ([0.92, 0.95, 0.2, 0.7], 1),
        ([0.89, 0.5, 0.2, 0.7], -1),
        ([0.1, 0.1, 0.4, 0.85], 3),
    ],
)
def test_the_rule_with_p_o(scores, expected):
    chooser = ObjectChooser(DecoderSizes(4, hidden=4), [False, False, True, True], p_o=0.9)
    chooser.thresholds.copy_(torch.tensor([0.1, 0.1, 0.3, 0.8]))
    assert chooser.choose(torch.tensor([scores]), SearchOptions()).tolist() == [[expected]]


def guides_of(model, **keys):
    return [caption.guide for caption in model([picture(**keys)])[0]["captions"]]


def test_guide_sources():
    top = *ONLY, f"{CGO}.TOP_K", 4
    by_detector = tiny_model(*top, f"{CGO}.GUIDE_SOURCE", "detector")
    assert guides_of(by_detector, detections=DETECTIONS) == ["dogs", "car", "hot dog"]
    assert guides_of(by_detector, detections=[]) == [None]
    assert guides_of(tiny_model(*top, f"{CGO}.GUIDE_SOURCE", "none")) == [None]

    by_truth = tiny_model(*top, f"{CGO}.GUIDE_SOURCE", "ground_truth")
    assert guides_of(by_truth, detections=[]) == [
        CLASSES[c] for c in picture()["instances"].gt_classes.unique()
    ]
    with pytest.raises(ValueError, match=r'0\.jpg.*no "instances"'):
        guides_of(by_truth, boxes=None)

    by_classifier = tiny_model(*top)
    ranking = by_classifier([picture(detections=[])])[0]["object_scores"].argsort(descending=True)
    assert guides_of(by_classifier, detections=[]) == [CLASSES[c] for c in ranking[:4]]


def test_variants_add_the_other_objects_to_s():
    options = *ONLY, f"{CGO}.GUIDE_SOURCE", "detector"
    varied = tiny_model(*options, f"{CGO}.VARIANTS", 4)([picture(detections=DETECTIONS)])[0]
    guides = [Guide("dogs", before=s) for s in ([], ["car"], ["car", "hot dog"])]
    asked = tiny_model(*options)([picture(detections=DETECTIONS, guides=guides)])[0]
    assert [c.text for c in varied["captions"]] == [c.text for c in asked["captions"]]


def test_guides_are_grounded():
    guides = [
        "dog",
        Guide(box=[1, 41, 30, 64]),
        Guide("elephant", [70, 30, 80, 40]),
        "elephant",
        Guide(box=[0, 0, 5, 5]),
    ]
    captions = tiny_model(*ONLY)([picture(detections=DETECTIONS, guides=guides)])[0]["captions"]
    assert [[(g.word, g.box, g.instance) for g in c.groundings] for c in captions] == [
        [("dog", (10, 10, 40, 40), 0)],
        [("dog", (1, 41, 30, 64), 2)],
        [("elephant", (70, 30, 80, 40), None)],
        [],
        [],
    ]
    assert [c.unmet for c in captions] == [[]] * 4 + [["box [0.0, 0.0, 5.0, 5.0]"]]


@pytest.mark.parametrize("labels, present", [("boxes", [3]), ("captions", [0, 4])])
def test_the_classifier_learns_from_boxes_or_from_held_out_captions_too(labels, present):
    model = tiny_model(*ONLY, f"{CGO}.CLASSIFIER_LABELS", labels)
    model.branch.target_encoder.held_out = [4]
    item = picture(boxes=1, captions=["an elephant and a puppy"])
    item["instances"].gt_classes[:] = 3
    head, targets = model.caption_heads["CGO"], model.branch.targets([item])
    losses = head(regions_and_requests(model, [item])[0], targets)
    assert losses["left"] == losses["right"] == 0
    (grad,) = torch.autograd.grad(losses["classifier"], head.classifier.logits.bias)
    assert (grad < 0).nonzero()[:, 0].tolist() == present
