"""Self-critical training: its rewards against pycocoevalcap's, and that it follows them."""

import re
from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from pycocoevalcap.cider.cider import Cider

from detcap import REWARD_REGISTRY, SearchOptions
from tests.helpers import CLASSES, HEADS, TRANSFORMER, picture, tiny_model

CRITIC = "MODEL.CAPTION.SELF_CRITICAL"
IMAGES = [["a dog in a car", "a red car"], ["an elephant and a dog"], ["a sunny day in a car"]]
DatasetCatalog.register("rewarded", lambda: [{"captions": x} for x in IMAGES])
MetadataCatalog.get("rewarded").thing_classes = CLASSES
BOX, ELSEWHERE = [10, 10, 40, 40], [50, 20, 90, 60]
# The dog is real. The car is named by the references, but not where it was detected.
ITEM = picture(
    captions=IMAGES[0],
    instances=Instances((64, 96), gt_boxes=Boxes([BOX]), gt_classes=torch.tensor([0])),
    detections=[{"box": BOX, "label": "dog"}, {"box": ELSEWHERE, "label": "car"}],
)


@REWARD_REGISTRY.register()
def likes_red(sample):
    return "red" in sample.caption.text.split()


def critical(head, *options):
    options = HEADS, [head], f"{CRITIC}.HEADS", [head], f"{CRITIC}.SAMPLES", 16, *options
    frozen = "MODEL.CAPTION.FREEZE_DETECTOR", True, "DATASETS.TRAIN", ("rewarded",)
    return tiny_model(*frozen, *options).train()


def drawn(model, inputs):
    """The losses, and each sample with its reward."""
    critic, seen = model.branch.self_critical, []
    reward = critic.reward
    critic.reward = lambda sample: seen.append((sample, reward(sample))) or seen[-1][1]
    return model(inputs), seen


@pytest.mark.parametrize("head", ["NBT", "UpDown"])
def test_the_reward_is_cider_less_the_costs(head):
    costs = f"{CRITIC}.ABSENT_COST", 0.5, f"{CRITIC}.UNGROUNDED_COST", 0.2
    model = critical(head, f"{CRITIC}.SAMPLES", 40, *costs)
    for parameter in model.caption_heads.parameters():
        parameter.data /= 9  # so that it tries every word and region
    references = {i: [f"{text} <end>" for text in x] for i, x in enumerate(IMAGES)}
    samples = drawn(model, [ITEM])[1]
    for sample, reward in samples:
        text, slots = sample.caption.text, [g.category for g in sample.caption.groundings]
        candidates = {i: [f"{text} <end>"] for i in references}
        cider = Cider().compute_score(references, candidates)[1][0]
        named = {x for x in ("dog", "car") if re.search(rf"\b{x}s?\b", text)}
        ungrounded = (slots.count("car") + len(named - set(slots))) * (head == "NBT")
        expected = cider - 0.5 * text.count("elephant") - 0.2 * ungrounded
        assert reward == pytest.approx(expected, abs=1e-6), text
    assert all(any(getattr(x, part) for x, _ in samples) for part in ("cider", "absent"))
    assert any(x.ungrounded for x, _ in samples) == (head == "NBT")


@pytest.mark.parametrize("decoder", [(), TRANSFORMER])
@pytest.mark.parametrize("head", ["NBT", "UpDown"])
def test_a_sample_is_scored_by_how_often_it_is_drawn(head, decoder):
    """And the loss is REINFORCE, with the mean of an image's rewards as the baseline."""
    model = critical(head, *decoder, f"{CRITIC}.SAMPLES", 400, "MODEL.CAPTION.MAX_LENGTH", 2)
    own, scored = model.caption_heads[head], []
    log_probs = own.log_probs
    own.log_probs = lambda *args: scored.append(log_probs(*args)) or scored[-1]
    model.branch.self_critical.reward = lambda sample: len(sample.caption.text)
    with EventStorage() as storage:
        losses, samples = drawn(model, [ITEM, picture(captions=[])])
    rewards, scores = np.array([x for _, x in samples]), scored[0][0].detach().numpy()

    # Two templates can read alike, so the score is part of what tells draws apart.
    keys = [
        (x.caption.text, len(x.caption.groundings), round(float(s), 3))
        for (x, _), s in zip(samples, scores, strict=True)
    ]
    counts = Counter(keys)
    assert len(counts) > 2 and 0.6 < sum(np.exp(s) for *_, s in counts) < 1.01
    for (text, _, score), count in counts.most_common(5):
        assert abs(count - 400 * np.exp(score)) < 4 * count**0.5 + 1, text

    expected = -((rewards - rewards.mean()) * scores).mean()
    assert losses[f"loss_{head.lower()}_reward"].item() == pytest.approx(expected, abs=1e-4)
    assert storage.history("reward").latest() == pytest.approx(rewards.mean(), abs=1e-4)


def test_samples_are_scored_on_the_features_that_they_were_drawn_from():
    model = critical("NBT", *TRANSFORMER, "MODEL.CAPTION.DECODER.FEATURE_DROPOUT", 0.5)
    seen = []
    scene = model.caption_heads["NBT"].decoder.features["scene"]
    scene.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for _ in range(2):
        model([ITEM])
    assert (seen[0] == 0).any() and torch.equal(seen[0], seen[1])
    assert not torch.equal(seen[1], seen[2])


@pytest.mark.parametrize(
    "head, options",
    [("NBT", ()), ("NBT", (*TRANSFORMER, "MODEL.CAPTION.PRECISION", "bf16")), ("UpDown", ())],
)
def test_a_head_learns_what_a_users_reward_asks_for(head, options):
    model = critical(head, f"{CRITIC}.REWARD", "likes_red", "MODEL.CAPTION.MAX_LENGTH", 3, *options)
    for parameter in model.caption_heads.parameters():
        parameter.data /= 3  # back to its usual scale, at which it tries every word

    def share():
        (output,) = model.eval()([ITEM], SearchOptions(max_length=3, samples=100, seed=0))
        return np.mean(["red" in c.text.split() for c in output["captions"]])

    before, optimizer = share(), torch.optim.Adam(model.caption_heads.parameters(), 0.02)
    for _ in range(20):
        optimizer.zero_grad()
        sum(model.train()([ITEM]).values()).backward()
        optimizer.step()
    assert before < 0.4 and share() > 0.8


@pytest.mark.parametrize(
    "head, options, message",
    [
        ("CGO", (), "CGO cannot train on rewards"),
        ("NBT", (f"{CRITIC}.SAMPLES", 1), "SAMPLES is 1"),
        ("NBT", (f"{CRITIC}.REWARD", "fame"), "REWARD is 'fame'"),
    ],
)
def test_bad_configs_are_named(head, options, message):
    with pytest.raises(ValueError, match=message):
        critical(head, *options)([ITEM])
