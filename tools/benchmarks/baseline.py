"""What detcap is measured against: stock `GeneralizedRCNN`, then the same heads run eagerly."""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.solver import build_optimizer
from torch import Tensor, nn

from detcap.batching import detections as given
from detcap.batching.images import Input, image_sizes
from detcap.modeling.backbone.folding import trunk_of
from detcap.modeling.meta_arch import CaptionRCNN
from detcap.runtime.graphs import to_device

from .workload import encode_requests


class Baseline:
    """Detectron2's own detector and optimiser, with detcap's heads run eagerly, in one type."""

    def __init__(self, cfg: CfgNode, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        self.cfg, self.dtype, self.device = cfg, dtype, torch.device(cfg.MODEL.DEVICE)
        self.detector = GeneralizedRCNN(cfg).to(self.device)
        self.detector.load_state_dict({key: weights[key] for key in self.detector.state_dict()})
        self.rest = CaptionRCNN(cfg)  # its detector stays on the host, unused
        self.rest.load_state_dict(weights)
        self.heads = self.rest.caption_heads.to(self.device)
        self.maps: dict[str, Tensor] = {}
        for module in trunk_of(self.detector.backbone), self.detector.backbone:
            module.register_forward_hook(lambda _, __, maps: self.maps.update(maps))

    def inference(self, inputs: list[Input]) -> Callable[[], Any]:
        """A function that takes these inputs to caption ids."""
        self.detector.eval()
        self.rest.eval()
        requests = encode_requests(self.rest, inputs, self.device)
        sizes = torch.tensor(image_sizes(inputs), device=self.device)

        @torch.no_grad()
        def run() -> Any:
            with self._autocast():
                found = given.from_instances(self.detector.inference(inputs, do_postprocess=False))
                ids = self.rest.branch.search(self.maps, found, sizes, requests, eager=True)
            self.maps.clear()
            return ids

        return run

    def training(self, inputs: list[Input]) -> Callable[[], Any]:
        """A function that makes one update on these inputs."""
        detector = self.detector.train()
        self.rest.train()
        optimizers = (
            build_optimizer(self.cfg, detector),
            torch.optim.Adam(self.heads.parameters(), 1e-9),
        )
        targets = to_device(self.rest.branch.targets(inputs, False), self.device)
        truth = [x["instances"].to(self.device) for x in inputs]
        sizes = torch.tensor(image_sizes(inputs), device=self.device)

        def run() -> Any:
            with self._autocast():
                images = detector.preprocess_image(inputs)
                features = detector.backbone(images.tensor)
                proposals, losses = detector.proposal_generator(images, features, truth)
                terms = [*losses.values()]
                terms += detector.roi_heads(images, features, proposals, truth)[1].values()
                with torch.no_grad():
                    found = detector.roi_heads.eval()(images, features, proposals)[0]
                detector.roi_heads.train()
                regions = self.rest.region_pooler(
                    self.maps, given.from_instances(found), sizes, True
                )
                terms += [
                    x for head in self.heads.values() for x in head(regions, targets).values()
                ]
            self.maps.clear()
            for optimizer in optimizers:
                optimizer.zero_grad()
            total = torch.stack([term.float() for term in terms]).sum()
            total.backward()
            nn.utils.clip_grad_norm_(self.heads.parameters(), self.cfg.SOLVER.CAPTION.CLIP_NORM)
            for optimizer in optimizers:
                optimizer.step()
            if not total.isfinite():
                raise RuntimeError("the baseline's loss is not finite")

        return run

    def _autocast(self) -> torch.autocast:
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled)
