import itertools

import numpy as np
import pytest
import torch

from detcap.modeling.heads.visual_words import build_template
from detcap.text.vocabulary import END, UNK
from tests.helpers import CLASSES, HEADS, captions_of, picture, regions_and_requests, tiny_model
from tests.in_numpy import InNumPy, UpDownInNumPy, sigmoid, softmax

BOX, ELSEWHERE = [10, 10, 40, 40], [50, 20, 90, 60]


def scene(caption, truth, detections):
    """A model, and its regions and targets for these (class, box) lists."""
    model, item = tiny_model(HEADS, ["NBT"]), picture(boxes=len(truth), captions=[caption])
    item["instances"].gt_boxes.tensor = torch.tensor([box for _, box in truth]).view(-1, 4).float()
    item["instances"].gt_classes = torch.tensor([CLASSES.index(c) for c, _ in truth]).long()
    item["detections"] = [{"label": c, "box": box} for c, box in detections]
    return model, regions_and_requests(model, [item])[0], model.branch.targets([item])


def template_of(*args):
    model, regions, targets = scene(*args)
    template, words = build_template(regions, targets), model.language.vocabulary.words
    rows = zip(
        *(x[0, 0][template.mask[0, 0]].tolist() for x in (template.words, template.categories)),
        strict=True,
    )
    return [words[w] if c < 0 else f"[{CLASSES[c]}]" for w, c in rows]


def test_the_nth_name_of_a_class_can_take_its_nth_largest_region():
    truth = [("dog", BOX), ("dog", ELSEWHERE), ("car", BOX)]
    _, regions, targets = scene("a dog and a car puppy near dog", truth, truth)
    template = build_template(regions, targets, largest=True)
    assert template.positives[0, 0].nonzero().tolist() == [[1, 1], [4, 2], [5, 0]]


def test_a_two_word_name_is_one_slot_or_two_words():
    text, truth = "a dog eats a hot dog", [("hot dog", BOX), ("dog", ELSEWHERE)]
    assert template_of(text, truth, truth) == ["a", "[dog]", "eats", "a", "[hot dog]", "<end>"]
    as_text = ["a", "dog", "eats", "a", "hot", "dog", "<end>"]
    assert template_of(text, truth, []) == as_text
    assert template_of(text, [], truth) == as_text
    assert template_of(text, truth, [("hot dog", ELSEWHERE), ("dog", BOX)]) == as_text


@pytest.mark.parametrize("choice, dogs", [("all", [0, 1]), ("largest", [1])])
def test_loss_is_equation_13(choice, dogs):
    truth = [("dog", BOX), ("dog", ELSEWHERE), ("car", [0, 30, 30, 64])]
    model, regions, targets = scene("two dogs in a red car", truth, [*truth, ("car", BOX)])
    head, language = model.caption_heads["NBT"], model.language
    head.targets = choice
    net, names = InNumPy(head), language.lexicon.names
    own = [language.lexicon.by_category[label][0] for label in regions.labels[0, :4].tolist()]
    decoder = UpDownInNumPy(net, "decoder", regions, np.maximum(net.w["slots.learned"][own], 0))
    v, keys = decoder.regions, decoder.keys

    steps = ["two", ("dog", dogs, 1), "in", "a", "red", ("car", [2], 0), "<end>"]
    token, losses = END, {"template": [], "plural": [], "name": []}
    for target in steps:
        before, words = decoder.output, decoder.read(token)
        gate = sigmoid(net.linear("gate", decoder.input, before))
        h, c = decoder.output, decoder.cell
        sentinel = np.maximum(net.linear("sentinel_key.1", gate * np.tanh(c)), 0)
        pointer = net.attend("pointer", h, np.r_[[net.linear("sentinel_key.3", sentinel)], keys])
        if isinstance(target, str):
            token = language.vocabulary.words.index(target)
            losses["template"].append(np.log(pointer[0] * words[token]))
            continue
        name, positives, plural = target
        token, region = len(language.vocabulary) + CLASSES.index(name), v[positives].mean(0)
        number = softmax(net.linear("slots.plural.1", net.project("slots.plural.0", region, h)))
        query = net.linear("slots.name.1", net.project("slots.name.0", region, h))
        rivals = [i for i, entry in enumerate(names) if entry.category == CLASSES.index(name)]
        losses["template"].append(np.log(pointer[1:][positives]).mean())
        losses["plural"].append(np.log(number[plural]))
        losses["name"].append(np.log(softmax(net.w["slots.learned"][rivals] @ query)[0]))

    computed = {name: loss.item() for name, loss in head(regions, targets).items()}
    assert computed == pytest.approx(
        {k: -np.mean(x) for k, x in losses.items()}, rel=1e-4, abs=1e-5
    )


