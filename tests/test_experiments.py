"""Each shipped experiment runs from its config to its table, at a tiny size."""

import pytest
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import GeneralizedRCNN

from detcap.engine.leaks import count_leaks
from tests.helpers import NARROW, ROOT, config, hub_file, read_json
from tests.paper_data import write_coco, write_flickr

HEAD_SIZES = (
    *("MODEL.CAPTION.DECODER.HIDDEN_DIM", 16, "MODEL.CAPTION.DECODER.ATTENTION_DIM", 8),
    *("MODEL.CAPTION.DECODER.EMBED_DIM", 8, "MODEL.CAPTION.REGIONS.GRID_SIZE", 2),
    *("MODEL.DEVICE", "cpu", "MODEL.CAPTION.WORD_VECTORS", "", "DATALOADER.NUM_WORKERS", 0),
    *("SOLVER.IMS_PER_BATCH", 2, "SOLVER.MAX_ITER", 2, "TEST.CAPTION_METRICS", ["CIDEr"]),
    *("INPUT.MIN_SIZE_TRAIN", (64,), "INPUT.MIN_SIZE_TEST", 64),
)
SIZES = (
    *(*NARROW, *HEAD_SIZES, "MODEL.FPN.OUT_CHANNELS", 8, "MODEL.ROI_BOX_HEAD.FC_DIM", 8),
    *("MODEL.RPN.POST_NMS_TOPK_TEST", 10, "MODEL.RPN.POST_NMS_TOPK_TRAIN", 10),
)
# A row of each table, and a figure that the paper prints in it.
PAPERS = {
    "nbt/table1_flickr30k": ("NBT oracle", "caption", "CIDEr"),
    "nbt/table2_coco": ("NBT oracle", "caption", "CIDEr"),
    "nbt/no_leak_coco": ("NBT", "caption", "CIDEr"),
    "nbt/table3_robust": ("NBT: UpDown", "robust", "accuracy"),
    "nbt/table4_held_out": ("NBT+T2", "novel", "out-of-domain CIDEr"),
    "cgo/table1_each_object": ("Base b=10", "coverage", "Avg.R"),
    "cgo/table2_diversity": ("Detection label, 2 objects", "coverage", "Uniq"),
    "cgo/table3_held_out": ("CGO", "novel", "F1 bus"),
    "cgo/table4_thresholds": ("CGO p_o=0.5", "novel", "in-domain CIDEr"),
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
    monkeypatch.setattr("detectron2.engine.defaults.collect_env_info", str)


def test_every_experiment_is_listed_here_and_in_the_docs():
    names = {f"{x.parent.name}/{x.stem}" for x in (ROOT / "configs").glob("[nc]*/*.yaml")}
    docs = (ROOT / "docs/experiments.md").read_text()
    assert names == set(PAPERS) and all(f"{name}.yaml" in docs for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPERS)
def test_a_papers_table(cli, name):
    cli("train", "--config-file", f"{name}.yaml", *SIZES, "MODEL.WEIGHTS", "detector.pth")
    cfg, (row, family, metric) = config(f"{name}.yaml"), PAPERS[name]
    rows = read_json(f"{cfg.OUTPUT_DIR}/table.json")["rows"]
    assert {x["NAME"] for x in cfg.TEST.ROWS} <= set(rows) and rows[row][family][metric] >= 0
    if "CGO det GT" in rows:  # every true object is a guide, so all are named
        assert (
            rows["CGO det GT"]["coverage"]["Avg.R"]
            == 1
            == rows["CGO caption GT"]["coverage"]["Avg.R"]
        )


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
@pytest.mark.parametrize("name", ["baseline", "starter", "held_out"])
def test_a_sample_config_over_detr(cli, name):
    hub_file("facebook/detr-resnet-50")
    data = "DATASETS.DECLARE", [], "DATASETS.TRAIN", ("coco_karpathy_train",)
    data += "DATASETS.TEST", ("coco_karpathy_val",), "TEST.ROWS_DATASET", "coco_karpathy_test"
    data += "MODEL.CAPTION.CGO.THRESHOLD_DATASET", "coco_karpathy_val"
    # Each row loads DETR again, so only the last one runs.
    row = config(f"sample/{name}.yaml", *data).TEST.ROWS[-1]
    cli("train", "--config-file", f"sample/{name}.yaml", *HEAD_SIZES, *data, "TEST.ROWS", [row])
    assert "CIDEr" in read_json(f"output/sample_{name}/table.json")["rows"][row["NAME"]]["caption"]


def test_the_leak_from_the_zoo_is_counted(caplog, tmp_path, monkeypatch):
    name = "coco_karpathy_test"
    assert count_leaks(config("nbt/no_leak_coco.yaml"), name) == {"in the training set": 0}
    assert not caplog.text.count("train2017")
    assert count_leaks(config("nbt/table2_coco.yaml"), name)["in the detector's train2017"] == 1
    assert "1 of the 2 images" in caplog.text

    write_coco(tmp_path / "datasets/coco", 2014)
    monkeypatch.chdir(tmp_path)
    assert (
        count_leaks(config("nbt/table2_coco.yaml"), name)["perhaps in the detector's train2017"]
        == 2
    )
    write_coco(tmp_path / "other", 2017)
    listing = "annotations/captions_val2017.json"
    (tmp_path / "other" / listing).rename(tmp_path / "datasets/coco" / listing)
    assert count_leaks(config("nbt/table2_coco.yaml"), name)["in the detector's train2017"] == 1
