import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultPredictor
from detectron2.modeling import GeneralizedRCNN
from PIL import Image
from safetensors.torch import save_file

from detcap import Captioner, CaptionMapper
from detcap.batching.requests import RequestEncoder
from detcap.checkpoint.export import stored_config
from detcap.runtime.execution import Execution
from detcap.utils.stored import SHIPPED
from tests.helpers import (
    FIXTURES,
    ROOT,
    assert_same_captions,
    config,
    photo,
    picture,
    read_json,
    tiny_config,
)


@pytest.fixture(scope="module")
def captioner(tiny_weights):
    return Captioner.from_pretrained(tiny_weights, "cpu", precision="fp32")


def test_every_way_in_gives_the_evaluators_caption(captioner, tiny_weights, tmp_path):
    image, exif = photo(3, (75, 131)), Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path := tmp_path / "turned.png", exif=exif)
    cfg = stored_config(str(tiny_weights))
    expected = captioner.model([CaptionMapper(cfg, False)({"file_name": str(path)})])[0]["captions"]
    assert expected[0].groundings
    for result in captioner([path, str(path), Image.open(path), image, np.asarray(image)]):
        assert (result.width, result.height) == (131, 75)
        assert_same_captions(result.captions, expected[:1])
    assert_same_captions(DefaultPredictor(cfg)(np.asarray(image)[..., ::-1])["captions"], expected)
    assert Image.open(io.BytesIO(result._repr_png_())).width == 512


def test_threads_with_different_options_do_not_disturb_each_other(tiny_weights, graph_device):
    captioner = Captioner.from_pretrained(tiny_weights, graph_device[1], precision="fp32")
    options = [{}, {"beam": 1}, {"guide": "dog"}, {"each_object": 2}]
    jobs = [(photo(seed), options[seed % 4]) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda job: captioner(job[0], **job[1]), jobs))
    captioner.model.execution.cuda_graph = False
    for result, (image, options) in zip(together, jobs, strict=True):
        assert_same_captions(result.captions, captioner(image, **options).captions)


def test_with_graphs_batches_are_filled_with_one_shape(captioner, monkeypatch):
    photos = [photo(seed, [(64, 96), (96, 64)][seed % 2]) for seed in range(6)] + ["gone.jpg"]
    expected, sizes, real = captioner(photos), [], type(captioner.model).caption

    def caption(model, inputs, *args):
        sizes.append(len(inputs))
        with monkeypatch.context() as eager:
            eager.setattr(Execution, "uses_graphs", lambda *_: False)
            return real(model, inputs, *args)

    monkeypatch.setattr(Execution, "uses_graphs", lambda *_: True)
    monkeypatch.setattr(type(captioner.model), "caption", caption)
    for found, alone in zip(captioner(photos, batch_size=2), expected, strict=True):
        assert_same_captions(found.captions, alone.captions)
    assert sizes == [2, 1, 2, 1]


def test_a_request_is_parsed_once(captioner):
    boxes, spy = (
        [{"box": [5, 5, 50, 50], "label": "car"}],
        {"autospec": True, "side_effect": RequestEncoder.read},
    )
    with mock.patch.object(RequestEncoder, "read", **spy) as read:
        captioner([photo(), photo(1)], guide="dog", require="car", detections=[boxes] * 2)
        assert read.call_count == 2
        captioner.model([picture(guides="dog")])
        assert read.call_count == 3


def test_one_bad_photo_raises_and_among_many_it_is_a_result(captioner):
    with pytest.raises(OSError, match=r"gone\.jpg"):
        captioner("gone.jpg")
    with pytest.raises(ValueError, match="uint8"):
        captioner(np.zeros((8, 8, 3)))
    good, bad = captioner([photo(), "gone.jpg"])
    assert good.error is None and "gone.jpg" in bad.error and captioner([]) == []


