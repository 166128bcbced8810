"""Hub models that compare pictures with names, and the cache of the names' embeddings."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from ...utils import hub
from ...utils.files import cache_folder, write_whole
from .hub_model import HubModel

logger = logging.getLogger(__name__)

# It is part of a cache file's name, so no release reads another format's files.
CACHE_VERSION = 1
# Names in one cache file, and so the most that an interrupted run loses.
_CHUNK = 128
_BATCH = 32


class ImageTextModel(HubModel):
    """A frozen model with a text encoder. Subclasses write `_embed`, and set `model`."""

    prompt = "a photo of a {}"
    tokenizer_files: tuple[str, ...] = ()
    model: Any

    def __init__(self, reference: str, key: str, dtype: torch.dtype) -> None:
        hub.download(reference, self.files(), key)
        super().__init__(reference, key)
        self.dtype = dtype

    @classmethod
    def files(cls) -> tuple[str, ...]:
        """What the model's folder must hold."""
        return "config.json", *cls.tokenizer_files, hub.WEIGHTS

    def embed(self, names: Sequence[str]) -> Tensor:
        """(names, D) unit vectors. They are computed once, and then read from a cache."""
        prompts = [self.prompt.format(name.lower()) for name in names]
        chunks = [prompts[i : i + _CHUNK] for i in range(0, len(prompts), _CHUNK)]
        found = [self._read(chunk) for chunk in chunks]
        total = sum(len(chunk) for chunk, x in zip(chunks, found, strict=True) if x is None)
        # Also without a terminal, since minutes of silence look like a hang.
        with tqdm(desc="Embedding names (once)", total=total, leave=False, delay=3) as bar:
            rows = [
                self._compute(chunk, bar) if x is None else x
                for chunk, x in zip(chunks, found, strict=True)
            ]
        return torch.cat(rows).to(self.model.device)

    def _embed(self, prompts: Sequence[str]) -> Tensor:
        raise NotImplementedError

    def _read(self, prompts: Sequence[str]) -> Tensor | None:
        with suppress(OSError, KeyError, safetensors.SafetensorError):
            return safetensors.torch.load_file(self._path(prompts))["embeddings"]
        return None

    def _compute(self, prompts: Sequence[str], bar: tqdm) -> Tensor:
        parts = []
        for start in range(0, len(prompts), _BATCH):
            parts.append(self._embed(prompts[start : start + _BATCH]))
            bar.update(len(parts[-1]))
        rows = F.normalize(torch.cat(parts).float(), dim=-1).cpu()
        try:
            with write_whole(self._path(prompts)) as file:
                file.write(safetensors.torch.save({"embeddings": rows}))
        except OSError as error:
            logger.warning("The names' embeddings are not cached (%s); set DETCAP_CACHE", error)
        return rows

    def _path(self, prompts: Sequence[str]) -> str:
        key = hashlib.sha256(json.dumps([self.sha256, str(self.dtype), prompts]).encode())
        name = f"v{CACHE_VERSION}-{key.hexdigest()[:32]}.safetensors"
        return os.path.join(cache_folder("names"), name)


def resized(image: Tensor, size: tuple[int, int]) -> Tensor:
    """A (3, H, W) image of 0 to 255 as a (1, 3, *size) batch of 0 to 1."""
    pixels = F.interpolate(image[None].float(), size, mode="bicubic", antialias=True)
    return pixels.clamp(0, 255) / 255
