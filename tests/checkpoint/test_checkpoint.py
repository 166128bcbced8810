import json

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.modeling import GeneralizedRCNN, build_model
from torchvision.transforms.functional import normalize

from detcap import CaptionCheckpointer, CaptionTrainer, add_detcap_config
from detcap.batching.images import pad_images
from tests.helpers import FIXTURES, HEADS, config, hub_file, picture, tiny_config, tiny_model


def test_checkpoints_pass_to_and_from_generalized_rcnn(tmp_path):
    model, stock = tiny_model(), GeneralizedRCNN(tiny_config())
    CaptionCheckpointer(model, str(tmp_path)).save("ours")
    DetectionCheckpointer(stock).load(str(tmp_path / "ours.pth"))
    assert all(
        torch.equal(value, model.state_dict()[key]) for key, value in stock.state_dict().items()
    )

    DetectionCheckpointer(stock, str(tmp_path)).save("stock")
    checkpointer = CaptionCheckpointer(tiny_model(seed=1))
    checkpointer.load(str(tmp_path / "stock.pth"))
    assert set(checkpointer.unloaded) == {
        key for key in model.state_dict() if key.startswith("caption")
    }
    with pytest.raises(ValueError, match="weights of the caption heads"):
        CaptionTrainer.load_trained(tiny_config("MODEL.WEIGHTS", tmp_path / "stock.pth"))


def test_format_1_opens_with_nothing_but_itself():
    """Never regenerate this fixture: it stands for what users have stored."""
    path = FIXTURES / "checkpoint_v1.pth"
    stored, cfg = torch.load(path, weights_only=True), get_cfg()
    add_detcap_config(cfg)
    cfg.merge_from_other_cfg(cfg.load_cfg(stored["detcap"]["config"]))
    cfg.MODEL.WEIGHTS = str(path)
    model = CaptionTrainer.load_trained(cfg)
    captions = model(
        [
            picture(
                guides="dog", required="car", detections=[{"box": [5, 5, 50, 50], "label": "car"}]
            )
        ]
    )[0]["captions"]
    expected = json.loads((FIXTURES / "checkpoint_v1.json").read_text())
    assert {c.text: c.score for c in captions} == pytest.approx(expected, abs=1e-3)
    optimizer = CaptionTrainer.build_optimizer(cfg, model)
    optimizer.load_state_dict(stored["trainer"]["optimizer"])
    assert {x["step"].item() for x in optimizer.optimizers["heads"].state.values()} == {2}


def test_a_newer_format_is_refused(tmp_path):
    stored = torch.load(FIXTURES / "checkpoint_v1.pth", weights_only=True)
    stored["detcap"]["version"] = 99
    torch.save(stored, tmp_path / "new.pth")
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        CaptionCheckpointer(tiny_model()).load(str(tmp_path / "new.pth"))


def test_weights_of_another_vocabulary_are_refused(tmp_path):
    CaptionCheckpointer(tiny_model("MODEL.CAPTION.MIN_WORD_COUNT", 2), str(tmp_path)).save("other")
    with pytest.raises(ValueError, match="another vocabulary"):
        CaptionCheckpointer(tiny_model()).load(str(tmp_path / "other.pth"))


def test_a_failed_save_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def disk_full(data, file):
        file.write(b"half")
        raise OSError("no space left")

    checkpointer = CaptionCheckpointer(tiny_model(), str(tmp_path))
    checkpointer.save("model", iteration=1)
    monkeypatch.setattr(torch, "save", disk_full)
    with pytest.raises(OSError):
        checkpointer.save("model", iteration=2)
    assert checkpointer.resume_or_load("")["iteration"] == 1


def hub_model(*options):
    data = "DATASETS.DECLARE", [], "DATASETS.TRAIN", ("tiny",), "DATASETS.TEST", ()
    small = "MODEL.ROI_HEADS.NUM_CLASSES", 5, "MODEL.CAPTION.MIN_WORD_COUNT", 1, HEADS, ["UpDown"]
    return build_model(config("sample/nbt_R50.yaml", *data, *small, *options)).eval()


@pytest.mark.parametrize("repo", ["timm/resnet50.a1_in1k", "facebook/detr-resnet-50"])
@torch.no_grad()
def test_hub_backbones_give_their_sources_feature_maps(repo):
    hub_file(repo)
    if repo.startswith("timm"):
        source = pytest.importorskip("timm").create_model(f"hf_hub:{repo}", pretrained=True)
    else:
        source = pytest.importorskip("transformers").DetrForObjectDetection.from_pretrained(repo)
    expected = []
    for name, module in source.eval().named_modules():
        if name.endswith(("layer2", "layer3", "layer4")):
            module.register_forward_hook(lambda _, __, output: expected.append(output))
    images, sizes = pad_images([picture()], (64, 96), "cpu")
    source(normalize(images / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))

    model = hub_model()
    CaptionCheckpointer(model).load(f"hf://{repo}")
    model.run_backbone.refresh(model.device)
    maps = model.features(images, sizes)
    for name, theirs in zip(["res3", "res4", "res5"], expected, strict=True):
        torch.testing.assert_close(maps[name], theirs, atol=1e-4 * theirs.max().item(), rtol=0)


@pytest.mark.parametrize(
    "key, value",
    [("INPUT.FORMAT", "BGR"), ("MODEL.RESNETS.STRIDE_IN_1X1", True), ("MODEL.RESNETS.DEPTH", 101)],
)
def test_hub_weights_refuse_a_config_that_would_misread_them(key, value):
    path = hub_file("timm/resnet50.a1_in1k")
    with pytest.raises(ValueError, match=key):
        CaptionCheckpointer(hub_model(key, value)).load(path)
