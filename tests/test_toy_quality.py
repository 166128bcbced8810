"""What toy models have learned, judged on unseen scenes.

Each check runs on the stored model, and under `make quality` on ones trained from configs/toy/.
"""

import functools
from pathlib import Path

import pytest
import torch

from detcap import CaptionTrainer, Guide
from detcap.data.catalog import register_declared
from detcap.data.toy import write_toy_scenes
from detcap.evaluation.scores import Scorer
from tests.helpers import TOY_MODEL, captions_of, config, run, train_net
from tests.toy_checker import PLURALS, by_class, is_true, load_scenes, slot_is_right


class Trained:
    def __init__(self, cfg, keep=lambda scene: True):
        self.cfg, self.model = cfg, CaptionTrainer.load_trained(cfg)
        scenes = load_scenes(Path(cfg.DATASETS.ROOT, "instances_test.json"))
        loader = CaptionTrainer.build_test_loader(cfg, "toy_test")
        self.inputs = [x for batch in loader for x in batch if keep(scenes[x["image_id"]])]
        self.scenes = [scenes[item["image_id"]] for item in self.inputs]
        self.outputs = self.model(self.inputs)
        # The stored LSTM-L had too few captions to always name the other group without S.
        self.is_stored = str(TOY_MODEL) == cfg.MODEL.WEIGHTS

    def guided(self, keep, guides):
        """(scene, CGO's captions) for the scenes that `keep` accepts."""
        pairs = [(x, s) for x, s in zip(self.inputs, self.scenes, strict=True) if keep(s)]
        outputs = self.model([item | {"guides": guides(scene)} for item, scene in pairs])
        return [(s, captions_of(x, "CGO")) for (_, s), x in zip(pairs, outputs, strict=True)]

    def right_slots(self):
        captions = [captions_of(output, "NBT")[0] for output in self.outputs]
        return [
            slot_is_right(c, g, s)
            for c, s in zip(captions, self.scenes, strict=True)
            for g in c.groundings
        ]


def share(name, flags):
    print(f"{name}: {sum(flags)} of {len(flags)}")
    return sum(flags) / len(flags)


def has_cross(scene):
    return any(group["kind"] == "cross" for group in scene)


def alike(scene):
    return scene[0]["kind"] == scene[1]["kind"]


@pytest.fixture(scope="module")
def all_scenes(tmp_path_factory):
    write_toy_scenes(root := tmp_path_factory.mktemp("all_scenes"))
    return root


@pytest.fixture(scope="module", params=["stored", pytest.param("new", marks=pytest.mark.quality)])
def models(request, toy_cfg, tmp_path_factory):
    """Gives the model for a config's name."""

    def new(name):
        root, folder = request.getfixturevalue("all_scenes"), tmp_path_factory.mktemp(name)
        options = "DATASETS.ROOT", root, "MODEL.CAPTION.LEXICON", root / "lexicon.txt"
        run(train_net(f"toy/{name}.yaml", *options, "OUTPUT_DIR", folder))
        options += "MODEL.WEIGHTS", folder / "model_final.pth", "DATASETS.TEST", ("toy_test",)
        return Trained(config(f"toy/{name}.yaml", *options))

    if request.param == "new":
        return functools.cache(new)
    # No caption of the stored model's named a cross, so only the held-out checks show it one.
    known = functools.cache(lambda: Trained(toy_cfg(), lambda scene: not has_cross(scene)))
    every = functools.cache(lambda: Trained(toy_cfg()))
    return lambda name: every() if name == "held_out" else known()


@pytest.fixture
def nbt(models):
    return models("nbt")


@pytest.fixture
def cgo(models):
    return models("cgo")


@pytest.fixture
def held_out(models):
    return models("held_out")


def test_the_checker_accepts_references_and_rejects_small_changes(nbt):
    swaps = [
        ("above", "below"),
        ("left", "right"),
        ("two", "three"),
        ("red", "blue"),
        ("an ", "a "),
    ]
    swaps += [(plural, name) for name, plural in PLURALS.items()]
    for item, scene in zip(nbt.inputs, nbt.scenes, strict=True):
        text = item["captions"][0]
        assert all(is_true(caption, scene) for caption in item["captions"])
        assert not any(is_true(text.replace(*swap), scene) for swap in swaps if swap[0] in text)


def test_the_detector_learns(nbt, tmp_path):
    (cfg := nbt.cfg.clone()).OUTPUT_DIR = str(tmp_path)
    cfg.TEST.CAPTION_METRICS = ["CIDEr"]
    register_declared(cfg)
    results = CaptionTrainer.test(cfg, nbt.model)
    print("AP50", results["bbox"]["AP50"])
    assert results["bbox"]["AP50"] >= 80


