"""The zoo's RetinaNet R50-FPN with an NBT head, trained on together on COCO 2017."""

import os

import detectron2
from detectron2 import data
from detectron2.config import LazyCall as L
from detectron2.config import LazyConfig
from detectron2.data import transforms as T
from detectron2.evaluation import COCOEvaluator, DatasetEvaluators

from detcap import CaptionEvaluator, attach_caption_heads

# `model_zoo.get_config` gives the same, but needs pkg_resources.
_ZOO = os.path.join(os.path.dirname(detectron2.__file__), "model_zoo", "configs", "common")

run = {
    "train_set": "coco_2017_train_captions",
    "test_set": "coco_2017_val_captions",
    "weights": "detectron2://COCO-Detection/retinanet_R_50_FPN_3x/190397829/model_final_5bd44e.pkl",
    "shorter_side": 800,
    # The detector is trained already, so only the head gets a high rate.
    "detector_lr": 1e-5,
    "head_lr": 5e-4,
    "max_iter": 74000,
    "output_dir": "output/retinanet_lazy",
}

model = L(attach_caption_heads)(
    detector=LazyConfig.load(os.path.join(_ZOO, "models", "retinanet.py")).model,
    train="${run.train_set}",
    weights="${run.weights}",
    HEADS=["NBT"],
    # RetinaNet's scores run lower than Faster R-CNN's.
    REGIONS={"IN_FEATURE": "res5", "SCORE_THRESH": 0.4, "GRID_SIZE": 7},
)

# No flips, which would make "left" and "right" wrong.
_resize = L(T.ResizeShortestEdge)(short_edge_length="${run.shorter_side}", max_size=1333)

train_loader = L(data.build_detection_train_loader)(
    dataset=L(data.DatasetCatalog.get)(name="${run.train_set}"),
    mapper=L(data.DatasetMapper)(is_train=True, augmentations=[_resize], image_format="BGR"),
    total_batch_size=16,
    num_workers=4,
)

test_loader = L(data.build_detection_test_loader)(
    dataset=L(data.DatasetCatalog.get)(name="${run.test_set}"),
    mapper=L(data.DatasetMapper)(is_train=False, augmentations=[_resize], image_format="BGR"),
)

evaluator = L(DatasetEvaluators)(
    evaluators=[
        L(COCOEvaluator)(dataset_name="${run.test_set}", output_dir="${run.output_dir}"),
        L(CaptionEvaluator)(output_dir="${run.output_dir}", dataset_name="${run.test_set}"),
    ]
)
