"""SigLIP, which says how well a name fits a whole picture."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .image_text import ImageTextModel

DEFAULT = "hf://google/siglip-base-patch16-224"
_OPTION = "--object-classifier"


class Siglip(ImageTextModel):
    """A frozen SigLIP or SigLIP 2, as a classifier over any names."""

    default = DEFAULT
    alternative = f"Or pass {_OPTION} none, which names fewer things rightly."
    tokenizer_files = ("tokenizer.json",)

    def __init__(self, reference: str = DEFAULT, dtype: torch.dtype = torch.float32) -> None:
        from tokenizers import Tokenizer

        super().__init__(reference, _OPTION, dtype)
        if self.config.get("model_type") != "siglip":
            raise ValueError(f"{_OPTION}: {self.folder} must hold a SigLIP")
        # With a CPU's fused attention, bf16 is several times slower.
        self.model = self.load_pretrained("SiglipModel", attn_implementation="eager")
        self.model.vision_model.to(dtype)
        text = self.model.config.text_config
        self._tokenizer = Tokenizer.from_file(os.path.join(self.folder, "tokenizer.json"))
        # It was trained on texts padded to full length, and reads its result at the last token.
        # The model's config has the wrong pad token for SigLIP 2, so the tokenizer is asked first.
        pad = self.text_settings.get("pad_token") or (self._tokenizer.padding or {}).get(
            "pad_token"
        )
        pad = pad["content"] if isinstance(pad, dict) else pad
        pad_id = self._tokenizer.token_to_id(pad) if pad else text.pad_token_id
        self._tokenizer.enable_truncation(text.max_position_embeddings)
        self._tokenizer.enable_padding(length=text.max_position_embeddings, pad_id=pad_id)

    def forward(self, image: Tensor, names: Tensor) -> Tensor:
        """(names,) logits of a (3, H, W) RGB image for the names' (names, D) embeddings."""
        model, side = self.model, self.model.config.vision_config.image_size
        pixels = self.pixels(image.to(model.device), side, [0.5], [0.5]).to(self.dtype)
        vector = F.normalize(model.vision_model(pixels).pooler_output[0].float(), dim=0)
        return names @ vector * model.logit_scale.exp() + model.logit_bias

    def _embed(self, prompts: Sequence[str]) -> Tensor:
        ids = [x.ids for x in self._tokenizer.encode_batch(prompts)]
        encoder = self.model.text_model.to(self.dtype)
        return encoder(torch.tensor(ids, device=self.model.device)).pooler_output