def forced_scores(head, regions, actions):
    """Teacher-forced scores of (K, T) actions, each padded with END."""
    slots = actions[None] - head.num_words
    categories = regions.labels[0, slots.clamp(min=0)].masked_fill(slots < 0, -1)
    words = actions[None].masked_fill(slots >= 0, END)
    decoded, pointer = head._teacher_force(head._encode(regions), words, categories, None)
    textual = pointer[..., :1] + head.decoder.word_log_probs(decoded.output)
    log_probs = torch.cat([textual, pointer[..., 1:]], -1)[0].gather(-1, actions[..., None])[..., 0]
    return (log_probs * ((actions == END).cumsum(-1) <= 1)).sum(-1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("constraints", [0, 2])
@torch.no_grad()
def test_search_scores_are_teacher_forced_scores(seed, constraints):
    model = tiny_model("MODEL.CAPTION.NBT.CONSTRAINTS", constraints, seed=seed)
    head, (regions, requests) = (
        model.caption_heads["NBT"],
        regions_and_requests(model, [picture(seed)]),
    )
    found = head.search(regions, requests)
    torch.testing.assert_close(
        found.scores[0], forced_scores(head, regions, found.actions[0]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("seed, required", [(0, []), (1, []), (2, ["car"]), (3, ["car", "dog"])])
@torch.no_grad()
def test_a_wide_beam_is_exhaustive(seed, required, monkeypatch):
    monkeypatch.setattr("detcap.modeling.branch.MAX_SEARCH", 10**6)
    options = "MODEL.CAPTION.MAX_LENGTH", 3, "MODEL.CAPTION.BEAM_SIZE", 1500 if required else 6000
    model = tiny_model(*options, HEADS, ["NBT"], seed=seed)
    head = model.caption_heads["NBT"]
    head.decoder.words.bias[END] -= 4  # or the best sentence is always the shortest
    detections = [{"label": "car", "box": BOX}, {"label": "dog", "box": ELSEWHERE}]
    regions, requests = regions_and_requests(
        model, [picture(detections=detections, required=required)]
    )
    slots = [head.num_words, head.num_words + 1]
    every = [
        [*s, *[END] * (4 - n)]
        for n in (1, 2, 3)
        for s in itertools.product(range(UNK + 1, slots[1] + 1), repeat=n)
        if all(slot in s for slot in slots[: len(required)])
        and all(s.count(slot) <= 1 for slot in slots)
    ]
    best = forced_scores(head, regions, torch.tensor(every)).argmax()
    assert head.search(regions, requests).actions[0, 0].tolist() == every[best]


@pytest.mark.parametrize("seed", range(8))
def test_captions_are_well_formed(seed):
    model = tiny_model(HEADS, ["NBT"], "MODEL.CAPTION.NBT.CONSTRAINTS", seed % 4, seed=seed)
    with torch.no_grad():
        model.caption_heads["NBT"].decoder.words.bias[:2] += 9  # END and UNK
    for output in model([picture(seed, height=128, width=192), picture(seed + 1)]):
        (caption,), instances = captions_of(output, "NBT"), output["instances"]
        assert caption.text and "<" not in caption.text
        assert len({g.instance for g in caption.groundings}) == len(caption.groundings)
        for g in caption.groundings:
            assert caption.text[slice(*g.span)] == g.word
            assert g.box == tuple(instances.pred_boxes.tensor[g.instance].tolist())
            assert g.category == CLASSES[instances.pred_classes[g.instance]]
            assert CLASSES[model.language.lexicon.lookup(g.word).category] == g.category


@pytest.mark.parametrize(
    "mode, count, expected",
    [("all", 2, [0, 1]), ("unique", 1, [0]), ("unique", 3, [0, 2]), ("novel", 2, [2])],
)
def test_automatic_constraints(mode, count, expected):
    nbt = "MODEL.CAPTION.NBT"
    model = tiny_model(f"{nbt}.CONSTRAINTS", count, f"{nbt}.CONSTRAINT_MODE", mode)
    things = [("dog", BOX, 0.99), ("dog", ELSEWHERE, 0.95), ("bus", BOX, 0.9), ("car", BOX, 0.6)]
    item = picture(
        detections=[dict(zip(("label", "box", "score"), x, strict=True)) for x in things]
    )
    wanted = model.caption_heads["NBT"].search(*regions_and_requests(model, [item])).wanted[0]
    assert wanted[wanted >= 0].tolist() == expected
    assert {g.instance for g in model([item])[0]["captions"][0].groundings} >= set(expected)
