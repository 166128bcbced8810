"""The examples in projects/, each trained and evaluated as its README says."""

import csv
import re
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.utils.events import EventStorage
from PIL import Image
from safetensors.torch import load_file

import detcap
from detcap import register_coco_captions
from tests.helpers import (
    HEADS,
    ROOT,
    SMALL,
    photo,
    picture,
    read_json,
    tiny_config,
    tiny_model,
    write_json,
)
from tests.test_experiments import SIZES

PROJECTS = ROOT / "projects"


@pytest.fixture
def script(monkeypatch, capfd):
    def run(path, *arguments):
        monkeypatch.syspath_prepend((PROJECTS / path).parent)
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(str(PROJECTS / path), run_name="__main__")
        return capfd.readouterr().out

    monkeypatch.setenv("PATH", "")  # without Java, scoring starts sooner
    return run


def test_each_has_a_readme_and_uses_public_names_only():
    assert {x.parent for x in PROJECTS.glob("*/README.md")} == set(PROJECTS.iterdir())
    recipes = "bottom_up", "starter"  # these are parts of detcap's own recipes, not examples
    code = "".join(x.read_text() for x in PROJECTS.glob("*/*.py") if x.parent.name not in recipes)
    names = {
        x for line in re.findall(r"from detcap import ([\w, ]*\w)", code) for x in line.split(", ")
    }
    assert names and names <= set(detcap.__all__) and not re.search(r"(from|import) detcap\.", code)


@pytest.mark.slow
def test_masks(cli, script, shared, tmp_path):
    native = shared / "coco-native"
    files = {
        k.upper(): str(native / f"annotations/{k}_train2017.json")
        for k in ("captions", "instances")
    }
    declared = [
        {"NAME": f"native_{x}", "PART": x, "IMAGES": str(native / "train2017"), **files}
        for x in ("train", "val")
    ]
    options = (
        *(*SIZES, "MODEL.ROI_MASK_HEAD.CONV_DIM", 4, "MODEL.WEIGHTS", "", "OUTPUT_DIR", tmp_path),
        *("MODEL.CAPTION.FREEZE_DETECTOR", False, "DATASETS.DECLARE", declared),
        *("DATASETS.TRAIN", ("native_train",), "DATASETS.TEST", ("native_val",)),
        *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0, "MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.0),
        *("MODEL.CAPTION.NBT.CONSTRAINTS", 1, "MODEL.CAPTION.NBT.CONSTRAINT_MODE", "all"),
        *("TEST.DETECTIONS_PER_IMAGE", 5),
    )
    log = cli("train", "--config-file", PROJECTS / "masks/config.yaml", *options).out
    results = read_json(tmp_path / "inference/native_val/metrics.json")["results"]
    assert "loss_mask" in log and {"bbox", "segm", "caption"} <= set(results)

    source = min((native / "train2017").iterdir())
    text = script("masks/word_masks.py", tmp_path, source, tmp_path / "cut").splitlines()[-1]
    cutout = min((tmp_path / "cut").iterdir())
    assert cutout.stem.removeprefix("0_") in text
    assert Image.open(cutout).size == Image.open(source).size
    assert np.asarray(Image.open(cutout))[..., 3].min() == 0


@pytest.mark.slow
def test_retinanet_with_lazyconfig(script, scenes, tmp_path):
    for x in "train", "val":
        files = scenes / f"captions_{x}.json", scenes / "images", scenes / f"instances_{x}.json"
        register_coco_captions(f"lazy_{x}", *files)
    trunk = "model.detector.backbone.bottom_up"
    log = script(
        "retinanet_lazy/train.py",
        *("run.train_set=lazy_train", "run.test_set=lazy_val", "run.weights=''", "run.max_iter=2"),
        *(f"run.output_dir={tmp_path}", "run.shorter_side=96", "model.detector.num_classes=5"),
        *(f"{trunk}.stem.norm=BN", f"{trunk}.stages.norm=BN", "model.detector.head.conv_dims=[8]"),
        *("model.detector.test_score_thresh=0.0", "model.MIN_WORD_COUNT=1"),
        *("model.DECODER.HIDDEN_DIM=16", "evaluator.evaluators.1.metrics=[CIDEr]"),
        *("train_loader.total_batch_size=2", "train_loader.num_workers=0"),
    )
    assert all(
        x in log for x in ("loss_box_reg", "loss_nbt_template", "Task: bbox", "Task: caption")
    )
    path = tmp_path / "model_final.pth"
    assert "head.cls_score.weight" in torch.load(path)["model"]
    assert list(detcap.CaptionBranch.from_pretrained(path).caption_heads) == ["NBT"]
    path.unlink()


