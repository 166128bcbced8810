"""One weight update: forward, backward, the sum over processes, and the optimiser."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.layers import NaiveSyncBatchNorm
from detectron2.utils import comm
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ..batching.images import round_up
from ..batching.training import TrainingBatch
from ..modeling.base import CaptionModel, Losses
from ..runtime.graphs import GraphCache
from ..structures import CaptionTargets, Regions
from .solver import JointOptimizer

logger = logging.getLogger(__name__)

MAX_LOSSES = 64


class TrainingStep:
    """Updates a model's weights on a batch, through CUDA graphs where the device has them.

    On one GPU and without accumulation, all of it is one graph replay. Otherwise each pass is a
    replay and so is the update. The all-reduce between them stays outside, because processes replay
    different shapes and NCCL needs them to replay alike.
    On the stock path, only the heads' forward and backward pass is a replay.
    """

    def __init__(self, model: CaptionModel, optimizer: Optimizer, passes: int = 1) -> None:
        self.model = model
        self.optimizer = optimizer
        self.passes = passes
        self.graphs = GraphCache()
        self.loss_names: list[str] = []
        self._world = comm.get_world_size()
        self._weight = 1 / (passes * self._world)
        self._capturable_update = isinstance(optimizer, JointOptimizer)
        self._whole = self._capturable_update and passes == self._world == 1

        graphs = model.trains_in_graphs
        self.fixed, reason = model.choose_path(training=True, graphs=graphs)
        self.graphed = graphs and self.fixed
        self._heads_graphed = graphs and not self.fixed
        norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        if self._world > 1 and any(
            isinstance(m, nn.SyncBatchNorm | NaiveSyncBatchNorm) for m in norms
        ):
            self.graphed, reason = False, "SyncBN makes processes talk within a pass"
        logger.info(
            "Training takes the %s path in %s, %s CUDA graphs%s: %s",
            *("fixed-shape" if self.fixed else "stock", model.execution.dtype(model.device, True)),
            *("with" if self.graphed or self._heads_graphed else "without",),
            *(" for the heads" * self._heads_graphed, reason),
        )
        self._statistics = [buffer for norm in norms for buffer in norm.buffers()]

        # Gradients and losses share one buffer: one address for all graphs, one all-reduce,
        # and one test for finiteness on which all processes agree.
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._head_parameters = [p for p in model.caption_heads.parameters() if p.requires_grad]
        sizes = [round_up(p.numel(), 64) for p in self._parameters]
        self._sums = torch.zeros(sum(sizes) + MAX_LOSSES, device=model.device)
        *parts, self._losses = self._sums.split([*sizes, MAX_LOSSES])
        self._grads = [
            part[: p.numel()].as_strided(p.shape, p.stride())
            for p, part in zip(self._parameters, parts, strict=True)
        ]
        self._rehearsal = torch.zeros((), device=model.device)
        self._before: list[Tensor] = []

    def __call__(self, batches: Sequence[TrainingBatch], iteration: int) -> tuple[Tensor, Tensor]:
        """Enqueue an update. Returns the losses, and 1 if it was skipped; both on the device."""
        self._prepare()
        self.model.caption_steps.fill_(iteration)
        if self.graphed:
            self._capture(batches)
        if self._whole:
            return self.graphs.replay(self._whole_step, batches[0])[:2]
        for batch in batches:
            self.graphs.replay(self._part, batch)
        if self._world > 1:
            distributed.all_reduce(self._sums)
        return self.graphs.replay(self._update, self._rehearsal[None])[:2]

    def undo_statistics(self) -> None:
        """Take the last step out of the running means of batch norms."""
        for buffer, before in zip(self._statistics, self._before, strict=True):
            buffer.copy_(before)

    def rehearse(self, batch: TrainingBatch) -> None:
        """Run a batch, and capture its shape, without changing the model."""
        self._prepare()
        if self.graphed:
            self._capture([batch])
        if not self.graphed or not self.graphs:
            with self._rehearsing():
                self._whole_step(batch)

    def _prepare(self) -> None:
        self.model.refresh_for_training()
        self._before = [buffer.clone() for buffer in self._statistics]
        if isinstance(self.optimizer, JointOptimizer):
            self.optimizer.upload_rates()

    def _capture(self, batches: Sequence[TrainingBatch]) -> None:
        jobs: list[tuple] = [(self._whole_step if self._whole else self._part, b) for b in batches]
        if self._capturable_update and not self._whole:
            jobs.append((self._update, torch.ones_like(self._rehearsal[None])))
        # A capture that runs out of memory frees the others' graphs, which a second round restores.
        for job in jobs * min(len(jobs), 2):
            if self.graphs.lacks(*job):
                with self._rehearsing() as undo:
                    self.graphs.capture(*job, undo=undo)

    @contextmanager
    def _rehearsing(self) -> Iterator[Callable[[], None]]:
        """Updates are skipped inside. Gives a function that undoes all else that a step does."""
        steps = self.model.caption_steps.clone()

        def undo() -> None:
            self._sums.zero_()
            self.model.caption_steps.copy_(steps)
            self.undo_statistics()

        self._rehearsal.fill_(1)
        try:
            yield undo
        finally:
            self._rehearsal.zero_()
            undo()

    def _whole_step(self, batch: TrainingBatch) -> tuple[Tensor, Tensor, Tensor]:
        self._pass(batch)
        return self._update(self._rehearsal[None])

    def _part(self, batch: TrainingBatch) -> tuple[Tensor, Tensor] | None:
        """One pass of several. What it returns is for the check of its first replay."""
        self._pass(batch)
        return (self._losses.clone(), self._gradient_norm()) if self.graphed else None

    def _gradient_norm(self) -> Tensor:
        return torch.linalg.vector_norm(self._sums[:-MAX_LOSSES])

    def _pass(self, batch: TrainingBatch) -> None:
        for parameter, grad in zip(self._parameters, self._grads, strict=True):
            parameter.grad = grad
        try:
            losses, regions = self.model.training_regions(batch)
        except FloatingPointError:  # how Detectron2's RPN reports non-finite proposals
            self._losses.fill_(torch.nan)
            return
        total = sum(loss.float() for loss in losses.values()) * self._weight
        if self._heads_graphed:
            of_heads, carried = self._replay_heads(regions, batch.targets)
        else:
            of_heads = self.model.head_losses(regions, batch.targets)
            carried = sum(loss.float() for loss in of_heads.values()) * self._weight
        if torch.is_tensor(total := total + carried) and total.requires_grad:
            self._backward(total)
        losses |= of_heads
        self.loss_names = list(losses)
        values = torch.stack([loss.detach().float() for loss in losses.values()]) * self._weight
        self._losses[: len(values)] += values

    def _backward(self, total: Tensor) -> None:
        """Add the gradients to the buffer. A graph adds them all at once, not one kernel each."""
        if not self.graphed:
            total.backward()
            return
        for parameter in self._parameters:
            parameter.grad = None
        total.backward()
        sums, grads = [], []
        for parameter, own in zip(self._parameters, self._grads, strict=True):
            if parameter.grad is not None:
                sums.append(own)
                grads.append(parameter.grad)
            parameter.grad = own
        if grads:
            torch._foreach_add_(sums, grads)

    def _replay_heads(self, regions: Regions, targets: CaptionTargets) -> tuple[Losses, Any]:
        """The heads' losses, and a term whose backward pass hands on their input's gradients."""
        args = tree_map_only(Tensor, Tensor.detach, regions), targets
        self.graphs.capture(self._head_gradients, *args)
        losses, (of_features, of_grid, *grads) = self.graphs.replay(self._head_gradients, *args)
        torch._foreach_add_([parameter.grad for parameter in self._head_parameters], grads)
        return losses, (regions.features * of_features).sum() + (regions.grid * of_grid).sum()

    def _head_gradients(self, regions: Regions, targets: CaptionTargets) -> tuple[Losses, Any]:
        """Without side effects, so it can be captured in the middle of an accumulation."""
        inputs = [x.detach().requires_grad_() for x in (regions.features, regions.grid)]
        regions = regions._replace(features=inputs[0], grid=inputs[1])
        losses = self.model.head_losses(regions, targets)
        total = torch.stack([loss.float() for loss in losses.values()]).sum() * self._weight
        inputs += self._head_parameters
        grads = torch.autograd.grad(total, inputs, allow_unused=True, materialize_grads=True)
        return {name: loss.detach() for name, loss in losses.items()}, grads

    def _update(self, rehearsal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The losses, the skip flag, and the gradients' norm, by which a replay is checked."""
        losses, norm = self._losses.clone(), self._gradient_norm()
        skip = torch.maximum(rehearsal[0], (~(norm + losses.sum()).isfinite()).float())
        if isinstance(self.optimizer, JointOptimizer):
            self.optimizer.step(skip=skip)
        elif not skip:
            self.optimizer.step()
        self._sums.zero_()
        return losses, skip, norm
