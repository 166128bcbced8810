import runpy
from unittest import mock

import numpy as np
import pytest
import torch

from detcap import attach_caption_heads
from detcap.modeling.detectors.function import call_detector
from tests.helpers import ROOT, photo, picture

DECODER = {"NAME": "TransformerDecoder", "HIDDEN_DIM": 16, "LAYERS": 1}
BOX = [8.0, 4.0, 40.0, 30.0]


def test_heads_train_and_caption_on_a_functions_boxes(caplog):
    seen = []

    def detect(image):
        seen.append(np.array(image))
        return [BOX] * 3, ["Cars", "unicorn", 0], np.array([0.9, 0.8, 0.7])

    options = {"REGIONS": {"IN_FEATURE": ""}, "DECODER": DECODER, "MIN_WORD_COUNT": 1}
    model = attach_caption_heads(detect, train="tiny", PRECISION="fp32", **options)
    item = picture(boxes=None)
    assert model([item])["loss_nbt_name"] > 0  # only a word with a box has a name to choose
    found = model.eval()([item])[0]["instances"]
    assert found.pred_classes.tolist() == [2, 0] and found.pred_boxes.tensor.tolist() == [BOX] * 2
    assert np.array_equal(seen[0], item["image"].flip(0).permute(1, 2, 0))
    assert caplog.text.count("unicorn") == 1


@pytest.mark.parametrize(
    "output",
    [None, ([BOX], ["dog"]), ([BOX], [0.5], ["dog"]), ([BOX], [0.5], [3]), ([BOX[::-1]], [1], [1])],
)
def test_other_outputs_are_refused(output):
    with pytest.raises(ValueError, match="the detector returned"):
        call_detector(lambda _: output, photo())


def test_the_project_names_torchvisions_labels():
    with mock.patch("detcap.DETECTOR_REGISTRY"):
        project = runpy.run_path(str(ROOT / "projects/torchvision_detector/detector.py"))
    found = {"boxes": torch.tensor([BOX] * 2), "labels": torch.tensor([12, 18])}
    model = mock.Mock(return_value=[found | {"scores": torch.tensor([1, 0.5])}])
    model.eval.return_value = model.to.return_value = model
    with mock.patch("torchvision.models.get_model", return_value=model):
        detect = project["torchvision_detector"]("ssdlite320_mobilenet_v3_large")
    assert call_detector(detect, photo()) == [{"box": tuple(BOX), "label": "dog", "score": 0.5}]
