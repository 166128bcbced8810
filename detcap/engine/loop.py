"""Feeding training steps, and reading back what they report."""

import logging
import random
import time
from collections.abc import Iterable, Iterator, Sequence

import torch
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, distributed
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from ..batching.images import Size
from ..batching.training import StockInputs, TrainingBatch
from ..data.mapper import resized_size
from ..runtime.memory import FOR_TRAINING, explain_out_of_memory
from ..structures import Record
from .step import Batch, TrainingStep

logger = logging.getLogger(__name__)

LOG_PERIOD = 20
_FORECAST = 1000  # batches that `usual_sizes` draws


class TrainingLoop(TrainerBase):
    """The loop that feeds a `TrainingStep`, in the place of Detectron2's `SimpleTrainer`.

    While the device works on a step, the host loads, encodes and copies the next batch. Then it
    reads one flag; the losses stay on the device until they are logged.

    Args:
        step: makes the updates.
        data_loader: endless batches of Detectron2's dicts.
        max_skipped: how many steps in a row may be not finite before the run ends.

    Attributes:
        last_inputs: the dicts of the step that was just trained.
    """

    def __init__(
        self, step: TrainingStep, data_loader: Iterable[list[Record]], *, max_skipped: int = 10
    ) -> None:
        super().__init__()
        self.step = step
        self.model, self.optimizer = step.model, step.optimizer
        self.data_loader = data_loader
        self.skipped = 0
        self.last_inputs: list[Record] = []
        self._warned_of_slots = False
        self._max_skipped = max_skipped
        self._in_a_row = 0
        self._batches: Iterator[list[Record]] | None = None
        self._next: list[list[Record]] = []
        self._loaded: list[Batch] = []
        self._largest: Size | None = None
        self._usual: list[Size] = []
        self._unread: list[tuple[int, Tensor]] = []
        device = self.model.device
        self._copier = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, largest: Size | None = None, usual: Iterable[Size] = ()) -> None:
        """Give all processes the same weights, and try some shapes without training.

        Args:
            largest: the shorter and longer side that a batch can reach, to fail now on memory.
            usual: heights and widths of batches, whose graphs all processes then capture at once,
                and not one at a time while the others wait.
        """
        self.model.train()
        share(list(self.model.parameters()) + list(self.model.buffers()))
        if self._batches is None:
            self._batches = iter(self.data_loader)
            self._load()
        self._largest, self._usual = largest, list(usual)
        self._rehearse()

    def freeze_detector(self) -> None:
        """Train the heads alone from now on. The optimiser keeps its layout and its state."""
        if self.model.freeze_detector:
            return
        self.read_losses()
        self.model.freeze()
        self.step.graphs.clear()
        self.step = TrainingStep(self.model, self.optimizer, self.step.passes)
        if self._batches is not None:  # a frozen detector may take the other path
            self._loaded = [self._upload(part) for part in self._next]
            self._rehearse()

    def run_step(self) -> None:
        """Train one iteration, and load the batch of the next."""
        if self._batches is None:
            self.start()
        work = f"{len(self._next[0])} images in iteration {self.iter}"
        with explain_out_of_memory(work, FOR_TRAINING):
            report, skipped = self.step(self._loaded, self.iter)
        self.last_inputs = [item for part in self._next for item in part]
        started, storage = time.perf_counter(), get_event_storage()
        self._load()
        storage.put_scalar("data_time", time.perf_counter() - started)

        if skipped.item():
            self._report_skip(report)
        else:
            self._in_a_row = 0
            self._unread.append((storage.iter, report))
        if (self.iter + 1) % LOG_PERIOD == 0:
            self.read_losses()

    def read_losses(self) -> None:
        """Move what the steps since the last call have reported into the event storage."""
        if not self._unread:
            return
        storage, shares = get_event_storage(), []
        now, (iterations, rows) = storage.iter, zip(*self._unread, strict=True)
        for storage.iter, row in zip(iterations, torch.stack(rows).tolist(), strict=True):
            losses, statistics = self.step.read(row)
            storage.put_scalars(total_loss=sum(losses.values()), **losses, **statistics)
            if "slots_with_region" in statistics:
                shares.append(statistics["slots_with_region"])
        storage.iter, self._unread = now, []
        storage.put_scalar("skipped_steps", self.skipped, smoothing_hint=False)
        if shares:
            self._check_slots(any(shares), len(rows))

    def _check_slots(self, found: bool, steps: int) -> None:
        """Warn once for each stretch of steps in which no object name has a region."""
        grounds = any(head.grounds for head in self.model.caption_heads.values())
        expected = grounds and self.model.branch.source != "none"
        if expected and not found and not self._warned_of_slots:
            logger.warning(
                "No object name found a region in the last %d steps, so the heads learn no "
                "grounding. Check that MODEL.WEIGHTS holds a detector for these classes, or lower "
                "MODEL.CAPTION.REGIONS.SCORE_THRESH; for a new detector, set "
                "MODEL.CAPTION.GT_TOP_UP_ITERS.",
                steps,
            )
        self._warned_of_slots = not found

    def _rehearse(self) -> None:
        """Largest first, since smaller graphs then fit into the memory that the first has taken."""
        batch, padding = self._loaded[0], self.model.padding
        if not isinstance(batch, TrainingBatch):
            return
        usual = self._usual if self.step.graphed and batch.images is not None else []
        shapes = sorted({*map(padding.shape, usual)}, key=lambda x: (x[0] * x[1], x), reverse=True)
        if self._largest is not None:
            own = padding.batch_shape(self._next[0])
            sides = sorted(padding.shape(self._largest), reverse=own[0] > own[1])
            shapes.insert(0, (max(sides[0], own[0]), max(sides[1], own[1])))
        for height, width in shapes:
            work = f"{len(batch.sizes)} images of {height}x{width}, a shape that training can reach"
            with explain_out_of_memory(work, FOR_TRAINING):
                self.step.rehearse(_reshaped(batch, height, width))

    def _report_skip(self, report: Tensor) -> None:
        self.step.undo_statistics()
        self.skipped += 1
        self._in_a_row += 1
        losses, _ = self.step.read(report.tolist())
        logger.warning(
            "Skipped iteration %d (%d so far): a loss or gradient is not finite. Losses: %s",
            *(self.iter, self.skipped, losses),
        )
        if self._in_a_row >= self._max_skipped:
            raise FloatingPointError(
                f"{self._in_a_row} steps in a row were not finite, up to iteration {self.iter}. "
                "No checkpoint holds them; lower the learning rates, and continue with --resume."
            )

    def _load(self) -> None:
        assert self._batches is not None
        inputs = next(self._batches)
        size = len(inputs) // self.step.passes
        self._next = [inputs[i * size : (i + 1) * size] for i in range(self.step.passes)]
        self._loaded = [self._upload(part) for part in self._next]

    def _upload(self, inputs: list[Record]) -> Batch:
        if self.step.calls_forward:
            return StockInputs(inputs)
        batch, device = self.model.make_batch(inputs, self.step.fixed), self.model.device
        if self._copier is None:
            return tree_map_only(Tensor, lambda x: x.to(device), batch)
        main = torch.cuda.current_stream(device)

        def copy(tensor: Tensor) -> Tensor:
            tensor = tensor.pin_memory().to(device, non_blocking=True)
            tensor.record_stream(main)
            return tensor

        with torch.cuda.stream(self._copier):
            batch = tree_map_only(Tensor, copy, batch)
        main.wait_stream(self._copier)
        return batch


