"""Tiny OWL and SigLIP models with random weights, in folders like the hub's."""

import json
import string

import torch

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
    transformers.SiglipModel(config).save_pretrained(folder)
    letters = tokenizers.models.BPE({x: i for i, x in enumerate(tokens)}, [], unk_token="?")
    tokenizers.Tokenizer(letters).save(str(folder / "tokenizer.json"))
    return folder
