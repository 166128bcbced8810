"""What the toy configs learn, judged on unseen scenes."""

import pytest
import torch

from detcap import CaptionTrainer, Guide
from detcap.evaluation.scores import Scorer
from tests.helpers import captions_of, config
from tests.toy_checker import PLURALS, by_class, is_true, load_scenes, slot_is_right

pytestmark = pytest.mark.slow


class Trained:
    def __init__(self, cfg, root):
        self.model = CaptionTrainer.load_trained(cfg)
        self.inputs = [
            x for batch in CaptionTrainer.build_test_loader(cfg, "toy_test") for x in batch
        ]
        scenes = load_scenes(root / "instances_test.json")
        self.scenes = [scenes[item["image_id"]] for item in self.inputs]
        self.outputs = self.model(self.inputs)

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
def nbt(nbt_cfg, toy_root):
    return Trained(nbt_cfg(), toy_root)


@pytest.fixture(scope="module")
def cgo(cgo_cfg, toy_root):
    return Trained(cgo_cfg(), toy_root)


@pytest.fixture(scope="module")
def held_out(held_out_cfg, toy_root):
    return Trained(held_out_cfg(), toy_root)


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


def test_the_detector_learns(nbt, nbt_cfg, tmp_path):
    results = CaptionTrainer.test(nbt_cfg("OUTPUT_DIR", tmp_path), nbt.model)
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
    assert (
        share(f"true by {by}", [is_true(c.text, s) for s, captions in results for c in captions])
        >= 0.9
    )


def test_the_classifiers_guides_give_true_captions(cgo):
    """They are class names, so a ring is called a circle."""
    pairs = zip(cgo.outputs, cgo.scenes, strict=True)
    flags = [is_true(*by_class(x["captions"][0].text, s)) for x, s in pairs if not alike(s)]
    assert share("true by the classifier", flags) >= 0.75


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


@pytest.mark.parametrize("head, low, high", [("CGO", 90, 100), ("NBT", 90, 100), ("UpDown", 0, 0)])
def test_f1_of_the_held_out_object(held_out, head, low, high):
    words = {"cross", "crosses", "plus"}
    assert not words & set(held_out.model.language.vocabulary.words)
    said = [bool(words & set(captions_of(x, head)[0].text.split())) for x in held_out.outputs]
    truth = list(map(has_cross, held_out.scenes))
    f1 = 200 * sum(a and b for a, b in zip(said, truth, strict=True)) / (sum(said) + sum(truth))
    print(f"F1 of {head}: {f1:.1f}")
    assert low <= f1 <= high


@pytest.mark.gpu
def test_graph_training_and_half_precision_keep_the_scores(toy_root, tmp_path):
    def options(graph, precision):
        folder = tmp_path / str(graph)
        return (
            *("DATASETS.ROOT", toy_root, "OUTPUT_DIR", folder, "MODEL.DEVICE", "cuda"),
            *("MODEL.CAPTION.CUDA_GRAPH", graph, "MODEL.CAPTION.PRECISION", precision),
            *("MODEL.CAPTION.LEXICON", toy_root / "lexicon.txt"),
        )

    def score(graph, precision):
        weights = "MODEL.WEIGHTS", tmp_path / str(graph) / "model_final.pth"
        trained = Trained(config("toy/nbt.yaml", *options(graph, precision), *weights), toy_root)
        assert set(trained.model.path_counts) == {"fixed"} and bool(trained.model.graphs) == graph
        return share(f"graph {graph}, {precision}", trained.right_slots())

    for graph, precision in (True, "auto"), (False, "fp32"):
        CaptionTrainer(config("toy/nbt.yaml", *options(graph, precision))).train()
    tuned = score(True, "auto")
    assert tuned >= max(0.9, score(False, "fp32") - 0.04, score(True, "fp32") - 0.01)
