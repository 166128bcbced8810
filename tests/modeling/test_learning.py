"""Both heads learn, in seconds, what only the pixels and the boxes can tell them."""

import random

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances

from detcap import CGO, NBT, CaptionBranch, Language, SearchOptions

CLASSES, COLOURS = ["dog", "car", "hot dog"], ["red", "green", "blue", "white"]


def scenes(count, rng):
    """One object each. Its colour is in the map, and its place in its box."""
    maps, inputs = 0.1 * torch.randn(count, 8, 4, 4), []
    for feature in maps:
        label, colour, row, column = (rng.randrange(n) for n in (3, 4, 4, 4))
        feature[colour] += 1
        box = Boxes(16 * torch.tensor([[column, row, column + 1, row + 1]]))
        text = f"a {COLOURS[colour]} {CLASSES[label]} is {'high' if row < 2 else 'low'}"
        truth = Instances((64, 64), gt_boxes=box, gt_classes=torch.tensor([label]))
        inputs.append({"image": torch.empty(3, 64, 64), "instances": truth, "captions": [text]})
    return {"map": maps}, None, inputs


@pytest.mark.parametrize("decoder", ["UpDownDecoder", "TransformerDecoder"])
def test_both_heads_learn(decoder):
    rng = random.Random(0)
    language = Language.from_captions([x["captions"] for x in scenes(50, rng)[2]], CLASSES)
    sizes = {"hidden": 32, "embed": 16, "attention": 16, "location": 16, "layers": 1, "dropout": 0}
    sizes["decoder"] = decoder
    heads = [
        NBT(language, 8, word_dim=8, **sizes),
        CGO(language, 8, guide_source="detector", **sizes),
    ]
    shapes, options = {"map": ShapeSpec(channels=8, stride=16)}, SearchOptions(max_length=6)
    branch = CaptionBranch(language, shapes, "map", heads, options=options, grid_size=1)
    unseen = scenes(40, rng)

    def right():
        """For each head, the share of captions with the true words on the true box."""
        flags = [
            [
                [c.text] == item["captions"]
                and [list(g.box) for g in c.groundings]
                == item["instances"].gt_boxes.tensor.tolist()
                for c in captions
            ]
            for item, captions in zip(unseen[2], branch.eval()(*unseen), strict=True)
        ]
        return torch.tensor(flags).float().mean(0)

    assert right().max() < 0.2
    optimizer = torch.optim.Adam(branch.parameters(), 0.01, fused=True)
    for _ in range(100):
        optimizer.zero_grad()
        sum(branch.train()(*scenes(16, rng)).values()).backward()
        optimizer.step()
    print(right())
    assert right().min() >= 0.85  # one guess in eight is right
