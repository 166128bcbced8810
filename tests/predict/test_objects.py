import json
import math
import pickle
import shutil

import pytest
import safetensors.torch
import torch
from detectron2.modeling import build_model
from torchvision.ops import box_iou

from detcap import Captioner
from detcap.modeling.encoders.image_text import ImageTextModel
from detcap.modeling.encoders.siglip_towers import ImageTower
from detcap.predict.objects import rules
from detcap.predict.objects.catalog import Catalog
from detcap.predict.objects.finder import ObjectFinder
from detcap.text.language import Language
from detcap.text.substitutes import NounEmbeddings, StandIn, Substitutes
from detcap.utils import hub
from tests.helpers import hub_file, photo, write_json
from tests.open_models import save_owl, save_siglip, seeing_config

BIG, PART, RIDER = (0.1, 0.3, 0.7, 1.0), (0.1, 0.4, 0.2, 0.5), (0.3, 0.0, 0.6, 0.7)
ASIDE, SEATED = (0.8, 0.1, 0.9, 0.2), (0.3, 0.3, 0.6, 0.7)


def evidence(rows, fits=None):
    """Each box has its scores for two classes, and then for two things."""
    boxes, scores = torch.tensor(list(rows)), torch.tensor(list(rows.values()))
    return rules.Evidence(2, boxes, scores, fits and torch.tensor([fits] * (1 + len(rows))))


def found(seen, threshold=rules.THRESHOLD):
    return [(x.name, x.box) for x in rules.find_things(seen, threshold)]


def test_a_large_box_comes_first_and_its_surer_part_is_left_out():
    for small, others in (PART, []), (ASIDE, [(1, 0)]):
        assert found(evidence({small: (0.1, 0, 0, 0.6), BIG: (0, 0, 0.4, 0)})) == [(0, 1), *others]


def test_a_thing_has_further_boxes_only_if_they_are_nearly_as_good():
    for score, others in (0.5, [(0, 1)]), (0.1, []):
        seen = evidence({BIG: (0.01, 0, 0.5, 0), RIDER: (0, 0, score, 0)})
        assert found(seen) == [(0, 0), *others]


def test_the_classifier_mends_a_near_miss_and_refuses_what_is_absent():
    rows = {BIG: (0.02, 0, 0.4, 0.2)}
    assert found(evidence(rows, [-9.0, -9.0, -8.0, -2.0])) == [(1, 0)]
    assert not found(evidence(rows, [-9.0, -9.0, -15.0, -14.0]))


def test_a_class_that_fits_better_keeps_its_box():
    assert found(evidence({BIG: (0.02, 0, 0.1, 0)}))
    assert not found(evidence({BIG: (0.6, 0, 0.1, 0)}))
    assert not found(evidence({BIG: (0.6, 0, 0.1, 0)}, [-1.0, -9.0, -6.0, -12.0]))


def test_the_threshold_decides_for_faint_things_but_never_for_an_empty_box():
    seen = evidence({BIG: (0.1, 0, 0.01, 0), (0.9, 0.9, 0.9, 1.0): (0, 0, 0, 1)})
    assert not found(seen) and found(seen, 0) == [(0, 0)]


def test_a_camel_displaces_the_horse_and_its_parts_and_not_its_rider():
    seen = evidence({BIG: (0.6, 0, 0.5, 0), SEATED: (0, 0.4, 0.01, 0), PART: (0.01, 0, 0.02, 0)})
    boxes, classes = torch.tensor([BIG, SEATED, PART, ASIDE]), torch.tensor([0, 1, 0, 0])
    gone = rules.displaced(seen, rules.find_things(seen, 0.5), boxes, classes)
    assert gone.tolist() == [True, False, True, False]


