"""Finding a Detectron2 detector's config, checking it, and adding caption heads to it."""

import os

from detectron2.config import CfgNode, get_cfg

from .defaults import add_detcap_config
from .files import merge_file, named_config, zoo_weights
from .variants import WITH_ROI_HEADS, check_variant, drop_unknown_heads


def find_detector(name: str, weights: str | None) -> tuple[CfgNode, str]:
    """The config and the weights for --detector-config: a file, or a name of `named_config`."""
    if os.path.isfile(name):
        if not weights:  # a trained detector's MODEL.WEIGHTS are those that it started from
            raise ValueError(f"--detector-config {name} needs --detector-weights")
        return _read(name), weights
    if (path := named_config(name)) is None:
        raise ValueError(
            f"--detector-config {name} is no file, and no trained model of Detectron2's zoo, such "
            "as COCO-Detection/faster_rcnn_R_101_FPN_3x.yaml"
        )
    detector = _read(path)
    if weights or "CAPTION" in detector.MODEL:
        return detector, weights or detector.MODEL.WEIGHTS
    if url := zoo_weights(name):
        return detector, url
    raise ValueError(f"the model zoo has no trained model of {name}; pass --detector-weights")


def _read(path: str) -> CfgNode:
    """A detector's YAML, which may come from another release of Detectron2."""
    detector = get_cfg()
    detector.set_new_allowed(True)
    merge_file(detector, path)
    return detector


def around_detector(detector: CfgNode) -> CfgNode:
    """The default config, with a detector's model and preprocessing under caption heads."""
    cfg, known = get_cfg(), get_cfg()
    cfg.MODEL, cfg.INPUT = detector.MODEL.clone(), detector.INPUT.clone()
    cfg.TEST.DETECTIONS_PER_IMAGE = detector.TEST.DETECTIONS_PER_IMAGE
    cfg.TEST.KEYPOINT_OKS_SIGMAS = detector.TEST.KEYPOINT_OKS_SIGMAS
    # Keys that this release does not know have no effect in it, and would not load again.
    add_detcap_config(known)
    _keep_known(cfg, known)
    add_detcap_config(cfg)
    drop_unknown_heads(cfg)
    # Panoptic FPN is a Mask R-CNN with one more head, which captions do not need.
    if cfg.MODEL.META_ARCHITECTURE in WITH_ROI_HEADS:
        cfg.MODEL.META_ARCHITECTURE = "CaptionRCNN"
    elif cfg.MODEL.META_ARCHITECTURE != "CaptionedDetector":
        cfg.MODEL.CAPTION.DETECTOR = cfg.MODEL.META_ARCHITECTURE
        cfg.MODEL.META_ARCHITECTURE = "CaptionedDetector"
    check_variant(cfg)
    return cfg


def put_under_heads(cfg: CfgNode, detector: CfgNode) -> None:
    """Give a trained model's config a detector's model and preprocessing, but keep its heads."""
    theirs, options = around_detector(detector), cfg.MODEL.CAPTION
    options.DETECTOR = theirs.MODEL.pop("CAPTION").DETECTOR
    del theirs.MODEL["WEIGHTS"]
    cfg.MODEL.update(theirs.MODEL)
    cfg.INPUT.update(theirs.INPUT)
    cfg.TEST.DETECTIONS_PER_IMAGE = theirs.TEST.DETECTIONS_PER_IMAGE
    if cfg.MODEL.META_ARCHITECTURE == "CaptionRCNN":
        cfg.MODEL.MASK_ON = cfg.MODEL.KEYPOINT_ON = False  # captions need neither


def class_count(detector: CfgNode) -> int:
    """How many classes a detector's own config gives it, or 0 if it does not say."""
    heads = dict.fromkeys(WITH_ROI_HEADS, "ROI_HEADS") | {"RetinaNet": "RETINANET"}
    key = heads.get(detector.MODEL.META_ARCHITECTURE)
    return detector.MODEL[key].NUM_CLASSES if key else 0


def _keep_known(node: CfgNode, known: CfgNode) -> None:
    for key in list(node):
        if key not in known:
            del node[key]
        elif isinstance(known[key], CfgNode):
            _keep_known(node[key], known[key])
