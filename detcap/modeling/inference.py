"""Running a detector and a branch on a batch, by the fastest path that gives the right result."""

import copy
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..batching import detections
from ..batching.images import Input, Size, image_sizes, pad_images
from ..batching.requests import Request
from ..batching.scene import Scene
from ..batching.searches import Searches
from ..runtime.execution import Execution
from ..runtime.graphs import GraphCache, to_device
from ..runtime.int8.engine import Int8
from ..runtime.memory import FOR_INFERENCE, explain_out_of_memory
from ..runtime.overflow import Overflow, refuse_nan, watching
from ..structures import Maps, PaddedDetections, Precomputed, Regions, Requests
from .branch import CaptionBranch, CaptionIds
from .detectors import Detector
from .heads.base import as_read
from .scoring import Scorer

logger = logging.getLogger(__name__)

T = TypeVar("T")


def _detect_one(detector: Detector, item: Input) -> None:
    detector.detect([item], detector.padding.batch_shape([item]))


class Inference:
    """The host's side of inference, and the CUDA graphs that it replays."""

    def __init__(self, detector: Detector, branch: CaptionBranch, execution: Execution) -> None:
        self.detector = detector
        self.branch = branch
        self.execution = execution
        self.graphs = GraphCache()
        # Batches by path: "fixed", "stock", or "fallback" from the one to the other.
        self.path_counts: Counter[str] = Counter()
        self.overflows = 0  # batches that were redone in fp32
        self.int8 = Int8(functools.partial(_detect_one, detector), execution.calibration)

    @torch.no_grad()
    def __call__(
        self,
        inputs: Sequence[Input],
        requests: Sequence[Request],
        searches: Searches,
        device: torch.device,
    ) -> list[dict[str, Any]]:
        """Each input's "instances" and "captions"."""
        graphs = self.execution.uses_graphs(device)
        fixed, reason = self.choose_path(training=False, graphs=graphs)
        groups, together = self.detector.padding.group(inputs), {(0, 0): list(range(len(inputs)))}
        if inputs and "precomputed" in inputs[0]:
            fixed, reason, groups = False, "detections come with the inputs", together
        elif inputs and self._needs_no_detector(requests):
            fixed, reason, groups = False, "boxes are given, and the heads see no pixels", together
        elif self.detector.on_demand and any(r.given is not None for r in requests):
            fixed, reason = False, "boxes are given, so the detector is left out"
        if not self.path_counts:
            path = "fixed-shape" if fixed else "stock"
            logger.info("Inference takes the %s path: %s", path, reason)

        outputs: dict[int, dict[str, Any]] = {}
        for shape, rows in groups.items():
            asked = [requests[i] for i in rows]
            batch = [inputs[i] for i in rows], asked, searches, shape, device
            work = functools.partial(self._by_either_path, fixed, *batch)
            path, instances, ids = self._safely(work, len(rows), shape, device)
            self.path_counts[path] += 1
            outputs |= zip(rows, self.branch.decode(asked, instances, ids), strict=True)
        return [outputs[i] for i in range(len(inputs))]

    def choose_path(self, *, training: bool, graphs: bool) -> tuple[bool, str]:
        """Whether the detector takes the fixed-shape path, and why."""
        reason = self.detector.needs_stock(training, self.branch.region_pooler.score_thresh)
        return self.execution.path(reason, graphs, training)

    def refresh(self, device: torch.device) -> None:
        """Bring the detector's copies of its weights up to date, in the current precision."""
        if self.detector.refresh(device):
            self.graphs.clear()

    def kernels(self, device: torch.device) -> AbstractContextManager:
        """A context with the fastest kernels for eager work in the model's precision."""
        int8 = self.execution.uses_int8(device)
        return self.int8.kernels() if int8 else self.execution.kernels(device)

    def forward_fixed(
        self, images: Tensor, sizes: Tensor, requests: Requests, eager: bool = False
    ) -> tuple[PaddedDetections, CaptionIds, Tensor]:
        """The function that one CUDA graph holds: padded pixels to detections and caption ids.

        The last result flags the images that need the stock path, and after an overflow of fp16
        the scores are NaN. `eager` gives the same captions with less work, but reads from the
        device.
        """
        candidates = self.execution.nms_candidates
        with watching(images.device) as watch:
            features, found, crowded = self.detector.detect_fixed(images, sizes, candidates)
        found = found._replace(scores=watch.mark(found.scores))
        found = detections.choose(requests.use_detector, found, requests.given)
        ids = self.branch.search(features, found, sizes, requests, eager)
        return found, ids, crowded & requests.use_detector

    def run_fixed(
        self, images: Tensor, sizes: Tensor, requests: Requests, count: int | None = None
    ) -> tuple[PaddedDetections, CaptionIds, Tensor]:
        """`forward_fixed` in the fastest way that the device has.

        Only the first `count` images matter; the others fill up the batch of a graph.
        """

        def eager() -> tuple[PaddedDetections, CaptionIds, Tensor]:
            needed = tree_map_only(Tensor, lambda x: x[:count], (images, sizes, requests))
            with self.kernels(images.device):
                return self.forward_fixed(needed[0], needed[1], needed[2], eager=True)

        if self.execution.uses_graphs(images.device):
            return self.graphs.run(self.forward_fixed, images, sizes, requests, eager=eager)
        return eager()

    @torch.no_grad()
    def detect_alone(self, item: Input, device: torch.device) -> Precomputed:
        """What the feature cache keeps of an image."""
        shape = self.detector.padding.batch_shape([item])

        def detect() -> tuple[Maps, list[Instances]]:
            with self.kernels(device):
                return self._detect_stock([item], shape, device)

        features, (found,) = self._safely(detect, 1, shape, device)
        level = self.branch.region_pooler.in_feature
        return Precomputed(features[level][0] if level else torch.zeros(0, 1, 1), found)

    @torch.no_grad()
    def examine(
        self,
        item: Input,
        request: Request,
        searches: Searches,
        texts: Sequence[str] | None,
        device: torch.device,
    ) -> dict[str, Any]:
        """Score the heads' own captions word by word, or else `texts`; eagerly."""
        shape, branch = self.detector.padding.batch_shape([item]), self.branch

        def work() -> dict[str, Any]:
            batch = [item], [request], searches, shape, device
            (found,), regions, requests = self._regions(*batch, eager=True)
            asked = requests if texts is None else requests._replace(searches=())
            ids = to_device(branch.run_heads(regions, asked, eager=True), "cpu")
            scene = Scene.build(request, copy.deepcopy(found), ids.regions[0], ids.picked[0])
            (output,) = branch.decode([request], [found], ids)
            written, output["captions"] = output["captions"], []
            for name, _ in searches:
                head, read = branch.caption_heads[name], as_read(regions, requests)
                scorer = Scorer(name, head, branch.language, read, scene)
                own = [caption for caption in written if caption.head == name]
                output["captions"] += scorer.explain(own) if texts is None else scorer.score(texts)
            return output

        def with_kernels() -> dict[str, Any]:
            with self.kernels(device):
                return work()

        return self._safely(with_kernels, 1, shape, device)

    def _safely(self, work: Callable[[], T], count: int, shape: Size, device: torch.device) -> T:
        """Do a batch's work in the model's precision, and again in fp32 if that overflows."""
        batch = f"a batch of {count}" + f" at {shape[0]}x{shape[1]} pixels" * all(shape)
        with explain_out_of_memory(batch, FOR_INFERENCE):
            with suppress(Overflow), self.execution.autocast(device, training=False):
                self.refresh(device)
                return work()
            self.overflows += 1
            if math.log10(self.overflows).is_integer():
                logger.warning(
                    "A batch overflowed fp16 and is redone in fp32 (%d so far). If that is "
                    "common, set MODEL.CAPTION.PRECISION to bf16 or fp32.",
                    self.overflows,
                )
            with torch.autocast(device.type, enabled=False):
                self.refresh(device)
                return work()

    def _by_either_path(self, fixed: bool, *batch: Any) -> tuple[str, list[Instances], CaptionIds]:
        if fixed and (result := self._fixed(*batch)):
            return "fixed", *result
        return "fallback" if fixed else "stock", *self._stock(*batch)

    def _needs_no_detector(self, requests: Sequence[Request]) -> bool:
        given = all(request.given is not None for request in requests)
        return given and not self.branch.region_pooler.in_feature

    def _fixed(
        self,
        inputs: list[Input],
        requests: list[Request],
        searches: Searches,
        shape: Size,
        device: torch.device,
    ) -> tuple[list[Instances], CaptionIds] | None:
        # Batches are filled up to a power of two, which bounds the number of graphs.
        spare = 2 ** (len(inputs) - 1).bit_length() - len(inputs)
        spare *= self.execution.uses_graphs(device)
        images, sizes = pad_images(inputs + inputs[-1:] * spare, shape, device)
        encoded = self.branch.encode(requests + requests[-1:] * spare, searches)
        found, ids, crowded = self.run_fixed(images, sizes, to_device(encoded, device), len(inputs))
        ids = to_device(ids, "cpu")
        refuse_nan((found.scores, ids), device)
        if crowded.any():
            return None
        return detections.to_instances(found, image_sizes(inputs)), ids

    def _stock(
        self,
        inputs: list[Input],
        requests: list[Request],
        searches: Searches,
        shape: Size,
        device: torch.device,
    ) -> tuple[list[Instances], CaptionIds]:
        graphs = self.execution.uses_graphs(device)
        with self.kernels(device):
            batch = inputs, requests, searches, shape, device
            instances, regions, encoded = self._regions(*batch, eager=not graphs)
            seen = regions, encoded
            eager = functools.partial(self.branch.run_heads, *seen, eager=True)
            # Regions have one shape whatever the image's, so the heads need few graphs.
            ids = self.graphs.run(self.branch.run_heads, *seen, eager=eager) if graphs else eager()
        ids = to_device(ids, "cpu")
        refuse_nan(ids, device)
        return instances, ids

    def _regions(
        self,
        inputs: list[Input],
        requests: list[Request],
        searches: Searches,
        shape: Size,
        device: torch.device,
        eager: bool,
    ) -> tuple[list[Instances], Regions, Requests]:
        features, detected = self._detect(inputs, requests, shape, device)
        # Copies, since the boxes are rescaled in place.
        instances = [
            (found if r.given is None else copy.deepcopy(r.given)).to(device)
            for r, found in zip(requests, detected, strict=True)
        ]
        sizes = torch.tensor(image_sizes(inputs), device=device)
        encoded = to_device(self.branch.encode(requests, searches), device)
        found = detections.from_instances(instances)
        return instances, *self.branch.regions(features, found, sizes, encoded, eager)

    def _detect_stock(
        self, inputs: list[Input], shape: Size, device: torch.device
    ) -> tuple[Maps, list[Instances]]:
        with watching(device) as watch:
            try:
                return self.detector.detect(inputs, shape)
            finally:  # in place of whatever error the infinities may have caused
                refuse_nan(watch.mark(torch.zeros(())), device)

    def _detect(
        self, inputs: list[Input], requests: list[Request], shape: Size, device: torch.device
    ) -> tuple[Maps, Sequence[Any]]:
        if "precomputed" not in inputs[0]:
            if self._needs_no_detector(requests):
                return {}, [None] * len(inputs)
            return self._detect_stock(inputs, shape, device)
        maps, instances = zip(*(item["precomputed"] for item in inputs), strict=True)
        level, features = self.branch.region_pooler.in_feature, {}
        if level and any(x is not None for x in maps):
            features[level] = detections.stack_maps(maps).to(device).float()
        return features, copy.deepcopy(instances)
