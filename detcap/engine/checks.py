"""Checks that a run can finish, made before its first step."""

import logging
import shutil
from operator import attrgetter

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.utils import comm

from ..config import overridden, within
from ..data.audit import bad_photos, boxes_without, caption_audit
from ..data.build import build_mapper, load_test_records
from ..data.catalog import records_of
from ..data.declarations import declared, reads_photos
from ..modeling.base import CaptionModel

logger = logging.getLogger(__name__)

_PARTS = "TRAIN", "TEST"


def check_batch_size(cfg: CfgNode) -> int:
    """The number of passes per update, once the batch is known to split evenly."""
    passes = within("SOLVER.ACCUMULATION_STEPS", cfg.SOLVER.ACCUMULATION_STEPS, 1)
    images, processes = cfg.SOLVER.IMS_PER_BATCH, comm.get_world_size()
    if images < 1 or images % (passes * processes):
        raise ValueError(
            f"SOLVER.IMS_PER_BATCH is {images}; it must be a multiple of the {processes} "
            f"processes times SOLVER.ACCUMULATION_STEPS ({passes})"
        )
    if cfg.SOLVER.AMP.ENABLED:
        logger.warning("SOLVER.AMP.ENABLED has no effect; MODEL.CAPTION.PRECISION decides.")
    return passes


def for_training(cfg: CfgNode) -> CfgNode:
    """The config without int8, for which each evaluation would convert the new weights."""
    if cfg.MODEL.CAPTION.PRECISION != "int8":
        return cfg
    logger.warning("Training and its evaluations take PRECISION auto; int8 is for --eval-only.")
    return overridden(cfg, ["MODEL.CAPTION.PRECISION", "auto"])


def warn_of_unused_keys(cfg: CfgNode) -> None:
    """Name each of Detectron2's features that the config asks for and detcap does not have."""
    unused = {
        "TEST.PRECISE_BN.ENABLED": "batch norms keep their running averages",
        "TEST.AUG.ENABLED": "each test image is seen once",
        "MODEL.LOAD_PROPOSALS": "DATASETS.DETECTION_FILES_TRAIN and _TEST give boxes from files",
    }
    for key, instead in unused.items():
        if attrgetter(key)(cfg):
            logger.warning("%s has no effect; %s.", key, instead)


def check_training(cfg: CfgNode, model: CaptionModel) -> None:
    """Check the data sets that training reads, its evaluations' included."""
    for head in model.caption_heads.values():
        if head.threshold_dataset:
            check_test_set(cfg, model, head.threshold_dataset, needs_captions=True)
    _check_labels(cfg, model)
    for name in *cfg.DATASETS.TRAIN, *cfg.DATASETS.TRAIN_LAYOUTS:
        check_classes(model, name)
    _check_captions(cfg, model)
    for name in cfg.DATASETS.TEST if reads_photos(cfg) else ():
        # A test image is never skipped, so a bad one would end the run at its first evaluation.
        if faults := bad_photos(records_of(name)):
            raise ValueError(
                f"data set {name!r} has {len(faults)} bad images; the first: {faults[0]}"
            )


def check_classes(model: CaptionModel, name: str) -> None:
    """The data set, already read, must number its classes as the model does."""
    ours, theirs = model.language.class_names, MetadataCatalog.get(name).get("thing_classes")
    if theirs and list(theirs) != ours:
        pairs = zip([*ours, None], [*theirs, None], strict=False)
        index, pair = next((i, pair) for i, pair in enumerate(pairs) if pair[0] != pair[1])
        raise ValueError(
            f"class {index} is {pair[0]!r} in the model but {pair[1]!r} in data set {name!r}; "
            "use weights and data sets with the same classes"
        )


def _check_captions(cfg: CfgNode, model: CaptionModel) -> None:
    """Count the training captions that are cut, and stop if almost none of them names a class."""
    language, options = model.language, cfg.MODEL.CAPTION
    sets = list(map(records_of, cfg.DATASETS.TRAIN))
    audit = caption_audit(
        sets, language.class_names, language.lexicon, options.MIN_WORD_COUNT, options.MAX_LENGTH
    )
    # The audit's vocabulary is the one that these captions would give, and not a loaded model's.
    counts = [f"{n:,} {what}" for what, n in audit.counts.items() if "vocabulary" not in what]
    logger.info("Training data: %s", ", ".join(counts))
    logger.info("The model's vocabulary has %s words", f"{len(language.vocabulary):,}")
    if any(head.grounds for head in model.caption_heads.values()):
        for fault, (cause,) in audit.faults.items():
            raise ValueError(f"DATASETS.TRAIN {cfg.DATASETS.TRAIN} has {fault}: {cause}")


def _check_labels(cfg: CfgNode, model: CaptionModel) -> None:
    """The training data must have what the detector learns from, and the heads point at."""
    options = cfg.MODEL.CAPTION
    source = declared(cfg).source
    if source and not source.has_classes and options.SOURCE == "detector":
        given = all(cfg.DATASETS[f"DETECTION_FILES_{x}"] or not cfg.DATASETS[x] for x in _PARTS)
        for name in (x for x, head in model.caption_heads.items() if head.grounds and not given):
            raise ValueError(
                f"{name} needs boxes with classes, which region features lack; set "
                "DATASETS.DETECTION_FILES_TRAIN and _TEST, or use the head UpDown"
            )
    wanted = {"MASK_ON": "segmentation", "KEYPOINT_ON": "keypoints"}
    for name in () if model.freeze_detector else cfg.DATASETS.TRAIN:
        for key, field in wanted.items():
            if cfg.MODEL[key] and (count := boxes_without(records_of(name), field)):
                raise ValueError(
                    f"MODEL.{key} is set, but {count} boxes of data set {name!r} have no "
                    f'"{field}"; turn it off, or set MODEL.CAPTION.FREEZE_DETECTOR True'
                )


def check_test_set(
    cfg: CfgNode, model: CaptionModel, name: str, needs_captions: bool = False
) -> None:
    """The data set must be readable, have the model's classes, and make valid requests."""
    records = load_test_records(cfg, name)
    check_classes(model, name)
    if needs_captions and not any(record.get("captions") for record in records):
        raise ValueError(f"data set {name!r} has no captions")
    first = build_mapper(cfg, name, False, keep_truth=model.branch.request_encoder.needs_truth)(
        records[0]
    )
    stand_in = {key: first[key] for key in ("image", "precomputed") if key in first}
    for record in records:
        # Requests depend on the image's size alone, so one image stands in for all.
        if "annotations" in record and "instances" in first:
            record = {**record, "instances": first["instances"]}
        if {"height", "width"} <= set(record) or "detections" not in record:
            model.branch.request_encoder.read(stand_in | record)
    if shutil.which("java") is None:
        logger.warning("No Java: METEOR will be left out and the other caption scores approximate.")
