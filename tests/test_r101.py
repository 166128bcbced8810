"""The R101 configs on real photos, with only data, weights, device and sizes overridden."""

import re

import pytest
import torch
from benchmarks import workload

from tests.helpers import HEADS, config, read_json, write_json

pytestmark = pytest.mark.quality
SIZES = (
    *("INPUT.MIN_SIZE_TRAIN", (96,), "INPUT.MAX_SIZE_TRAIN", 128),
    *("INPUT.MIN_SIZE_TEST", 96, "INPUT.MAX_SIZE_TEST", 128),
    *("MODEL.RPN.POST_NMS_TOPK_TEST", 20, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 32),
    *("MODEL.CAPTION.DECODER.HIDDEN_DIM", 64, "SOLVER.IMS_PER_BATCH", 1),
    *("DATALOADER.NUM_WORKERS", 0),
)


@pytest.fixture(scope="module")
def home(shared, tmp_path_factory):
    """coco-native as COCO 2017, with three of its photos in val too, and a detector's weights."""
    folder, native = tmp_path_factory.mktemp("r101"), shared / "coco-native"
    coco = folder / "datasets/coco"
    for kind in "captions", "instances":
        document = read_json(native / f"annotations/{kind}_train2017.json")
        write_json(coco / f"annotations/{kind}_train2017.json", document)
        kept = sorted(x["id"] for x in document["images"])[:3]
        document["images"] = [x for x in document["images"] if x["id"] in kept]
        document["annotations"] = [x for x in document["annotations"] if x["image_id"] in kept]
        write_json(coco / f"annotations/{kind}_val2017.json", document)
    for part in "train", "val":
        (coco / f"{part}2017").symlink_to(native / "train2017")
    cfg = config("nbt_R101.yaml", "MODEL.RPN.POST_NMS_TOPK_TEST", 50, HEADS, ["UpDown"])
    weights = workload.make_weights(workload.configure(cfg), (96, 128))
    weights = {key: x for key, x in weights.items() if not key.startswith("caption")}
    torch.save({"model": weights}, folder / "detector.pth")
    return folder


@pytest.mark.parametrize("name", ["nbt_R101", "cgo_R101", "nbt_quick_R101"])
def test_it_trains_resumes_and_evaluates_as_graphs(
    cli, shared, home, graph_device, monkeypatch, name
):
    monkeypatch.chdir(home)
    options = *SIZES, *graph_device, "MODEL.WEIGHTS", "detector.pth"
    options += "MODEL.CAPTION.WORD_VECTORS", shared / "glove.6B.300d.subset.txt"
    output = home / "output" / name

    def train(*arguments):
        """Each run's part of the log file, since a process sets up its loggers only once."""
        before = (output / "log.txt").read_text() if output.exists() else ""
        cli("train", "--config-file", f"{name}.yaml", *arguments, *options)
        return (output / "log.txt").read_text().removeprefix(before)

    first, second = train("SOLVER.MAX_ITER", 2), train("--resume", "SOLVER.MAX_ITER", 3)
    again = train("--eval-only", "--resume")
    assert "Starting training from iteration 2" in second
    for log in first, second:
        assert re.search(r"Training takes the fixed-shape path in \S+ with CUDA graphs:", log)
    assert all(re.search(r"\b0 of \d batches fell back", log) for log in (first, second, again))
    scores = [re.findall(r"copypaste(.*)", log) for log in (second, again)]
    assert len(scores[0]) == 6 and scores[0] == scores[1]
    record = read_json(output / "inference/coco_2017_val_captions/metrics.json")
    # Training left the three photos out, but `layout` had learned from their captions.
    assert record["leaks"] == {"in the training set": 3 if "quick" in name else 0}
    for path in output.glob("*.pth"):
        path.unlink()  # half a gigabyte each