@pytest.mark.slow
def test_own_head(script, scenes, tmp_path, graph_device):
    script(
        *("own_head/train.py", ROOT / "configs/toy/nbt.yaml", *graph_device),
        *("DATASETS.DECLARE", declare(scenes, "gru"), "OUTPUT_DIR", tmp_path),
        *("DATASETS.TRAIN", ("gru_train",), "DATASETS.TEST", ("gru_val",)),
        *("MODEL.CAPTION.LEXICON", scenes / "lexicon.txt", "MODEL.CAPTION.MIN_WORD_COUNT", 1),
        *("SOLVER.MAX_ITER", 21, "SOLVER.IMS_PER_BATCH", 2, "SOLVER.WARMUP_ITERS", 1),
    )
    log = (tmp_path / "log.txt").read_text()
    first, last = map(float, re.findall(r"total_loss.* loss_gruhead_words: ([\d.]+)", log))
    assert last < first < 3 and log.count("Captured CUDA graph") == 3 and "eagerly" not in log
    assert (
        read_json(tmp_path / "inference/gru_val/metrics.json")["results"]["caption"]["BLEU-1"] > 0
    )
    model = tiny_model(HEADS, ["GRUHead"], "MODEL.CAPTION.TOP_BEAMS", 3)
    assert len({x.text for x in model([picture()])[0]["captions"] if x.head == "GRUHead"}) == 3


def test_own_model(script, scenes, tmp_path):
    options = "DATA", scenes, "OUTPUT_DIR", tmp_path, "SOLVER.IMS_PER_BATCH", 4
    log = script("own_model/train.py", *options, "SOLVER.MAX_ITER", 40, "MODEL.DEVICE", "cpu")
    for name in "cls", "nbt_template", "cgo_left":
        first, *_, last = map(float, re.findall(rf"loss_{name}: ([\d.]+)", log))
        assert last < first
    assert all(f"Task: {task}\n" in log for task in ("bbox", "caption", "caption_CGO"))
    language = detcap.Language.from_state_dict(torch.load(tmp_path / "model_final.pth"))
    assert "half moon" in language.class_names and "orange" in language.vocabulary

    heads = detcap.CaptionBranch.from_pretrained(tmp_path / "model_final.pth")
    assert heads.caption_heads["CGO"].left.sizes.hidden == 96 and heads.notes.seen()

    files = (PROJECTS / "own_model" / name for name in ("model.py", "train.py"))
    lines = "".join(x.read_text() for x in files).splitlines()
    added = [line for line in lines if line.endswith("  # captions")]
    assert len(added) < 15
    assert not re.search(
        r"(?i)caption|detcap|language",
        "".join(x for x in lines if x not in added and '"""' not in x and "files = " not in x),
    )


def test_own_rcnn(monkeypatch):
    monkeypatch.setattr(META_ARCH_REGISTRY, "_obj_map", {})
    model = runpy.run_path(str(PROJECTS / "own_model/rcnn.py"))["TalkingRCNN"](tiny_config())
    model.roi_heads.box_predictor.cls_score.weight.data *= 60  # so that it detects things
    inputs, given = [picture(0), picture(1)], []
    model.captions.register_forward_pre_hook(lambda _, args: given.append(args[1]))
    rpn = model.proposal_generator
    rpn.pre_nms_topk[True], rpn.post_nms_topk[True] = (
        rpn.pre_nms_topk[False],
        rpn.post_nms_topk[False],
    )
    with EventStorage():
        losses = model(inputs)
    assert model.roi_heads.training and {"loss_cls", "loss_nbt_template"} <= set(losses)
    stock = GeneralizedRCNN.inference(model.eval(), inputs, do_postprocess=False)
    for ours, theirs in zip(given[0], stock, strict=True):
        assert len(theirs) and torch.equal(ours.pred_classes, theirs.pred_classes)
        torch.testing.assert_close(ours.pred_boxes.tensor, theirs.pred_boxes.tensor)
    assert [x.head for x in model(inputs[:1])[0]["captions"]] == ["NBT", "CGO"]


