"""Heads that are loaded, given other classes and saved, apart from their model."""

import copy
import logging
import shutil

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from torch import nn

import detcap
from detcap import CGO, NBT, CaptionBranch, Captioner, Language, SearchOptions, SequenceHead
from detcap.checkpoint.export import export
from detcap.data.seen import SeenImages
from detcap.modeling.tagger import WordTagger
from detcap.utils.stored import read_stored
from tests.helpers import (
    CAPTIONS,
    CLASSES,
    FIXTURES,
    TOY_MODEL,
    assert_same_captions,
    photo,
    picture,
    read_json,
    tiny_config,
    tiny_model,
)

SHAPES = {"p4": ShapeSpec(channels=6, stride=16), "p5": ShapeSpec(channels=8, stride=32)}
LANGUAGE = Language.from_captions(CAPTIONS, CLASSES)
SMALL = {"decoder": "TransformerDecoder", "hidden": 8, "attention": 4, "location": 4, "layers": 1}
SHORT = SearchOptions(beam_size=2, max_length=5)
AS_SAVED = "MODEL.CAPTION.HEADS", ["NBT", "wide", "CGO"]
BOXES = [[8.0, 8, 60, 56], [48, 16, 88, 40]]


def captions(branch, labels=(0, 2), seed=0, **keys):
    count, random = len(labels), torch.Generator().manual_seed(seed)
    found = Instances(
        (64, 96),
        pred_boxes=Boxes(BOXES[:count]),
        scores=torch.tensor([0.98, 0.95][:count]),
        pred_classes=torch.tensor(labels),
    )
    maps = {x: torch.randn(1, s.channels, 2, 3, generator=random) for x, s in SHAPES.items()}
    device = next(branch.parameters()).device
    maps = {name: x.to(device) for name, x in maps.items()}
    return branch.eval()(maps, [found], [picture(boxes=None, **keys)])[0]


def hand_built(channels=8, tagged=False):
    """Twins and a third head, no two of them alike."""
    sizes = SMALL | {"tagged": tagged}
    heads = {
        "NBT": NBT(LANGUAGE, channels, word_dim=4, attention_heads=2, dropout=0, **sizes),
        "wide": NBT(LANGUAGE, channels, word_dim=6, constraints=1, **sizes | {"hidden": 16}),
        "CGO": CGO(LANGUAGE, channels, top_k=2, guide_source="detector", **sizes),
    }
    tagger = WordTagger(LANGUAGE, 8, len(LANGUAGE.vocabulary), 4, 3) if tagged else None
    options = {"options": SHORT, "grid_size": 2, "nms_thresh": np.float32(0.25), "tagger": tagger}
    branch = CaptionBranch(LANGUAGE, SHAPES if channels else {}, heads=heads, **options)
    for parameter in branch.parameters():
        parameter.data += 0.5 * torch.randn_like(parameter)
    return branch


@pytest.fixture(scope="module")
def layout():
    return CaptionBranch.from_pretrained("layout")


def test_layout_writes_what_its_captioner_writes_with_or_without_features(layout):
    names = layout.language.class_names
    labels = [names.index(x) for x in ("dog", "frisbee")]
    boxes = [
        {"box": box, "label": names[label], "score": score}
        for box, label, score in zip(BOXES, labels, (0.98, 0.95), strict=True)
    ]
    captioner = Captioner.from_pretrained("layout", "cpu", precision="fp32")
    expected = captioner(photo(), detections=boxes).captions
    assert "dog" in expected[0].text
    assert_same_captions(captions(layout, labels)[: len(expected)], expected, 0.02)

    seeing = CaptionBranch.from_pretrained("layout", SHAPES)
    assert_same_captions(captions(seeing, labels), captions(layout, labels))
    maps = {"p5": torch.randn(1, 8, 2, 3)}
    sum(seeing.train()(maps, None, [picture()]).values()).backward()
    assert seeing.caption_heads["NBT"].decoder.features["scene"].weight.grad.any()


def test_heads_that_read_an_encoder_point_to_layout():
    with pytest.raises(ValueError, match=r'read the features of hf://.*"layout"'):
        CaptionBranch.from_pretrained("starter", SHAPES)


@pytest.mark.parametrize("name", ["export_v1.safetensors", TOY_MODEL])
def test_the_same_classes_in_another_order_give_the_same_captions(name):
    """With as many classes as before, so that no size tells which rows are theirs."""
    branch = CaptionBranch.from_pretrained(FIXTURES / name, grid_size=1)
    shape, names = branch.region_pooler.shape, branch.language.class_names
    turned = CaptionBranch.from_pretrained(FIXTURES / name, None, names[::-1], grid_size=1)
    maps = {branch.region_pooler.in_feature: torch.randn(1, shape.channels, 8, 12)}
    item, other = picture(), picture()
    other["instances"].gt_classes = len(names) - 1 - item["instances"].gt_classes
    assert_same_captions(
        turned.eval()(maps, None, [other])[0], branch.eval()(maps, None, [item])[0]
    )


