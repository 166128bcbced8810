"""The config for heads on a user's own frozen detector."""

import math
import os
from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.modeling import build_backbone

from ..config import find_config, merge_file, overridden
from ..config.detector import around_detector, class_count, find_detector
from ..data.catalog import records_of, register_declared
from ..data.readers import Keys
from ..data.readers.classes import read_class_names, unused_name
from ..data.readers.coco import read_categories
from ..modeling.backbone.folding import feature_shapes, trunk_of
from ..modeling.heads import CAPTION_HEADS_REGISTRY
from ..modeling.stored_language import NEW_HEADS
from ..utils.reading import read_json
from ..utils.stored import weights_file

EPOCHS = 30
_PARTS = "train", "val"


def own_data_config(
    detector_config: str,
    detector_weights: str | None,
    *,
    images: str,
    captions: str,
    instances: str | None,
    classes: str | None,
    synonyms: str | None,
    heads: Sequence[str] | None,
    output: str,
    detections: str | None,
    keys: Keys,
    overrides: Sequence[str],
) -> CfgNode:
    """The detector's own model and preprocessing, with the rest from `small_data.yaml`.

    The arguments are the options of `detcap fit`.
    """
    detector, detector_weights = find_detector(detector_config, detector_weights)
    cfg = around_detector(detector)
    merge_file(cfg, find_config("small_data.yaml", shipped=True))

    options = cfg.MODEL.CAPTION
    backbone = build_backbone(cfg)
    shapes = feature_shapes(backbone)
    options.REGIONS.IN_FEATURE = max(
        trunk_of(backbone).output_shape(), key=lambda x: shapes[x].stride
    )
    cfg.INPUT.PAD_STEP = max(backbone.size_divisibility, 1)  # so that it pads as it does alone
    registered = {name.lower(): name for name, _ in CAPTION_HEADS_REGISTRY}
    options.HEADS = [
        x if x in CAPTION_HEADS_REGISTRY else registered.get(x.lower(), x)
        for x in heads or options.HEADS
    ]
    options.LEXICON = os.path.abspath(synonyms) if synonyms else ""
    is_file = detector_weights and "://" not in detector_weights
    cfg.MODEL.WEIGHTS = (
        os.path.abspath(weights_file(detector_weights)) if is_file else detector_weights
    )
    options.WEIGHTS = NEW_HEADS  # whatever heads the detector's file has
    cfg.OUTPUT_DIR = os.path.abspath(output)
    options.FEATURE_CACHE = os.path.join(cfg.OUTPUT_DIR, "cache")

    files = {"IMAGES": images, "CAPTIONS": captions, "INSTANCES": instances}
    entry = {key: os.path.abspath(path) for key, path in files.items() if path}
    columns = {"CAPTION_KEY": keys.caption, "PHOTO_KEY": keys.photo}
    entry |= {key: column for key, column in columns.items() if column}
    names = detector_classes(detector, instances, classes)
    cfg.DATASETS.DECLARE = [
        {"NAME": f"own_{part}", "PART": part, **entry, "CLASSES": list(names)} for part in _PARTS
    ]
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (("own_train",), ("own_val",))
    if detections:
        given = (os.path.abspath(detections),)
        cfg.DATASETS.DETECTION_FILES_TRAIN = cfg.DATASETS.DETECTION_FILES_TEST = given
        if classes and not instances:  # whose ids would say what the boxes' numbers mean
            is_file = os.path.isfile(classes)
            cfg.DATASETS.DETECTION_CLASSES = os.path.abspath(classes) if is_file else classes

    sized = overridden(cfg, overrides)
    register_declared(sized)
    count = len(records_of(sized.DATASETS.TRAIN[0]))
    if not records_of(sized.DATASETS.TEST[0]):
        raise ValueError(f"{captions} has captions for too few photos to hold any out")
    # With few photos an epoch is too short to tell one evaluation from the next.
    period = max(math.ceil(count / max(sized.SOLVER.IMS_PER_BATCH, 1)), 50)
    cfg.TEST.EVAL_PERIOD, cfg.SOLVER.MAX_ITER = period, EPOCHS * period
    cfg.SOLVER.CHECKPOINT_PERIOD = EPOCHS * period  # each evaluation saves one anyway
    return overridden(cfg, overrides)


def detector_classes(detector: CfgNode, instances: str | None, classes: str | None) -> list[str]:
    """A name for each of the detector's classes, or none if the instances file has them all.

    Args:
        detector: its own config.
        instances, classes: the options of `detcap fit`.
    """
    metadata = map(MetadataCatalog.get, detector.DATASETS.TRAIN)
    built_in: list[str] = next(filter(None, (x.get("thing_classes") for x in metadata)), [])
    count = class_count(detector)
    if classes:
        # A config often keeps its base's 80 classes, of which the detector learned the first few.
        names = read_class_names(classes)
        return [*names, *map(unused_name, range(len(names), count))]
    if not instances:
        if not built_in or len(built_in) < count:
            raise ValueError(
                "the detector's class names are unknown; pass --instances or --classes"
            )
        return list(built_in)
    names = [x["name"] for x in read_categories(instances, read_json(instances))]
    way_out = "pass --classes with the names that the detector was trained on, in its order"
    if len(names) < count:
        raise ValueError(
            f"the detector has {count} classes, and {instances} {len(names)}; {way_out}"
        )
    if names != list(built_in) and sorted(names) == sorted(built_in):
        name = detector.DATASETS.TRAIN[0]
        raise ValueError(f"{instances} has the classes of {name} in another order; {way_out}")
    return []
