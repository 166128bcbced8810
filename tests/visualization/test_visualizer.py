import numpy as np
import pytest
from detectron2.structures import Boxes, Instances
from PIL import Image, ImageColor
from torch import tensor

from detcap import Caption, Grounding, Result, Word
from detcap.visualization.colours import colours_of
from detcap.visualization.visualizer import CaptionVisualizer

BOX = 40, 20, 200, 90
CAPTIONS = [Caption(r"a dog, $\bad{ or $2", 0, "", [Grounding("dog", (2, 5), "dog", BOX, 0)])]
INK, GREY = ImageColor.getrgb(colours_of(CAPTIONS)[BOX]), np.full((200, 300, 3), 100, np.uint8)


def extent(pixels):
    """The box around the pixels that have about the word's colour."""
    rows, columns = (np.abs(pixels.astype(int) - INK).max(2) < 40).nonzero()
    return columns.min(), rows.min(), columns.max(), rows.max()


@pytest.mark.parametrize("below", [False, True])
def test_a_word_has_the_colour_of_its_box_beside_detectron2s_drawings(below):
    visualizer = CaptionVisualizer(GREY, scale=2)
    visualizer.draw_captions(CAPTIONS, below=below)
    visualizer.draw_circle((250, 30), "blue", radius=9)
    found = Instances((200, 300), pred_boxes=Boxes(tensor([[100.0, 40, 150, 70]])))
    pixels = visualizer.draw_instance_predictions(found).get_image()
    assert pixels.shape == (446 if below else 400, 600, 3)
    assert extent(pixels[:300]) == pytest.approx([2 * side for side in BOX], abs=4)
    assert tuple(pixels[60, 500]) == (0, 0, 255) and tuple(pixels[300, 500]) == (100,) * 3
    left, _, right, _ = extent(pixels[300:])
    assert 20 < left < right < 80


def test_a_result_draws_from_its_file(tmp_path):
    Image.fromarray(GREY).resize((600, 400)).save(path := tmp_path / "a.png")
    for size, scale in ((), 1), ((300, 200), 2):
        pixels = np.asarray(Result(str(path), *size, captions=CAPTIONS).draw())
        assert extent(pixels[:400]) == pytest.approx([scale * side for side in BOX], abs=3)
    with pytest.raises(ValueError, match="no photo"):
        Result(None).draw()


def test_attention_lights_its_boxes():
    word = Word("dog", (2, 5), 0.5, ((BOX, 0.6), ((0, 150, 50, 200), 0.3)))
    pixels = CaptionVisualizer(GREY).draw_attention(word).get_image()[..., 0]
    assert pixels[[50, 170, 170], [100, 20, 200]] == pytest.approx([100, 60, 20], abs=1)