def test_new_classes_start_from_the_nearest_and_are_named(layout, caplog):
    classes = ["zorbl", "Hot_Dog", "racing bike", "puppy", "forklift", "frisbee", "cupcakes"]
    with caplog.at_level(logging.WARNING):
        branch = CaptionBranch.from_pretrained("layout", None, classes, like={"forklift": "truck"})
    assert "racing bike from bicycle, puppy from dog, forklift from truck" in caplog.text
    assert "none is near: zorbl" in caplog.text and "Hot_Dog" not in caplog.text
    for label, name in enumerate(["zorbl", "hot dog", "racing bike", "pupp", "forklift"]):
        nbt, cgo = captions(branch, [label], guides=classes[label].replace("_", " ").lower())
        assert name in cgo.text.lower() and cgo.groundings[0].category == classes[label]
        assert {x.category for x in nbt.groundings} == {classes[label]}

    truck = layout.language.class_names.index("truck")
    ours, theirs = (x.caption_heads["NBT"].decoder.classes.weight for x in (branch, layout))
    assert torch.equal(ours[4], theirs[truck]) and ours[0].allclose(theirs.mean(0), atol=1e-3)


def test_a_word_of_the_vocabulary_finds_its_class_by_the_heads_embeddings(tmp_path, caplog):
    branch = hand_built(channels=0)
    table, words = branch.caption_heads["NBT"].decoder.embedding.weight, LANGUAGE.vocabulary.words
    table.data[words.index("day")] = table.data[words.index("elephant")]
    branch.save_pretrained(tmp_path)
    CaptionBranch.from_pretrained(tmp_path, class_names=["rainy day"])
    assert "rainy day from elephant" in caplog.text
    for wrong, error in [({"a": "dog"}, "no class itself"), ({"cat": "lion"}, "'lion' is not")]:
        with pytest.raises(ValueError, match=error):
            CaptionBranch.from_pretrained(tmp_path, class_names=["cat"], like=wrong)


@pytest.mark.parametrize("tagged", [False, True])
def test_hand_built_heads_load_as_they_were_saved(tmp_path, tagged):
    branch = hand_built(tagged=tagged)
    branch.save_pretrained(tmp_path)
    again = CaptionBranch.from_pretrained(tmp_path)
    assert captions(again) == captions(branch) != captions(branch, seed=1)
    assert [x.head for x in captions(again)] == ["NBT", "wide", "CGO", "CGO"]

    grown = CaptionBranch.from_pretrained(
        tmp_path, SHAPES, ["cat", *CLASSES], heads=["wide"], sentences=["a sleepy cat"]
    )
    assert "sleepy" in grown.language.vocabulary and captions(grown, required="cat")[0].groundings
    if tagged:
        tagger = grown.caption_tagger
        torch.testing.assert_close(tagger.state_dict(), branch.caption_tagger.state_dict())
        assert torch.equal(tagger.class_words[:, 1:], branch.caption_tagger.class_words)
    with pytest.raises(ValueError, match=r"read 8 channels.*'p4' has 6"):
        CaptionBranch.from_pretrained(tmp_path, SHAPES, in_feature="p4")
    with pytest.raises(ValueError, match="not the model that gives it"):
        Captioner.from_pretrained(tmp_path)


def test_own_heads_are_saved_with_their_arguments_or_refused(tmp_path, monkeypatch):
    class Own(SequenceHead):
        @configurable
        def __init__(self, *, channels, width=3, depth=1, **options):
            super().__init__(**options)
            self.width, self.words = width, nn.Embedding(self.num_words, width * depth)

    def saved(**sizes):
        head = Own(channels=0, language=LANGUAGE, **sizes)
        CaptionBranch(LANGUAGE, {}, heads=[head]).save_pretrained(tmp_path)
        return head

    with pytest.raises(ValueError, match="Own, which is not in CAPTION_HEADS_REGISTRY"):
        saved()
    with monkeypatch.context() as patch:
        patch.setitem(detcap.CAPTION_HEADS_REGISTRY._obj_map, "Own", Own)
        with pytest.raises(ValueError, match="in an attribute of that name"):
            saved(depth=2)
        assert not list(tmp_path.iterdir())
        weight = saved(width=5).words.weight
        again = CaptionBranch.from_pretrained(tmp_path).caption_heads["Own"]
        assert torch.equal(again.words.weight, weight)
    with pytest.raises(ValueError, match="head Own is 'Own'; use one of"):
        CaptionBranch.from_pretrained(tmp_path)


