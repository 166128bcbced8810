from pathlib import Path

import detectron2
import pytest
from detectron2.config import get_cfg

from detcap import CaptionMapper, register_coco_captions
from detcap.config import merge_file
from detcap.config.detector import around_detector, find_detector
from detcap.config.files import named_config, zoo_weights
from detcap.data.build import load_records
from detcap.engine.setup import load_config
from tests.helpers import SMALL, config, read_json, start, write_json

ZOO = Path(detectron2.__file__).with_name("model_zoo") / "configs"
RETINANET = "COCO-Detection/retinanet_R_50_FPN_1x.yaml"


@pytest.mark.parametrize(
    "base", [RETINANET, f"detectron2://{RETINANET}", f"../../configs/{RETINANET}"]
)
def test_a_base_may_name_the_zoos_config(tmp_path, base):
    (tmp_path / "own.yaml").write_text(f"_BASE_: {base}\nSEED: 7")
    ours, stock = get_cfg(), get_cfg()
    merge_file(ours, str(tmp_path / "own.yaml"))
    stock.merge_from_file(str(ZOO / RETINANET))
    stock.SEED = 7
    assert ours == stock


def test_the_zoos_configs_and_weights_are_detectron2s():
    model_zoo = pytest.importorskip("detectron2.model_zoo", exc_type=ImportError)
    for name in model_zoo.model_zoo._ModelZooUrls.CONFIG_PATH_TO_URL_SUFFIX:
        assert zoo_weights(name) == model_zoo.get_checkpoint_url(name)
        if (ZOO / f"{name}.yaml").exists():
            merge_file(ours := get_cfg(), named_config(name))
            assert ours == model_zoo.get_config(f"{name}.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_retinanets_anchors_may_have_other_sizes(tmp_path, encoding):
    text = (ZOO / "Base-RetinaNet.yaml").read_text().replace("[32, 64,", "[8.5, 16,")
    text = text.replace("(60000, 80000)", "!!python/tuple [5, 6]")
    (tmp_path / "plain.yaml").write_text(text)
    (tmp_path / "own.yaml").write_text(f"# é\n{text}", encoding)
    merge_file(ours := get_cfg(), str(tmp_path / "own.yaml"))
    (stock := get_cfg()).merge_from_file(str(tmp_path / "plain.yaml"))
    assert ours == stock and ours.MODEL.ANCHOR_GENERATOR.SIZES[0][0] == 8.5


@pytest.mark.parametrize("name", ["base.yaml", "child.yaml"])
@pytest.mark.parametrize(
    "value",
    [
        "!!python/object/apply:os.mkdir [ran]",
        "!!python/object/apply:eval [\"open('ran', 'w')\"]",
        "!!python/object/apply:eval [\"[[x,x*2**(1.0/3),x*2**(2.0/3)]for x in[open('ran','w')]]\"]",
    ],
)
def test_a_config_runs_no_code(cli, tmp_path, monkeypatch, name, value):
    monkeypatch.chdir(tmp_path)
    Path("base.yaml").write_text(f"VERSION: 2\nSEED: {value}")
    Path("child.yaml").write_text("_BASE_: base.yaml")
    error = cli("check", "--config-file", name, status=2).err
    assert "would run code" in error and 'base.yaml", line 2' in error
    with pytest.raises(ValueError, match="would run code"):
        find_detector(name, "weights.pth")
    assert not Path("ran").exists()


def test_a_file_that_is_no_yaml_is_refused_with_the_cause(tmp_path):
    for name, content, message in [
        ("lazy.py", b"model = L(GeneralizedRCNN)()", r"lazy\.py is a LazyConfig"),
        ("child.yaml", b"_BASE_: lazy.py", r"lazy\.py is a LazyConfig"),
        ("latin.yaml", b"# caf\xe9\nSEED: 1", r"latin\.yaml is not UTF-8"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_config(str(tmp_path / name), [])


def test_a_base_may_name_a_shipped_config_but_a_file_comes_first(tmp_path):
    (own := tmp_path / "own.yaml").write_text("_BASE_: [nbt_R101.yaml]")
    assert load_config(str(own), []).MODEL.RESNETS.DEPTH == 101
    (tmp_path / "nbt_R101.yaml").write_text("_BASE_: nbt_R101.yaml\nMODEL: {RESNETS: {DEPTH: 50}}")
    model = load_config(str(own), []).MODEL
    assert (model.RESNETS.DEPTH, model.META_ARCHITECTURE) == (50, "CaptionRCNN")
    own.write_text("_BASE_: gone.yaml")
    with pytest.raises(FileNotFoundError, match=r"own\.yaml: its _BASE_ gone\.yaml"):
        load_config(str(own), [])


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("META_ARCHITECTURE: ProposalNetwork", "ProposalNetwork"),
        ("META_ARCHITECTURE: SemanticSegmentor", "SemanticSegmentor"),
        ("PROPOSAL_GENERATOR: {NAME: PrecomputedProposals}", "PrecomputedProposals"),
        ("PROPOSAL_GENERATOR: {NAME: RRPN}", "rotated"),
        ("ROI_HEADS: {NAME: ElsewhereROIHeads}", "ElsewhereROIHeads"),
        ("BACKBONE: {NAME: build_elsewhere}", "build_elsewhere"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, model, name):
    (tmp_path / "d.yaml").write_text(f"VERSION: 2\nMODEL: {{{model}}}")
    with pytest.raises(ValueError, match=name):
        around_detector(find_detector(str(tmp_path / "d.yaml"), "weights.pth")[0])


def test_another_projects_mask_head_is_left_out(tmp_path, caplog):
    model = "MASK_ON: true, ROI_MASK_HEAD: {NAME: ElsewhereHead}, POINT_HEAD: {NUM_FC: 3}"
    (tmp_path / "d.yaml").write_text(f"VERSION: 2\nMODEL: {{{model}}}")
    cfg = around_detector(find_detector(str(tmp_path / "d.yaml"), "weights.pth")[0])
    assert not cfg.MODEL.MASK_ON and "ElsewhereHead" in caplog.text


def test_panoptic_fpn_runs_as_its_mask_rcnn():
    cfg = around_detector(find_detector("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x", None)[0])
    assert cfg.MODEL.META_ARCHITECTURE == "CaptionRCNN" and cfg.MODEL.MASK_ON


def test_a_keypoint_model_trains_if_the_data_have_keypoints(scenes, tmp_path):
    detector, weights = find_detector("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x", None)
    frozen = around_detector(detector)
    frozen.MODEL.CAPTION.FREEZE_DETECTOR = True
    assert weights.endswith(".pkl") and CaptionMapper(frozen).keeps_truth

    def cfg(name, boxes):
        path = write_json(tmp_path / f"{name}.json", boxes)
        register_coco_captions(name, scenes / "captions_val.json", scenes / "images", path)
        head = "MODEL.ROI_KEYPOINT_HEAD"
        return config(
            *("toy/nbt.yaml", *SMALL, "SOLVER.MAX_ITER", 1, "OUTPUT_DIR", tmp_path / name),
            *("DATASETS.DECLARE", [], "DATASETS.TRAIN", (name,), "DATASETS.TEST", ()),
            *("MODEL.KEYPOINT_ON", True, f"{head}.NUM_KEYPOINTS", 3, f"{head}.CONV_DIMS", (4,)),
            *("MODEL.CAPTION.LEXICON", scenes / "lexicon.txt"),
        )

    boxes = read_json(scenes / "instances_val.json")
    with pytest.raises(ValueError, match=r'KEYPOINT_ON is set, but \d+ boxes .* no "keypoints"'):
        start(cfg("no_points", boxes))
    boxes["categories"][0]["keypoints"] = ["left_eye", "nose", "right_eye"]
    for note in boxes["annotations"]:
        note["keypoints"] = [note["bbox"][0] + 2, note["bbox"][1] + 2, 2] * 3
    trainer = start(own := cfg("points", boxes))
    trainer.train()
    assert trainer.storage.latest()["loss_keypoint"][0] > 0 and load_records(own, "points")
    assert list(CaptionMapper(own)._stock.keypoint_hflip_indices) == [2, 1, 0]