def test_own_decoder_and_detector(script, scenes, tmp_path, graph_device):
    script(
        *("own_parts/train.py", ROOT / "configs/toy/nbt.yaml", *graph_device, *SMALL),
        *("DATASETS.DECLARE", declare(scenes, "parts"), "OUTPUT_DIR", tmp_path),
        *("DATASETS.TRAIN", ("parts_train",), "DATASETS.TEST", ("parts_val",)),
        *("MODEL.CAPTION.LEXICON", scenes / "lexicon.txt", "MODEL.CAPTION.MAX_LENGTH", 5),
    )
    log = (tmp_path / "log.txt").read_text()
    # For training, evaluation, and the captions that the log shows.
    assert log.count("Captured CUDA graph") == 3 and "eagerly" not in log
    results = read_json(tmp_path / "inference/parts_val/metrics.json")["results"]
    assert results["bbox"]["AP-circle"] > 0 and {"caption", "caption_CGO"} <= set(results)

    captioner = detcap.Captioner.from_pretrained(tmp_path / "model_final.pth", "cpu")
    pixels = np.zeros((96, 96, 3), np.uint8)
    pixels[10:30, 40:70] = 255
    captions = captioner(pixels, require="square", guide="square").captions
    assert [[g.box for g in c.groundings] for c in captions] == [[(40, 10, 70, 30)]] * 2
    assert "caption_heads.CGO.left.cell.weight_hh" in captioner.model.state_dict()
    samples = captioner(pixels, search=detcap.SearchOptions(max_length=5, samples=5)).captions
    assert len({c.text for c in samples}) > 1


def declare(scenes, name):
    return [
        {"NAME": f"{name}_{x}", "IMAGES": str(scenes / "images")}
        | {key.upper(): str(scenes / f"{key}_{x}.json") for key in ("captions", "instances")}
        for x in ("train", "val")
    ]


@pytest.fixture
def warehouse(toy_root, tmp_path):
    """Toy scenes under a warehouse's names: 1,500 captions, a third of their photos unlabelled."""
    names = ["pallet_jack", "storage_shelf", "SafetyCone", "warehouseman", "fork-lift"]
    words = {
        "circle|ring": ("pump truck", "pallet jacks"),
        "square|picture frame": ("shelf", "shelves"),
        "triangle|arrow head": ("safety cone", "safety cones"),
        "cross|plus sign": ("worker", "warehousemen"),
        "half moon|arch": ("fork lift", "fork lifts"),
    }
    boxes = read_json(toy_root / "instances_train.json")
    files = {image["id"]: image["file_name"] for image in boxes["images"]}
    with open(tmp_path / "captions.csv", "w", newline="", encoding="utf-8-sig") as file:
        (table := csv.writer(file, delimiter=";")).writerow(["Photo", "Caption"])
        for note in read_json(toy_root / "captions_train.json")["annotations"]:
            text = note["caption"]
            for old, forms in words.items():
                text = re.sub(rf"\b(?:{old})(e?s)?\b", lambda x, f=forms: f[bool(x[1])], text)
            table.writerow([files[note["image_id"]], text])
    boxes["images"] = boxes["images"][:330]
    boxes["categories"] = [{"id": 10 * i, "name": name} for i, name in enumerate(names, 1)]
    boxes["annotations"] = [
        x | {"category_id": 10 * x["category_id"]}
        for x in boxes["annotations"]
        if x["image_id"] <= 330
    ]
    return (
        *("--images", toy_root / "images", "--captions", tmp_path / "captions.csv"),
        *("--instances", write_json(tmp_path / "boxes.json", boxes | {"info": {}})),
        *("--synonyms", PROJECTS / "own_data/synonyms.txt"),
    )


