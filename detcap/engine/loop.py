"""Feeding training steps, and reading back what they report."""

import logging
import time
from collections.abc import Iterable, Iterator

import torch
from detectron2.engine import TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, distributed
from torch.utils._pytree import tree_map_only

from ..batching.images import Size
from ..batching.training import TrainingBatch
from ..runtime.memory import FOR_TRAINING, explain_out_of_memory
from ..structures import Record
from .step import TrainingStep

logger = logging.getLogger(__name__)

LOG_PERIOD = 20


class TrainingLoop(TrainerBase):
    """The loop that feeds a `TrainingStep`, in the place of Detectron2's `SimpleTrainer`.

    While the device works on a step, the host loads, encodes and copies the next batch. Then it
    reads one flag; the losses stay on the device until they are logged.
    """

    def __init__(
        self,
        step: TrainingStep,
        data_loader: Iterable[list[Record]],
        *,
        max_skipped: int = 10,
    ) -> None:
        super().__init__()
        self.step = step
        self.model, self.optimizer = step.model, step.optimizer
        self.data_loader = data_loader
        self.skipped = 0
        self._max_skipped = max_skipped
        self._in_a_row = 0
        self._batches: Iterator[list[Record]] | None = None
        self._next: list[list[Record]] = []
        self._loaded: list[TrainingBatch] = []
        self._unread: list[tuple[int, Tensor]] = []
        device = self.model.device
        self._copier = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, largest: Size | None = None) -> None:
        """Give all processes the same weights, and try the largest shape if one is given."""
        self.model.train()
        share(list(self.model.parameters()) + list(self.model.buffers()))
        if self._batches is None:
            self._batches = iter(self.data_loader)
            self._load()
        if largest is None:
            return
        own = self.model.padding.batch_shape(self._next[0])
        sides = sorted(self.model.padding.shape(largest), reverse=own[0] > own[1])
        shape = max(sides[0], own[0]), max(sides[1], own[1])
        work = f"{len(self._next[0])} images of {shape[0]}x{shape[1]}, the largest shape"
        with explain_out_of_memory(work, FOR_TRAINING):
            self.step.rehearse(self._upload(self._next[0], shape))

    def run_step(self) -> None:
        """Train one iteration, and load the batch of the next."""
        if self._batches is None:
            self.start()
        work = f"{len(self._next[0])} images in iteration {self.iter}"
        with explain_out_of_memory(work, FOR_TRAINING):
            losses, skipped = self.step(self._loaded, self.iter)
        started, storage = time.perf_counter(), get_event_storage()
        self._load()
        storage.put_scalar("data_time", time.perf_counter() - started)

        if skipped.item():
            self._report_skip(losses)
        else:
            self._in_a_row = 0
            self._unread.append((storage.iter, losses))
        if (self.iter + 1) % LOG_PERIOD == 0:
            self.read_losses()

    def read_losses(self) -> None:
        """Move the losses of the steps since the last call into the event storage."""
        if not self._unread:
            return
        storage = get_event_storage()
        now, (iterations, rows) = storage.iter, zip(*self._unread, strict=True)
        for storage.iter, row in zip(iterations, torch.stack(rows).tolist(), strict=True):
            losses = dict(zip(self.step.loss_names, row, strict=False))
            storage.put_scalars(total_loss=sum(row), **losses)
        storage.iter, self._unread = now, []
        storage.put_scalar("skipped_steps", self.skipped, smoothing_hint=False)

    def _report_skip(self, losses: Tensor) -> None:
        self.step.undo_statistics()
        self.skipped += 1
        self._in_a_row += 1
        named = dict(zip(self.step.loss_names, losses.tolist(), strict=False))
        logger.warning(
            "Skipped iteration %d (%d so far): a loss or gradient is not finite. Losses: %s",
            *(self.iter, self.skipped, named),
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

    def _upload(self, inputs: list[Record], shape: Size | None = None) -> TrainingBatch:
        batch, device = self.model.make_batch(inputs, self.step.fixed, shape), self.model.device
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


def share(tensors: Iterable[Tensor]) -> None:
    """Copy the main process's values to all others."""
    for tensor in tensors if comm.get_world_size() > 1 else ():
        distributed.broadcast(tensor.detach(), 0)
