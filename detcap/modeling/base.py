"""A whole model: a `Detector` and a `CaptionBranch`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..batching import detections
from ..batching.images import Input, Padding, Size
from ..batching.requests import Request
from ..batching.searches import Searches
from ..batching.training import TrainingBatch, given_boxes, make_batch
from ..runtime.execution import Execution
from ..runtime.graphs import GraphCache, to_device
from ..structures import CaptionTargets, Losses, PaddedDetections, Regions, Requests, SearchOptions
from ..text.language import Language
from .branch import CaptionBranch, CaptionIds
from .detectors import Detector
from .inference import Inference
from .regions import RegionPooler
from .stored_language import has_heads


class _WithoutCaptions(dict[str, Any]):
    """The detections are sound, so only asking for the captions is an error."""

    def __missing__(self, key: str) -> Any:
        if key != "captions":
            raise KeyError(key)
        raise ValueError(
            "the checkpoint that was loaded has no caption head, so its captions would be "
            "gibberish; train a head first, or set MODEL.WEIGHTS to a detcap checkpoint"
        )


class CaptionModel(nn.Module):
    """A detector with caption heads, which takes Detectron2's list of dicts.

    It returns losses in training, and otherwise each image's "instances" and "captions". The
    modules of `detection` and of `branch` are its own children, so the detector's weights keep
    their usual names, and all else is under keys that start with "caption".
    """

    detection: Detector
    branch: CaptionBranch
    region_pooler: RegionPooler
    caption_heads: Any
    caption_steps: Tensor

    def __init__(
        self,
        detection: Detector,
        *,
        branch: CaptionBranch,
        execution: Execution | None = None,
        input_format: str = "BGR",
        freeze_detector: bool = False,
        top_up_iters: int = 0,
    ) -> None:
        """
        Args:
            execution: the detector's path, the precision, and whether to use CUDA graphs.
            freeze_detector: train the heads alone.
            top_up_iters: MODEL.CAPTION.GT_TOP_UP_ITERS.
        """
        super().__init__()
        vars(self).update(detection=detection, branch=branch)  # not as children; their parts are
        for name, module in (*detection.parts().items(), *branch.named_children()):
            self.add_module(name, module)
        self.register_buffer("caption_steps", torch.zeros((), dtype=torch.long))
        self.input_format = input_format
        self.freeze_detector = detection.frozen = freeze_detector
        self.top_up_iters = top_up_iters
        if freeze_detector:
            detection.requires_grad_(False)
        self.inference = Inference(detection, branch, execution or Execution())
        self.choose_path(training=False, graphs=False)  # fails early
        self._as_built: int | None = self._head_stamp()
        self._loaded_without_heads = False
        self.train()

    def forward(self, batched_inputs: Sequence[Input], options: SearchOptions | None = None) -> Any:
        """`options` replace the config's search."""
        if not self.training:
            return self.caption(batched_inputs, self.branch.searches(options))
        use_fixed, _ = self.choose_path(training=True, graphs=False)
        self.refresh_for_training()
        return self.losses(to_device(self.make_batch(batched_inputs, use_fixed), self.device))

    def caption(
        self, inputs: Sequence[Input], searches: Searches, requests: Sequence[Request] | None = None
    ) -> list[dict[str, Any]]:
        """Inference with chosen heads and searches, and with the `requests` if already parsed."""
        self._check_boxes(inputs)
        if requests is None:
            requests = [self.branch.request_encoder.read(item) for item in inputs]
        outputs = self.inference(inputs, requests, searches, self.device)
        if self._loaded_without_heads and self._as_built == self._head_stamp():
            return [_WithoutCaptions(instances=output["instances"]) for output in outputs]
        return outputs

    def forward_fixed(
        self, images: Tensor, sizes: Tensor, requests: Requests, eager: bool = False
    ) -> tuple[PaddedDetections, CaptionIds, Tensor]:
        """The function that one CUDA graph holds; see `Inference.forward_fixed`."""
        requests = requests._replace(searches=requests.searches or self.branch.searches())
        return self.inference.forward_fixed(images, sizes, requests, eager)

    def examine(
        self, item: Input, request: Request, searches: Searches, texts: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """One input's output, with the `words` of its captions. `texts` replace the search."""
        self._check_boxes([item])
        return self.inference.examine(item, request, searches, texts, self.device)

    def losses(self, batch: TrainingBatch) -> Losses:
        """All losses. On the fixed-shape path, this reads nothing back to the host."""
        losses, regions = self.training_regions(batch)
        return losses | self.head_losses(regions, batch.targets)

    def training_regions(self, batch: TrainingBatch) -> tuple[Losses, Regions]:
        """The first half of `losses`: the detector's, and the regions that the heads train on."""
        pooler, simulated = self.region_pooler, None
        with self.execution.autocast(self.device, training=True):
            if batch.precomputed is None:
                needs = pooler.in_feature, pooler.score_thresh
                losses, features, found = self.detection.losses(batch, *needs)
            else:
                losses, (maps, found, simulated) = {}, batch.precomputed
                features = {} if maps is None else {pooler.in_feature: maps.float()}
            trim = batch.stock is not None and not self.trains_in_graphs
            regions = pooler(features, self._source_for_training(found, batch), batch.sizes, trim)
            if simulated is not None:
                regions = regions._replace(grid=regions.grid + simulated[:, None])
        self.caption_steps += 1
        self._as_built = None  # fused optimisers leave no trace in the stamp
        return losses, regions

    def head_losses(self, regions: Regions, targets: CaptionTargets) -> Losses:
        """The second half of `losses`."""
        with self.execution.autocast(self.device, training=True):
            return self.branch.losses(regions, targets)

    def make_batch(
        self, inputs: Sequence[Input], use_fixed: bool, shape: Size | None = None
    ) -> TrainingBatch:
        """Training inputs as tensors on the host."""
        stride, padded = self.detection.stride, use_fixed or self.trains_in_graphs
        padding = self.padding if use_fixed else Padding(stride, stride)
        self._check_boxes(inputs)
        batch = make_batch(
            inputs,
            shape or padding.batch_shape(inputs),
            self.branch.targets(inputs, padded),
            fixed=use_fixed,
            padded=padded,
            pin=self.device.type == "cuda",
        )
        return batch._replace(given=given_boxes(inputs, self.branch.request_encoder, padded))

    def choose_path(self, *, training: bool, graphs: bool) -> tuple[bool, str]:
        """Whether the detector takes the fixed-shape path, and why."""
        return self.inference.choose_path(training=training, graphs=graphs)

    def refresh_for_training(self) -> None:
        """Bring the detector's copies of its weights up to date before a step."""
        with self.execution.autocast(self.device, training=True):
            self.inference.refresh(self.device)

    @property
    def trains_in_graphs(self) -> bool:
        """False also in self-critical training, whose rewards are computed on the host."""
        return self.execution.uses_graphs(self.device) and self.branch.self_critical is None

    @property
    def device(self) -> torch.device:
        return self.caption_steps.device

    @property
    def language(self) -> Language:
        return self.branch.language

    @property
    def padding(self) -> Padding:
        return self.detection.padding

    @property
    def execution(self) -> Execution:
        return self.inference.execution

    @property
    def graphs(self) -> GraphCache:
        return self.inference.graphs

    @property
    def path_counts(self) -> Counter[str]:
        return self.inference.path_counts

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        self.branch.training = mode
        self.detection.train(mode and not self.freeze_detector)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # A module that is replaced, as by `model.roi_heads = ...`, is replaced for its owner too.
        if (old := vars(self).get("_modules", {}).get(name)) is not None:
            for owner in (*self.detection.modules(), self.branch):
                if owner._modules.get(name) is old:
                    setattr(owner, name, value)
            self.graphs.clear()
        super().__setattr__(name, value)

    def _check_boxes(self, inputs: Sequence[Input]) -> None:
        if not self.detection.needs_boxes or self.branch.request_encoder.source != "detector":
            return
        for item in inputs:
            is_layout = "precomputed" in item and item["precomputed"].feature is None
            if item.get("detections") is None and not is_layout:
                raise ValueError(
                    f'{item.get("file_name", "an input")} brings no "detections", and this model '
                    "has no detector; give it boxes, or set MODEL.CAPTION.DETECTOR"
                )

    def _head_stamp(self) -> int:
        return sum(x._version for x in self.caption_heads.parameters() if not x.is_inference())

    def _source_for_training(
        self, found: PaddedDetections, batch: TrainingBatch
    ) -> PaddedDetections:
        truth = detections.ground_truth(batch.boxes, batch.targets.box_labels)
        source = self.branch.request_encoder.source
        if source == "ground_truth":
            return detections.choose(batch.targets.has_boxes, truth, found)
        if source == "none":
            return found._replace(mask=torch.zeros_like(found.mask))
        if batch.given is not None:
            found = detections.choose(*batch.given, found)
        if self.top_up_iters > 0:
            chance = 1 - self.caption_steps / self.top_up_iters
            return detections.top_up(found, truth, chance, self.region_pooler.score_thresh)
        return found

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.graphs.clear()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._loaded_without_heads = not has_heads(state, prefix)
        self.graphs.clear()
        super()._load_from_state_dict(state, prefix, *args)
