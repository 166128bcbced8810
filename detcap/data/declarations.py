"""What a detector declares about itself, which is known from a config before a model is built."""

from collections.abc import Callable, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.utils.registry import Registry

from ..structures import Record

DETECTOR_REGISTRY = Registry("DETECTOR")
DETECTOR_REGISTRY.__doc__ = (
    "Called as `obj(cfg, class_names)` for a `Detector`, or for a function from a photo to its "
    "boxes, labels and scores."
)


class InputSource:
    """Files that hold each image's boxes and features, for a model that opens no photo."""

    class_names: Sequence[str] = ()
    """The classes of a model whose data sets name none."""
    has_classes = True
    """Whether the boxes have classes, which a head that grounds words needs."""

    def locate(self, cfg: CfgNode, name: str, records: Sequence[Record]) -> Sequence[Any]:
        """Where the input of each record of a data set lies. `mapper` finds it under "source"."""
        raise NotImplementedError

    def mapper(self, cfg: CfgNode, is_train: bool) -> Callable[[Record], Record]:
        """A function from a record to a model's input, which has "precomputed" for "image"."""
        raise NotImplementedError


class Declarations:
    """The class attributes of a `Detector` that loaders, trainers and tools read."""

    needs_boxes = False
    """Whether it finds nothing itself, so that every input must bring its "detections"."""
    source: InputSource | None = None
    """Where its inputs come from, if not from photos or annotations."""
    for_photos = ""
    """The registered detector that takes its place for photos that bring no boxes. Heads that
    were trained with such a detector fit any other."""
    stored_as = ""
    """The reverse of `for_photos`: the name that a checkpoint's config should hold."""


def declared(cfg: CfgNode) -> type[Declarations]:
    """The declarations of a config's detector. One that declares nothing has the defaults."""
    architecture = dict(META_ARCH_REGISTRY).get(cfg.MODEL.META_ARCHITECTURE)
    detector = dict(DETECTOR_REGISTRY).get(cfg.MODEL.CAPTION.DETECTOR)
    is_used = getattr(architecture, "takes_named_detector", False)
    if is_used and isinstance(detector, type) and issubclass(detector, Declarations):
        return detector
    return Declarations


def reads_photos(cfg: CfgNode) -> bool:
    """Whether a config's model looks at pixels. If not, no photo is opened for it."""
    detector = declared(cfg)
    has_encoder = bool(cfg.MODEL.CAPTION.FEATURES)
    return detector.source is None and (has_encoder or not detector.needs_boxes)
