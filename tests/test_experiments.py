"""Each shipped experiment runs from its config to its table, at a tiny size."""

import pickle
from dataclasses import replace

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetCatalog
from detectron2.modeling import GeneralizedRCNN

from detcap import CaptionEvaluator
from detcap.checkpoint.origin import provenance
from detcap.data.build import training_records
from detcap.evaluation.leaks import find_leaks
from tests.helpers import NARROW, ROOT, config, hub_file, read_json
from tests.paper_data import write_coco, write_flickr

HEAD_SIZES = (
    *("MODEL.CAPTION.DECODER.HIDDEN_DIM", 16, "MODEL.CAPTION.DECODER.ATTENTION_DIM", 8),
    *("MODEL.CAPTION.DECODER.EMBED_DIM", 8, "MODEL.CAPTION.REGIONS.GRID_SIZE", 2),
    *("MODEL.DEVICE", "cpu", "MODEL.CAPTION.WORD_VECTORS", "", "DATALOADER.NUM_WORKERS", 0),
    *("SOLVER.IMS_PER_BATCH", 2, "SOLVER.MAX_ITER", 2, "TEST.CAPTION_METRICS", ["BLEU", "CIDEr"]),
    *("MODEL.CAPTION.MAX_LENGTH", 6, "MODEL.CAPTION.REGIONS.MAX_PER_IMAGE", 10),
    *("INPUT.MIN_SIZE_TRAIN", (64,), "INPUT.MIN_SIZE_TEST", 64),
)
SIZES = (
    *(*NARROW, *HEAD_SIZES, "MODEL.FPN.OUT_CHANNELS", 8, "MODEL.ROI_BOX_HEAD.FC_DIM", 8),
    *("MODEL.RPN.POST_NMS_TOPK_TEST", 10, "MODEL.RPN.POST_NMS_TOPK_TRAIN", 10),
)
# A row of each table, a figure that the paper prints in it, and its value for perfect captions.
PAPERS = {
    "nbt/table1_flickr30k": ("NBT oracle", "caption", "BLEU-4", 100),
    "nbt/table2_coco": ("NBT oracle", "caption", "BLEU-4", 100),
    "nbt/no_leak_coco": ("NBT", "caption", "BLEU-4", 100),
    "nbt/table3_robust": ("NBT: UpDown", "robust", "accuracy", 100),
    "nbt/table4_held_out": ("NBT+T2", "novel", "F1 bus", 100),
    "cgo/table1_each_object": ("Base b=10", "coverage", "Avg.Num", 2),
    "cgo/table2_diversity": ("Detection label, 2 objects", "coverage", "Uniq", 1),
    "cgo/table3_held_out": ("CGO", "novel", "F1 bus", 100),
    "cgo/table4_thresholds": ("CGO p_o=0.5", "novel", "F1 bus", 100),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("papers")
    write_coco(folder / "datasets/coco")
    write_flickr(folder / "datasets/flickr30k")
    detector = GeneralizedRCNN(config("nbt_R101.yaml", *SIZES))
    DetectionCheckpointer(detector, str(folder)).save("detector")
    return folder


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setenv("PATH", "")  # starting Java for each row would take most of the time


@pytest.fixture
def perfect(monkeypatch):
    """Each caption's text becomes a reference before it is scored, so the scores are known."""
    process = CaptionEvaluator.process

    def corrected(self, inputs, outputs):
        for item, output in zip(inputs, outputs, strict=True):
            text = item["captions"][0]
            output["captions"] = [replace(x, text=text, groundings=[]) for x in output["captions"]]
        process(self, inputs, outputs)

    monkeypatch.setattr(CaptionEvaluator, "process", corrected)


def test_every_experiment_is_listed_here_and_in_the_docs():
    names = {f"{x.parent.name}/{x.stem}" for x in (ROOT / "configs").glob("[nc]*/*.yaml")}
    docs = (ROOT / "docs/experiments.md").read_text()
    assert names == set(PAPERS) and all(f"{name}.yaml" in docs for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPERS)
def test_a_papers_table(cli, perfect, name):
    cli("train", "--config-file", f"{name}.yaml", *SIZES, "MODEL.WEIGHTS", "detector.pth")
    cfg, (row, family, metric, value) = config(f"{name}.yaml"), PAPERS[name]
    rows = read_json(f"{cfg.OUTPUT_DIR}/table.json")["rows"]
    assert {x["NAME"] for x in cfg.TEST.ROWS} <= set(rows)
    assert rows[row][family][metric] == pytest.approx(value, abs=1e-3)


def test_every_true_object_is_named_when_each_is_a_guide(cli):
    name = "cgo/table1_each_object.yaml"
    rows = [row for row in config(name).TEST.ROWS if row["NAME"].endswith(" GT")]
    options = "MODEL.WEIGHTS", "detector.pth", "TEST.ROWS", rows, "OUTPUT_DIR", "guides"
    cli("train", "--config-file", name, *SIZES, *options)
    found = read_json("guides/table.json")["rows"]
    assert [found[f"CGO {x} GT"]["coverage"]["Avg.R"] for x in ("det", "caption")] == [1, 1]


@pytest.mark.slow
def test_grounding_f1_on_entities_with_the_oracle(cli):
    rows = [
        {
            "NAME": "x",
            "SET": ["MODEL.CAPTION.SOURCE", "ground_truth", "MODEL.CAPTION.NBT.CONSTRAINTS", 2],
        }
    ]
    options = "MODEL.WEIGHTS", "detector.pth", "TEST.ROWS", rows, "OUTPUT_DIR", "entities"
    cli("train", "--config-file", "nbt/table1_flickr30k.yaml", *SIZES, *options)
    found = read_json("entities/table.json")["rows"]["x"]["grounding"]
    assert (found["F1all"], found["F1loc"], found["slots per caption"]) == (100, 100, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["held_out", *(pytest.param(x, marks=pytest.mark.quality) for x in ("baseline", "starter"))],
)
def test_a_sample_config_over_detr(cli, perfect, name):
    hub_file("facebook/detr-resnet-50")
    data = "DATASETS.DECLARE", [], "DATASETS.TRAIN", ("coco_karpathy_train",)
    data += "DATASETS.TEST", ("coco_karpathy_val",), "TEST.ROWS_DATASET", "coco_karpathy_test"
    data += "MODEL.CAPTION.CGO.THRESHOLD_DATASET", "coco_karpathy_val"
    # Each row loads DETR again, so only the last one runs.
    row = config(f"sample/{name}.yaml", *data).TEST.ROWS[-1]
    cli("train", "--config-file", f"sample/{name}.yaml", *HEAD_SIZES, *data, "TEST.ROWS", [row])
    found = read_json(f"output/sample_{name}/table.json")["rows"][row["NAME"] + ", unseen"]
    assert found["caption"]["BLEU-4"] == pytest.approx(100, abs=1e-3)


def test_the_leak_from_the_zoo_is_counted(tmp_path, monkeypatch):
    def leaks(name="nbt/table2_coco.yaml"):
        cfg = config(name)
        return find_leaks(cfg, "coco_karpathy_test", provenance(cfg, cfg.MODEL.WEIGHTS))

    assert leaks("nbt/no_leak_coco.yaml") == ({"in the training set": 0}, None)
    assert leaks().counts["in the detector's train2017"] == len(leaks().unseen) == 1

    write_coco(tmp_path / "datasets/coco", 2014)
    monkeypatch.chdir(tmp_path)
    assert leaks().counts["perhaps in the detector's train2017"] == 2 and leaks().unseen == []
    write_coco(tmp_path / "other", 2017)
    listing = "annotations/captions_val2017.json"
    (tmp_path / "other" / listing).rename(tmp_path / "datasets/coco" / listing)
    assert leaks().counts["in the detector's train2017"] == len(leaks().unseen) == 1


def test_a_table_over_the_zoos_detector_has_the_unseen_images_too(cli, perfect, home):
    """The file has another name than the zoo's, and is known by what it holds."""
    state = torch.load(home / "detector.pth")["model"]
    content = {"model": {k: x.numpy() for k, x in state.items()}}
    (home / "r101.pkl").write_bytes(pickle.dumps(content | {"__author__": "Detectron2 Model Zoo"}))
    options = "MODEL.WEIGHTS", "r101.pkl", "TEST.ROWS", [{"NAME": "NBT"}], "OUTPUT_DIR", "zoo"
    cli("train", "--config-file", "nbt/table2_coco.yaml", *SIZES, *options)
    rows = read_json("zoo/table.json")["rows"]
    assert list(rows) == ["NBT, leaked", "NBT, unseen"]
    assert rows["NBT, unseen"]["caption"]["BLEU-4"] == pytest.approx(100, abs=1e-3)
    record = read_json("zoo/rows/NBT/inference/coco_karpathy_test/metrics.json")
    assert record["leaked"] and record["unseen images"] == 1


def test_cgo_fits_its_thresholds_on_images_that_it_neither_reports_nor_trains_on():
    cfg = config("cgo_R101.yaml")
    fitted, reported = (
        {x["image_id"] for x in DatasetCatalog.get(name)}
        for name in (cfg.MODEL.CAPTION.CGO.THRESHOLD_DATASET, *cfg.DATASETS.TEST)
    )
    trained = {x["image_id"] for x in training_records(cfg)[0]}
    assert fitted and trained and not fitted & (reported | trained)
