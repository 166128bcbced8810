"""SigLIP and SigLIP 2, which embed photos, their regions and texts in one space."""

import functools
import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ...layers.copies import cast_together
from ...layers.cpu_kernels import CpuKernels
from ...layers.resize import squash
from ...runtime.int8.engine import int8_backbone
from ...utils import hub
from ...utils.stored import read_stored
from ..namer import stored_names
from ..regions import OwnPooling
from .base import KEY, Encoder
from .hub_model import HubModel
from .image_text import IMAGE_SETTINGS, ImageTextModel
from .siglip_towers import ImageTower, PoolingHead, Sizes, TextTower

DEFAULT = "hf://google/siglip-base-patch16-224"
OPTION = "--object-classifier"


class SiglipImages(Encoder):
    """SigLIP's image tower. Its map has the patch tokens of the photo, squashed to a square.

    It computes in the precision of the caller's autocast.

    Args:
        reference: `hf://owner/name`, or a folder with the model's files.
        input_format: the order of the images' channels.
        key: the config key or option that names it, for messages.
    """

    map_name = "siglip"
    mean: Tensor
    std: Tensor

    def __init__(self, reference: str = DEFAULT, input_format: str = "RGB", key: str = KEY) -> None:
        super().__init__(reference, key)
        sizes = _sizes(self, "vision_config", key)
        if reference.startswith(hub.PREFIX) and reference != DEFAULT:
            hub.download(reference, (IMAGE_SETTINGS,), key)
        settings = self.read_settings(IMAGE_SETTINGS)
        self._side, self._reversed = sizes.image_size, input_format == "BGR"
        self._cubic = settings.get("resample") != Image.Resampling.BILINEAR
        for name in "mean", "std":
            values = 255 * torch.tensor(settings.get(f"image_{name}", 0.5)).view(-1, 1, 1)
            self.register_buffer(name, values, persistent=False)
        self.tower = self.load_into(lambda: ImageTower(sizes), "vision_model.")
        stored = self.read_weights("logit_")
        self.logit_scale, self.logit_bias = float(stored["scale"].exp()), float(stored["bias"])
        cells = sizes.image_size // sizes.patch_size
        self.shape = _Patches(channels=sizes.hidden_size, height=cells, width=cells)
        self.shape.head = self.tower.head

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            square = squash(images, sizes, self._side, self._cubic)
        pixels = ((square.flip(1) if self._reversed else square) - self.mean) / self.std
        with cast_together([self.tower.embeddings, self.tower.encoder], pixels):
            return self.tower(pixels).mT.unflatten(2, (self.shape.height, -1))

    def embed(self, image: Tensor) -> Tensor:
        """The (D,) unit vector of a (3, H, W) image, from 0 to 255."""
        sizes = torch.tensor([image.shape[1:]], device=self.mean.device)
        return self.pool(self(image[None].to(sizes.device), sizes))[0]

    def pool(self, maps: Tensor, boxes: Tensor | None = None) -> Tensor:
        """(B, D) unit vectors of whole maps, or (B, N, D) of (B, N, 4) boxes in fractions."""
        return self.shape.embed(maps, boxes) if boxes is not None else self.shape.embed(maps)[:, 0]

    def logits(self, vectors: Tensor, texts: Tensor) -> Tensor:
        """(..., T) log-odds that (T, D) texts describe (..., D) pictures."""
        return vectors @ texts.T * self.logit_scale + self.logit_bias


