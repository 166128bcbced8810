"""detcap's side of the benchmark: what the config runs by default, whole and stage by stage."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import MapDataset
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from detcap.batching.images import Input, pad_images
from detcap.data.mapper import CaptionMapper
from detcap.engine.solver import JointOptimizer, build_optimizer
from detcap.engine.step import TrainingStep
from detcap.modeling.detectors.rcnn import fixed
from detcap.modeling.meta_arch import CaptionRCNN
from detcap.runtime.graphs import GraphCache, to_device

from .timing import median_ms
from .workload import encode_requests, make_inputs


class Tuned:
    """A model on its default path."""

    def __init__(self, cfg: CfgNode, weights: dict[str, Tensor]) -> None:
        self.cfg = cfg
        self.model = model = CaptionRCNN(cfg).to(cfg.MODEL.DEVICE).eval()
        model.load_state_dict(weights)
        self.graphs = model.graphs
        self.graphs.patience = 0
        self._graphed = model.execution.uses_graphs(model.device)
        use_fixed, reason = model.choose_path(training=False, graphs=self._graphed)
        if not use_fixed:
            raise ValueError(f"the benchmark times the fixed-shape path, but {reason}")
        self._step: TrainingStep | None = None

    def inference(self, inputs: list[Input]) -> Callable[[], Any]:
        """A function that takes these inputs to caption ids."""
        model, shape = self.model, self.model.padding.batch_shape(inputs)
        requests = encode_requests(model, inputs, model.device)

        @torch.no_grad()
        def run() -> Any:
            with model.execution.autocast(model.device, training=False):
                model.inference.refresh()
                return model.inference.run_fixed(*pad_images(inputs, shape, model.device), requests)

        return run

    def training(self, inputs: list[Input]) -> Callable[[], Any]:
        """A function that makes one update on these inputs."""
        model = self.model.train()
        step = self._step = self._step or TrainingStep(model, build_optimizer(self.cfg, model))
        self.graphs = step.graphs
        batch = to_device(model.make_batch(inputs, step.fixed), model.device)

        def run() -> None:
            if step([batch], 0)[1].item():
                raise RuntimeError("a training step was not finite")

        return run

    @torch.no_grad()
    def inference_stages(self, inputs: list[Input], repeats: int) -> dict[str, float]:
        """Milliseconds of each stage of inference, timed alone."""
        model, times = self.model, {}
        rpn, heads = model.proposal_generator, model.roi_heads
        images, sizes = pad_images(inputs, model.padding.batch_shape(inputs), model.device)
        requests = encode_requests(model, inputs, model.device)

        def stage(name: str, function: Callable[[], Any]) -> Any:
            times[name] = self._time_alone(function, repeats)
            return function()

        with (
            model.execution.autocast(model.device, training=False),
            model.inference.kernels(),
        ):
            maps = stage("backbone", lambda: model.features(images, sizes))
            boxes, valid = stage("proposals", lambda: fixed.propose(rpn, maps, sizes))
            outputs = stage("box head", lambda: fixed.box_outputs(heads, maps, boxes))
            args: Any = (
                heads.box_predictor,
                *outputs,
                boxes,
                valid,
                sizes,
                model.execution.nms_candidates,
            )
            found, _ = stage("final NMS", lambda: fixed.select_detections(*args))
            eager = not self._graphed
            stage("captions", lambda: model.branch.search(maps, found, sizes, requests, eager))
        return times

    def training_stages(self, inputs: list[Input], repeats: int) -> dict[str, float]:
        """Milliseconds of each stage of a training step, timed alone."""
        model, step = self.model, self._step
        assert step is not None and isinstance(step.optimizer, JointOptimizer)
        optimizer = step.optimizer
        batch = to_device(model.make_batch(inputs, step.fixed), model.device)

        def forward() -> Tensor:
            return torch.stack([loss.float() for loss in model.losses(batch).values()]).sum()

        alone = self._time_alone(lambda: forward().detach(), repeats)
        both = self._time_alone(lambda: forward().backward(), repeats)
        skip = torch.zeros((), device=model.device)
        update = self._time_alone(lambda: optimizer.step(skip=skip), repeats)
        return {"forward": alone, "backward": both - alone, "update": update}

    def photos_per_second(self, batch: int, count: int) -> float:
        """From 640x427 JPEG files to `Caption` objects, with the config's loader workers."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "photo.jpg")
            image = make_inputs(1, (427, 640), torch.device("cpu"))[0]["image"]
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(path, quality=90)
            records = [{"file_name": str(path)}] * batch * (count + 1)
            loader = DataLoader(
                MapDataset(records, CaptionMapper(self.cfg, is_train=False)),
                batch,
                num_workers=self.cfg.DATALOADER.NUM_WORKERS if self._graphed else 0,
                collate_fn=list,
            )
            marks = [time.perf_counter() for inputs in loader if self.model(inputs)]
        return batch * count / (marks[-1] - marks[0])  # the first batch warms up

    def _time_alone(self, function: Callable[[], Any], repeats: int) -> float:
        if not self._graphed:
            return median_ms(function, self.model.device, repeats)
        graphs, nothing = GraphCache(), torch.zeros(1, device=self.model.device)

        def stage(_: Tensor) -> None:
            function()

        graphs.capture(stage, nothing)
        if graphs.failure:
            raise RuntimeError(f"no CUDA graph for a stage, because {graphs.failure}")
        return median_ms(lambda: graphs.replay(stage, nothing), self.model.device, repeats)
