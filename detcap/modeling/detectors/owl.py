"""OWL-ViT and OWLv2, which find whatever they are given a name for."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from ..encoders.image_text import ImageTextModel

DEFAULT = "hf://google/owlvit-base-patch32"
_OPTION = "--object-detector"
_CLASSES = {"owlvit": "OwlViTForObjectDetection", "owlv2": "Owlv2ForObjectDetection"}
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Owl(ImageTextModel):
    """A frozen OWL-ViT or OWLv2. Its scores are low and uncalibrated: 0.1 can be sure."""

    default = DEFAULT
    tokenizer_files = "vocab.json", "merges.txt"

    def __init__(self, reference: str = DEFAULT, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(reference, _OPTION, dtype)
        self._kind = self.config.get("model_type", "")
        if self._kind not in _CLASSES:
            raise ValueError(f"{_OPTION}: {self.folder} must hold an OWL-ViT or OWLv2")
        # With a CPU's fused attention, bf16 is several times slower.
        self.model = self.load_pretrained(_CLASSES[self._kind], attn_implementation="eager")
        getattr(self.model, self._kind).vision_model.to(dtype)  # boxes and scores stay in fp32

    def forward(self, image: Tensor, names: Tensor, scale: float = 1) -> tuple[Tensor, Tensor]:
        """Every box of an image, with its score for each name.

        Args:
            image: (3, H, W) RGB, from 0 to 255.
            names: (names, D) embeddings.
            scale: the share of the checkpoint's own image side at which it runs.

        Returns:
            (N, 4) corners in pixels, and (N, names) scores.
        """
        model, (height, width) = self.model, image.shape[1:]
        sizes = model.config.vision_config
        side = sizes.patch_size * round(scale * sizes.image_size / sizes.patch_size)
        if self._kind == "owlv2":  # it pads to a square, where OWL-ViT stretches
            options = {"size": {"height": side, "width": side}, "return_tensors": "pt"}
            pixels = self._owlv2_processor(image.cpu(), **options).pixel_values.to(model.device)
            frame = (max(height, width),) * 4
        else:
            pixels = self.pixels(image.to(model.device), side, _MEAN, _STD)
            frame = (width, height) * 2
        vision = getattr(model, self._kind).vision_model
        tokens = vision(pixels.to(self.dtype), interpolate_pos_encoding=True).last_hidden_state
        tokens = vision.post_layernorm(tokens).float()
        cells = model.layer_norm(tokens[:, 1:] * tokens[:, :1])
        grid = cells.unflatten(1, (round(cells.shape[1] ** 0.5), -1))
        boxes = model.box_predictor(cells, grid, interpolate_pos_encoding=True)[0]
        boxes = box_convert(boxes, "cxcywh", "xyxy") * boxes.new_tensor(frame)
        boxes = boxes.clamp(min=0).minimum(boxes.new_tensor((width, height) * 2))
        return boxes, model.class_predictor(cells, names[None])[0][0].sigmoid()

    @functools.cached_property
    def _owlv2_processor(self) -> Any:
        import transformers

        # Before the PIL one had a name of its own, it had the plain name, and needed SciPy.
        suffix = "" if hasattr(transformers, "Owlv2ImageProcessorPil") else "Fast"
        return getattr(transformers, f"Owlv2ImageProcessor{suffix}")(**self.image_settings)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from transformers import CLIPTokenizer

        return CLIPTokenizer.from_pretrained(self.folder, local_files_only=True, token=False)

    def _embed(self, prompts: Sequence[str]) -> Tensor:
        towers, length = getattr(self.model, self._kind), self.model.config.text_config
        ids = self._tokenizer(
            list(prompts), truncation=True, max_length=length.max_position_embeddings
        )["input_ids"]
        # Attention is causal, so what follows the end token changes nothing.
        padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, ids)), batch_first=True)
        output = towers.text_model.to(self.dtype)(padded.to(self.model.device))
        return towers.text_projection(output.pooler_output.float())
