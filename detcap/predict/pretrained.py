"""Loading stored heads for captioning, with their own detector or with one that the user names."""

import os
from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from ..checkpoint.export import stored_config
from ..checkpoint.loading import load_trained, load_with_detector
from ..config import overridden
from ..config.detector import class_count, find_detector, put_under_heads
from ..data.declarations import declared
from ..modeling.base import CaptionModel
from ..modeling.encoders.hub_model import weights_digest
from ..modeling.stored_language import language_for
from ..text.language import STATE_KEY, Language
from ..text.tokenizer import tokenize
from ..utils import hub
from ..utils.stored import read_stored

_HUB_FILES = "config.json", hub.WEIGHTS
_WITHOUT_FEATURES = "Or pass --weights layout, a smaller model that needs only boxes."


def load_pretrained(
    weights: str,
    device: str,
    precision: str,
    folder: str | None,
    detector_config: str | None,
    detector_weights: str | None,
    overrides: Sequence[str] = (),
    *,
    calibration: str = "",
    to_train: bool = False,
) -> tuple[CaptionModel, CfgNode]:
    """Build the model of `Captioner.from_pretrained`, and return it with its config.

    Args:
        weights: a checkpoint, an export, "starter" or "layout".
        device, precision, calibration: take the place of the stored config's.
        folder: holds the files of the model's hub detector.
        detector_config, detector_weights: another detector, for heads that fit any.
        overrides: `KEY VALUE ...` for the stored config.
        to_train: "auto" never means int8.
    """
    if detector_weights and not detector_config:
        raise ValueError("--detector-weights needs --detector-config")
    if folder is not None and detector_config:
        raise ValueError("--detector and --detector-config each name a detector; pass one")
    cfg = stored_config(weights)
    options = cfg.MODEL.CAPTION
    if detector_config:
        detector_weights = _put_detector(cfg, detector_config, detector_weights)
    elif for_photos := declared(cfg).for_photos:
        options.DETECTOR = for_photos
        if folder is not None:
            options.DETR = hub.download(os.path.abspath(folder), _HUB_FILES)
    elif folder is not None:
        if not options.DETECTOR:
            raise ValueError(f"{cfg.MODEL.WEIGHTS} holds its own detector; name no other")
        options.DETECTOR = os.path.abspath(folder)
    cfg = overridden(cfg, overrides)
    options = cfg.MODEL.CAPTION
    if precision == "auto" and not to_train and _takes_int8(cfg, device):
        precision = "int8"
    cfg.MODEL.DEVICE, options.PRECISION, options.CALIBRATION = device, precision, calibration
    # Photos come without the labels that some experiments read.
    if options.SOURCE == "ground_truth":
        options.SOURCE = "detector"
    if options.CGO.GUIDE_SOURCE in ("ground_truth", "captions"):
        options.CGO.GUIDE_SOURCE = "detector"
    if options.FEATURES:
        option = "in a copy made by `detcap export --set MODEL.CAPTION.FEATURES FOLDER`"
        hub.download(options.FEATURES, _HUB_FILES, option, _WITHOUT_FEATURES)
    with torch.random.fork_rng([]):
        model = load_with_detector(cfg, detector_weights) if detector_weights else load_trained(cfg)
    return model, cfg


def _takes_int8(cfg: CfgNode, device: str) -> bool:
    """Whether the model asks for int8 here, and has the DETR whose ranges the package holds.

    Any other detector would calibrate on the first photos, and its boxes depend on those.
    """
    options = cfg.MODEL.CAPTION
    if not options.CPU_INT8 or torch.device(device).type != "cpu":
        return False
    if not declared(cfg).stored_as or not torch.cpu._is_avx2_supported():
        return False
    repo, digest = hub.USUAL_DETR
    if options.DETR.startswith(hub.PREFIX):
        return hub.PREFIX + repo == options.DETR
    path = os.path.join(options.DETR, hub.WEIGHTS)
    return os.path.isfile(path) and weights_digest(path) == digest


def _put_detector(cfg: CfgNode, name: str, weights: str | None) -> str:
    """Put a detector's settings under the heads of `cfg`, and return its weights."""
    if not declared(cfg).for_photos:
        raise ValueError(
            f"the heads of {cfg.MODEL.WEIGHTS} fit only the detector that they were trained on; "
            "leave out --detector-config, or pass --weights layout"
        )
    detector, weights = find_detector(name, weights)
    _check_classes(language_for(cfg).class_names, name, detector, weights)
    put_under_heads(cfg, detector)
    return weights


def _check_classes(ours: list[str], name: str, detector: CfgNode, weights: str) -> None:
    """Refuse a detector whose classes are not the heads', in the same order."""
    if (count := class_count(detector)) and count != len(ours):
        raise ValueError(
            f"the detector {name} has {count} classes, and the heads know {len(ours)}; train "
            "heads for it with `detcap fit`"
        )
    state = read_stored(weights).get("model", {})
    known = [MetadataCatalog.get(x).get("thing_classes", ()) for x in detector.DATASETS.TRAIN]
    known = [Language.from_state_dict(state).class_names] if STATE_KEY in state else known
    for classes in known:
        for index, (theirs, own) in enumerate(zip(classes, ours, strict=False)):
            if tokenize(theirs) != tokenize(own):
                raise ValueError(
                    f"class {index} is {theirs!r} in the detector {name} but {own!r} in the heads; "
                    "train heads for it with `detcap fit`"
                )
