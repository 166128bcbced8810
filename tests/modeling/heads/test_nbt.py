import itertools

import numpy as np
import pytest
import torch

from detcap.modeling.decoders.updown import PLACE_SCALE
from detcap.modeling.heads.visual_words import build_template
from detcap.text.vocabulary import END, UNK
from tests.helpers import CLASSES, HEADS, captions_of, picture, regions_and_requests, tiny_model

BOX, ELSEWHERE = [10, 10, 40, 40], [50, 20, 90, 60]


def scene(caption, truth, detections):
    """A model, and its regions and targets for these (class, box) lists."""
    model, item = tiny_model(HEADS, ["NBT"]), picture(boxes=len(truth), captions=[caption])
    item["instances"].gt_boxes.tensor = torch.tensor([box for _, box in truth]).view(-1, 4).float()
    item["instances"].gt_classes = torch.tensor([CLASSES.index(c) for c, _ in truth]).long()
    item["detections"] = [{"label": c, "box": box} for c, box in detections]
    return model, regions_and_requests(model, [item])[0], model.target_encoder([item])


def template_of(*args):
    model, regions, targets = scene(*args)
    template, words = build_template(regions, targets), model.language.vocabulary.words
    rows = zip(
        *(x[0, 0][template.mask[0, 0]].tolist() for x in (template.words, template.categories)),
        strict=True,
    )
    return [words[w] if c < 0 else f"[{CLASSES[c]}]" for w, c in rows]


def test_a_two_word_name_is_one_slot_or_two_words():
    text, truth = "a dog eats a hot dog", [("hot dog", BOX), ("dog", ELSEWHERE)]
    assert template_of(text, truth, truth) == ["a", "[dog]", "eats", "a", "[hot dog]", "<end>"]
    as_text = ["a", "dog", "eats", "a", "hot", "dog", "<end>"]
    assert template_of(text, truth, []) == as_text
    assert template_of(text, [], truth) == as_text
    assert template_of(text, truth, [("hot dog", ELSEWHERE), ("dog", BOX)]) == as_text


class InNumPy:
    """The paper's equations, from the state dict alone."""

    def __init__(self, head):
        self.w = {key: value.double().numpy() for key, value in head.state_dict().items()}

    def linear(self, name, *inputs):
        return np.concatenate(inputs, -1) @ self.w[f"{name}.weight"].T + self.w.get(
            f"{name}.bias", 0
        )

    def project(self, name, *inputs):
        return np.maximum(self.linear(f"{name}.0", *inputs), 0)

    def lstm(self, name, x, h, c):
        w = {
            key: self.w[f"decoder.{name}.{key}"]
            for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        }
        i, f, g, o = np.split(
            w["weight_ih"] @ x + w["weight_hh"] @ h + w["bias_ih"] + w["bias_hh"], 4
        )
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c

    def attend(self, name, query, keys):
        hidden = np.tanh(keys + self.linear(f"{name}.query", query))
        return softmax(self.linear(f"{name}.score", hidden)[:, 0])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def test_loss_is_equation_13():
    truth = [("dog", BOX), ("dog", ELSEWHERE), ("car", [0, 30, 30, 64])]
    model, regions, targets = scene("two dogs in a red car", truth, [*truth, ("car", BOX)])
    head, language = model.caption_heads["NBT"], model.language
    net, names = InNumPy(head), language.lexicon.names
    features, boxes, scores, labels = (x[0, :4].numpy() for x in regions[:4])
    own = [language.lexicon.by_category[label][0] for label in labels]
    place = net.project("decoder.location", (np.c_[boxes, scores] - 0.5) * PLACE_SCALE)
    label = np.maximum(net.w["slots.learned"][own], 0)
    v = net.project("decoder.region", normalised(features), place, label)
    grid = net.project("decoder.grid", normalised(regions.grid[0].numpy()))
    summary = net.project("decoder.summary", normalised(regions.grid[0].numpy().mean(0)))
    keys, grid_keys = net.linear("decoder.region_key", v), net.linear("decoder.grid_key", grid)

    steps = ["two", ("dog", [0, 1], 1), "in", "a", "red", ("car", [2], 0), "<end>"]
    h1 = c1 = h = c = np.zeros(16)
    token, losses = END, {"template": [], "plural": [], "name": []}
    for target in steps:
        embedded = np.maximum(net.w["decoder.embedding.weight"][token], 0)
        h1, c1 = net.lstm("attention_lstm", np.r_[h, summary, embedded], h1, c1)
        context = net.attend("decoder.region_attention", h1, keys) @ v
        x = np.r_[context + net.attend("decoder.grid_attention", h1, grid_keys) @ grid, h1]
        gate = sigmoid(net.linear("gate", x, h))
        h, c = net.lstm("language_lstm", x, h, c)
        sentinel = np.maximum(net.linear("sentinel_key.1", gate * np.tanh(c)), 0)
        pointer = net.attend("pointer", h, np.r_[[net.linear("sentinel_key.3", sentinel)], keys])
        if isinstance(target, str):
            token = language.vocabulary.words.index(target)
            losses["template"].append(
                np.log(pointer[0] * softmax(net.linear("decoder.words", h))[token])
            )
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
    slot = (actions - head.num_words).clamp(min=0)
    tokens = torch.where(
        actions < head.num_words, actions, head.num_words + regions.labels[0, slot]
    )
    memory = head.decoder.remember(regions, head.slots.label_vectors(regions.labels))
    log_probs = head.teacher_force(memory, tokens[None])[0][0].gather(-1, actions[..., None])[
        ..., 0
    ]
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
        found.score, forced_scores(head, regions, found.actions), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("required", [[], ["car"], ["car", "dog"]])
@torch.no_grad()
def test_a_wide_beam_is_exhaustive(seed, required):
    options = "MODEL.CAPTION.MAX_LENGTH", 3, "MODEL.CAPTION.BEAM_SIZE", 2000 if required else 10000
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
    assert head.search(regions, requests).actions[0].tolist() == every[best]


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