def test_a_detector_without_heads_is_refused(tmp_path):
    DetectionCheckpointer(GeneralizedRCNN(tiny_config()), str(tmp_path)).save("stock")
    with pytest.raises(ValueError, match="no caption head"):
        Captioner.from_pretrained(tmp_path / "stock.pth")
    output = DefaultPredictor(tiny_config("MODEL.WEIGHTS", tmp_path / "stock.pth"))(
        np.asarray(photo())
    )
    assert len(output["instances"]) > 0
    with pytest.raises(ValueError, match="no caption head"):
        output["captions"]


def test_heads_that_cannot_be_built_are_not_called_absent(tiny_weights, tmp_path):
    stored = torch.load(tiny_weights)
    nested = {f"module.{key}": x for key, x in stored["model"].items()}
    torch.save(stored | {"model": nested}, tmp_path / "nested.pth")
    torch.save({"state_dict": stored["model"]}, tmp_path / "lightning.pth")
    save_file(
        {k: x.clone().contiguous() for k, x in stored["model"].items()},
        tmp_path / "bare.safetensors",
    )
    for name, message in {
        "nested.pth": "heads inside 'module'",
        "lightning.pth": "heads inside 'state_dict'",
        "bare.safetensors": "holds no config",
    }.items():
        with pytest.raises(ValueError, match=message):
            Captioner.from_pretrained(tmp_path / name)


def test_stored_files_run_no_code(tiny_weights, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    stored = torch.load(tiny_weights)
    torch.save(stored | {"extra": Marker()}, tmp_path / "pickled.pth", pickle_module=pickle)
    tag = f"!!python/object/apply:builtins.open ['{tmp_path}/ran', w]"
    stored["detcap"]["config"] += f"SEED: {tag}\n"
    torch.save(stored, tmp_path / "tagged.pth")
    for name, message in ("pickled.pth", "could run code"), ("tagged.pth", "not plain YAML"):
        with pytest.raises(ValueError, match=message):
            Captioner.from_pretrained(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["checkpoint_v1.pth", "export_v1.safetensors"])
def test_released_formats_caption_as_they_did(name):
    """Never regenerate these fixtures: they stand for what users have stored."""
    captioner = Captioner.from_pretrained(FIXTURES / name, "cpu", precision="fp32")
    boxes = [{"box": [5, 5, 50, 50], "label": "car"}]
    result = captioner(photo(), guide="dog", require="car", detections=boxes)
    expected = read_json(FIXTURES / "export_v1.json")
    assert {c.text: c.score for c in result.captions} == pytest.approx(expected, abs=0.05)


def test_a_newer_export_is_refused(tmp_path):
    save_file({}, tmp_path / "new.safetensors", {"detcap": '{"version": 99}'})
    with pytest.raises(ValueError, match=r"export format 99.*upgrade"):
        Captioner.from_pretrained(tmp_path / "new.safetensors")


@pytest.mark.parametrize(
    "name, stage", [("layout", "3_layouts_self_critical"), ("starter", "8_finish")]
)
def test_a_shipped_model_is_its_configs_with_the_search_that_its_recipe_gives(name, stage):
    readme = (ROOT / "projects/starter/README.md").read_text().replace("\\\n", "")
    readme = readme.replace("$USUAL", readme.split('USUAL="')[1].split('"')[0])
    (command,) = (x for x in readme.splitlines() if f"export output/starter/{stage}/" in x)
    search = [word for option in command.split("--set")[1:] for word in option.split()]
    ours = stored_config(str(SHIPPED[name])).MODEL.CAPTION
    theirs = config(f"starter/{stage}.yaml", *search).MODEL.CAPTION
    for key in "FEATURE_CACHE", "PRECISION", "SELF_CRITICAL":  # only training reads these
        ours[key] = theirs[key]
    assert ours == theirs


def test_the_shipped_weights_are_small():
    assert sum(path.stat().st_size for path in SHIPPED.values()) <= 30e6


@pytest.mark.quality
def test_the_starter_says_what_the_readme_shows(starter, shared):
    lines = [x for x in (ROOT / "README.md").read_text().splitlines() if x.startswith("photos/")]
    name, text = lines[0].removeprefix("photos/").split(": ")
    assert starter(shared / "coco-sample/images" / name).text == text
