"""Exported graphs, run as their users run them, against `Captioner`."""

import copy
import importlib.util
import json
import random
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from detcap import Caption, CaptionCheckpointer, Captioner, CaptionRCNN, Grounding, Language
from detcap.batching.images import Padding, pad_images
from detcap.checkpoint.export import export, stored_config
from detcap.data.mapper import resized_size
from detcap.data.photos import read_photo
from detcap.export.graph import CaptionGraph, trace
from detcap.text.tokenizer import detokenize
from tests.helpers import (
    FIXTURES,
    HEADS,
    ROOT,
    TOY_MODEL,
    TRANSFORMER,
    photo,
    picture,
    read_json,
    run,
    tiny_config,
    tiny_model,
    with_short_left_parts,
)
from tests.open_models import save_siglip, seeing_config
from tests.predict.test_pretrained import detector, layout  # noqa: F401
from tests.released import portrait
from tests.text.test_spelling import WRITTEN

SCRIPT, STORED = ROOT / "projects/onnx/caption.py", FIXTURES / "graph_v1"
# The last has maps of one cell's height, and fewer anchors than the RPN keeps.
SIZES = (70, 100), (131, 64), (20, 400)


@pytest.fixture(scope="module")
def script():
    pytest.importorskip("onnxruntime")
    spec = importlib.util.spec_from_file_location("caption", SCRIPT)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def with_function(script, description, function):
    """The script's `Captioner`, with a function of tensors in place of ONNX Runtime."""

    def call(_, inputs):
        return [x.numpy() for x in function(*map(torch.from_numpy, inputs.values()))]

    captioner = object.__new__(script.Captioner)
    captioner.about, captioner.session = description, SimpleNamespace(run=call)
    return captioner


def load(weights, length, folder, **options):
    """detcap's own, with captions of at most `length` words."""
    export(str(weights), path := folder / "short.safetensors", False, limit(length)[1:])
    return Captioner.from_pretrained(path, "cpu", precision="fp32", **options)


def limit(length):
    return "--set", "MODEL.CAPTION.MAX_LENGTH", length


def assert_same(found, expected):
    caption = expected.captions[0]
    assert found["caption"] == caption.text
    assert [x["word"] for x in found["words"]] == [x.word for x in caption.groundings]
    for word, grounding in zip(found["words"], caption.groundings, strict=True):
        assert word["box"] == pytest.approx(grounding.box, abs=0.1)
    for region in found["detections"]:
        assert any(
            (x.category, x.score) == (region["category"], pytest.approx(region["score"], abs=1e-3))
            and region["box"] == pytest.approx(x.box, abs=0.1)
            for x in expected.detections
        )


def assert_all_same(exported, captioner, photos=(), **options):
    photos = photos or [photo(seed, size) for seed, size in enumerate(SIZES)]
    results = [exported(x) for x in photos]
    for found, x in zip(results, photos, strict=True):
        assert_same(found, captioner(x, **options))
    assert any(x["detections"] for x in results)


@pytest.mark.parametrize("head", ["nbt", "cgo", "updown"])
def test_what_is_traced_gives_the_models_captions(script, tiny_weights, head):
    ours, theirs = (Captioner.from_pretrained(tiny_weights, "cpu", precision="fp32") for _ in "ab")
    graph = CaptionGraph(ours.model, stored_config(str(tiny_weights)), head)
    assert_all_same(with_function(script, graph.description(), graph), theirs, head=head)


@pytest.mark.parametrize("head, boxed", [("nbt", 9), ("nbt", -9), ("cgo", 9)])
def test_what_is_traced_has_the_open_names(script, tmp_path, head, boxed):
    names = ["dog", "day", "okapi"]
    options = (
        HEADS,
        ["NBT", "CGO"],
        "MODEL.CAPTION.NAMER.COUNT",
        3,
        "MODEL.CAPTION.REPEAT_PENALTY",
        9.0,
    )
    cfg = seeing_config(save_siglip(tmp_path), *options, "MODEL.CAPTION.TAGGER.WORDS", 18)
    model = with_short_left_parts(CaptionRCNN(cfg))
    model.roi_heads.box_predictor.cls_score.weight.data.mul_(60)
    namer, seen = model.caption_namer, model.encoder.embed(picture()["image"].float())
    namer.set_names(names, torch.stack([-seen, seen.roll(1), seen]), names)
    namer.scale.fill_(10)
    namer.of_name[0], namer.of_region[0] = 9, boxed
    ours, graph = Captioner(copy.deepcopy(model), cfg), CaptionGraph(model, cfg, head)
    assert_all_same(with_function(script, graph.description(), graph), ours, head=head)
    assert "okapi" in ours(photo(), head=head).text.lower()


