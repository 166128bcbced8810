"""What a user of detcap can observe, through its public names alone.

Run as a script with a release on PYTHONPATH, this records that release in a folder.
`test_released.py` makes the same observations of today's code, and compares.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem
from detectron2.structures import Boxes, Instances
from matplotlib.cbook import get_sample_data
from safetensors.torch import save

import detcap

CAPTIONS = ["a dog near two cars", "a hot dog and a puppy", "a sunny day"]
DatasetCatalog.register("released", lambda: [{"captions": CAPTIONS}])
MetadataCatalog.get("released").thing_classes = ["dog", "hot dog", "car"]

RUN = """
MODEL:
  META_ARCHITECTURE: CaptionRCNN
  DEVICE: cpu
  PIXEL_STD: [60.0, 60.0, 60.0]
  BACKBONE: {NAME: build_released_backbone}
  ANCHOR_GENERATOR: {SIZES: [[32]], ASPECT_RATIOS: [[1.0]]}
  RPN: {IN_FEATURES: [p3], BATCH_SIZE_PER_IMAGE: 256, POST_NMS_TOPK_TRAIN: 8}
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [p3], NUM_CLASSES: 3, BATCH_SIZE_PER_IMAGE: 64}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 1, FC_DIM: 8, POOLER_RESOLUTION: 2}
  CAPTION:
    HEADS: [NBT, CGO, UpDown]
    PRECISION: fp32
    MIN_WORD_COUNT: 1
    MAX_LENGTH: 8
    WORD_DIM: 4
    GT_TOP_UP_ITERS: 100
    REGIONS: {IN_FEATURE: res3, MAX_PER_IMAGE: 6, GRID_SIZE: 2}
    DECODER: {EMBED_DIM: 4, HIDDEN_DIM: 6, ATTENTION_DIM: 4, LOCATION_DIM: 4, DROPOUT: 0.0}
DATASETS: {TRAIN: [released], TEST: []}
SOLVER: {IMS_PER_BATCH: 2, BASE_LR: 0.02, WARMUP_ITERS: 0, STEPS: [], CAPTION: {BASE_LR: 0.01}}
"""
# In the order of training: the second starts from the first's weights.
RUNS = {
    "trained": [],
    "frozen": ["MODEL.CAPTION.FREEZE_DETECTOR", True, "MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.1],
    "wrapped": [
        *("MODEL.META_ARCHITECTURE", "CaptionedDetector", "MODEL.CAPTION.HEADS", ["NBT"]),
        *("MODEL.CAPTION.DETECTOR", "GeneralizedRCNN", "SOLVER.DETECTOR_OPTIMIZER", "AdamW"),
    ],
}
STEPS = 2
TRANSFORMER = (
    *("MODEL.CAPTION.DECODER.NAME", "TransformerDecoder", "MODEL.CAPTION.DECODER.LAYERS", 1),
    *("MODEL.CAPTION.DECODER.ATTENTION_HEADS", 1),
)
COCO_PHOTOS = {"000000000139.jpg": "vase", "000000000776.jpg": "teddy bear"}


@BACKBONE_REGISTRY.register()
def build_released_backbone(cfg, input_shape):
    stages = [[BasicBlock(4, 4, norm="BN")], [BasicBlock(4, 6, stride=2, norm="BN")]]
    return FPN(ResNet(BasicStem(3, 4, "BN"), stages, out_features=["res3"]), ["res3"], 4)


def default_config():
    detcap.add_detcap_config(cfg := get_cfg())
    return cfg


def flattened(node, prefix=""):
    found = {}
    for key, value in node.items():
        nested = isinstance(value, CfgNode)
        found |= flattened(value, f"{prefix}{key}.") if nested else {prefix + key: repr(value)}
    return found


def config_keys():
    stock = flattened(get_cfg())
    return {key: x for key, x in flattened(default_config()).items() if stock.get(key) != x}


class Trainer(detcap.CaptionTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        generator, batch = torch.Generator().manual_seed(0), []
        for i, labels in enumerate([[0, 2, 2], [1, 0, 2]]):
            boxes = Boxes([[4, 4, 36, 38], [30, 26, 62, 58], [2, 32 + i, 30, 62]])
            truth = Instances((64, 64), gt_boxes=boxes, gt_classes=torch.tensor(labels))
            image = torch.randint(256, (3, 64, 64), generator=generator, dtype=torch.uint8)
            batch.append({"image": image, "instances": truth, "captions": CAPTIONS[i:]})
        return itertools.repeat(batch)


@contextlib.contextmanager
def no_chance():
    """Results may not depend on the order in which random numbers are drawn."""
    with mock.patch.multiple(
        torch,
        rand=lambda *size, generator=None, **options: torch.ones(*size, **options) / 4,
        rand_like=lambda x, **options: torch.full_like(x, 0.25, **options),
        randperm=lambda n, generator=None, **options: torch.arange(n, **options),
    ):
        yield


def next_step(checkpoint, folder):
    """Resume under the config that the checkpoint holds. Gives the model and its weights' moves."""
    shutil.copy(checkpoint, folder / "stored.pth")
    (folder / "last_checkpoint").write_text("stored.pth")
    stored, cfg = torch.load(checkpoint, weights_only=True), default_config()
    cfg.set_new_allowed(True)  # Detectron2's releases differ in their keys
    cfg.merge_from_other_cfg(CfgNode.load_cfg(stored["detcap"]["config"]))
    cfg.OUTPUT_DIR, cfg.SOLVER.MAX_ITER = str(folder), STEPS + 1
    trainer = Trainer(cfg, resume=True)
    trainer.resume_or_load(resume=True)
    with no_chance():
        trainer.train()
    after = torch.load(folder / "model_final.pth", weights_only=True)["model"]
    assert after.keys() == stored["model"].keys()
    moves = {k: (after[k] - stored["model"][k]).flatten() for k in sorted(after)}
    return trainer.model, moves


