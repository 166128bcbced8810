"""The host's side of inference: from input dicts to outputs, around `CaptionModel.predict`."""

import copy
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..batching import detections
from ..batching.images import Input, Size, image_sizes, pad_images
from ..batching.requests import Request
from ..batching.scene import Scene
from ..batching.searches import Searches
from ..runtime.graphs import GraphCache, making_room, to_device
from ..runtime.int8.engine import Int8
from ..runtime.memory import FOR_INFERENCE, explain_out_of_memory
from ..runtime.precision import Overflow, refuse_nan, watching
from ..structures import Maps, PaddedDetections, Precomputed, Regions, Requests
from .branch import CaptionIds
from .heads.base import as_read
from .scoring import Scorer

if TYPE_CHECKING:
    from .base import CaptionModel

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class InferenceState:
    """What a model keeps from one call to the next."""

    graphs: GraphCache = field(default_factory=GraphCache)
    path_counts: Counter[str] = field(default_factory=Counter)
    """Batches by path: "fixed", "stock", or "fallback" from the one to the other."""
    overflows: int = 0
    """Batches that were redone in fp32."""
    int8: Int8 | None = None


class _Batch(NamedTuple):
    """Inputs of one padded shape."""

    inputs: list[Input]
    requests: list[Request]
    searches: Searches
    shape: Size