def test_a_saved_folder_serves_from_a_hub_cache_wherever_weights_are_named(
    tmp_path, monkeypatch, cli
):
    (branch := hand_built(channels=0)).save_pretrained(folder := tmp_path / "heads")
    (repo := tmp_path / "models--me--heads" / "refs").mkdir(parents=True)
    (repo / "main").write_text("c" * 40)
    shutil.copytree(folder, repo.parent / "snapshots" / ("c" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)  # so nothing can be sent
    monkeypatch.chdir(tmp_path)
    photo().save("a.png")
    (tmp_path / "boxes.json").write_text(
        '[{"file_name": "a.png", "bbox": [8, 8, 52, 48], "label": "dog", "score": 0.98}]'
    )
    expected = captions(branch, [0])
    for name in "hf://me/heads", "heads":
        assert captions(CaptionBranch.from_pretrained(name), [0]) == expected
        model = build_model(tiny_config("MODEL.CAPTION.WEIGHTS", name, *AS_SAVED))
        own, stored = model.state_dict(), branch.state_dict()
        torch.testing.assert_close({key: own[key] for key in stored}, dict(stored))
    options = "--detections", "boxes.json", "--precision", "fp32", "--jsonl", "out.jsonl"
    cli("caption", "a.png", "--weights", "hf://me/heads", *options)
    assert read_json("out.jsonl")["captions"][0]["text"] == expected[0].text
    assert "heads.safetensors" in cli("export", "hf://me/heads").out


def test_a_card_is_kept_once_it_is_the_users_and_no_other_model_is_replaced(tmp_path):
    branch, card = hand_built(channels=0), tmp_path / "README.md"
    branch.save_pretrained(tmp_path)
    assert card.read_text().startswith("---\nlibrary_name: detcap") and "bus" in card.read_text()
    card.write_text("Mine")
    branch.save_pretrained(tmp_path)
    assert card.read_text() == "Mine"
    shutil.copy(TOY_MODEL, tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError, match="another folder"):
        branch.save_pretrained(tmp_path)


def test_the_seen_images_travel_and_no_path_does(tmp_path):
    (secret := tmp_path / "secret").mkdir()
    items = [picture(i, image_id=i, file_name=str(secret / f"{i}.png")) for i in range(3)]
    (lexicon := secret / "names.txt").write_text("dog, puppy")
    options = "MODEL.CAPTION.LEXICON", lexicon, "OUTPUT_DIR", secret, "DATASETS.ROOT", secret
    first = tiny_model(*options, "MODEL.CAPTION.FREEZE_DETECTOR", True)
    first.train()(items[:1])
    DetectionCheckpointer(first, str(secret)).save("first")  # which stores no config
    export(str(secret / "first.pth"), secret / "first.safetensors")

    def own_model(path):
        return nn.ModuleDict({"talk": CaptionBranch.from_pretrained(path)})

    second = own_model(secret / "first.safetensors")
    pooler = second.talk.region_pooler
    second.talk({pooler.in_feature: torch.randn(1, pooler.shape.channels, 8, 12)}, None, items[1:2])
    torch.save({"epoch": 3, "state_dict": second.state_dict()}, secret / "second.ckpt")
    resumed = own_model(secret / "first.safetensors")
    resumed.load_state_dict(torch.load(secret / "second.ckpt")["state_dict"])
    for model in own_model(secret / "second.ckpt"), copy.deepcopy(resumed):
        model.talk.save_pretrained(out := tmp_path / "out")
        seen = SeenImages.from_json(read_stored(str(out))["detcap"]["seen"])
        assert [item in seen for item in items] == [True, True, False]
        assert not any(b"secret" in x.read_bytes() for x in out.iterdir())

    torch.save(dict(second.state_dict()), secret / "bare.pth")
    with pytest.raises(ValueError, match=r"does not say how.*save_pretrained"):
        export(str(secret / "bare.pth"), tmp_path / "bare.safetensors")


@pytest.mark.parametrize("name", ["export_v2.safetensors", "notes_v1.pth"])
def test_stored_heads_of_each_format_write_what_they_wrote(name):
    found = captions(CaptionBranch.from_pretrained(FIXTURES / name))
    expected = read_json(FIXTURES / "export_v2.json")
    assert {x.text: x.score for x in found} == pytest.approx(expected, abs=0.01)


def test_a_branch_replays_its_search_and_follows_its_weights(graph_device):
    branch = hand_built(tagged=True).to(graph_device[1])
    for step in range(3):
        branch.caption_heads["NBT"].decoder.word_bias.data.normal_()  # as an optimiser would
        eager = copy.deepcopy(branch)
        eager.execution.cuda_graph = False
        labels = [step, 3][: 1 + step % 2]
        assert_same_captions(captions(branch, labels, step), captions(eager, labels, step))
    assert (len(branch.graphs), branch.graphs.replays, eager.graphs.replays) == (1, 3, 0)
