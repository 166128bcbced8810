"""The base of detectors that have a Detectron2 backbone."""

from typing import Any

import torch

from ..backbone.folding import BackboneRunner
from .base import Detector


class FoldedDetector(Detector):
    """A detector that runs its `backbone` with the frozen norms folded into the convolutions."""

    backbone: Any
    _runner: BackboneRunner | None = None
    _refreshed: BackboneRunner | None = None

    @property
    def run_backbone(self) -> BackboneRunner:
        """Call it in place of the backbone. It follows a backbone that is replaced."""
        if self._runner is None or not self._runner.serves(self.backbone):
            self._runner = BackboneRunner(self.backbone)
        return self._runner

    def refresh(self, device: torch.device) -> bool:
        before, self._refreshed = self._refreshed, self.run_backbone
        self._refreshed.refresh(device)
        return before not in (None, self._refreshed)