def test_one_pt2_file_serves_every_shape(script, tiny_weights, cli, tmp_path):
    cli("export", tiny_weights, out := tmp_path / "a.pt2", "--format", "pt2", *limit(2))
    program = torch.export.load(out, extra_files=(extra := {"vocabulary.json": ""}))
    namespaces = {getattr(node.target, "namespace", "aten") for node in program.graph.nodes}
    assert namespaces == {"aten", "torchvision"}
    exported = with_function(script, json.loads(extra["vocabulary.json"]), program.module())
    assert_all_same(exported, load(tiny_weights, 2, tmp_path))
    assert "--overwrite" in cli("export", tiny_weights, out, "--format", "pt2", status=2).err
    with zipfile.ZipFile(out) as archive:
        assert not any(str(ROOT).encode() in archive.read(x) for x in archive.namelist())


def test_no_part_of_a_graph_keeps_its_stack_trace(tmp_path):
    class Nested(torch.nn.Module):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return x.sin()

    torch.export.save(trace(Nested(), (torch.ones(2),), None), tmp_path / "a.pt2")
    with zipfile.ZipFile(tmp_path / "a.pt2") as archive:
        assert not any(b"test_graph.py" in archive.read(x) for x in archive.namelist())


def test_the_script_reads_format_1_without_pytorch(script, tmp_path):
    """Never regenerate this fixture. Its JSON has what detcap wrote with the same weights."""
    paths = [tmp_path / f"{seed}.png" for seed in range(len(SIZES))]
    for seed, size in enumerate(SIZES):
        photo(seed, size).save(paths[seed])
    code = f"""
import runpy, sys
sys.modules.update(torch=None, detectron2=None, detcap=None)
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""
    command, expected = [sys.executable, "-c", code, STORED], read_json(FIXTURES / "graph_v1.json")
    error, *lines = run([*command, "missing.png", *paths], succeeds=False).splitlines()
    assert error.startswith("cannot read missing.png")
    assert lines == [f"{path}: {x['caption']}" for path, x in zip(paths, expected, strict=True)]
    records = map(json.loads, run([*command, *paths, "--boxes"]).splitlines())
    for found, wanted in zip(records, expected, strict=True):
        assert found["words"] == [
            {"word": x["word"], "box": pytest.approx(x["box"], abs=0.05)} for x in wanted["words"]
        ]

    (tmp_path / "vocabulary.json").write_text('{"version": 3}')
    with pytest.raises(ValueError, match="format 3"):
        script.Captioner(tmp_path)


def test_the_script_spells_format_2_as_detcap_does(script):
    """The fixture is the "spelling" of a `vocabulary.json`, for the stored language."""
    language = Language.from_json((FIXTURES / "language_v3.json").read_text())
    rules = read_json(FIXTURES / "graph_v2.json")["spelling"]
    known = [*language.vocabulary.words[2:], "hot dog", "汽 车"]
    for text in WRITTEN:
        assert script.spell(language.tokenize(text), rules)[0] == text
    for _ in range(500):
        words = random.choices(known, k=random.randint(0, 6))
        if "'s" in words:  # follows a word
            words = ["dog", "'s", *(x for x in words if x != "'s")]
        text, spans = detokenize(words)
        groundings = [Grounding("", span, "", (0, 0, 1, 1), 0) for span in spans]
        expected = language.spell(Caption(text, 0, "", groundings))
        text, forms = script.spell(words, rules)
        assert (text, forms) == (expected.text, [x.word for x in expected.groundings])


def test_the_script_resizes_and_pads_as_detcap_does(script):
    rng = np.random.default_rng(0)
    for _ in range(200):
        size, limits = tuple(rng.integers(1, 90, 2).tolist()), (int(rng.choice([0, 25, 40])), 67)
        padding = [Padding(1, 1), Padding(32, 32), Padding(40, 16)][rng.integers(3)]
        about = {"resize": dict(zip(("shorter", "longest"), limits, strict=True))}
        captioner = with_function(script, about | {"padding": vars(padding)}, None)
        inputs, expected = captioner.inputs(photo(0, size)), resized_size(size, *limits)
        pixels = np.array(photo(0, size).resize(expected[::-1], Image.Resampling.BILINEAR))
        item = {"image": torch.from_numpy(pixels).permute(2, 0, 1)}
        images, _ = pad_images([item], padding.shape(expected), "cpu")
        assert tuple(inputs["size"]) == expected
        np.testing.assert_array_equal(inputs["image"], images[0].permute(1, 2, 0))


def test_the_script_opens_photos_as_detcap_does(script, tmp_path):
    plain, exif = photo(), Image.Exif()
    exif[0x0112] = 6
    clear = plain.copy()
    clear.putalpha(photo(1).convert("L"))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    cases = {
        "turned.jpg": (plain, {"exif": exif}),
        "turned.tif": (plain, {"exif": exif}),
        "clear.png": (clear, {}),
        "palette.gif": (plain.quantize(8), {"transparency": 2}),
        "deep.png": (Image.fromarray(np.array(plain.convert("L")).astype(np.uint16) * 200), {}),
        "print.jpg": (plain.convert("CMYK"), {}),
        "profile.png": (plain, {"icc_profile": swapped}),
        "bad_profile.png": (plain, {"icc_profile": b"none"}),
    }
    for name, (image, options) in cases.items():
        image.save(path := tmp_path / name, **options)
        np.testing.assert_array_equal(script.read_photo(path), read_photo(path), name)
    assert not np.array_equal(read_photo(tmp_path / "profile.png"), plain)


def test_bad_requests_are_refused_before_any_work(cli, tiny_weights, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.delattr(CaptionGraph, "trace")
    monkeypatch.chdir(tmp_path)
    for name in "file", "theirs/model.onnx", "theirs.pt2", "words/vocabulary.json":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"not": "ours"}')
    onnx, pt2 = ("--format", "onnx"), ("--format", "pt2")
    for message, arguments in {
        "writes a folder": ("file", *onnx),
        "model.onnx, which exists": ("theirs", *onnx),
        "vocabulary.json, which exists": ("words", *onnx),
        "theirs.pt2, which exists": ("theirs.pt2", *pt2),
        "must end in .pt2": ("a.onnx", *pt2),
        "pass another --format": ("a.onnx",),
        "--head needs --format": ("a.safetensors", "--head", "cgo"),
        "'nbt', 'cgo'": ("a", *onnx, "--head", "other"),
        "ROIAlign": ("a", *onnx, "--set", "MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIPool"),
        "pass --overwrite": (STORED, *onnx),
    }.items():
        assert message in cli("export", tiny_weights, *arguments, status=2).err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install onnxscript" in cli("export", tiny_weights, "a", *onnx, status=2).err
    assert not (tmp_path / "a").exists()


@pytest.mark.quality
def test_onnx_of_a_trained_faster_rcnn(script, scenes, cli, tmp_path):
    cli("export", TOY_MODEL, tmp_path / "out", "--format", "onnx", *limit(8))
    photos = [read_photo(path) for path in sorted((scenes / "images").iterdir())]
    photos += [photos[0].crop((0, 0, 96, 50)), photos[1].crop((10, 0, 70, 96))]
    assert_all_same(script.Captioner(tmp_path / "out"), load(TOY_MODEL, 8, tmp_path), photos)
    assert str(ROOT).encode() not in (tmp_path / "out/model.onnx").read_bytes()


@pytest.mark.quality
def test_onnx_of_cgo_on_a_transformer(script, cli, tmp_path):
    model = with_short_left_parts(tiny_model(*TRANSFORMER))
    options = *TRANSFORMER, "INPUT.MAX_SIZE_TEST", 160, "MODEL.CAPTION.CGO.TOP_K", 2
    options += "MODEL.CAPTION.REGIONS.SCORE_THRESH", 0.3
    CaptionCheckpointer(model, str(tmp_path), cfg=tiny_config(*options)).save("a")
    cli("export", tmp_path / "a.pth", "--format", "onnx", "--head", "cgo", *limit(3))
    assert read_json(tmp_path / "a_onnx/vocabulary.json")["head"] == "CGO"
    captioner = load(tmp_path / "a.pth", 3, tmp_path)
    assert_all_same(script.Captioner(tmp_path / "a_onnx"), captioner, head="cgo")


@pytest.mark.quality
def test_onnx_of_layout_over_a_faster_rcnn(script, layout, detector, cli, tmp_path):  # noqa: F811
    flags = [x for key, path in detector.items() for x in (f"--{key.replace('_', '-')}", path)]
    cli("export", "layout", "out", "--format", "onnx", *flags, *limit(3))
    assert_all_same(script.Captioner(tmp_path / "out"), load("layout", 3, tmp_path, **detector))


@pytest.mark.quality
@pytest.mark.parametrize("kind, head", [("starter", "nbt"), ("old_starter", "cgo")])
def test_onnx_of_detr(script, request, cli, tmp_path, kind, head):
    weights, person = request.getfixturevalue(kind).weights, read_photo(portrait())
    cli("export", weights, tmp_path / "out", "--format", "onnx", "--head", head, *limit(4))
    photos = [person, person.crop((0, 0, 512, 301)), person.resize((900, 20))]
    exported, captioner = script.Captioner(tmp_path / "out"), load(weights, 4, tmp_path)
    assert_all_same(exported, captioner, photos, head=head)
