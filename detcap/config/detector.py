"""Someone else's detector config, as the start of one with caption heads."""

from detectron2.config import CfgNode, get_cfg

from .defaults import add_detcap_config
from .files import merge_file


def read_detector_config(path: str) -> CfgNode:
    """A detector's YAML, which may come from another release of Detectron2."""
    if path.endswith(".py"):
        raise ValueError(f"{path} is a LazyConfig; use `attach_caption_heads` with it")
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
    if cfg.MODEL.META_ARCHITECTURE in ("GeneralizedRCNN", "CaptionRCNN"):
        cfg.MODEL.META_ARCHITECTURE = "CaptionRCNN"
    elif cfg.MODEL.META_ARCHITECTURE != "CaptionedDetector":
        cfg.MODEL.CAPTION.DETECTOR = cfg.MODEL.META_ARCHITECTURE
        cfg.MODEL.META_ARCHITECTURE = "CaptionedDetector"
    return cfg


def class_count(detector: CfgNode) -> int:
    """How many classes a detector's own config gives it, or 0 if it does not say."""
    heads = {"GeneralizedRCNN": "ROI_HEADS", "CaptionRCNN": "ROI_HEADS", "RetinaNet": "RETINANET"}
    key = heads.get(detector.MODEL.META_ARCHITECTURE)
    return detector.MODEL[key].NUM_CLASSES if key else 0


def _keep_known(node: CfgNode, known: CfgNode) -> None:
    for key in list(node):
        if key not in known:
            del node[key]
        elif isinstance(known[key], CfgNode):
            _keep_known(node[key], known[key])
