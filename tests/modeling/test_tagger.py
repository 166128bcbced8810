"""The word tagger, the namer, and heads that read them."""

import numpy as np
import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances

from detcap import CGO, NBT, CaptionBranch, Language, SearchOptions
from detcap.batching.detections import from_instances
from detcap.modeling.heads import UpDown
from detcap.modeling.namer import Namer
from detcap.modeling.tagger import WordTagger

SENTENCES = [
    "A man rides a horse.",
    "A woman and her dog.",
    "A person with two horses.",
    "A dog on an orange mat.",
]
CLASSES = ["person", "horse", "dog"]
NAMES = ["person", "horse", "dog", "mat", "alpaca", "llama", "gag"]
LEFT, RIGHT = (0.0, 0.0, 64.0, 64.0), (96.0, 0.0, 128.0, 64.0)


def build(namer=False, **options):
    torch.manual_seed(0)
    language = Language.from_captions(SENTENCES, CLASSES)
    sizes = {"decoder": "TransformerDecoder", "hidden": 16, "attention": 8, "location": 8}
    sizes |= {"layers": 2, "dropout": 0.0, "tagged": True}
    heads = [kind(language, len(NAMES), **sizes) for kind in (NBT, CGO, UpDown)]
    tagger = WordTagger(language, len(NAMES), len(language.vocabulary) - 1, 8, 3, **options)
    tagger.prior.uniform_(-4, -1)
    if namer := Namer(language, len(NAMES), len(NAMES)) if namer else None:
        namer.set_names(NAMES, torch.eye(len(NAMES)), [*NAMES[:5], "alpaca", ""])
        namer.scale.fill_(10)
        namer.of_name.copy_(torch.tensor([0, 0, 1]))
        namer.of_region[1], namer.thresh = 1, 0.8
    shape = {"map": ShapeSpec(channels=len(NAMES), stride=8)}
    rest = {"options": SearchOptions(max_length=7), "grid_size": 1, "namer": namer}
    return CaptionBranch(language, shape, heads=heads, tagger=tagger, **rest).eval()


def scene(subject, **keys):
    """A map whose left part has the subject's vector and is found as a horse, beside a dog."""
    maps = torch.zeros(1, len(NAMES), 8, 16)
    maps[0, NAMES.index(subject), :, :11] = maps[0, NAMES.index("dog"), :, 11:] = 1
    found = Instances((64, 128), pred_boxes=Boxes([LEFT, RIGHT]), scores=torch.tensor([0.9, 0.8]))
    found.pred_classes = torch.tensor([1, 2])
    return {"map": maps}, [found], [{"image": torch.zeros(3, 64, 128), **keys}]


def say(tagger, **logits):
    """Make a tagger give some words these log-odds, whatever the photo."""
    tagger.words.weight.zero_()
    tagger.words.bias.zero_()
    for word, value in logits.items():
        (i,) = tagger.language.vocabulary.encode([word])
        tagger.words.bias[i] = value - tagger.prior[i]


def test_tags_and_confidence_are_those_of_the_equations():
    tagger, features = build().caption_tagger, torch.randn(2, len(NAMES))
    tagger.calibration.copy_(torch.tensor([1.5, -0.5]))
    weights = {key: x.numpy() for key, x in tagger.state_dict().items()}

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    hidden = linear("embed", features.numpy())
    gains = linear("words", hidden + linear("refine.2", linear("refine.0", hidden).clip(0)))
    tags, ids = tagger(features), tagger.language.vocabulary.encode
    np.testing.assert_allclose(tags.gains, np.pad(gains, ((0, 0), (0, 1))), atol=1e-5)
    chances = 1 / (1 + np.exp(-gains - weights["prior"]))
    usual, horses = 1 / (1 + np.exp(-weights["prior"])), ids(["horse", "horses"])
    expected = np.log(chances[:, horses].sum(1) / usual[horses].sum())
    np.testing.assert_allclose(tags.classes[:, 1], expected, atol=1e-3)

    mean = gains[0, ids(["dog", "mat"])].mean()
    confidence = tagger.confidence("The Dog, on a zebrawood mat!", tags.logits[0], {})
    assert confidence == pytest.approx(1 / (1 + np.exp(0.5 - 1.5 * mean)), abs=1e-5)
    for log_odds in -1.0, 0.5:  # an unsure name caps it, and only where the text has that
        names, cap = {"okapi": log_odds}, 1 / (1 + np.exp(-log_odds))
        sure = tags.logits[0] + 9
        assert tagger.confidence("Okapis on a mat", sure, names) == pytest.approx(cap)
        assert tagger.confidence("A dog on a mat", sure, names) > 0.99
    tagger.ignore(["mat"])
    alone = tagger.support("a dog on a mat", tagger(features).logits[0], {})
    assert alone == pytest.approx(gains[0, ids(["dog"])[0]], abs=1e-5)


