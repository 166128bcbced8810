import base64

import numpy as np
import pytest
import torch

from detcap import DETECTOR_REGISTRY
from detcap.batching.detections import stack_maps
from tests.helpers import config, start, write_json

WORDS = "red", "green", "blue", "pink"
BOXES = np.array([[0, 0, 40, 60], [40, 0, 80, 30], [10, 10, 70, 50]], "f4")


@pytest.fixture
def regions(project):
    return project("bottom_up", "given_regions", DETECTOR_REGISTRY)


def features(image):
    return np.eye(8, dtype="f4")[[image % 4, 4 + image % 4, image % 4]]


def write_tsv(path, count):
    with open(path, "w") as file:
        for i in range(count):
            arrays = [base64.b64encode(x.tobytes()).decode() for x in (BOXES, features(i))]
            print(i, 80, 60, 3, *arrays, sep="\t", file=file)
    return str(path)


def test_every_form_gives_the_same_input(regions, tmp_path):
    (tmp_path / "npz").mkdir()
    np.savez(tmp_path / "npz/COCO_val2014_000000000001.npz", x=features(1).T, bbox=BOXES)
    records = [{"image_id": 1, "file_name": "val2014/COCO_val2014_000000000001.jpg"}]
    for path in write_tsv(tmp_path / "f.tsv", 3), str(tmp_path / "npz"):
        (place,) = regions.open_region_files([path]).locate(records, "set")
        record = records[0] | {"source": place}
        given = regions.RegionMapper(8)(record)["precomputed"]
        listed, found = given.feature, given.instances
        assert listed[:8, :, 0].T.tolist() == features(1).tolist() and found.image_size == (60, 80)
        assert found.pred_boxes.tensor.tolist() == BOXES.tolist()
        with pytest.raises(ValueError, match="CHANNELS is 9"):
            regions.RegionMapper(9)(record)
        with pytest.raises(ValueError, match="no features of 1 of the 1 images"):
            regions.open_region_files([path]).locate([{"image_id": 7, "file_name": "7.jpg"}], "set")


def test_pooling_takes_the_nearest_region_and_ignores_padding(regions):
    pool = regions.RegionList().pool
    own = torch.cat([torch.randn(3, 5), torch.tensor(BOXES)], 1)
    listed = stack_maps([own.T[..., None], torch.rand(9, 6, 1)])[:1]
    picked = pool(listed, torch.tensor(BOXES[None, [2, 0]]) + 1, None, 1, grid=False)
    assert torch.equal(picked[0, :, 0], own[[2, 0], :5])
    whole = torch.tensor([[[0.0, 0, 80, 60]]])
    torch.testing.assert_close(pool(listed, whole, None, 1, True)[0, 0, 0], own[:, :5].mean(0))
    top_right = (own[1, :5] + own[2, :5] / 4) / 1.25
    torch.testing.assert_close(pool(listed, whole, None, 2, True)[0, 0, 1], top_right)


def test_a_head_learns_from_them_with_no_photo(project, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda _: None)  # Java takes seconds to start
    images = [
        {"filename": f"{i}.jpg", "cocoid": i, "split": "val" if i < 4 else "train"}
        | {"sentences": [{"raw": f"a {WORDS[i % 4]} thing"}]}
        for i in range(12)
    ]
    write_json(tmp_path / "dataset_coco.json", {"images": images})
    sizes = [f"MODEL.CAPTION.DECODER.{x}_DIM" for x in ("EMBED", "HIDDEN", "ATTENTION", "LOCATION")]
    cfg = config(
        *("bottom_up.yaml", "DATASETS.ROOT", tmp_path, "OUTPUT_DIR", tmp_path / "out"),
        *("DATASETS.REGION_FEATURES", (write_tsv(tmp_path / "f.tsv", 12),), "SEED", 1),
        *("MODEL.CAPTION.REGIONS.CHANNELS", 8, "MODEL.CAPTION.MIN_WORD_COUNT", 1),
        *(x for key in sizes for x in (key, 16)),
        *("MODEL.CAPTION.DECODER.DROPOUT", 0.0, "SOLVER.CAPTION.BASE_LR", 0.02),
        *("SOLVER.MAX_ITER", 40, "SOLVER.WARMUP_ITERS", 0, "SOLVER.IMS_PER_BATCH", 8),
        *("DATALOADER.NUM_WORKERS", 0, "TEST.CAPTION_METRICS", ["BLEU"]),
    )
    with pytest.raises(ValueError, match=r"projects/bottom_up/main\.py"):
        start(cfg)
    project("bottom_up", "given_regions", DETECTOR_REGISTRY)
    (trainer := start(cfg)).train()
    (batch,) = trainer.build_test_loader(cfg, "regions_val")
    texts = [output["captions"][0].text for output in trainer.model.eval()(batch)]
    assert texts == [f"a {word} thing" for word in WORDS]
    cfg.MODEL.CAPTION.HEADS = ["NBT"]
    with pytest.raises(ValueError, match="NBT needs boxes with classes"):
        start(cfg)