@pytest.mark.slow
def test_own_data(cli, warehouse, toy_cfg, toy_root, tmp_path):
    report = cli("check", *warehouse).out
    assert re.search(r"without box labels +170\n", report) and re.search(r"word +100\.0\n", report)

    # A user's detector: plain Detectron2, which knows nothing of captions.
    toy, cfg = toy_cfg(), get_cfg()
    del toy.MODEL["CAPTION"], toy.INPUT["PAD_STEP"]
    cfg.MODEL, cfg.INPUT = toy.MODEL, toy.INPUT
    cfg.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
    checkpointer = DetectionCheckpointer(detector := GeneralizedRCNN(cfg), str(tmp_path))
    detector.load_state_dict(load_file(cfg.MODEL.WEIGHTS), strict=False)
    checkpointer.save("detector")
    (tmp_path / "detector.yaml").write_text(cfg.dump())

    out = tmp_path / "out"
    cli(
        *("fit", "--detector-config", tmp_path / "detector.yaml", "--output", out, *warehouse),
        *("--detector-weights", tmp_path / "detector.pth", "SOLVER.MAX_ITER", 100),
        *("TEST.EVAL_PERIOD", 100, "MODEL.CAPTION.DECODER.HIDDEN_DIM", 64),
        *("SOLVER.WARMUP_ITERS", 5, "TEST.CAPTION_METRICS", ["CIDEr"]),
        *("MODEL.CAPTION.PRECISION", "fp32"),  # as stock Detectron2 has, for the same AP
        *("MODEL.CAPTION.DECODER.DROPOUT", 0.0, "MODEL.CAPTION.DECODER.EMBED_DIM", 32),
        *("SOLVER.CAPTION.BASE_LR", 0.01, "SOLVER.CAPTION.PARTS", [], "SOLVER.IMS_PER_BATCH", 8),
    )
    record = read_json(out / "inference/own_val/metrics.json")
    assert record["leaks"] == {"in the training set": 0}
    grounding = record["results"]["grounding"]
    assert grounding["slots per caption"] > 1.5 and grounding["slots on a true box"] > 95

    val = {x["image_id"] for x in DatasetCatalog.get("own_val")}
    boxes = read_json(tmp_path / "boxes.json")
    boxes["images"] = [x for x in boxes["images"] if x["id"] in val]
    boxes["annotations"] = [x for x in boxes["annotations"] if x["image_id"] in val]
    path = str(write_json(tmp_path / "val.json", boxes))
    register_coco_instances("stock_val", {}, path, str(toy_root / "images"))
    records = DatasetCatalog.get("stock_val")
    loader = build_detection_test_loader(records, mapper=DatasetMapper(cfg, False))
    stock = inference_on_dataset(detector, loader, COCOEvaluator("stock_val"))["bbox"]
    assert len(val) == 50 and record["results"]["bbox"]["AP"] == pytest.approx(
        stock["AP"], abs=1e-6
    )

    text = cli(
        "caption", "--weights", out / "model_best.pth", toy_root / "images/test_00001.png"
    ).out
    assert re.search("pump truck|pallet jack|shel|safety cone|worker|warehousem|fork lift", text)


def test_check_finds_each_fault(cli, scenes, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "data")
    (root / "images/val_00001.png").unlink()
    (root / "images/val_00002.png").write_bytes((root / "images/val_00003.png").read_bytes()[:200])
    photo().save(root / "images/val_00003.png")
    boxes = read_json(root / "instances_val.json")
    for note, box in zip(boxes["annotations"], ([5, 5, 0, 9], [60, 60, 80, 80]), strict=False):
        note["bbox"] = box
    boxes["categories"].append({"id": 9, "name": "unicorn"})
    files = "--captions", root / "captions_val.json", "--images", root / "images"
    files += "--instances", write_json(root / "instances_val.json", boxes)
    output = cli("check", *files, "--json", tmp_path / "report.json", status=1).out
    (report,) = read_json(tmp_path / "report.json").values()
    assert [len(x) for x in report["faults"].values()] == [1, 1, 1, 2]
    assert "val_00003.png is 96x64, not 96x96" in output and report["counts"]["captions"] == 21
    assert "unicorn" in report["notes"]["classes never named"]

    cfg = (
        "DATASETS.DECLARE",
        declare(scenes, "sound"),
        "MODEL.CAPTION.LEXICON",
        scenes / "lexicon.txt",
    )
    cfg += "DATASETS.TRAIN", ("sound_train",), "DATASETS.TEST", ("sound_val",)
    assert "sound_val" in cli("check", "--config-file", "toy/nbt.yaml", *cfg).out