def test_slot_words_are_right(nbt):
    slots = nbt.right_slots()
    assert len(slots) >= 1.8 * len(nbt.scenes) and share("right slots", slots) >= 0.9
    texts = [output["captions"][0].text for output in nbt.outputs]
    assert share("true captions", list(map(is_true, texts, nbt.scenes))) >= 0.75


def test_shuffling_the_images_destroys_the_score(nbt):
    references = dict(enumerate(item["captions"] for item in nbt.inputs))
    images = [nbt.inputs[i]["image"] for i in torch.randperm(len(nbt.inputs))]
    shuffled = nbt.model([item | {"image": x} for item, x in zip(nbt.inputs, images, strict=True)])
    real, mixed = (
        Scorer(references, ["CIDEr"])
        .score(dict(enumerate(x["captions"][0].text for x in outputs)))
        .totals["CIDEr"]
        for outputs in (nbt.outputs, shuffled)
    )
    print(f"CIDEr {real:.0f}, shuffled {mixed:.0f}")
    assert mixed < 0.2 * real


@pytest.mark.parametrize("by", ["word", "box", "word and S"])
def test_guided_captions_are_true(cgo, by):
    def guides(scene):
        return [
            Guide(
                a["form"], a["boxes"][0] if by == "box" else None, before=[b["kind"]] * ("S" in by)
            )
            for a, b in (scene, scene[::-1])
        ]

    results = cgo.guided(lambda scene: True, guides)
    flags = [is_true(c.text, scene) for scene, captions in results for c in captions]
    assert share(f"true by {by}", flags) >= (0.5 if cgo.is_stored and "S" not in by else 0.9)


def test_the_classifiers_guides_give_true_captions(cgo):
    """They are class names, so a ring is called a circle."""
    pairs = zip(cgo.outputs, cgo.scenes, strict=True)
    flags = [is_true(*by_class(captions_of(x, "CGO")[0].text, s)) for x, s in pairs if not alike(s)]
    assert share("true by the classifier", flags) >= (0.45 if cgo.is_stored else 0.75)


def test_s_changes_the_left_part(cgo):
    results = cgo.guided(
        lambda scene: not alike(scene),
        lambda scene: [Guide(scene[0]["form"], before=s) for s in ([], [scene[1]["kind"]])],
    )
    lefts = [{c.text[: c.text.rindex(c.guide)] for c in captions} for _, captions in results]
    assert share("changed by S", [len(left) == 2 for left in lefts]) >= 0.9


def test_the_other_of_two_like_objects_gives_another_caption(cgo):
    results = cgo.guided(
        alike,
        lambda scene: [Guide(group["form"], group["boxes"][0]) for group in scene],
    )
    assert len(results) >= 10
    assert share("changed by box", [a.text != b.text for _, (a, b) in results]) >= 0.9
    colours = [
        c.text[: c.groundings[0].span[0]].split()[-1] == group["colour"]
        for scene, captions in results
        for c, group in zip(captions, scene, strict=True)
    ]
    assert share("the box's own colour", colours) >= 0.8


def test_f1_of_the_held_out_object(held_out):
    words = {"cross", "crosses", "plus"}
    assert not words & set(held_out.model.language.vocabulary.words)
    truth = list(map(has_cross, held_out.scenes))
    for head in held_out.cfg.MODEL.CAPTION.HEADS:
        said = [bool(words & set(captions_of(x, head)[0].text.split())) for x in held_out.outputs]
        f1 = 200 * sum(a and b for a, b in zip(said, truth, strict=True)) / (sum(said) + sum(truth))
        print(f"F1 of {head}: {f1:.1f}")
        assert f1 == 0 if head == "UpDown" else f1 >= 90


@pytest.mark.gpu
def test_graph_training_and_half_precision_keep_the_scores(all_scenes, tmp_path):
    def options(graph, precision):
        folder = tmp_path / str(graph)
        return (
            *("DATASETS.ROOT", all_scenes, "OUTPUT_DIR", folder, "MODEL.DEVICE", "cuda"),
            *("MODEL.CAPTION.CUDA_GRAPH", graph, "MODEL.CAPTION.PRECISION", precision),
            *("MODEL.CAPTION.LEXICON", all_scenes / "lexicon.txt"),
        )

    def score(graph, precision):
        weights = "MODEL.WEIGHTS", tmp_path / str(graph) / "model_final.pth"
        trained = Trained(config("toy/nbt.yaml", *options(graph, precision), *weights))
        assert set(trained.model.path_counts) == {"fixed"} and bool(trained.model.graphs) == graph
        return share(f"graph {graph}, {precision}", trained.right_slots())

    for graph, precision in (True, "auto"), (False, "fp32"):
        CaptionTrainer(config("toy/nbt.yaml", *options(graph, precision))).train()
    tuned = score(True, "auto")
    assert tuned >= max(0.9, score(False, "fp32") - 0.04, score(True, "fp32") - 0.01)