def test_a_stand_in_is_the_nearest_of_all_learned_nouns():
    language = Language.from_captions(["a dog by a guitar", "a car near a drum"], ["dog", "car"])
    axes = dict(zip(["dog", "car", "guitar", "drum"], torch.eye(4), strict=True))
    axes |= {"wolf": axes["dog"], "banjo": axes["guitar"], "racing car": axes["dog"]}
    nouns = NounEmbeddings(language, lambda names: torch.stack([axes[x] for x in names]))
    choose = Substitutes(language).choose
    assert choose("wolf", nouns, True) == StandIn("dog") and choose("wolf") is None
    assert choose("banjo", nouns, True).noun == "guitar"
    assert choose("racing car", nouns, True) == choose("racing car") == StandIn("car")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    owl, siglip = map(tmp_path_factory.mktemp, ("owl", "siglip"))
    return {"object_detector": save_owl(owl), "object_classifier": save_siglip(siglip)}


@pytest.fixture(scope="module")
def captioner(tiny_weights, models):
    return Captioner.from_pretrained(tiny_weights, "cpu", precision="fp32", **models)


@pytest.fixture
def sees(monkeypatch):
    """Random models see nothing, so a test says what the first listed thing scores in `BIG`."""

    def set_score(score):
        def look(*arguments):
            seen = usual(*arguments)
            scores = torch.full_like(seen.scores[:1], 0.01)
            scores[0, seen.classes] = score
            return rules.Evidence(seen.classes, torch.tensor([BIG]), scores)

        monkeypatch.setattr(Catalog, "look", look)

    usual = Catalog.look
    return set_score


@pytest.mark.parametrize("head", ["nbt", "cgo"])
def test_the_subject_is_named_in_its_box_beside_the_other_detections(head, captioner, sees):
    sees(0.9)
    whole = 9.6, 19.2, 67.2, 64
    boxes = [{"box": whole, "label": "dog"}, {"box": (80, 2, 94, 12), "label": "car"}]
    result = captioner(photo(), objects=["okapi", "harp"], head=head, detections=boxes)
    assert [x.category for x in result.detections] == ["okapi", "car"]
    (word,) = [x for x in result.captions[0].groundings if x.category == "okapi"]
    assert result.text[slice(*word.span)].startswith("okapi") and result.supported
    assert word.box == pytest.approx(whole, abs=0.01)


def test_absent_things_and_known_classes_change_nothing(captioner, sees):
    sees(0.001)
    photos = [photo(0), photo(1)]
    plain = [x.text for x in captioner(photos)]
    for objects in "okapi, harp", ["dog"]:
        assert [x.text for x in captioner(photos, objects=objects, batch_size=2)] == plain


@pytest.mark.parametrize("input_format", ["BGR", "RGB"])
def test_a_model_lends_its_own_siglip(input_format, models, tmp_path, monkeypatch):
    cfg = seeing_config(str(models["object_classifier"]), "INPUT.FORMAT", input_format)
    captioner = Captioner(build_model(cfg), cfg)
    other = shutil.copytree(models["object_classifier"], tmp_path / "other")
    weights = safetensors.torch.load_file(other / hub.WEIGHTS) | {"unused": torch.zeros(1)}
    safetensors.torch.save_file(weights, other / hub.WEIGHTS)
    towers, forward = [], ImageTower.forward
    monkeypatch.setattr(ImageTower, "forward", lambda *x: towers.append(x[0]) or forward(*x))
    captioner.model.execution.precision, scores = "fp32", []
    for classifier, passes in (models["object_classifier"], 1), (other, 2):
        towers.clear()
        captioner._finder = ObjectFinder(captioner.model, models["object_detector"], classifier)
        scores.append(captioner(photo(), objects="okapi", threshold=0).detections[0].score)
        assert len(towers) == passes and towers[0] is captioner.model.encoder.tower
    assert math.log(scores[0]) == pytest.approx(math.log(scores[1]), rel=1e-3)


