"""All that follows detection, whoever detects."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn

from ..batching import detections as given
from ..batching.images import Input, Padding, Size
from ..batching.requests import RequestEncoder
from ..batching.targets import TargetEncoder
from ..batching.training import TrainingBatch, make_batch
from ..config import one_of, within
from ..runtime.execution import Execution
from ..runtime.graphs import GraphCache, to_device
from ..structures import CaptionTargets, Detections, Regions, Requests
from ..text.language import Language
from ..text.substitutes import Substitutes
from .backbone.folding import BackboneRunner
from .heads import CaptionHead, build_caption_heads
from .inference import CaptionIds, infer
from .language import STATE_KEY, StoredLanguage, language_mismatch
from .regions import RegionPooler

Maps = dict[str, Tensor]
Losses = dict[str, Tensor]


class CaptionModel(nn.Module):
    """Takes Detectron2's list of dicts. Returns losses, or "instances" and "captions" per image.

    A subclass brings the detector, whose weights keep their usual names. All else is under keys
    that start with "caption".
    """

    backbone: Any
    caption_steps: Tensor

    def __init__(
        self,
        detector: dict[str, nn.Module],
        *,
        language: Language,
        region_pooler: RegionPooler,
        caption_heads: dict[str, CaptionHead],
        target_encoder: TargetEncoder,
        request_encoder: RequestEncoder,
        padding: Padding,
        execution: Execution,
        input_format: str = "BGR",
        freeze_detector: bool = False,
        top_up_iters: int = 0,
    ) -> None:
        """`detector` has its modules by name. See `add_detcap_config` for the options."""
        super().__init__()
        for name, module in detector.items():
            self.add_module(name, module)
        if freeze_detector:
            self.requires_grad_(False)
        self._detector_names = list(detector)

        self.caption_language = StoredLanguage(language)
        self.region_pooler = region_pooler
        self.caption_heads: Any = nn.ModuleDict(caption_heads)
        self.register_buffer("caption_steps", torch.zeros((), dtype=torch.long))
        self.target_encoder = target_encoder
        self.request_encoder = request_encoder
        self.padding = padding
        self.input_format = input_format
        self.freeze_detector = freeze_detector
        self.top_up_iters = top_up_iters
        self.execution = execution
        self.choose_path(training=False, graphs=False)  # fails early

        self._runner = BackboneRunner(self.backbone)
        self.graphs = GraphCache()
        # Inference batches by path: "fixed", "stock", or "fallback" from the one to the other.
        self.path_counts: Counter[str] = Counter()
        self._as_built: int | None = self._head_stamp()
        self._loaded_without_heads = False
        self.train()

    def detect(self, inputs: Sequence[Input], shape: Size) -> tuple[Maps, list[Instances]]:
        """The stock path: feature maps, and detections in pixels of the resized images."""
        raise NotImplementedError

    def detection_losses(self, batch: TrainingBatch) -> tuple[Losses, Maps, Detections]:
        raise NotImplementedError

    def needs_stock(self, training: bool) -> str | None:
        """Why the detector cannot take the fixed-shape path, if it cannot."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.caption_steps.device

    @property
    def language(self) -> Language:
        return self.caption_language.language

    @property
    def run_backbone(self) -> BackboneRunner:
        if not self._runner.serves(self.backbone):
            self._runner = BackboneRunner(self.backbone)
            self.graphs.clear()
        return self._runner

    @property
    def lacks_trained_heads(self) -> bool:
        """Whether a detector's checkpoint was loaded, and nothing has touched the heads."""
        return self._loaded_without_heads and self._as_built == self._head_stamp()

    def _head_stamp(self) -> int:
        return sum(x._version for x in self.caption_heads.parameters() if not x.is_inference())

    def forward(self, batched_inputs: Sequence[Input]) -> Any:
        if not self.training:
            return infer(self, batched_inputs)
        use_fixed, _ = self.choose_path(training=True, graphs=False)
        self.refresh_for_training()
        return self.losses(to_device(self.make_batch(batched_inputs, use_fixed), self.device))

    def losses(self, batch: TrainingBatch) -> Losses:
        """On the fixed-shape path, this reads nothing back to the host."""
        losses, regions = self.training_regions(batch)
        return losses | self.head_losses(regions, batch.targets)

    def training_regions(self, batch: TrainingBatch) -> tuple[Losses, Regions]:
        with self.execution.autocast(self.device, training=True):
            losses: Losses = {}
            if batch.detected is None:
                losses, features, found = self.detection_losses(batch)
            else:
                features = {self.region_pooler.in_feature: batch.detected.maps.float()}
                found = batch.detected.found
            trim = batch.stock is not None and not self.execution.uses_graphs(self.device)
            found = self._source_for_training(found, batch)
            regions = self.region_pooler(features, found, batch.sizes, trim)
        self.caption_steps += 1
        self._as_built = None  # fused optimisers leave no trace in the stamp
        return losses, regions

    def head_losses(self, regions: Regions, targets: CaptionTargets) -> Losses:
        with self.execution.autocast(self.device, training=True):
            return {
                f"loss_{name.lower()}_{part}": loss
                for name, head in self.caption_heads.items()
                for part, loss in head(regions, targets).items()
            }

    def search(
        self,
        features: Maps,
        found: Detections,
        sizes: Tensor,
        requests: Requests,
        eager: bool = False,
    ) -> CaptionIds:
        return self.run_heads(*self.regions(features, found, sizes, requests, eager), eager)

    def regions(
        self, features: Maps, found: Detections, sizes: Tensor, requests: Requests, trim: bool
    ) -> tuple[Regions, Requests]:
        picked = self.region_pooler.pick(features, found, sizes, requests.guides.boxes)
        found = found._replace(mask=found.mask & requests.allowed.gather(1, found.labels))
        return self.region_pooler(features, found, sizes, trim), requests._replace(picked=picked)

    def run_heads(self, regions: Regions, requests: Requests, eager: bool = False) -> CaptionIds:
        assert requests.picked is not None
        return CaptionIds(
            regions.detection.masked_fill(~regions.mask, -1),
            requests.picked.detection.masked_fill(~requests.picked.mask, -1),
            {
                name: head.search(regions, requests, eager)
                for name, head in self.caption_heads.items()
            },
        )

    def choose_path(self, *, training: bool, graphs: bool) -> tuple[bool, str]:
        """Whether the detector takes the fixed-shape path, and why."""
        return self.execution.path(self.needs_stock(training), graphs, training)

    def make_batch(
        self, inputs: Sequence[Input], use_fixed: bool, shape: Size | None = None
    ) -> TrainingBatch:
        """Training inputs as tensors on the host."""
        stride = max(self.backbone.size_divisibility, 1)
        padding = self.padding if use_fixed else Padding(stride, stride)
        return make_batch(
            inputs,
            shape or padding.batch_shape(inputs),
            self.target_encoder,
            fixed=use_fixed,
            padded=use_fixed or self.execution.uses_graphs(self.device),
            pin=self.device.type == "cuda",
        )

    def refresh_for_training(self) -> None:
        with self.execution.autocast(self.device, training=True):
            self.run_backbone.refresh(self.device)

    def _source_for_training(self, found: Detections, batch: TrainingBatch) -> Detections:
        truth = given.ground_truth(batch.boxes, batch.targets.box_labels)
        if self.request_encoder.source == "ground_truth":
            return given.choose(batch.targets.has_boxes, truth, found)
        if self.request_encoder.source == "none":
            return found._replace(mask=torch.zeros_like(found.mask))
        if self.top_up_iters > 0:
            chance = 1 - self.caption_steps / self.top_up_iters
            return given.top_up(found, truth, chance, self.region_pooler.score_thresh)
        return found

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        for name in self._detector_names if self.freeze_detector else ():
            getattr(self, name).eval()
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.graphs.clear()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Checkpointers drop keys of another size, the stored language among them.
        has_heads = any(key.startswith(f"{prefix}caption_heads.") for key in state)
        if has_heads and prefix + STATE_KEY not in state:
            raise language_mismatch()
        self._loaded_without_heads = not has_heads
        self.graphs.clear()
        super()._load_from_state_dict(state, prefix, *args)


