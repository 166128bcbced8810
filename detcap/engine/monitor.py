"""Showing how a run learns: rates, the validation loss, and captions beside their references."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from detectron2.engine import HookBase
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, get_event_storage
from PIL import Image

from ..data.photos import read_photo
from ..modeling.base import CaptionModel
from ..structures import Record
from ..visualization.drawings import draw_captions

logger = logging.getLogger(__name__)

_EXAMPLES = 4
_VALIDATION_IMAGES = 256
_SIGNALS = "grad_norm", "regions_per_image", "slots_with_region"


class LogRates(HookBase):
    """Stores the learning rate of the detector, and of each head or part, as "lr/<name>"."""

    def before_step(self) -> None:
        # The detector has a group for each kind of weight, and its first has the base rate.
        groups = reversed(self.trainer.optimizer.param_groups)
        rates = {f"lr/{group.get('part', 'detector')}": group["lr"] for group in groups}
        if self.trainer.model.freeze_detector and "lr/detector" in rates:
            rates["lr/detector"] = 0.0
        self.trainer.storage.put_scalars(**rates, smoothing_hint=False)


class SignalPrinter(EventWriter):
    """Logs the scalars that Detectron2's own line leaves out."""

    def __init__(self, window: int) -> None:
        self._window = window

    def write(self) -> None:
        latest = get_event_storage().latest_with_smoothing_hint(self._window)
        names = [
            *filter(latest.__contains__, _SIGNALS),
            *sorted(x for x in latest if x[:3] == "lr/"),
        ]
        if names:
            logger.info("  ".join(f"{name}: {latest[name][0]:.4g}" for name in names))


class ShowTrainingBatch(HookBase):
    """Every `period` steps, captions some images of the batch that was just trained on."""

    def __init__(self, period: int) -> None:
        self._period = period

    def after_step(self) -> None:
        if (self.trainer.iter + 1) % self._period == 0:
            show_examples(self.trainer.model, self.trainer.last_inputs, "train")


def show_validation(model: CaptionModel, loader: Iterable[list[Record]]) -> None:
    """Log the heads' losses on the first images of a test set, and the captions of a few.

    All processes call this, each with its share of the images, which have their true boxes.
    """
    totals, count, first = Counter[str](), 0, list[Record]()
    with inference_context(model):
        for inputs in loader:
            first += inputs[: _EXAMPLES - len(first)]
            if captioned := [item for item in inputs if item.get("captions")]:
                losses = model.validation_losses(captioned)
                totals.update({name: float(x) * len(captioned) for name, x in losses.items()})
                count += len(captioned)
            if count * comm.get_world_size() >= _VALIDATION_IMAGES:
                break
    parts = comm.all_gather((totals, count))
    if not comm.is_main_process():
        return
    count = sum(images for _, images in parts)
    means = {name: sum(part[name] for part, _ in parts) / count for name in totals}
    if means:
        each = "  ".join(f"{name}: {value:.4g}" for name, value in means.items())
        logger.info("Validation loss on %d images: %.4g  %s", count, sum(means.values()), each)
        # Detectron2 would print any name with "loss" in it among the training losses.
        named = {f"validation/{x.removeprefix('loss_')}": value for x, value in means.items()}
        named["validation/total"] = sum(means.values())
        get_event_storage().put_scalars(**named, smoothing_hint=False)
    show_examples(model, first, "validation")


def show_examples(model: CaptionModel, inputs: Sequence[Record], title: str) -> None:
    """Log the captions of the first few inputs, and send their drawings to TensorBoard.

    Args:
        inputs: mapped records, with their references in "captions".
        title: the drawings are named "<title>/0" and so on.
    """
    inputs, lines = inputs[:_EXAMPLES], []
    with inference_context(model):
        outputs = [model([item])[0] for item in inputs]
    for index, (item, output) in enumerate(zip(inputs, outputs, strict=True)):
        captions = output.get("captions", [])
        lines.append(f"{item.get('file_name', item.get('image_id', index))}")
        lines += [f"  {caption.head}: {caption.text}" for caption in captions]
        lines += [f"  reference: {' '.join(x.split())}" for x in item.get("captions", ())[:2]]
        if photo := _photo_of(item, model.input_format):
            size = item.get("width", photo.width), item.get("height", photo.height)
            page = np.array(draw_captions(photo, captions, size)).transpose(2, 0, 1)
            get_event_storage().put_image(f"{title}/{index}", page)
    if lines:
        logger.info("Captions of %s images:\n%s", title, "\n".join(lines))


def _photo_of(item: Record, input_format: str) -> Image.Image | None:
    """As the model saw it, which in training may be mirrored."""
    if "image" in item:
        pixels = item["image"].flip(0) if input_format == "BGR" else item["image"]
        return Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).byte().cpu().numpy())
    has_features = item["precomputed"].feature is not None
    path = item.get("file_name", "")
    return read_photo(path) if has_features and os.path.isfile(path) else None