class _Patches(OwnPooling):
    """The shape of SigLIP's map, whose regions are pooled by its own head."""

    head: PoolingHead

    def pool(self, feature: Tensor, boxes: Tensor, frame: Tensor, size: int, grid: bool) -> Tensor:
        if size == 1:
            return self.embed(feature, None if grid else boxes / frame)[:, :, None]
        # A finer grid has a region for each cell.
        corner = torch.cartesian_prod(*[torch.arange(size, device=boxes.device)] * 2).flip(1)
        cells = torch.cat([corner, corner + 1], 1) / size
        return self.embed(feature, cells.expand(len(feature), -1, -1))[:, None]

    def embed(self, feature: Tensor, boxes: Tensor | None = None) -> Tensor:
        """Unit vectors of boxes in fractions, or else of the photo. A layout's zeros stay zeros."""
        with torch.autocast(feature.device.type, enabled=False), int8_backbone(None):
            tokens = feature.flatten(2).mT.float()
            if boxes is None:
                vectors = self.head(tokens)
            else:
                vectors = self.head.each_alone(self._shares(boxes.float()) @ tokens)
            return torch.where(tokens[:, :1].abs().amax(2, keepdim=True) == 0, 0, vectors)

    def _shares(self, boxes: Tensor) -> Tensor:
        """(B, N, patches) how much of a box lies in each patch. A point takes its own patch."""
        starts = (boxes[..., :2, None] * self.width).clamp(0.0, self.width - 1e-3)
        ends = torch.maximum(boxes[..., 2:, None] * self.width, starts + 1e-3)
        edges = torch.arange(self.width + 1, device=boxes.device, dtype=boxes.dtype)
        covered = torch.minimum(edges[1:], ends) - torch.maximum(edges[:-1], starts)
        covered = covered.clamp(min=0)
        columns, rows = (covered / covered.sum(-1, keepdim=True)).unbind(2)
        return (rows[..., None] * columns[:, :, None]).flatten(2)


class SiglipTexts(ImageTextModel):
    """SigLIP's text tower. It is loaded once `embed` meets a name that the store lacks."""

    default = DEFAULT
    alternative = f"Or pass {OPTION} none, which names fewer things rightly."
    tokenizer_files = ("tokenizer.json",)

    def __init__(self, reference: str = DEFAULT, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(reference, OPTION, dtype)
        self._sizes = _sizes(self, "text_config", OPTION)

    def embed(self, names: Sequence[str]) -> Tensor:
        """(names, D) unit vectors. Those that the starter holds, such as LVIS's, take no time."""
        is_usual = self.sha256 == hub.USUAL_SIGLIP[1] and self.prompt == ImageTextModel.prompt
        known = stored_names(read_stored("starter")["model"]) if is_usual else {}
        if new := [name.lower() for name in names if name.lower() not in known]:
            known |= zip(new, super().embed(new), strict=True)
        return torch.stack([known[name.lower()].to(self.device) for name in names])

    def _embed(self, prompts: Sequence[str]) -> Tensor:
        ids = torch.tensor([x.ids for x in self._tokenizer.encode_batch(prompts)])
        device, is_half = self.device, self.dtype != torch.float32
        tower, kernels = self._tower.to(device), CpuKernels() if device.type == "cpu" else None
        autocast = torch.autocast(device.type, self.dtype if is_half else None, is_half)
        with torch.no_grad(), autocast, kernels or nullcontext():
            return tower(ids.to(device))

    @functools.cached_property
    def _tower(self) -> TextTower:
        return self.load_into(lambda: TextTower(self._sizes), "text_model.")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(os.path.join(self.folder, "tokenizer.json"))
        # It was trained on texts padded to full length, and reads its result at the last token.
        # The model's config has the wrong pad token for SigLIP 2, so the tokenizer is asked first.
        pad = self.text_settings.get("pad_token") or (tokenizer.padding or {}).get("pad_token")
        pad = pad["content"] if isinstance(pad, dict) else pad
        pad_id = tokenizer.token_to_id(pad) if pad else self._sizes.pad_token_id
        tokenizer.enable_truncation(self._sizes.max_position_embeddings)
        tokenizer.enable_padding(length=self._sizes.max_position_embeddings, pad_id=pad_id)
        return tokenizer


def _sizes(model: HubModel, tower: str, key: str) -> Sizes:
    if model.config.get("model_type") != "siglip":
        raise ValueError(f"{key}: {model.folder} must hold a SigLIP")
    return Sizes.read(model.config.get(tower) or {})