def caption_arguments(
    cfg: CfgNode, shapes: dict[str, ShapeSpec], language: Language
) -> dict[str, Any]:
    """The constructor arguments that do not depend on the kind of detector."""
    options, key = cfg.MODEL.CAPTION, "MODEL.CAPTION"
    pooler = RegionPooler(cfg, shapes)
    heads = build_caption_heads(cfg, pooler.shape, language)
    source = one_of(f"{key}.SOURCE", options.SOURCE, ["detector", "ground_truth", "none"])
    for name in options.REGIONS.CLASSES:
        language.class_index(name, f"{key}.REGIONS.CLASSES")
    return {
        "language": language,
        "region_pooler": pooler,
        "caption_heads": heads,
        "target_encoder": TargetEncoder(
            language,
            within(f"{key}.MAX_LENGTH", options.MAX_LENGTH, 1),
            within(f"{key}.CAPTIONS_PER_IMAGE", options.CAPTIONS_PER_IMAGE, 1),
            [language.class_index(name, f"{key}.HELD_OUT") for name in options.HELD_OUT],
        ),
        "request_encoder": RequestEncoder(
            Substitutes(language, options.SUBSTITUTES, options.WORD_VECTORS),
            accepted={name for head in heads.values() for name in head.accepts},
            max_length=options.MAX_LENGTH,
            source=source,
            classes=options.REGIONS.CLASSES,
            needs_truth=source == "ground_truth" or any(h.needs_truth for h in heads.values()),
            present_from_captions=options.CGO.GUIDE_SOURCE == "captions",
        ),
        "input_format": cfg.INPUT.FORMAT,
        "freeze_detector": options.FREEZE_DETECTOR,
        "top_up_iters": options.GT_TOP_UP_ITERS,
        "execution": Execution.from_config(cfg),
    }
