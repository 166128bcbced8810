"""The base of hub models that compare pictures with names."""

import functools
import os
from collections.abc import Sequence

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from ...utils import hub
from ...utils.store import cached, content_of
from .hub_model import HubModel

# Part of the store's key. Raise it when the same names would give other embeddings.
VERSION = 2
# Names in one entry of the store, and so the most that an interrupted run loses.
_CHUNK = 128
_BATCH = 32
IMAGE_SETTINGS, _TEXT_SETTINGS = "preprocessor_config.json", "tokenizer_config.json"


class ImageTextModel(HubModel):
    """A frozen model with a text encoder. Subclasses write `_embed`.

    Args:
        reference: `hf://owner/name`, or a folder with the model's files.
        option: the option that names it, for messages.
        dtype: the type that its towers compute in.
    """

    prompt = "a photo of a {}"
    default: str
    """The usual model. A subclass's defaults are the settings of that one's processor."""
    alternative = ""
    """A way to do without the model, for the message if its download fails."""
    tokenizer_files: tuple[str, ...]
    _place: Tensor

    def __init__(self, reference: str, option: str, dtype: torch.dtype) -> None:
        hub.download(reference, self.files(reference), option, self.alternative)
        super().__init__(reference, option)
        self.dtype = dtype
        self.image_settings = self.read_settings(IMAGE_SETTINGS)
        self.text_settings = self.read_settings(_TEXT_SETTINGS)
        self._spelling = [content_of(os.path.join(self.folder, x)) for x in self.tokenizer_files]
        self.register_buffer("_place", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._place.device

    @classmethod
    def files(cls, reference: str) -> tuple[str, ...]:
        """The files that are needed of a model."""
        is_other = reference.startswith(hub.PREFIX) and reference != cls.default
        settings = (IMAGE_SETTINGS, _TEXT_SETTINGS) if is_other else ()
        return "config.json", *settings, *cls.tokenizer_files, hub.WEIGHTS

    def embed(self, names: Sequence[str]) -> Tensor:
        """(names, D) unit vectors. They are computed once, and then read from the store."""
        prompts = [self.prompt.format(name.lower()) for name in names]
        # Also without a terminal, since minutes of silence look like a hang.
        with tqdm(desc="Embedding names (once)", total=len(prompts), leave=False, delay=3) as bar:
            rows = []
            for start in range(0, len(prompts), _CHUNK):
                rows.append(self._stored(prompts[start : start + _CHUNK]))
                bar.update(len(rows[-1]))
        return torch.cat(rows).to(self.device)

    def pixels(
        self, image: Tensor, side: int, mean: Sequence[float], std: Sequence[float]
    ) -> Tensor:
        """An image stretched to a square and normalised, as a (1, 3, side, side) batch.

        Args:
            image: (3, H, W) RGB, from 0 to 255.
            side: of the square, in pixels.
            mean, std: of each channel from 0 to 1, unless the model's processor has others.
        """
        settings = self.image_settings
        mode = "bilinear" if settings.get("resample") == Image.Resampling.BILINEAR else "bicubic"
        square = F.interpolate(image[None].float(), (side, side), mode=mode, antialias=True)
        shift = square.new_tensor(settings.get("image_mean", mean)).view(-1, 1, 1)
        scale = square.new_tensor(settings.get("image_std", std)).view(-1, 1, 1)
        return (square.clamp(0, 255) / 255 - shift) / scale

    def _embed(self, prompts: Sequence[str]) -> Tensor:
        raise NotImplementedError

    def _stored(self, prompts: Sequence[str]) -> Tensor:
        pad = self.text_settings.get("pad_token")
        key = ["names", VERSION, self.sha256, str(self.dtype), str(pad), *self._spelling, *prompts]
        stored = cached(lambda: key, functools.partial(self._compute, prompts))
        return safetensors.torch.load(stored)["embeddings"]

    def _compute(self, prompts: Sequence[str]) -> bytes:
        parts = [self._embed(prompts[i : i + _BATCH]) for i in range(0, len(prompts), _BATCH)]
        rows = F.normalize(torch.cat(parts).float(), dim=-1).cpu()
        return safetensors.torch.save({"embeddings": rows})
