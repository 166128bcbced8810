"""Faster R-CNN and caption heads on one backbone pass."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, GeneralizedRCNN
from detectron2.structures import ImageList
from torch import Tensor, nn

from ..config import one_of, within
from ..structures import Detections, Requests
from ..text.language import Language
from ..text.substitutes import Substitutes
from .backbone import BackboneRunner, feature_shapes
from .batches import TrainingBatch, make_batch
from .detection import fixed, fixed_losses, given, stock
from .execution import Execution
from .graphs import GraphCache, to_device
from .heads import CaptionHead, build_caption_heads
from .images import Input, Padding, Size, normalise, round_up
from .inference import CaptionIds, infer
from .language import STATE_KEY, StoredLanguage, build_language, language_mismatch
from .regions import RegionPooler
from .requests import RequestEncoder
from .targets import TargetEncoder


@META_ARCH_REGISTRY.register()
class CaptionRCNN(nn.Module):
    """Takes Detectron2's list of dicts. Returns losses, or "instances" and "captions" per image.

    The detector's modules have their usual names, so checkpoints pass to and from
    `GeneralizedRCNN`. All else is under keys that start with "caption".
    """

    pixel_mean: Tensor
    pixel_std: Tensor
    caption_steps: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        proposal_generator: nn.Module,
        roi_heads: nn.Module,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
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
        """See `add_detcap_config` for the options."""
        super().__init__()
        self.backbone = backbone
        self.proposal_generator = proposal_generator
        self.roi_heads: Any = roi_heads
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(-1, 1, 1), False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(-1, 1, 1), False)
        if freeze_detector:
            self.requires_grad_(False)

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

        self._runner = BackboneRunner(backbone)
        self.graphs = GraphCache()
        # Inference batches by path: "fixed", "stock", or "fallback" from the one to the other.
        self.path_counts: Counter[str] = Counter()
        self.train()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        options, key = cfg.MODEL.CAPTION, "MODEL.CAPTION"
        detector = GeneralizedRCNN.from_config(cfg)
        del detector["vis_period"]
        if detector["proposal_generator"] is None:
            raise ValueError("CaptionRCNN needs an RPN; set MODEL.PROPOSAL_GENERATOR.NAME")
        stride = max(detector["backbone"].size_divisibility, 1)
        if cfg.INPUT.PAD_STEP < 1 or cfg.INPUT.PAD_STEP % stride:
            raise ValueError(f"INPUT.PAD_STEP must be a multiple of the backbone's {stride}")
        language = build_language(cfg)
        pooler = RegionPooler(cfg, feature_shapes(detector["backbone"]))
        heads = build_caption_heads(cfg, pooler.shape, language)
        source = one_of(f"{key}.SOURCE", options.SOURCE, ["detector", "ground_truth", "none"])
        for name in options.REGIONS.CLASSES:
            language.class_index(name, f"{key}.REGIONS.CLASSES")
        return {
            **detector,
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
            ),
            "padding": Padding(
                round_up(cfg.INPUT.MIN_SIZE_TEST, max(stride, 32)), cfg.INPUT.PAD_STEP
            ),
            "freeze_detector": options.FREEZE_DETECTOR,
            "top_up_iters": options.GT_TOP_UP_ITERS,
            "execution": Execution.from_config(cfg),
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def run_backbone(self) -> BackboneRunner:
        if not self._runner.serves(self.backbone):
            self._runner = BackboneRunner(self.backbone)
            self.graphs.clear()
        return self._runner

    @property
    def language(self) -> Language:
        return self.caption_language.language

    def forward(self, batched_inputs: Sequence[Input]) -> Any:
        if not self.training:
            return infer(self, batched_inputs)
        use_fixed, _ = self.choose_path(training=True, graphs=False)
        self.refresh_for_training()
        return self.losses(to_device(self.make_batch(batched_inputs, use_fixed), self.device))

    def forward_fixed(
        self, images: Tensor, sizes: Tensor, requests: Requests, eager: bool = False
    ) -> tuple[Detections, CaptionIds, Tensor]:
        """The function that one CUDA graph holds: padded pixels to detections and caption ids.

        The last result flags the images that need the stock path. `eager` gives the same
        captions with less work, but reads from the device.
        """
        features = self.features(images, sizes)
        found, overflow = fixed.detect(
            self.proposal_generator, self.roi_heads, features, sizes, self.execution.nms_candidates
        )
        found = given.choose(requests.use_detector, found, requests.given)
        ids = self.search(features, found, sizes, requests, eager)
        return found, ids, overflow & requests.use_detector

    def losses(self, batch: TrainingBatch) -> dict[str, Tensor]:
        """On the fixed-shape path, this too reads nothing back to the host."""
        with self.execution.autocast(self.device, training=True):
            features = self.features(batch.images, batch.sizes)
            losses, found = self._detection_losses(features, batch)
            found = self._source_for_training(found, batch)
            regions = self.region_pooler(features, found, batch.sizes, batch.stock is not None)
            for name, head in self.caption_heads.items():
                for part, loss in head(regions, batch.targets).items():
                    losses[f"loss_{name.lower()}_{part}"] = loss
        self.caption_steps += 1
        return losses

    def features(self, images: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        return self.run_backbone(normalise(images, sizes, self.pixel_mean, self.pixel_std))

    def search(
        self,
        features: dict[str, Tensor],
        found: Detections,
        sizes: Tensor,
        requests: Requests,
        eager: bool = False,
    ) -> CaptionIds:
        picked = self.region_pooler.pick(features, found, sizes, requests.guides.boxes)
        found = found._replace(mask=found.mask & requests.allowed.gather(1, found.labels))
        regions = self.region_pooler(features, found, sizes, trim=eager)
        requests = requests._replace(picked=picked)
        return CaptionIds(
            regions.detection.masked_fill(~regions.mask, -1),
            picked.detection.masked_fill(~picked.mask, -1),
            {
                name: head.search(regions, requests, eager)
                for name, head in self.caption_heads.items()
            },
        )

    def choose_path(self, *, training: bool, graphs: bool) -> tuple[bool, str]:
        """Whether the detector takes the fixed-shape path, and why."""
        detector, min_score = (
            (self.proposal_generator, self.roi_heads),
            self.region_pooler.score_thresh,
        )
        if training:
            needs_stock = fixed_losses.unsupported(*detector, min_score, self.freeze_detector)
        else:
            needs_stock = fixed.unsupported(*detector)
        return self.execution.path(needs_stock, graphs, training)

    def make_batch(
        self, inputs: Sequence[Input], use_fixed: bool, shape: Size | None = None
    ) -> TrainingBatch:
        """Training inputs as tensors on the host."""
        stride = max(self.backbone.size_divisibility, 1)
        padding = self.padding if use_fixed else Padding(stride, stride)
        shape = shape or padding.batch_shape(inputs)
        return make_batch(inputs, shape, self.target_encoder, use_fixed, self.device.type == "cuda")

    def refresh_for_training(self) -> None:
        with self.execution.autocast(self.device, training=True):
            self.run_backbone.refresh(self.device)

    def _detection_losses(
        self, features: dict[str, Tensor], batch: TrainingBatch
    ) -> tuple[dict[str, Tensor], Detections]:
        detector = self.proposal_generator, self.roi_heads
        if batch.stock is None:
            truth = fixed_losses.TrueBoxes(
                batch.boxes, batch.targets.box_labels, batch.targets.has_boxes
            )
            min_score = self.region_pooler.score_thresh
            return fixed_losses.train_step(
                *detector, features, batch.sizes, None if self.freeze_detector else truth, min_score
            )
        images = ImageList(batch.images, batch.stock.sizes)
        if self.freeze_detector:
            return {}, given.from_instances(stock.detect(*detector, images, features))
        boxes = [None if x is None else x.to(self.device) for x in batch.stock.instances]
        losses, instances = stock.train_step(*detector, images, features, boxes)
        return losses, given.from_instances(instances)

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

    def train(self, mode: bool = True) -> "CaptionRCNN":
        super().train(mode)
        if self.freeze_detector:
            for module in self.backbone, self.proposal_generator, self.roi_heads:
                module.eval()
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.graphs.clear()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Checkpointers drop keys of another size, the stored language among them.
        has_heads = any(key.startswith(f"{prefix}caption_heads.") for key in state)
        if has_heads and prefix + STATE_KEY not in state:
            raise language_mismatch()
        self.graphs.clear()
        super()._load_from_state_dict(state, prefix, *args)