class Inference:
    """Runs a model: groups inputs by shape, picks the path and precision, and replays graphs."""

    def __init__(self, model: "CaptionModel") -> None:
        self.model, self.state, self.device = model, model.inference_state, model.device
        self.branch, self.execution = model.branch, model.execution

    @torch.no_grad()
    def __call__(
        self, inputs: Sequence[Input], requests: Sequence[Request], searches: Searches
    ) -> list[dict[str, Any]]:
        """Each input's "instances" and "captions"."""
        self._calibrate(inputs)
        graphs = self.execution.uses_graphs(self.device)
        fixed, reason = self.model.choose_path(training=False, graphs=graphs)
        groups, together = self.model.padding.group(inputs), {(0, 0): list(range(len(inputs)))}
        if inputs and "precomputed" in inputs[0]:
            fixed, reason, groups = False, "detections come with the inputs", together
        elif inputs and self._needs_no_detector(requests):
            fixed, reason, groups = False, "boxes are given, and the heads see no pixels", together
        elif self.model.on_demand and any(r.given is not None for r in requests):
            fixed, reason = False, "boxes are given, so the detector is left out"
        if not self.state.path_counts:
            path = "fixed-shape" if fixed else "stock"
            logger.info("Inference takes the %s path: %s", path, reason)

        outputs: dict[int, dict[str, Any]] = {}
        for shape, rows in _split(groups, self.branch.images_per_search(requests, searches)):
            batch = _Batch([inputs[i] for i in rows], [requests[i] for i in rows], searches, shape)
            work = functools.partial(self._fixed_or_stock, batch, fixed)
            path, instances, ids = self._in_precision(work, len(rows), shape)
            self.state.path_counts[path] += 1
            outputs |= zip(rows, self.branch.decode(batch.requests, instances, ids), strict=True)
        return [outputs[i] for i in range(len(inputs))]

    def run_fixed(
        self, images: Tensor, sizes: Tensor, requests: Requests, count: int | None = None
    ) -> tuple[PaddedDetections, CaptionIds, Tensor]:
        """`CaptionModel.predict` in the fastest way that the device has.

        Args:
            images, sizes, requests: as in `predict`.
            count: how many of the images matter; the others fill up the batch of a graph.
        """

        def eager() -> tuple[PaddedDetections, CaptionIds, Tensor]:
            needed = tree_map_only(Tensor, lambda x: x[:count], (images, sizes, requests))
            with self.kernels():
                return self.model.predict(needed[0], needed[1], needed[2], eager=True)

        return self._graph_or_eager(self.model.predict, images, sizes, requests, eager=eager)

    @torch.no_grad()
    def detect_alone(self, item: Input) -> Precomputed:
        """One image's detections and feature map, as the feature cache keeps them."""
        shape = self.model.padding.batch_shape([item])

        def detect() -> tuple[Maps, list[Instances]]:
            with self.kernels():
                return self._detect_stock([item], shape)

        features, (found,) = self._in_precision(detect, 1, shape)
        level = self.branch.region_pooler.in_feature
        return Precomputed(features[level][0] if level else torch.zeros(0, 1, 1), found)

    @torch.no_grad()
    def examine(
        self, item: Input, request: Request, searches: Searches, texts: Sequence[str] | None
    ) -> dict[str, Any]:
        """Score the heads' own captions word by word, or else `texts`. It runs eagerly."""
        branch, shape = self.branch, self.model.padding.batch_shape([item])
        branch.images_per_search([request], searches)  # refuses a search that is too large
        self._calibrate([item])

        def work() -> dict[str, Any]:
            with self.kernels():
                batch = _Batch([item], [request], searches, shape)
                (found,), regions, requests = self._regions(batch, eager=True)
                asked = requests if texts is None else requests._replace(searches=())
                ids = to_device(self.model.run_heads(regions, asked, eager=True), "cpu")
                scene = Scene.build(request, copy.deepcopy(found), ids.regions[0], ids.picked[0])
                (output,) = branch.decode([request], [found], ids)
                written, output["captions"] = output["captions"], []
                for name, _ in searches:
                    head, read = branch.caption_heads[name], as_read(regions, requests)
                    scorer = Scorer(name, head, branch.language, read, scene)
                    own = [caption for caption in written if caption.head == name]
                    if texts is None:
                        output["captions"] += scorer.explain(own)
                    else:
                        mine = tree_map_only(Tensor, lambda x: x[0], ids)
                        output["captions"] += [branch.rate(x, mine) for x in scorer.score(texts)]
                return output

        return self._in_precision(work, 1, shape)

    def refresh(self) -> None:
        """Bring the detector's copies of its weights up to date, in the current precision."""
        if self.model.refresh(self.device):
            self.state.graphs.clear()

    def kernels(self) -> AbstractContextManager:
        """A context with the fastest kernels for eager work in the model's precision."""
        int8 = self.execution.uses_int8(self.device)
        return self.int8.kernels() if int8 else self.execution.kernels(self.device)

    @property
    def int8(self) -> Int8:
        if self.state.int8 is None:
            detect = functools.partial(_detect_one, self.model)
            self.state.int8 = Int8(detect, self.execution.calibration)
        return self.state.int8

    @property
    def overflows(self) -> int:
        return self.state.overflows

    def _calibrate(self, inputs: Sequence[Input]) -> None:
        if self.execution.uses_int8(self.device):
            self.execution.calibration.observe(inputs)

    def _graph_or_eager(self, function: Callable[..., T], *args: Any, eager: Callable[[], T]) -> T:
        if not self.execution.uses_graphs(self.device):
            return eager()
        self.state.graphs.watch(self.model, self.execution)
        return self.state.graphs.run(function, *args, eager=eager)

    def _in_precision(self, work: Callable[[], T], count: int, shape: Size) -> T:
        """Do a batch's work in the model's precision, and again in fp32 if that overflows."""
        batch = f"a batch of {count}" + f" at {shape[0]}x{shape[1]} pixels" * all(shape)

        def attempt() -> T:
            self.refresh()
            return work()

        with explain_out_of_memory(batch, FOR_INFERENCE):
            with suppress(Overflow), self.execution.autocast(self.device, training=False):
                return making_room(self.device, attempt)
            self.state.overflows += 1
            if math.log10(self.overflows).is_integer():
                logger.warning(
                    "A batch overflowed fp16 and is redone in fp32 (%d so far). If that is "
                    "common, set MODEL.CAPTION.PRECISION to bf16 or fp32.",
                    self.overflows,
                )
            with torch.autocast(self.device.type, enabled=False):
                return making_room(self.device, attempt)

    def _fixed_or_stock(
        self, batch: _Batch, fixed: bool
    ) -> tuple[str, list[Instances], CaptionIds]:
        if fixed and (result := self._fixed(batch)):
            return "fixed", *result
        return "fallback" if fixed else "stock", *self._stock(batch)

    def _needs_no_detector(self, requests: Sequence[Request]) -> bool:
        given = all(request.given is not None for request in requests)
        return given and not self.branch.region_pooler.in_feature

    def _fixed(self, batch: _Batch) -> tuple[list[Instances], CaptionIds] | None:
        """None if an image has more boxes than the final NMS holds."""
        (inputs, requests, searches, shape), device = batch, self.device
        # Batches are filled up to a power of two, which bounds the number of graphs.
        spare = 2 ** (len(inputs) - 1).bit_length() - len(inputs)
        spare *= self.execution.uses_graphs(device)
        images, sizes = pad_images(inputs + inputs[-1:] * spare, shape, device)
        encoded = to_device(self.branch.encode(requests + requests[-1:] * spare, searches), device)
        found, ids, too_many = self.run_fixed(images, sizes, encoded, len(inputs))
        ids = to_device(ids, "cpu")
        refuse_nan((found.scores, ids), device)
        if too_many.any():
            return None
        return detections.to_instances(found, image_sizes(inputs)), ids

    def _stock(self, batch: _Batch) -> tuple[list[Instances], CaptionIds]:
        with self.kernels():
            graphs = self.execution.uses_graphs(self.device)
            instances, regions, requests = self._regions(batch, eager=not graphs)
            # Regions have one shape whatever the image's, so the heads need few graphs.
            eager = functools.partial(self.model.run_heads, regions, requests, eager=True)
            ids = self._graph_or_eager(self.branch.run_heads, regions, requests, eager=eager)
        ids = to_device(ids, "cpu")
        refuse_nan(ids, self.device)
        return instances, ids

    def _regions(self, batch: _Batch, eager: bool) -> tuple[list[Instances], Regions, Requests]:
        features, detected = self._detect(batch)
        # Copies, since the boxes are rescaled in place.
        instances = [
            (found if r.given is None else copy.deepcopy(r.given)).to(self.device)
            for r, found in zip(batch.requests, detected, strict=True)
        ]
        sizes = torch.tensor(image_sizes(batch.inputs), device=self.device)
        encoded = to_device(self.branch.encode(batch.requests, batch.searches), self.device)
        found = detections.from_instances(instances)
        return instances, *self.branch.regions(features, found, sizes, encoded, eager)

    def _detect(self, batch: _Batch) -> tuple[Maps, Sequence[Any]]:
        if "precomputed" not in batch.inputs[0]:
            if self._needs_no_detector(batch.requests):
                return {}, [None] * len(batch.inputs)
            return self._detect_stock(batch.inputs, batch.shape)
        stored = [item["precomputed"] for item in batch.inputs]
        level, maps = self.branch.region_pooler.in_feature, [x.feature for x in stored]
        features = {}
        if level and any(x is not None for x in maps):
            features[level] = detections.stack_maps(maps).to(self.device).float()
        return features, [copy.deepcopy(x.instances) for x in stored]

    def _detect_stock(self, inputs: list[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        with watching(self.device) as watch:
            try:
                maps, instances = self.model.detect(inputs, shape)
                if self.model.encoder is not None:
                    maps = maps | self.model.encoder_maps(*pad_images(inputs, shape, self.device))
                return maps, instances
            finally:  # in place of whatever error the infinities may have caused
                refuse_nan(watch.mark(torch.zeros(())), self.device)


def _split(groups: dict[Size, list[int]], most: int) -> Iterator[tuple[Size, list[int]]]:
    most = 2 ** (most.bit_length() - 1)  # a graph's batch is filled up to a power of two
    for shape, rows in groups.items():
        for start in range(0, len(rows), most):
            yield shape, rows[start : start + most]


def _detect_one(model: "CaptionModel", item: Input) -> None:
    model.detect([item], model.padding.batch_shape([item]))