def usual_sizes(cfg: CfgNode, photos: Sequence[Size]) -> list[Size]:
    """The heights and widths that one process's batches will mostly have; alike in all processes.

    Args:
        cfg: says how photos are resized and batched.
        photos: the original heights and widths of the training photos.
    """
    options, rng = cfg.INPUT, random.Random(0)
    passes, shorter = cfg.SOLVER.ACCUMULATION_STEPS, options.MIN_SIZE_TRAIN
    count = max(1, cfg.SOLVER.IMS_PER_BATCH // (comm.get_world_size() * passes))
    if options.MIN_SIZE_TRAIN_SAMPLING == "range":
        shorter = range(shorter[0], shorter[1] + 1)
    waiting: dict[bool, list[Size]] = {False: [], True: []}
    sizes: list[Size] = []
    while photos and len(sizes) < min(_FORECAST, cfg.SOLVER.MAX_ITER * passes):
        height, width = photo = rng.choice(photos)
        group = waiting[cfg.DATALOADER.ASPECT_RATIO_GROUPING and width > height]
        group.append(resized_size(photo, rng.choice(shorter), options.MAX_SIZE_TRAIN))
        if len(group) == count:
            sizes.append((max(x[0] for x in group), max(x[1] for x in group)))
            group.clear()
    return sizes


def _reshaped(batch: TrainingBatch, height: int, width: int) -> TrainingBatch:
    """The batch with its images padded or cut to a shape."""
    if batch.images is None:
        return batch
    spare = 0, width - batch.images.shape[3], 0, height - batch.images.shape[2]
    sizes = batch.sizes.minimum(batch.sizes.new_tensor([height, width]))
    return batch._replace(images=F.pad(batch.images, spare).contiguous(), sizes=sizes)


def share(tensors: Iterable[Tensor]) -> None:
    """Copy the main process's values to all others."""
    for tensor in tensors if comm.get_world_size() > 1 else ():
        distributed.broadcast(tensor.detach(), 0)