def parameter_order(model):
    """Each parameter's place among the state dict's sorted keys. Optimiser state follows it."""
    state = model.state_dict(keep_vars=True)
    places = {id(state[key]): place for place, key in enumerate(sorted(state))}
    return [places[id(x)] for x in model.parameters()]


def starter_captions(captioner, photo, guide):
    results = [captioner(photo, head="nbt"), captioner(photo, head="cgo")]
    results.append(captioner(photo, guide=guide))
    return {
        "captions": [dataclasses.asdict(x) for result in results for x in result.captions],
        "detections": list(map(dataclasses.asdict, results[0].detections)),
    }


def portrait():
    return get_sample_data("grace_hopper.jpg", asfileobj=False)


def record(folder, coco):
    def write(name, content):
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(x)}" for key, x in content.items())
        (folder / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")

    orders, steps = {}, {}
    for name, options in RUNS.items():
        torch.manual_seed(0)
        cfg = default_config()
        cfg.merge_from_other_cfg(CfgNode.load_cfg(RUN))
        cfg.merge_from_list([*options, *TRANSFORMER, "SOLVER.MAX_ITER", STEPS, "OUTPUT_DIR", name])
        cfg.MODEL.WEIGHTS = "trained/model_final.pth" if name == "frozen" else ""
        os.mkdir(name)
        trainer = Trainer(cfg)
        trainer.resume_or_load(resume=False)
        trainer.train()
        shutil.copy(f"{name}/model_final.pth", folder / f"{name}.pth")
        model, moves = next_step(folder / f"{name}.pth", Path(tempfile.mkdtemp(dir=".")))
        orders[name], steps[name] = parameter_order(model), torch.cat([*moves.values()]).half()
    write("parameter_order", orders)
    (folder / "next_step.safetensors").write_bytes(save(steps))

    photos = {coco / x: guide for x, guide in COCO_PHOTOS.items()}
    for name in "starter", "layout":
        captioner = detcap.Captioner.from_pretrained(name, "cpu", precision="fp32")
        write(name, {x.name: starter_captions(captioner, x, guide) for x, guide in photos.items()})


if __name__ == "__main__":
    folders = [Path(x).resolve() for x in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record(*folders)
