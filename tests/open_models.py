"""Tiny OWL and SigLIP models with random weights, in folders like the hub's."""

import json
import string

import torch

from tests.helpers import HEADS, SHORT, TRANSFORMER, tiny_config

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
LAYERS |= {"num_hidden_layers": 1}
VISION = LAYERS | {"image_size": 48, "patch_size": 8}


def save_owl(folder, kind="OwlViT"):
    import transformers

    letters = string.ascii_lowercase
    tokens = ["!", *letters, *(f"{x}</w>" for x in letters), "<|startoftext|>", "<|endoftext|>"]
    text = LAYERS | {"vocab_size": len(tokens), "max_position_embeddings": 32}
    text |= {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    config = getattr(transformers, f"{kind}Config")(
        text_config=text, vision_config=VISION, projection_dim=16
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForObjectDetection")(config)
    for part in model.box_head, model.class_head:  # as they start, they saturate
        for parameter in part.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return folder


def save_siglip(folder):
    import tokenizers
    import transformers

    tokens = ["?", "</s>", *string.ascii_lowercase]
    text = LAYERS | {"vocab_size": len(tokens), "max_position_embeddings": 32}
    text |= {"bos_token_id": None, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.SiglipConfig(text_config=text, vision_config=VISION)
    model = transformers.SiglipModel(config)
    for parameter in model.parameters():  # or biases would be 0, and norms 1
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    letters = tokenizers.models.BPE({x: i for i, x in enumerate(tokens)}, [], unk_token="?")
    tokenizers.Tokenizer(letters).save(str(folder / "tokenizer.json"))
    return folder


def seeing_config(siglip, *options):
    """The starter's kind of heads, tiny, over a tiny Faster R-CNN and the SigLIP in that folder."""
    return tiny_config(
        *(HEADS, ["NBT"], *SHORT, *TRANSFORMER, "MODEL.CAPTION.FREEZE_DETECTOR", True),
        *("MODEL.CAPTION.FEATURES", siglip, "MODEL.CAPTION.REGIONS.IN_FEATURE", "siglip"),
        *("MODEL.CAPTION.REGIONS.GRID_SIZE", 1, "MODEL.CAPTION.TAGGER.WORDS", 12),
        *("MODEL.CAPTION.TAGGER.PROMPTS", 3, "MODEL.CAPTION.TAGGER.HIDDEN_DIM", 8, *options),
    )
