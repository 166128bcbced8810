"""Registering caption data sets with Detectron2's catalogs."""

import os

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from .coco import Record, load_coco

StrPath = str | os.PathLike[str]


def register_coco_captions(
    name: str, captions_json: StrPath, image_root: StrPath, instances_json: StrPath | None = None
) -> None:
    """Register a data set in COCO's format. Its files are read when it is first used.

    Images that `instances_json` does not list count as having no box labels, and train only the
    caption heads. Images that it alone lists train only the detector.
    """
    paths = _paths(captions_json, image_root, instances_json)
    captions, images, instances = paths
    if name in DatasetCatalog:
        if MetadataCatalog.get(name).get("caption_sources") == paths:
            return
        raise ValueError(f"data set {name!r} is already registered with other files; rename it")

    def load() -> list[Record]:
        dataset = load_coco(captions, images, instances)
        if categories := dataset.categories:
            MetadataCatalog.get(name).set(
                thing_classes=[c["name"] for c in categories],
                thing_supercategories=[c.get("supercategory") or "" for c in categories],
                thing_dataset_id_to_contiguous_id={c["id"]: i for i, c in enumerate(categories)},
            )
        return dataset.records

    DatasetCatalog.register(name, load)
    MetadataCatalog.get(name).set(caption_sources=paths, image_root=images)
    if instances is not None:
        MetadataCatalog.get(name).set(json_file=instances, evaluator_type="coco")


def register_declared(cfg: CfgNode) -> None:
    """Register the data sets of DATASETS.DECLARE, and check that the config names no others."""
    required = {"NAME", "CAPTIONS", "IMAGES"}
    for entry in cfg.DATASETS.DECLARE:
        if not isinstance(entry, dict) or not required <= set(entry) <= required | {"INSTANCES"}:
            raise ValueError(
                f"DATASETS.DECLARE: {entry!r} must have NAME, CAPTIONS and IMAGES, and may have "
                "INSTANCES"
            )
        paths = [
            os.path.join(*map(os.path.expanduser, (cfg.DATASETS.ROOT, entry[key])))
            for key in ("CAPTIONS", "IMAGES", "INSTANCES")
            if entry.get(key) is not None
        ]
        register_coco_captions(entry["NAME"], *paths)
    options = cfg.MODEL.CAPTION
    fitting = options.CGO.THRESHOLD_DATASET if "CGO" in options.HEADS else ""
    for name in filter(None, (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST, fitting)):
        if name not in DatasetCatalog:
            raise ValueError(
                f"data set {name!r} is not registered; list its files under DATASETS.DECLARE, "
                "or call register_coco_captions"
            )


def _paths(
    captions: StrPath, images: StrPath, boxes: StrPath | None
) -> tuple[str, str, str | None]:
    return os.fspath(captions), os.fspath(images), None if boxes is None else os.fspath(boxes)


def _register_coco() -> None:
    root = os.path.join(os.path.expanduser(os.getenv("DETECTRON2_DATASETS", "datasets")), "coco")
    for year in 2014, 2017:
        for split in "train", "val":
            register_coco_captions(
                f"coco_{year}_{split}_captions",
                os.path.join(root, "annotations", f"captions_{split}{year}.json"),
                os.path.join(root, f"{split}{year}"),
                os.path.join(root, "annotations", f"instances_{split}{year}.json"),
            )


_register_coco()