def test_a_layout_has_no_tags():
    tags = build().caption_tagger(torch.zeros(1, len(NAMES)))
    assert (tags.best == -1).all()
    assert not any(x.any() for x in (tags.gains, tags.classes))


def test_a_branch_can_do_without_gendered_words():
    branch, (maps, found, inputs) = build(gender_margin=-100), scene("horse")
    found[0].pred_classes = torch.tensor([0, 0])
    for branch.gendered in True, False:
        (captions,) = branch(maps, found, inputs, SearchOptions(max_length=7, samples=30, seed=0))
        words = {word for caption in captions for word in branch.language.words(caption.text)}
        assert words & {"man", "woman", "her"} == (
            {"man", "woman", "her"} if branch.gendered else set()
        )


@pytest.mark.parametrize("name", ["NBT", "CGO", "UpDown"])
def test_a_search_reports_the_score_that_teacher_forcing_gives(name):
    """With the tagger's gains in both, and its bonuses in neither."""
    branch, (maps, found, inputs) = build(doubt_cost=2.0), scene("horse")
    head = branch.caption_heads[name]
    for key, parameter in head.named_parameters():
        if "trust" in key or "class_gain" in key:
            parameter.data.normal_()
    branch.caption_heads["CGO"].classifier.source = "none"
    plain = SearchOptions(max_length=7, length_bonus=1.0)
    requests = branch.encode([branch.request_encoder.read(inputs[0])], ((name, plain),))
    none = from_instances([found[0][:0]])
    with torch.no_grad():
        regions, requests = branch.regions(maps, none, torch.tensor([[64, 128]]), requests, True)
        words, scores = branch.run_heads(regions, requests).heads[name][:2]
        targets = branch.targets([inputs[0] | {"captions": ["a " * 7]}])._replace(words=words)
        steps = head.score(regions, targets, torch.zeros(1, 1, 8, 1, dtype=torch.bool)).log_probs
        blind = regions._replace(tags=branch.caption_tagger(torch.zeros(1, len(NAMES))))
        without = head.score(blind, targets, torch.zeros(1, 1, 8, 1, dtype=torch.bool)).log_probs
    assert steps[0, 0, : (words != 0).sum() + 1].sum() == pytest.approx(scores.item(), abs=1e-3)
    assert not torch.allclose(steps, without, atol=1e-2)


def test_training_skips_padding_without_changing_the_losses_or_the_tagger():
    branch, (maps, found, inputs) = build().train(), scene("horse", captions=SENTENCES)
    maps, inputs = {"map": torch.cat([maps["map"], maps["map"].flip(1)])}, inputs * 2
    regions = branch.region_pooler(maps, from_instances(found * 2), torch.tensor([[64, 128]] * 2))
    targets, results = branch.targets(inputs), []
    for eager in True, False:
        torch.manual_seed(0)
        results.append(branch.losses(regions, targets._replace(eager=eager)))
    torch.testing.assert_close(*results)
    sum(results[0].values()).backward()
    assert all(x.grad is None for x in branch.caption_tagger.parameters())
    assert branch.caption_heads["NBT"].decoder.trust.weight.grad.any()


@pytest.mark.parametrize(
    "man, woman, allowed", [(2, -6, {"man"}), (-6, 2, {"woman", "her"}), (2, 1.5, set())]
)
def test_people_are_gendered_only_where_the_photo_is_clear(man, woman, allowed):
    branch, (maps, found, inputs) = build(), scene("horse")
    say(branch.caption_tagger, man=man, her=woman)  # "woman" is past the tagger's words
    found[0].pred_classes = torch.tensor([0, 0])
    (captions,) = branch(maps, found, inputs, SearchOptions(max_length=7, samples=60, seed=0))
    words = {word for caption in captions for word in branch.language.words(caption.text)}
    assert words & {"man", "woman", "her"} == allowed

    (asked,) = branch(maps, found, [inputs[0] | {"guides": "woman", "required": "woman"}])
    assert all("woman" in x.text.lower() and x.score > -30 for x in asked[:2])


