import shutil
import socket

import pytest
import torch
from torchvision.ops import box_convert

from detcap.modeling.detectors.owl import Owl
from detcap.modeling.encoders import image_text
from detcap.modeling.encoders.siglip import SiglipTexts
from tests.helpers import picture
from tests.open_models import save_owl

NAMES = ["yak", "steel drum", "harp"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DETCAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "store"


@pytest.fixture(scope="module")
def owl(tmp_path_factory):
    return Owl(str(save_owl(tmp_path_factory.mktemp("owl"))))


@pytest.mark.parametrize("kind, size", [("OwlViT", (48, 48)), ("Owlv2", (24, 48))])
def test_boxes_and_scores_are_those_of_transformers(kind, size, tmp_path):
    import transformers

    owl, image = Owl(str(save_owl(tmp_path, kind))), picture(size=size)["image"]
    boxes, scores = owl(image, owl.embed(NAMES))

    processor = getattr(transformers, f"{kind}ImageProcessor")(size={"height": 48, "width": 48})
    text = transformers.CLIPTokenizer.from_pretrained(tmp_path, pad_token="!")(
        [f"a photo of a {name}" for name in NAMES], padding=True, return_tensors="pt"
    )
    theirs = owl.model(**processor(image, return_tensors="pt"), **text)
    corners = box_convert(theirs.pred_boxes[0], "cxcywh", "xyxy").clamp(min=0) * 48
    torch.testing.assert_close(
        boxes, corners.minimum(torch.tensor(size[::-1] * 2)), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(scores, theirs.logits[0].sigmoid(), atol=1e-4, rtol=0)
    assert scores.std() > 0.01


def test_names_are_embedded_once_and_a_damaged_file_again(owl, cache, monkeypatch):
    monkeypatch.setattr(image_text, "_CHUNK", 2)
    first, embedded, embed = owl.embed(NAMES), [], owl._embed
    monkeypatch.setattr(owl, "_embed", lambda x: embedded.extend(x) or embed(x))
    assert owl.embed(NAMES).equal(first) and not embedded
    min(cache.glob("*.entry"), key=lambda file: file.stat().st_size).write_bytes(b"cut")
    assert owl.embed(NAMES).equal(first) and embedded == ["a photo of a harp"]


def test_loading_a_folder_needs_no_network(owl, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(host))
    assert Owl(owl.folder).embed(NAMES).shape == (3, 16)


def test_another_kind_of_model_is_refused(owl, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        SiglipTexts(owl.folder)
    shutil.copytree(owl.folder, tmp_path / "both")
    (tmp_path / "both" / "tokenizer.json").touch()
    with pytest.raises(ValueError, match="must hold a SigLIP"):
        SiglipTexts(str(tmp_path / "both"))
