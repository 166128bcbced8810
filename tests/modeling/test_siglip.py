"""SigLIP's towers against `transformers`, and its map under the heads."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from detectron2.modeling import build_model
from PIL import Image
from torch.nn import functional as F

from detcap.batching.images import pad_images
from detcap.layers.resize import squash
from detcap.modeling.encoders.siglip import SiglipImages, SiglipTexts
from detcap.structures import Precomputed
from tests.helpers import photo, picture
from tests.open_models import save_siglip, seeing_config


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.mark.parametrize("kind", [Image.Resampling.BICUBIC, Image.Resampling.BILINEAR])
def test_padded_photos_are_squashed_as_by_pil(kind):
    sizes = (130, 201), (20, 99), (1, 1)
    batch = pad_images([picture(1, size) for size in sizes], (140, 210), "cpu")
    for ours, size in zip(squash(*batch, 48, kind == Image.Resampling.BICUBIC), sizes, strict=True):
        theirs = np.asarray(photo(1, size).resize((48, 48), kind))
        assert np.abs(ours.permute(1, 2, 0).numpy() - theirs).max() < 1.3  # it rounds twice


@pytest.mark.parametrize("place", [None, "tokenizer.json", "tokenizer_config.json"])
def test_logits_are_those_of_transformers(place, tmp_path):
    """SigLIP 2 pads and resizes otherwise, and its model's config names the wrong pad token."""
    save_siglip(tmp_path)
    settings = {"size": {"height": 48, "width": 48}}
    if place == "tokenizer.json":
        tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / place))
        tokenizer.enable_padding(pad_id=0, pad_token="?")
        tokenizer.save(str(tmp_path / place))
    elif place:
        (tmp_path / place).write_text('{"pad_token": "?"}')
        settings |= {"resample": 2, "image_std": [0.2, 0.3, 0.4]}
        transformers.SiglipImageProcessor(**settings).save_pretrained(tmp_path)
    names, image = ["yak", "steel drum"], picture(size=(70, 90))["image"]
    prompts = [f"a photo of a {name}".ljust(32, " " if place else "_") for name in names]
    ids = [[{" ": 0, "_": 1}.get(x, ord(x) - ord("a") + 2) for x in text] for text in prompts]
    pixels = transformers.SiglipImageProcessor(**settings)(image, return_tensors="pt")
    theirs = transformers.SiglipModel.from_pretrained(tmp_path)(torch.tensor(ids), **pixels)

    images, texts = SiglipImages(str(tmp_path), "BGR"), SiglipTexts(str(tmp_path))
    vector, embedded = images.embed(image.flip(0)), texts.embed(names)
    torch.testing.assert_close(embedded, theirs.text_embeds)
    torch.testing.assert_close(vector, theirs.image_embeds[0], atol=2e-3, rtol=0)
    logits = images.logits(theirs.image_embeds, embedded)
    torch.testing.assert_close(logits, theirs.logits_per_image)
    again = SiglipTexts(str(tmp_path))
    assert again.embed(names).equal(embedded) and "_tower" not in vars(again)


def test_a_region_is_its_mean_token_through_the_head_and_a_layout_is_zeros(folder):
    model = build_model(seeing_config(folder, "INPUT.FORMAT", "RGB")).train()
    boxes = [{"label": "dog", "box": (8, 16, 40, 28)}]  # in patches of 16x8 pixels
    item = picture(0, (48, 96), detections=boxes)
    stored = model.inference.detect_alone(item)
    others = picture(1, (70, 50), detections=boxes)
    layout = others | {"precomputed": Precomputed(None, stored.instances)}

    theirs = transformers.SiglipModel.from_pretrained(folder).vision_model
    output = theirs(squash(*pad_images([item], (48, 96), "cpu"), 48) / 127.5 - 1)
    cells = output.last_hidden_state.view(6, 6, -1)[2:4, :3]
    shares = torch.outer(torch.tensor([1, 0.5]), torch.tensor([0.5, 1, 0.5])) / 3
    region = theirs.head((cells * shares[..., None]).sum((0, 1))[None, None])
    for inputs in [item, others], [item | {"precomputed": stored}, layout]:
        batch = model.make_batch(inputs, use_fixed=False)
        regions = model.pool_regions(*model.run_detector(batch)[1:], batch)
        torch.testing.assert_close(regions.grid[0], F.normalize(output.pooler_output))
        torch.testing.assert_close(regions.features[0], F.normalize(region))
    assert not regions.grid[1].any() and not regions.features[1].any()


def test_a_finer_grid_has_a_region_for_each_cell(folder):
    encoder, frame = SiglipImages(str(folder)), torch.ones(1, 1, 4)
    maps = encoder(*pad_images([picture()], (64, 96), "cpu"))
    grid = encoder.shape.pool(maps, torch.tensor([[[0.0, 0, 1, 1]]]), frame, 2, grid=True)
    boxes = torch.tensor([[[0.5, 0, 1, 0.5], [1, 1, 1, 1], [0.9, 0.9, 1.2, 1.2]]])
    upper_right, point, corner = encoder.pool(maps, boxes)[0]
    torch.testing.assert_close(grid[0, 0, 1], upper_right)
    torch.testing.assert_close(point, corner)
