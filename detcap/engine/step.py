"""One weight update: forward, backward, the sum over processes, and the optimiser."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from detectron2.layers import NaiveSyncBatchNorm
from detectron2.utils import comm
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ..batching.images import round_up
from ..batching.training import StockInputs, TrainingBatch
from ..modeling.base import CaptionModel
from ..runtime.graphs import GraphCache
from ..structures import CaptionTargets, Losses, Regions
from .solver import JointOptimizer

logger = logging.getLogger(__name__)

MAX_LOSSES = 64
_REPORT = MAX_LOSSES + 5  # then the model's four `region_counts`, and the gradients' norm

Batch = TrainingBatch | StockInputs
"""Tensors for the model's `losses`, or the dicts themselves for a subclass's own `forward`."""


class TrainingStep:
    """Updates a model's weights on a batch, through CUDA graphs where the device has them.

    On one GPU and without accumulation, all of it is one graph replay. Otherwise each pass is a
    replay and so is the update. The all-reduce between them stays outside, because processes replay
    different shapes and NCCL needs them to replay alike. On the stock path, only the heads' forward
    and backward pass is a replay.

    A subclass's own `losses` is captured like any other. Its own `forward` takes dicts, which no
    graph can, so that runs eagerly.

    Args:
        model: its weights that need gradients are trained.
        optimizer: only a `JointOptimizer` can be part of a graph.
        passes: the forward and backward passes whose gradients make one update.
    """

    def __init__(self, model: CaptionModel, optimizer: Optimizer, passes: int = 1) -> None:
        self.model = model
        self.optimizer = optimizer
        self.passes = passes
        self.graphs = GraphCache()
        self._autocast = partial(model.execution.autocast, model.device, training=True)
        self.loss_names: list[str] = []
        self._world = comm.get_world_size()
        self._weight = 1 / (passes * self._world)
        self._capturable_update = isinstance(optimizer, JointOptimizer)
        self._one_graph = self._capturable_update and passes == self._world == 1

        hooked = bool(model._forward_hooks or model._forward_pre_hooks)
        self.calls_forward = hooked or _overrides(model, "forward")
        graphs = model.trains_in_graphs and not self.calls_forward
        self.fixed, reason = model.choose_path(training=True, graphs=graphs)
        self.graphed = graphs and self.fixed
        self._heads_graphed = graphs and not self.fixed and not _overrides(model, "losses")
        if self.calls_forward:
            reason = f"{type(model).__name__} has a `forward` or forward hooks of its own"
        norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        synced = any(isinstance(m, nn.SyncBatchNorm | NaiveSyncBatchNorm) for m in norms)
        if synced and self._world > 1:
            self.graphed, reason = False, "SyncBN makes processes talk within a pass"
        path = "fixed-shape" if self.fixed else "stock"
        dtype = model.execution.dtype(model.device, training=True)
        how = "with CUDA graphs" if self.graphed else "without CUDA graphs"
        how = "with CUDA graphs for the heads" if self._heads_graphed else how
        logger.info("Training takes the %s path in %s, %s: %s", path, dtype, how, reason)
        self._statistics = [buffer for norm in norms for buffer in norm.buffers()]

        # Gradients and the report share one buffer: one address for all graphs, one all-reduce,
        # and one test for finiteness on which all processes agree.
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._head_parameters = [p for p in model.caption_heads.parameters() if p.requires_grad]
        sizes = [round_up(p.numel(), 64) for p in self._parameters]
        self._sums = torch.zeros(sum(sizes) + _REPORT, device=model.device)
        *parts, self._report = self._sums.split([*sizes, _REPORT])
        self._grads = [
            part[: p.numel()].as_strided(p.shape, p.stride())
            for p, part in zip(self._parameters, parts, strict=True)
        ]
        self._rehearsal = torch.zeros(1, device=model.device)  # 1 while updates are to be skipped
        self._zero = torch.zeros((), device=model.device)
        self._saved_statistics: list[Tensor] = []

    def __call__(self, batches: Sequence[Batch], iteration: int) -> tuple[Tensor, Tensor]:
        """Enqueue an update. Returns tensors: a report for `read`, and 1 if it was skipped."""
        self._prepare()
        self.model.caption_steps.fill_(iteration)
        if self.graphed:
            self._capture(batches)
        if self._one_graph:
            return self.graphs.replay(self._whole_step, batches[0])
        for batch in batches:
            self.graphs.replay(self._partial_pass, batch)
        if self._world > 1:
            distributed.all_reduce(self._sums)
        return self.graphs.replay(self._update, self._rehearsal)

    def read(self, report: Sequence[float]) -> tuple[dict[str, float], dict[str, float]]:
        """A step's losses and its other statistics, by name."""
        images, regions, names, grounded, norm = report[MAX_LOSSES:]
        statistics = {"grad_norm": norm}
        if images:
            statistics["regions_per_image"] = regions / images
        if names:
            statistics["slots_with_region"] = grounded / names
        return dict(zip(self.loss_names, report, strict=False)), statistics

    def undo_statistics(self) -> None:
        """Take the last step out of the running means of batch norms."""
        for buffer, before in zip(self._statistics, self._saved_statistics, strict=True):
            buffer.copy_(before)

    def rehearse(self, batch: Batch) -> None:
        """Run a batch, and capture its shape, without changing the model."""
        self._prepare()
        if self.graphed:
            self._capture([batch])
        if not self.graphed or not self.graphs:
            with self._rehearsing():
                self._whole_step(batch)

    def _prepare(self) -> None:
        model = self.model
        model.refresh_for_training()
        if self.graphed:
            self.graphs.watch(model, model.execution)
        else:
            self.graphs.watch(model.branch, model.execution)
            model.graphs.free()  # an eager pass cannot use the memory of an evaluation's graphs
        self._saved_statistics = [buffer.clone() for buffer in self._statistics]
        if isinstance(self.optimizer, JointOptimizer):
            self.optimizer.upload_rates()

    def _capture(self, batches: Sequence[Batch]) -> None:
        function = self._whole_step if self._one_graph else self._partial_pass
        jobs: list[tuple] = [(function, batch) for batch in batches]
        if self._capturable_update and not self._one_graph:
            jobs.append((self._update, torch.ones_like(self._rehearsal)))
        # A capture that runs out of memory frees the others' graphs, which a second round restores.
        for job in jobs * min(len(jobs), 2):
            if self.graphs.needs_capture(*job):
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

    def _whole_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self._pass(batch)
        return self._update(self._rehearsal)

    def _partial_pass(self, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """One pass of several. What it returns is for the check of its first replay."""
        self._pass(batch)
        return (self._report.clone(), self._gradient_norm()) if self.graphed else None

    def _gradient_norm(self) -> Tensor:
        return torch.linalg.vector_norm(self._sums[:-_REPORT])

    def _pass(self, batch: Batch) -> None:
        for parameter, grad in zip(self._parameters, self._grads, strict=True):
            parameter.grad = grad
        try:
            losses, total = self._forward(batch)
        except FloatingPointError:  # how Detectron2's RPN reports non-finite proposals
            self._report.fill_(torch.nan)
            return
        if total.requires_grad:
            self._backward(total * self._weight)
        self.loss_names += [name for name in losses if name not in self.loss_names]
        values = _stacked(losses.get(name, self._zero).detach() for name in self.loss_names)
        self._report[: len(values)].add_(values, alpha=self._weight)
        self._report[MAX_LOSSES:-1].add_(self.model.region_counts)

    def _forward(self, batch: Batch) -> tuple[Losses, Tensor]:
        """The losses, and a term whose backward pass gives the gradients that are still due."""
        if isinstance(batch, StockInputs):
            losses = self.model(batch.inputs)
        elif not self._heads_graphed:
            losses = self.model.losses(batch)
        else:
            with self._autocast():
                losses, features, found = self.model.run_detector(batch)
                regions = self.model.pool_regions(features, found, batch)
            of_heads, carried = self._replay_heads(regions, batch.targets)
            return losses | of_heads, _stacked([*losses.values(), carried]).sum()
        return losses, _stacked(losses.values()).sum()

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
        sums: Any = [parameter.grad for parameter in self._head_parameters]
        torch._foreach_add_(sums, grads, alpha=self._weight)
        return losses, (regions.features * of_features).sum() + (regions.grid * of_grid).sum()

    def _head_gradients(self, regions: Regions, targets: CaptionTargets) -> tuple[Losses, Any]:
        """Without side effects, so it can be captured in the middle of an accumulation."""
        inputs = [x.detach().requires_grad_() for x in (regions.features, regions.grid)]
        regions = regions._replace(features=inputs[0], grid=inputs[1])
        with self._autocast():
            losses = self.model.branch.losses(regions, targets)
        total = _stacked(losses.values()).sum()
        inputs += self._head_parameters
        grads = torch.autograd.grad(total, inputs, allow_unused=True, materialize_grads=True)
        return {name: loss.detach() for name, loss in losses.items()}, grads

    def _update(self, rehearsal: Tensor) -> tuple[Tensor, Tensor]:
        """The report, and 1 if the update is skipped."""
        report = torch.cat([self._report[:-1], self._gradient_norm()[None]])
        skip = torch.maximum(rehearsal[0], (~report.sum().isfinite()).float())
        with _without_frozen(self.optimizer):
            if isinstance(self.optimizer, JointOptimizer):
                self.optimizer.step(skip=skip)
            elif not skip:
                self.optimizer.step()
        self._sums.zero_()
        return report, skip


@contextmanager
def _without_frozen(optimizer: Optimizer) -> Iterator[None]:
    """Hide the weights that were frozen during a run, on which Detectron2's clipping fails."""
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    for group, parameters in groups:
        group["params"] = [x for x in parameters if x.grad is not None]
    try:
        yield
    finally:
        for group, parameters in groups:
            group["params"] = parameters


def _stacked(losses: Iterable[Tensor]) -> Tensor:
    return torch.stack([loss.float().reshape(()) for loss in losses])


def _overrides(model: CaptionModel, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(CaptionModel, method)
