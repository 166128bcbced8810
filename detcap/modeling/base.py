"""A whole model: a detector, and a `CaptionBranch` on its boxes and feature maps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from detectron2.structures import Instances
from torch import Tensor, nn

from ..batching import detections
from ..batching.images import Input, Padding, Size, image_sizes, pad_images
from ..batching.requests import Request
from ..batching.searches import Searches
from ..batching.training import (
    StockInputs,
    TrainingBatch,
    given_boxes,
    padded_boxes,
    stack_precomputed,
)
from ..layers.cpu_kernels import plain_if_small
from ..runtime.execution import Execution
from ..runtime.graphs import GraphCache, making_room, to_device
from ..runtime.precision import watching
from ..structures import Losses, Maps, PaddedDetections, Regions, Requests, SearchOptions
from ..text.language import Language
from .branch import CaptionBranch, CaptionIds
from .detectors.base import evaluating
from .encoders.base import Encoder
from .heads.visual_words import count_regions
from .inference import Inference, InferenceState
from .regions import RegionPooler
from .stored_language import has_heads
from .stored_names import StoredNames

_ENCODER = "caption_features"


class CaptionModel(StoredNames):
    """A detector with caption heads, which takes Detectron2's list of dicts.

    It returns losses in training, and otherwise each image's "instances" and "captions". A
    subclass supplies the detector, by the five methods from `detect` to `refresh`, which mean
    what they do in a `Detector`.
    """

    padding: Padding
    stride: int
    needs_boxes = on_demand = False
    origin = ""
    region_pooler: RegionPooler
    caption_steps: Tensor
    region_counts: Tensor
    """Of the last training batch: images, regions, object names, and names that have a region."""

    def __init__(
        self,
        detector: Mapping[str, nn.Module],
        *,
        branch: CaptionBranch,
        encoder: Encoder | None = None,
        execution: Execution | None = None,
        input_format: str = "BGR",
        freeze_detector: bool = False,
        top_up_iters: int = 0,
        trained_heads: bool = False,
    ) -> None:
        """
        Args:
            detector: the detector's modules by name. They come first among the children, which
                is the order that stored optimiser states have.
            branch: the heads.
            encoder: gives one more map beside those of a frozen detector.
            execution: the detector's path, the precision, and whether to use CUDA graphs.
            input_format: the order of the images' channels.
            freeze_detector: train the heads alone.
            top_up_iters: MODEL.CAPTION.GT_TOP_UP_ITERS.
            trained_heads: the branch has its weights already, so a checkpoint need not bring any.
        """
        super().__init__()
        detector = {**detector, **({_ENCODER: encoder} if encoder else {})}
        for name, module in detector.items():
            self.add_module(name, module)
        self.caption_branch = branch
        self.register_buffer("caption_steps", torch.zeros((), dtype=torch.long))
        self.register_buffer("region_counts", torch.zeros(4), persistent=False)
        self.execution = execution or Execution()
        self.inference_state = InferenceState()
        self.input_format = input_format
        self.top_up_iters = top_up_iters
        self.freeze_detector = False
        self._detector_names = list(detector)
        self._untrained_stamp = None if trained_heads else self._head_stamp()
        self._loaded_without_heads = False
        self.train()
        if freeze_detector:
            self.freeze()
        self.choose_path(training=False, graphs=False)  # fails early

    def forward(self, batched_inputs: Sequence[Input], options: SearchOptions | None = None) -> Any:
        """Losses in training, and otherwise outputs. `options` replace the config's search.

        The dicts become padded tensors, and those go through `losses` or `predict`.
        """
        if not self.training:
            return self.caption(batched_inputs, self.branch.searches(options))
        use_fixed, _ = self.choose_path(training=True, graphs=False)
        batch = self.make_batch(batched_inputs, use_fixed)
        self.refresh_for_training()
        return self.losses(to_device(batch, self.device))

    def losses(self, batch: TrainingBatch) -> Losses:
        """All losses. On the fixed-shape path this reads nothing back, so a graph can hold it."""
        with self.execution.autocast(self.device, training=True):
            losses, features, found = self.run_detector(batch)
            regions = self.pool_regions(features, found, batch)
            return losses | self.branch.losses(regions, batch.targets)

    def predict(
        self, images: Tensor, sizes: Tensor, requests: Requests, eager: bool = False
    ) -> tuple[PaddedDetections, CaptionIds, Tensor]:
        """From padded pixels to detections and caption ids: what one inference graph holds.

        Args:
            images: (B, 3, H, W) not yet normalised.
            sizes: (B, 2) heights and widths without the padding.
            requests: from `CaptionBranch.encode`.
            eager: allow reads from the device, which give the same captions with less work.

        Returns:
            The detections, whose scores are NaN after an overflow of fp16; the ids; and (B,)
            which images must be run again on the stock path.
        """
        with watching(images.device) as watch:
            features, found, too_many = self.detect_fixed(images, sizes)
            features = features | self.encoder_maps(images, sizes)
        found = found._replace(scores=watch.mark(found.scores))
        found = detections.choose(requests.use_detector, found, requests.given)
        ids = self.run_heads(*self.branch.regions(features, found, sizes, requests, eager), eager)
        return found, ids, too_many & requests.use_detector

    def run_heads(self, regions: Regions, requests: Requests, eager: bool = False) -> CaptionIds:
        """The branch's searches, in the way that is fastest for heads of their size."""
        with plain_if_small(self.branch.caption_heads) if eager else nullcontext():
            return self.branch.run_heads(regions, requests, eager)

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        raise NotImplementedError

    def detect_fixed(self, images: Tensor, sizes: Tensor) -> tuple[Maps, PaddedDetections, Tensor]:
        raise NotImplementedError

    def detector_losses(self, batch: TrainingBatch) -> tuple[Losses, Maps, PaddedDetections]:
        """There are no losses if the detector is frozen, or the model is in eval mode."""
        raise NotImplementedError

    def needs_stock(self, training: bool, min_score: float) -> str | None:
        raise NotImplementedError

    def refresh(self, device: torch.device) -> bool:
        raise NotImplementedError

    def prepare(self) -> None:
        """Download and build now whatever the detector would load for its first photo."""

    def encoder_maps(self, images: Tensor, sizes: Tensor) -> Maps:
        """The encoder's map of a padded batch, if the heads read it."""
        if self.encoder is None or self.detector_feature == self.region_pooler.in_feature:
            return {}
        return {self.encoder.map_name: self.encoder(images, sizes)}

    def run_detector(self, batch: TrainingBatch) -> tuple[Losses, Maps, PaddedDetections]:
        """`detector_losses` and the encoder, unless the batch brings the maps and detections."""
        level = self.region_pooler.in_feature
        if batch.precomputed is not None:
            stored, found, _ = batch.precomputed
            return {}, {} if stored is None else {level: stored.float()}, found
        losses, maps, found = self.detector_losses(batch)
        if level != self.detector_feature:
            assert batch.stock is not None
            alone = [pad_images([x], image_sizes([x])[0], self.device) for x in batch.stock.inputs]
            maps = {level: detections.stack_maps([self.encoder_maps(*x)[level][0] for x in alone])}
        return losses, maps, found

    def pool_regions(
        self, features: Maps, found: PaddedDetections, batch: TrainingBatch
    ) -> Regions:
        """The regions that the heads train on.

        Args:
            features, found: from `run_detector`.
            batch: its true or given boxes may join or replace the detections.
        """
        trim = batch.stock is not None and not self.trains_in_graphs
        boxes = self._boxes_for_training(found, batch)
        regions = self.region_pooler(features, boxes, batch.sizes, trim)
        if batch.precomputed is not None and batch.precomputed.image_features is not None:
            grid = regions.grid + batch.precomputed.image_features[:, None]
            regions = regions._replace(grid=grid)
        if self.training:
            self.caption_steps += 1
            self.region_counts.copy_(count_regions(regions, batch.targets))
            self._untrained_stamp = None  # fused optimisers leave no trace in the stamp
        return regions

    @torch.no_grad()
    def validation_losses(self, inputs: Sequence[Input]) -> Losses:
        """The heads' teacher-forced losses in eval mode. No state changes, not even the RNG's.

        The inputs need "captions", and their true "instances" if they have any.
        """
        devices = [self.device] if self.device.type == "cuda" else []

        def work() -> Losses:
            torch.manual_seed(0)  # CGO draws its guides
            self.refresh_for_training()
            return self.losses(to_device(self.make_batch(inputs, use_fixed=False), self.device))

        with evaluating(self), torch.random.fork_rng(devices):
            return making_room(self.device, work)

    def caption(
        self, inputs: Sequence[Input], searches: Searches, requests: Sequence[Request] | None = None
    ) -> list[dict[str, Any]]:
        """Each input's "instances" and "captions", by `predict` or else by the stock path.

        Args:
            inputs: Detectron2's dicts.
            searches: the heads to run, from `CaptionBranch.searches`.
            requests: the inputs' requests, if they are parsed already.
        """
        self._check_inputs(inputs)
        if requests is None:
            requests = list(map(self.branch.request_encoder.read, inputs))
        outputs = self.inference(inputs, requests, searches)
        if self._loaded_without_heads and self._untrained_stamp == self._head_stamp():
            return [_WithoutCaptions(instances=output["instances"]) for output in outputs]
        return outputs

    def examine(
        self, item: Input, request: Request, searches: Searches, texts: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Like `caption` for one input, and each caption has its `words` scored.

        Args:
            item, request, searches: as in `caption`.
            texts: sentences to score in place of those that a search would find.
        """
        self._check_inputs([item])
        return self.inference.examine(item, request, searches, texts)

    def make_batch(self, inputs: Sequence[Input], use_fixed: bool) -> TrainingBatch:
        """Training inputs as tensors on the host, for the fixed-shape path or the stock one."""
        padded = use_fixed or self.trains_in_graphs
        padding = self.padding if use_fixed else Padding(self.stride, self.stride)
        self._check_inputs(inputs)
        images, precomputed = None, None
        if "precomputed" in inputs[0]:
            precomputed = stack_precomputed(inputs, padded)
        else:
            pin = self.device.type == "cuda"
            images, _ = pad_images(inputs, padding.batch_shape(inputs), "cpu", pin)
        return TrainingBatch(
            images=images,
            sizes=torch.tensor(image_sizes(inputs)),
            boxes=padded_boxes(inputs, padded)[0],
            targets=self.branch.targets(inputs, padded),
            stock=None if use_fixed else StockInputs(inputs),
            precomputed=precomputed,
            given=given_boxes(inputs, self.branch.request_encoder, padded),
        )

    def choose_path(self, *, training: bool, graphs: bool) -> tuple[bool, str]:
        """Whether the detector takes the fixed-shape path, and why."""
        reason = self.needs_stock(training, self.region_pooler.score_thresh)
        if training and self.encoder is not None:
            reason = "MODEL.CAPTION.FEATURES is frozen, and in training sees each image alone"
        return self.execution.path(reason, graphs, training)

    def refresh_for_training(self) -> None:
        """Bring the detector's copies of its weights up to date before a step."""
        with self.execution.autocast(self.device, training=True):
            self.inference.refresh()

    def freeze(self) -> None:
        """From now on the detector has no losses or gradients, and stays in eval mode."""
        self.freeze_detector = True
        for name in self._detector_names:
            self.get_submodule(name).requires_grad_(False).eval().zero_grad()

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        for name in self._detector_names if self.freeze_detector else ():
            self.get_submodule(name).eval()
        return self

    @property
    def trains_detector(self) -> bool:
        return self.training and not self.freeze_detector

    @property
    def trains_in_graphs(self) -> bool:
        """False also in self-critical training, whose rewards are computed on the host."""
        return self.execution.uses_graphs(self.device) and self.branch.self_critical is None

    @property
    def branch(self) -> CaptionBranch:
        return self.caption_branch

    @property
    def encoder(self) -> Encoder | None:
        """The model of MODEL.CAPTION.FEATURES."""
        return cast(Encoder | None, self._modules.get(_ENCODER))

    @property
    def detector_feature(self) -> str:
        """The detector's map that the heads read, or ""."""
        level = self.region_pooler.in_feature
        return "" if self.encoder is not None and level == self.encoder.map_name else level

    @property
    def language(self) -> Language:
        return self.branch.language

    @property
    def device(self) -> torch.device:
        return self.caption_steps.device

    @property
    def inference(self) -> Inference:
        return Inference(self)

    @property
    def graphs(self) -> GraphCache:
        return self.inference_state.graphs

    @property
    def path_counts(self) -> Counter[str]:
        return self.inference_state.path_counts

    def _check_inputs(self, inputs: Sequence[Input]) -> None:
        if len({"precomputed" in item for item in inputs}) > 1:
            raise ValueError('give "precomputed" to all inputs of a batch, or to none')
        if not self.needs_boxes or self.branch.source != "detector":
            return
        for item in inputs:
            is_layout = "precomputed" in item and item["precomputed"].feature is None
            if item.get("detections") is None and not is_layout:
                raise ValueError(
                    f'{item.get("file_name", "an input")} brings no "detections", and this model '
                    "has no detector; give it boxes, or set MODEL.CAPTION.DETECTOR"
                )

    def _head_stamp(self) -> int:
        """A number that changes when the heads' weights are loaded or written."""
        return sum(x._version for x in self.caption_heads.parameters() if not x.is_inference())

    def _boxes_for_training(
        self, found: PaddedDetections, batch: TrainingBatch
    ) -> PaddedDetections:
        truth = detections.ground_truth(batch.boxes, batch.targets.box_labels)
        if self.branch.source == "ground_truth":
            return detections.choose(batch.targets.has_boxes, truth, found)
        if self.branch.source == "none":
            return found._replace(mask=torch.zeros_like(found.mask))
        if batch.given is not None:
            found = detections.choose(*batch.given, found)
        if self.training and self.top_up_iters > 0:
            chance = 1 - self.caption_steps / self.top_up_iters
            return detections.top_up(found, truth, chance, self.region_pooler.score_thresh)
        return found

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.graphs.clear()  # a model that leaves the GPU gives their memory back
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._loaded_without_heads = not has_heads(state, prefix)
        self.graphs.clear()
        super()._load_from_state_dict(state, prefix, *args)


class _WithoutCaptions(dict[str, Any]):
    """An output whose detections are sound, so that only asking for the captions is an error."""

    def __missing__(self, key: str) -> Any:
        if key != "captions":
            raise KeyError(key)
        raise ValueError(
            'no caption head was loaded: no key of the checkpoint starts with "caption_heads."'
            "; train a head first, or set MODEL.WEIGHTS to a detcap checkpoint"
        )
