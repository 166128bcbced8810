"""The checks that run a whole model."""

from collections import Counter
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Instances
from detectron2.utils.events import EventStorage
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode

from ..batching.images import pad_images
from ..engine import solver
from ..engine.step import TrainingStep
from ..runtime.compare import first_difference
from ..runtime.execution import Execution
from ..runtime.graphs import GraphCache, to_device
from . import Failed, Skipped
from .sample import picture, small_config, small_model

BATCHES = 4
# Two shapes take turns, since their graphs share memory.
SIZES = [(96, 128), (128, 96)] * (BATCHES // 2)
# Adam turns rounding noise in a near-zero gradient into a whole step.
UPDATE_TOLERANCE = 0.2


def check_detector(device: torch.device) -> str:
    """Check that the fixed-shape path finds the boxes of stock Detectron2."""
    cfg = small_config(device, DETECTOR_PATH="fixed", PRECISION="fp32")
    model, stock = small_model(cfg), GeneralizedRCNN(cfg).to(device).eval()
    weights, count = model.state_dict(), 0
    stock.load_state_dict({key: weights[key] for key in stock.state_dict()})
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for seed, size in enumerate(SIZES):
            item = {"image": picture(seed, size)["image"]}
            ours, theirs = (_rows(x([item])[0]["instances"]) for x in (model, stock))
            if len(ours) != len(theirs) or not len(ours):
                raise Failed(f"{len(ours)} detections, and Detectron2 has {len(theirs)}")
            # Near-equal scores may swap places, so each box is held to the nearest.
            distance = (ours[:, None] - theirs).abs().amax(-1)
            if not (worst := max(distance.amin(0).max(), distance.amin(1).max())) < 0.05:
                raise Failed(f"a box, class or score (in %) is {worst:.3g} from Detectron2's")
            count += len(ours)
    if set(model.path_counts) != {"fixed"}:
        raise Failed(f"the paths taken were {dict(model.path_counts)}")
    return f"{count} detections on {BATCHES} pictures equal Detectron2's, in fp32"


@torch.no_grad()
def check_inference_graph(device: torch.device) -> str:
    """Check that replays on new inputs equal eager runs, with one graph launch a batch."""
    _require_graphs(device)
    model = small_model(small_config(device))
    model.graphs.patience = 0
    for size in SIZES[:2]:
        model([picture(0, size), picture(1, size)])
    _require_captured(model.graphs, 2)
    for seed, size in enumerate(SIZES, 1):
        inputs = [picture(2 * seed, size), picture(2 * seed + 1, (size[0] - 5, size[1] - 3))]
        before = model.graphs.replays
        with _Operators() as seen:
            model(inputs)
        eager = [name for name in seen.names if "conv" in name or name.endswith("mm")]
        if (launches := model.graphs.replays - before) != 1 or eager:
            raise Failed(f"a batch took {launches} graph launches, and ran {eager} outside them")

        requests = model.branch.encode([model.branch.request_encoder.read(x) for x in inputs])
        args = *pad_images(inputs, size, device), to_device(requests, device)
        with model.execution.autocast(device, training=False):
            results = model.inference.run_fixed(*args), model.predict(*args)
        if difference := first_difference(*results, 1e-3, 1e-3):
            raise Failed(f"a replay differs from the eager run: {difference}")
    _require_captured(model.graphs, 2)
    return _on_a_gpu(device, f"{BATCHES} new batches equal eager ones, in one graph launch each")


def check_training_graph(device: torch.device) -> str:
    """Check that replayed steps give the losses and weight updates of eager ones."""
    _require_graphs(device)
    graphed, eager = _Training(device, graphs=True), _Training(device, graphs=False)
    with EventStorage():
        for i in range(BATCHES):
            # From equal weights each time, since rounding would soon change which boxes are drawn.
            eager.model.load_state_dict(graphed.model.state_dict())
            (losses, updates), (their_losses, their_updates) = graphed.advance(i), eager.advance(i)
            if difference := first_difference(losses, their_losses):
                raise Failed(f"the losses of step {i + 1} differ from eager ones: {difference}")
            for name, expected in their_updates.items():
                if not (error := (updates[name] - expected).norm() / expected.norm()) < (
                    UPDATE_TOLERANCE
                ):
                    raise Failed(f"step {i + 1} moves the {name} weights {error:.0%} off")
    _require_captured(graphed.step.graphs, 2)
    if (launches := graphed.step.graphs.replays) != BATCHES:
        raise Failed(f"{BATCHES} steps took {launches} graph launches")
    return _on_a_gpu(device, f"{BATCHES} replayed steps give the eager losses and weights")


class _Training:
    def __init__(self, device: torch.device, graphs: bool) -> None:
        cfg = small_config(device, DETECTOR_PATH="fixed", CUDA_GRAPH=graphs)
        self.model = small_model(cfg).train()
        self.optimizer = solver.build_optimizer(cfg, self.model)
        self.scheduler = solver.build_lr_scheduler(cfg, self.optimizer)
        self.step = TrainingStep(self.model, self.optimizer)

    def advance(self, i: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """One step's losses, and how it moved the weights of each optimiser."""
        batch = self.model.make_batch([picture(2 * i + k, SIZES[i]) for k in (0, 1)], True)
        before = self._weights()
        torch.manual_seed(i)
        losses, skipped = self.step([to_device(batch, self.model.device)], i)
        if skipped.item():
            raise Failed(f"step {i + 1} has a loss or gradient that is not finite")
        self.scheduler.step()
        moved = {name: x - before[name] for name, x in self._weights().items()}
        return dict(zip(self.step.loss_names, losses, strict=False)), moved

    def _weights(self) -> dict[str, Tensor]:
        return {
            name: parameters_to_vector(
                p.detach().contiguous() for group in part.param_groups for p in group["params"]
            )
            for name, part in self.optimizer.optimizers.items()
        }


class _Operators(TorchDispatchMode):
    """Counts what Python launches, which a graph's kernels are not."""

    def __init__(self) -> None:
        super().__init__()
        self.names: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def _rows(found: Instances) -> Tensor:
    extra = torch.stack([found.pred_classes.float(), 100 * found.scores], 1)
    return torch.cat([found.pred_boxes.tensor, extra], 1)


def _require_graphs(device: torch.device) -> None:
    if not Execution().uses_graphs(device):
        raise Skipped("CUDA graphs need a GPU")


def _require_captured(graphs: GraphCache, count: int) -> None:
    if graphs.failure or len(graphs) != count:
        raise Failed(graphs.failure or f"{count} shapes made {len(graphs)} graphs")


def _on_a_gpu(device: torch.device, detail: str) -> str:
    if device.type != "cuda":
        raise Skipped(f"only emulated: {detail}")
    return detail
