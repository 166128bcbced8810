"""torchvision's detectors under detcap's heads. As a script, it is the `detcap` command."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from detectron2.config import CfgNode
from PIL import Image
from torchvision import models
from torchvision.transforms.functional import to_tensor

import detcap_cli
from detcap import DETECTOR_REGISTRY


def torchvision_detector(name: str, device: str = "cpu", **options: Any) -> Callable:
    """A function from a photo to its boxes, labels and scores. `options` go to torchvision."""
    model = models.get_model(name, **{"weights": "DEFAULT", **options}).eval().to(device)
    # Its label numbers are COCO's ids, with gaps, so they are turned into names.
    names = models.get_model_weights(name).DEFAULT.meta["categories"]

    def detect(photo: Image.Image) -> tuple[Any, list[str], Any]:
        (found,) = model([to_tensor(photo).to(device)])
        labels = [names[label] for label in found["labels"]]
        keep = [i for i, label in enumerate(labels) if label != "N/A"]
        return found["boxes"][keep], [labels[i] for i in keep], found["scores"][keep]

    return detect


@DETECTOR_REGISTRY.register()
def MobileFasterRCNN(cfg: CfgNode, class_names: Sequence[str]) -> Callable:
    """Its name is a value for MODEL.CAPTION.DETECTOR."""
    return torchvision_detector("fasterrcnn_mobilenet_v3_large_fpn", cfg.MODEL.DEVICE)


if __name__ == "__main__":
    sys.exit(detcap_cli.main())