def test_a_box_found_as_a_horse_becomes_an_alpaca():
    branch = build(namer=True)
    say(branch.caption_tagger, horse=1, dog=3, mat=-5)
    (captions,) = branch(*scene("alpaca"), SearchOptions(max_length=7, samples=8, seed=0))
    assert {x.head for x in captions if "alpaca" in x.text} == set(branch.caption_heads)
    for caption in captions:
        words = [x for x in caption.groundings if x.category == "horse"]
        assert len(words) == caption.text.lower().count("alpaca") <= 1
        assert "horse" not in caption.text.lower()
        for word in words:
            assert caption.text[slice(*word.span)].lower() in ("alpaca", "alpacas")
            assert word.box == LEFT and word.score == pytest.approx(0.9)
        assert " a alpaca" not in f" {caption.text.lower()}"
    (captions,) = branch(*scene("llama"), SearchOptions(max_length=7, samples=8, seed=0))
    assert any("alpaca" in x.text for x in captions)  # it is said as that


def test_a_subject_without_a_box_is_named_as_text():
    branch, (maps, found, inputs) = build(namer=True), scene("alpaca")
    (captions,) = branch(
        maps, [found[0][1:]], inputs, SearchOptions(max_length=7, samples=8, seed=0)
    )
    assert any("alpaca" in x.text for x in captions)
    assert {word.category for x in captions for word in x.groundings} == {"dog"}


@pytest.mark.parametrize(
    "subject, keys",
    [
        ("horse", {}),
        ("gag", {}),
        ("alpaca", {"required": "horse"}),
        ("alpaca", {"guides": "horse"}),
        ("alpaca", {"classes": ["horse"]}),
        ("alpaca", {"detections": [{"box": LEFT, "label": "Bob", "like": "horse"}]}),
    ],
)
def test_known_things_rivals_and_requests_are_left_alone(subject, keys):
    named, plain = build(namer=True), build()
    assert named(*scene(subject, **keys)) == plain(*scene(subject, **keys))


def test_no_name_is_given_where_several_fit_alike():
    named, plain, (maps, found, inputs) = build(namer=True), build(), scene("alpaca")
    names = [*NAMES[:4], "alpaca", "llama", "vicuna"]
    named.caption_namer.set_names(names, torch.eye(7)[[0, 1, 2, 3, 4, 4, 4]], names)
    assert named(maps, found, inputs) == plain(maps, found, inputs)


def test_a_namer_passes_over_all_but_an_open_subject_and_its_synonyms():
    namer, photos = build(namer=True).caption_namer, dict(zip(NAMES, torch.eye(7), strict=True))
    assert namer.passes_over(photos["llama"]) == set(NAMES) - {"alpaca", "llama"}
    assert namer.passes_over(photos["dog"]) == namer.passes_over(photos["gag"]) == set(NAMES)
    namer.thresh = 1.0  # as after `detcap fit`
    assert namer.passes_over(photos["dog"]) == set()


def test_the_names_travel_in_the_state_dict():
    first = build(namer=True).caption_namer
    second = Namer(first.language, len(NAMES), len(NAMES))
    second.load_state_dict(first.state_dict())
    assert second.names == NAMES
    torch.testing.assert_close(dict(second.named_buffers()), dict(first.named_buffers()))


@pytest.mark.parametrize("boxes, guide", [(1, "horse"), (2, "horses")])
def test_cgos_own_guide_has_the_name_and_number_that_the_photo_suggests(boxes, guide):
    branch, (maps, found, inputs) = build(), scene("horse")
    branch.caption_heads["CGO"].classifier.source = "detector"
    branch.caption_heads["CGO"].classifier.p_o = 0.5
    say(branch.caption_tagger, horse=0, horses=1, man=3, her=-5, person=0)
    found[0].pred_classes = torch.tensor([1, 1])
    assert branch(maps, [found[0][:boxes]], inputs)[0][1].guide == guide
    found[0].pred_classes = torch.tensor([0, 0])
    (caption,) = (x for x in branch(maps, [found[0][:boxes]], inputs)[0] if x.head == "CGO")
    assert caption.guide == "man" == caption.groundings[0].word.lower()
