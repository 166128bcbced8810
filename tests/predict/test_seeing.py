"""Heads of the starter's kind, with SigLIP and a tagger, over a Faster R-CNN and over DETR."""

import json
import pickle
import shutil
import sys

import pytest
import torch
from detectron2.modeling import build_model

from detcap import CaptionCheckpointer, Captioner, CaptionMapper
from detcap.checkpoint.export import export, stored_config
from detcap.engine.caching import cache_photos
from detcap.predict.pretrained import load_pretrained
from detcap.utils import hub
from tests.export.test_graph import assert_all_same, script, with_function  # noqa: F401
from tests.helpers import ROOT, assert_same_captions, hub_file, photo, picture, run
from tests.open_models import save_siglip, seeing_config
from tests.predict.test_pretrained import detector, load  # noqa: F401


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    siglip = save_siglip(folder / "siglip")
    options = "MODEL.META_ARCHITECTURE", "CaptionedDetector", "MODEL.CAPTION.DETECTOR", "GivenBoxes"
    cfg = seeing_config(siglip, *options, "MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.3)
    model = build_model(cfg)
    for weight in model.caption_heads["NBT"].decoder.features.parameters():
        torch.nn.init.normal_(weight)
    CaptionCheckpointer(model, str(folder), cfg=cfg).save("heads")
    path = folder / "heads.safetensors"
    overrides = "MODEL.CAPTION.FEATURES", str(siglip), "MODEL.CAPTION.CPU_INT8", "True"
    export(str(folder / "heads.pth"), path, False, overrides)
    return path


def flags(files):
    return [x for key, path in files.items() for x in (f"--{key.replace('_', '-')}", str(path))]


def test_an_rcnn_the_encoder_and_the_heads_are_one_graph(seeing, detector, graph_device):  # noqa: F811
    model = Captioner.from_pretrained(seeing, graph_device[1], precision="fp32", **detector).model
    inputs = [picture(0, (64, 96)), picture(1, (50, 90))]  # of one padded shape
    ours = [model([item])[0] for item in inputs]
    assert model.path_counts == {"fixed": 2} and (len(model.graphs), model.graphs.replays) == (1, 2)
    model.execution.detector_path, model.execution.cuda_graph = "stock", False
    for a, b in zip(ours, model(inputs), strict=True):
        assert len(a["instances"]) == len(b["instances"]) > 0 and a["keywords"] == b["keywords"]
        assert_same_captions(a["captions"], b["captions"])
        assert a["captions"][0].confidence == pytest.approx(b["captions"][0].confidence, abs=1e-3)


def test_a_pickled_captioner_pools_with_its_own_copy_of_the_head(seeing, detector):  # noqa: F811
    captioner = load(seeing, **detector)
    copied = pickle.loads(pickle.dumps(captioner))
    assert copied(photo()) == captioner(photo())
    assert copied.model.region_pooler.shape.head is copied.model.encoder.tower.head


def test_the_cache_holds_what_the_encoder_gives(seeing, tmp_path):
    cfg = stored_config(str(seeing))
    cfg.MODEL.CAPTION.FEATURE_CACHE = str(tmp_path / "cache")
    photo().save(path := str(tmp_path / "a.png"))
    model = build_model(cfg).eval()
    stored, _ = cache_photos(cfg, model, [{"file_name": path}], given=True).read(path)
    item = CaptionMapper(cfg, is_train=False)({"file_name": path})
    expected = model.inference.detect_alone(item).feature
    torch.testing.assert_close(stored.feature.float(), expected, atol=5e-3, rtol=0)
    cfg.MODEL.CAPTION.COMPACT_CACHE = True
    with pytest.raises(ValueError, match="COMPACT_CACHE False"):
        cache_photos(cfg, model, [{"file_name": path}])


def test_int8_is_the_default_only_with_the_detr_whose_ranges_ship(seeing, detector, tmp_path):  # noqa: F811
    def precision(**options):
        return Captioner.from_pretrained(seeing, "cpu", **options).model.execution.precision

    for name in "config.json", hub.WEIGHTS:
        (tmp_path / name).touch()
    assert precision() == ("int8" if torch.cpu._is_avx2_supported() else "auto")
    assert precision(precision="bf16") == "bf16"
    assert precision(**detector) == precision(detector=tmp_path) == "auto"
    _, cfg = load_pretrained(str(seeing), "cpu", "auto", None, None, None, to_train=True)
    assert cfg.MODEL.CAPTION.PRECISION == "auto"


@pytest.mark.quality
def test_by_default_a_caption_does_not_depend_on_other_photos(seeing):
    hub_file("facebook/detr-resnet-50")
    alone, among = (Captioner.from_pretrained(seeing, "cpu") for _ in "ab")
    assert alone(photo(2), threshold=0) == among([photo(i) for i in range(3)], threshold=0)[2]


@pytest.mark.quality
@pytest.mark.parametrize("kind", ["rcnn", "detr"])
def test_onnx(kind, script, seeing, detector, cli, tmp_path):  # noqa: F811
    files = detector if kind == "rcnn" else hub_file("facebook/detr-resnet-50") and {}
    cli("export", seeing, tmp_path / "out", "--format", "onnx", *flags(files))
    exported, captioner = script.Captioner(tmp_path / "out"), load(seeing, **files)
    if kind == "rcnn":
        return assert_all_same(exported, captioner)
    for x in photo(0, (70, 100)), photo(1, (131, 64)):  # DETR finds nothing in random pixels
        assert exported(x)["caption"] == captioner(x).text


@pytest.mark.quality
@pytest.mark.skipif(
    torch.backends.cuda.is_built() or not shutil.which("g++"),
    reason="needs g++ and a CPU build of PyTorch",
)
def test_on_a_gpu_nothing_waits_for_the_device(seeing, detector):  # noqa: F811
    pytest.importorskip("triton")
    command = [sys.executable, "tools/count_cuda_ops.py", "--weights", seeing, *flags(detector)]
    output = run([*command, "--size", "128", "192"], TRITON_INTERPRET="0", PYTHONPATH=str(ROOT))
    report = json.loads(output.splitlines()[-1])
    assert report["problems"] == 0 and {"box head", "encoder", "search"} <= set(report["stages"])


@pytest.mark.quality
def test_the_command_imports_neither_transformers_nor_the_compiler(seeing, tmp_path):
    hub_file("facebook/detr-resnet-50")
    photo().save(path := tmp_path / "a.png")
    command = sys.executable, "-X", "importtime", "detcap_cli.py", "caption", "--weights", seeing
    imported = {line.split("|")[-1].strip() for line in run([*command, path]).splitlines()}
    assert "torch.nn" in imported and not {"transformers", "timm", "torch._dynamo"} & imported
