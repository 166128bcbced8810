"""`CaptionBranch` in a plain module, with no config, catalog or trainer."""

import io

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances
from torch import nn

from detcap import CGO, NBT, CaptionBranch, Guide, Language, SearchOptions, SequenceHead
from detcap.text.vocabulary import END
from tests.helpers import CAPTIONS, CLASSES, assert_same_captions, picture

SHAPES = {"p4": ShapeSpec(channels=6, stride=16), "p5": ShapeSpec(channels=8, stride=32)}
SIZES = {"hidden": 16, "embed": 8, "attention": 8, "location": 8, "dropout": 0.0}
BOXES = [[8.0, 8, 40, 40], [48, 16, 88, 56]]
LANGUAGE = Language.from_captions(CAPTIONS, CLASSES)


def small_heads(language):
    return [NBT(language, 8, word_dim=8, **SIZES), CGO(language, 8, **SIZES)]


def detections(size=(64, 96), scale=1):
    boxes, scores = Boxes(torch.tensor(BOXES) * scale), torch.tensor([0.9, 0.8])
    return Instances(size, pred_boxes=boxes, scores=scores, pred_classes=torch.tensor([0, 2]))


class Own(nn.Module):
    def __init__(self, language=LANGUAGE, heads=None):
        super().__init__()
        self.backbone = nn.Conv2d(3, 8, 32, 32)
        self.captions = CaptionBranch(
            language, SHAPES, in_feature="p5", heads=heads or small_heads(language)
        )

    def forward(self, inputs, instances=None, **options):
        features = {"p5": self.backbone(torch.stack([x["image"] for x in inputs]) / 255)}
        return self.captions(features, instances or [detections()] * len(inputs), inputs, **options)


def test_heads_by_name_train_and_write():
    model, inputs = Own(heads=["NBT", "CGO"]), [picture(boxes=None, captions=["a puppy"])]
    with torch.no_grad():
        losses = model(inputs)
    assert {"loss_nbt_template", "loss_cgo_left"} <= {k for k, x in losses.items() if x > 0}
    (captions,) = model.eval()(inputs, options=SearchOptions(beam_size=1, max_length=3))
    assert [(c.head, 1 <= len(c.text.split()) <= 6) for c in captions] == [
        ("NBT", True),
        ("CGO", True),
    ]


@pytest.mark.parametrize("loss", ["nbt_template", "nbt_name", "cgo_left", "cgo_right"])
def test_gradients_reach_the_users_backbone(loss):
    model, inputs = Own(), [picture(i, boxes=None) for i in range(2)]

    def measure():
        torch.manual_seed(0)  # CGO draws its guides
        return model(inputs)[f"loss_{loss}"]

    (grad,) = torch.autograd.grad(measure(), model.backbone.bias)
    values = []
    with torch.no_grad():
        for step in 2e-3, -4e-3:
            model.backbone.bias += step * grad / grad.norm()
            values.append(measure().item())
    assert grad.norm() > 1e-3
    assert (values[0] - values[1]) / 4e-3 == pytest.approx(grad.norm().item(), rel=0.15)


@pytest.mark.parametrize("size, scale", [((64, 96), 1), ((192, 288), 3)])
def test_boxes_come_back_in_pixels_of_the_original_image(size, scale):
    """Whether the model's detections are those before or after Detectron2's postprocessing."""
    own = [detections(size, scale)]
    item = picture(height=192, width=288, required="car", guides=Guide(box=[24, 24, 120, 120]))
    nbt, cgo = Own().eval()([item], own)[0]
    assert ("car", (144, 48, 264, 168), 1) in [
        (g.category, g.box, g.instance) for g in nbt.groundings
    ]
    assert [(g.word, g.box, g.instance) for g in cgo.groundings] == [("dog", (24, 24, 120, 120), 0)]
    assert torch.equal(own[0].pred_boxes.tensor, detections(size, scale).pred_boxes.tensor)


def test_the_state_dict_carries_the_language():
    model, file = Own().eval(), io.BytesIO()
    torch.save(model.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    again = Own(Language.from_state_dict(state)).eval()
    again.load_state_dict(state)
    inputs = [picture(required="puppy", guides="hot dog")]
    assert_same_captions(again(inputs)[0], model(inputs)[0])

    # As many words, so that only the language can tell.
    other = Language.from_captions([x.replace("sunny", "rainy") for x in CAPTIONS], CLASSES)
    with pytest.raises(ValueError, match=r"another vocabulary.*rainy"):
        Own(other).load_state_dict(state)


def test_options_are_an_argument_and_leave_no_trace():
    model, inputs = Own().eval(), [picture()]
    (before,) = model(inputs)
    (three,) = model(inputs, options=SearchOptions(n_best=3))
    assert [c.head for c in three] == ["NBT"] * 3 + ["CGO"] * 3
    assert three[3] == before[1] and before == model(inputs)[0]


def test_true_boxes_serve_where_there_are_no_detections_and_no_pixels():
    branch, item = CaptionBranch(LANGUAGE, {}), picture(boxes=1)
    name, box = CLASSES[item["instances"].gt_classes], item["instances"].gt_boxes.tensor[0]
    short = SearchOptions(beam_size=1, max_length=2)
    ((caption,),) = branch.eval()({}, None, [item | {"required": name}], short)
    assert [(g.category, g.box) for g in caption.groundings] == [(name, tuple(box.tolist()))]


def test_mistakes_are_named():
    model, wrong = Own(), detections()
    with pytest.raises(ValueError, match="for 1 images, but 2 inputs"):
        model([picture(), picture()], [detections()])
    with pytest.raises(ValueError, match='no input has "captions"'):
        model([{"image": picture()["image"]}])
    with pytest.raises(ValueError, match="proposals will not do"):
        model([picture()], [Instances((64, 96), proposal_boxes=Boxes(BOXES))])
    with pytest.raises(ValueError, match="in_feature is 'p5'"):
        model.captions({"p4": torch.zeros(1, 6, 4, 6)}, [detections()], [picture()])
    wrong.pred_classes += 3
    with pytest.raises(ValueError, match="the language's 5 class names"):
        model([picture()], [wrong])
    with pytest.raises(ValueError, match="NBT has another language"):
        Own(heads=small_heads(Language.from_captions(CAPTIONS[:2], CLASSES)))
    with pytest.raises(ValueError, match="a dict to name twins"):
        Own(heads=small_heads(LANGUAGE)[:1] * 2)
    with pytest.raises(ValueError, match=r"NBT.*8 channels.*'p4'.*6"):
        CaptionBranch(LANGUAGE, SHAPES, "p4", small_heads(LANGUAGE))


@pytest.mark.parametrize("name", ["Own", "UpDown"])
def test_a_sequence_head_searches_as_the_branch_says(name):
    class Own(SequenceHead):
        def __init__(self, language):
            super().__init__(language=language)
            self.words = torch.nn.Embedding(self.num_words, self.num_words)
            self.words.weight.data[:, END] = -100

        def start(self, regions):
            return None, (regions.scores[:, :1],)

        def step(self, memory, last, state):
            return self.words(last), state

    language = Language.from_captions(["a dog on a red mat"], ["dog"])
    options = SearchOptions(beam_size=5, max_length=3, n_best=4, length_bonus=2.0)
    head = Own(language) if name == "Own" else name
    branch = CaptionBranch(language, {}, heads=[head], options=options).eval()
    assert branch.searches() == ((name, options),)
    (captions,) = branch({}, None, [picture(boxes=0)])
    assert len(captions) == 4 and max(len(x.text.split()) for x in captions) <= 3
