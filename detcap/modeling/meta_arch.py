"""Faster R-CNN and caption heads on one backbone pass."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, GeneralizedRCNN
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..config import one_of, within
from ..structures import Detections, Requests
from ..text.language import Language
from ..text.substitutes import Substitutes
from .backbone import BackboneRunner, feature_shapes
from .detection import fixed, given, stock
from .graphs import GraphCache, to_device
from .heads import CaptionHead, build_caption_heads
from .images import (
    Input,
    Padding,
    Size,
    image_sizes,
    normalise,
    pad_images,
    round_up,
)
from .language import STATE_KEY, StoredLanguage, build_language, language_mismatch
from .regions import RegionPooler
from .requests import Request, RequestEncoder
from .scene import Scene
from .targets import TargetEncoder

logger = logging.getLogger(__name__)


class CaptionIds(NamedTuple):
    regions: Tensor  # (B, R) each region's detection, or -1
    picked: Tensor  # (B, G) likewise for the guides' boxes
    heads: dict[str, Any]  # what each head's search returns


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
        input_format: str = "BGR",
        freeze_detector: bool = False,
        top_up_iters: int = 0,
        detector_path: str = "auto",
        cuda_graph: bool = True,
        nms_candidates: int = 2048,
    ) -> None:
        """See `add_detcap_config` for the options."""
        super().__init__()
        self.backbone = backbone
        self.proposal_generator = proposal_generator
        self.roi_heads = roi_heads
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
        self.detector_path = detector_path
        self.cuda_graph = cuda_graph
        self.nms_candidates = nms_candidates

        self._needs_stock = fixed.unsupported(proposal_generator, roi_heads)
        if detector_path == "fixed" and self._needs_stock:
            raise ValueError(f'MODEL.CAPTION.DETECTOR_PATH cannot be "fixed": {self._needs_stock}')
        self.run_backbone = BackboneRunner(backbone)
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
            "detector_path": one_of(
                f"{key}.DETECTOR_PATH", options.DETECTOR_PATH, ["auto", "fixed", "stock"]
            ),
            "cuda_graph": options.CUDA_GRAPH,
            "nms_candidates": within(f"{key}.NMS_CANDIDATES", options.NMS_CANDIDATES, 1),
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def language(self) -> Language:
        return self.caption_language.language

    def forward(self, batched_inputs: Sequence[Input]) -> Any:
        self.run_backbone.refresh(self.device)
        if self.training:
            return self._losses(batched_inputs)
        requests = [self.request_encoder.read(item) for item in batched_inputs]
        outputs: dict[int, dict[str, Any]] = {}
        for shape, rows in self.padding.group(batched_inputs).items():
            results = self._infer(
                [batched_inputs[i] for i in rows], [requests[i] for i in rows], shape
            )
            outputs.update(zip(rows, results, strict=True))
        return [outputs[i] for i in range(len(outputs))]

    def forward_fixed(
        self, images: Tensor, sizes: Tensor, requests: Requests
    ) -> tuple[Detections, CaptionIds, Tensor]:
        """The function that one CUDA graph holds: padded pixels to detections and caption ids.

        The last result flags the images that need the stock path.
        """
        features = self._features(images, sizes)
        found, overflow = fixed.detect(
            self.proposal_generator, self.roi_heads, features, sizes, self.nms_candidates
        )
        found = given.choose(requests.use_detector, found, requests.given)
        return (
            found,
            self._search(features, found, sizes, requests),
            overflow & requests.use_detector,
        )

    def _features(self, images: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        return self.run_backbone(normalise(images, sizes, self.pixel_mean, self.pixel_std))

    def _search(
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

    def _losses(self, inputs: Sequence[Input]) -> dict[str, Tensor]:
        stride, unpadded = max(self.backbone.size_divisibility, 1), image_sizes(inputs)
        height, width = (round_up(max(sides), stride) for sides in zip(*unpadded, strict=True))
        images, sizes = pad_images(inputs, (height, width), self.device)
        targets = to_device(self.target_encoder(inputs), self.device)

        features = self._features(images, sizes)
        detector = self.proposal_generator, self.roi_heads, ImageList(images, unpadded), features
        losses: dict[str, Tensor] = {}
        if self.freeze_detector:
            instances = stock.detect(*detector)
        else:
            boxes = [x["instances"].to(self.device) if "instances" in x else None for x in inputs]
            losses, instances = stock.train_step(*detector, boxes)

        found, truth = given.from_instances(instances), given.ground_truth(targets, sizes)
        if self.request_encoder.source == "ground_truth":
            found = given.choose(targets.has_boxes, truth, found)
        elif self.request_encoder.source == "none":
            found = found._replace(mask=torch.zeros_like(found.mask))
        elif self.top_up_iters > 0:
            chance = 1 - self.caption_steps / self.top_up_iters
            found = given.top_up(found, truth, chance, self.region_pooler.score_thresh)
        self.caption_steps += 1

        regions = self.region_pooler(features, found, sizes, trim=True)
        for name, head in self.caption_heads.items():
            for part, loss in head(regions, targets).items():
                losses[f"loss_{name.lower()}_{part}"] = loss
        return losses

    @torch.no_grad()
    def _infer(
        self, inputs: list[Input], requests: list[Request], shape: Size
    ) -> list[dict[str, Any]]:
        use_fixed = self._use_fixed()
        result = self._infer_fixed(inputs, requests, shape) if use_fixed else None
        instances, ids = result or self._infer_stock(inputs, requests, shape)
        self.path_counts["fixed" if result else "fallback" if use_fixed else "stock"] += 1

        ids, outputs = to_device(ids, "cpu"), []
        for i, request in enumerate(requests):
            mine = tree_map_only(Tensor, lambda x, i=i: x[i], ids)
            scene = Scene.build(request, instances[i], mine.regions, mine.picked)
            outputs.append({"instances": scene.instances, "captions": []})
            for name, head in self.caption_heads.items():
                outputs[-1]["captions"] += head.decode(mine.heads[name], scene)
                outputs[-1] |= head.extras(mine.heads[name])
        return outputs

    def _infer_fixed(
        self, inputs: list[Input], requests: list[Request], shape: Size
    ) -> tuple[list[Instances], CaptionIds] | None:
        graphed = self._use_graph()
        # Batches are filled up to a power of two, which bounds the number of graphs.
        spare = 2 ** (len(inputs) - 1).bit_length() - len(inputs) if graphed else 0
        images, sizes = pad_images(inputs + inputs[-1:] * spare, shape, self.device)
        encoded = self.request_encoder.encode(requests + requests[-1:] * spare)
        args = images, sizes, to_device(encoded, self.device)
        run = self.forward_fixed
        found, ids, overflow = self.graphs.run(run, *args) if graphed else run(*args)
        return None if overflow.any() else (given.to_instances(found, image_sizes(inputs)), ids)

    def _infer_stock(
        self, inputs: list[Input], requests: list[Request], shape: Size
    ) -> tuple[list[Instances], CaptionIds]:
        images, sizes = pad_images(inputs, shape, self.device)
        features = self._features(images, sizes)
        instances: list[Any] = [
            None if r.given is None else r.given.to(self.device) for r in requests
        ]
        if any(x is None for x in instances):
            batch = ImageList(images, image_sizes(inputs))
            detected = stock.detect(self.proposal_generator, self.roi_heads, batch, features)
            instances = [b if a is None else a for a, b in zip(instances, detected, strict=True)]
        encoded = to_device(self.request_encoder.encode(requests), self.device)
        return instances, self._search(
            features, given.from_instances(instances), sizes, encoded, True
        )

    def _use_graph(self) -> bool:
        return self.cuda_graph and self.device.type == "cuda"

    def _use_fixed(self) -> bool:
        if self.detector_path != "auto":
            use, reason = self.detector_path == "fixed", "MODEL.CAPTION.DETECTOR_PATH says so"
        elif self._needs_stock:
            use, reason = False, self._needs_stock
        elif self._use_graph():
            use, reason = True, "it can be replayed as one CUDA graph"
        else:
            use, reason = False, "it is the faster one without CUDA graphs"
        if not self.path_counts:
            logger.info(
                "Inference takes the %s path: %s", "fixed-shape" if use else "stock", reason
            )
        return use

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