def test_unknown_words_need_no_like(captioner, caplog):
    box = 8.0, 8.0, 40.0, 40.0
    boxes = [{"box": box, "label": "okapi"}]
    for option in "guide", "require":
        assert "zither" in captioner(photo(), **{option: "zither"}).text.split()
        (caption,) = captioner(photo(), detections=boxes, **{option: "okapi"}).captions
        assert ("okapi", box) in [(x.word, x.box) for x in caption.groundings]
    assert caplog.text.count("does not know 'zither'") == 1


def test_an_unknown_word_starts_no_download(tiny_weights, monkeypatch):
    monkeypatch.setattr(hub, "is_local", lambda *_: False)
    monkeypatch.setattr(hub, "download", lambda *_: pytest.fail("a download"))
    with pytest.raises(ValueError, match="list it in `objects`"):
        Captioner.from_pretrained(tiny_weights, "cpu")(photo(), guide="zither")


def test_a_copy_reads_the_names_from_the_cache(captioner, monkeypatch):
    first = captioner(photo(), objects="okapi, harp", threshold=0)
    monkeypatch.setattr(ImageTextModel, "_compute", lambda *_: pytest.fail("embedded again"))
    assert (
        pickle.loads(pickle.dumps(captioner))(photo(), objects="okapi, harp", threshold=0) == first
    )


def test_a_head_without_boxes_is_refused(captioner):
    with pytest.raises(ValueError, match="grounds its words, not UpDown"):
        captioner(photo(), objects="okapi", head="updown")


def test_a_failed_download_of_the_classifier_fails(tiny_weights, models, monkeypatch):
    def caption(**options):
        detector = models["object_detector"]
        captioner = Captioner.from_pretrained(tiny_weights, object_detector=detector, **options)
        return captioner(photo(), objects="okapi", threshold=0).text

    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    with pytest.raises(OSError, match=r"cannot download google/siglip.*--object-classifier none"):
        caption()
    assert "okapi" in caption(object_classifier="none")


def test_the_command_with_a_file_of_names_and_an_owlv2(cli, tiny_weights, tmp_path):
    photo().save(tmp_path / "a.png")
    (tmp_path / "names.txt").write_text("# instruments\nsteel drum\n")
    output = cli(
        *("caption", tmp_path / "a.png", "--weights", tiny_weights, "--jsonl", "-"),
        *("--objects", tmp_path / "names.txt", "--threshold", 0, "--object-classifier", "none"),
        *("--object-detector", save_owl(tmp_path / "owl", "Owlv2")),
    )
    record = json.loads(output.out)
    assert "steel drum" in record["captions"][0]["text"] and record["supported"]
    named = [x["box"] for x in record["captions"][0]["groundings"] if x["category"] == "steel drum"]
    first = torch.tensor([record["detections"][0]["box"]])
    assert box_iou(first, torch.tensor(named)).max() > 0.99


def test_a_caption_without_support_is_marked_everywhere(cli, tiny_weights, tmp_path, caplog):
    for name in "a.png", "b.png":
        photo().save(tmp_path / name)
    output = cli(
        *("caption", tmp_path, "--weights", tiny_weights, "--jsonl", "-"),
        *("--detections", write_json(tmp_path / "none.json", []), "--html", tmp_path / "g.html"),
    )
    for record in map(json.loads, output.out.splitlines()):
        assert record["supported"] is record["captions"][0]["supported"] is False
    assert (tmp_path / "g.html").read_text().count("no detection supports") == 2
    (line,) = [x for x in caplog.messages if "--objects" in x]
    assert "2 of 2" in line


@pytest.mark.quality
def test_a_catalogues_minor_thing_gets_a_box_and_leaves_the_starters_caption(starter, shared):
    hub_file("google/owlvit-base-patch32")
    path = shared / "coco-sample/images/000000568584.jpg"
    result = starter(path, objects="lvis")
    assert "lampshade" in [x.category for x in result.detections]
    assert result.text == starter(path).text
    assert "lampshade" in starter(path, objects="lampshade").text
    guided = starter(path, objects="lvis", guide="lampshade", like="lamp").captions[0]
    assert "lampshade" in [x.category for x in guided.groundings]
