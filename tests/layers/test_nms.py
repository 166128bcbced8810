import pytest
import torch

from detcap.layers.boxes import nms_mask, nms_mask_reference
from tests.helpers import random_boxes
from tests.toy_checker import iou


def by_hand(boxes, labels, valid, threshold):
    rows = []
    for row, names, usable in zip(boxes.tolist(), labels.tolist(), valid.tolist(), strict=True):
        kept = []
        for i, box in enumerate(row):
            if usable[i] and all(
                names[i] != names[j] or iou(box, row[j]) <= threshold for j in kept
            ):
                kept.append(i)
        rows.append([i in kept for i in range(len(row))])
    return torch.tensor(rows)


def clusters(count):
    return random_boxes(2, count) * 100, torch.randint(3, (2, count)), torch.rand(2, count) < 0.9


def chain(count):
    """Each box overlaps only its neighbours, so every decision rests on the one before."""
    x = torch.arange(count, dtype=torch.float32)
    boxes = torch.stack([3 * x, 0 * x, 3 * x + 10, 0 * x + 10], -1)[None]
    return boxes, torch.zeros(1, count, dtype=torch.long), torch.ones(1, count, dtype=torch.bool)


CASES = [(clusters, 1), (clusters, 32), (clusters, 101), (chain, 70)]


@pytest.mark.parametrize("make, count", CASES)
@pytest.mark.parametrize("function", [nms_mask, nms_mask_reference])
def test_equals_greedy_nms(function, make, count):
    case = make(count)
    assert torch.equal(function(*case, 0.3), by_hand(*case, 0.3))


@pytest.mark.parametrize("make, count", CASES)
def test_triton_equals_greedy_nms(triton_device, make, count):
    from detcap.layers.boxes_triton import nms_mask_triton

    case = make(count)
    kept = nms_mask_triton(*(x.to(triton_device) for x in case), 0.3)
    assert torch.equal(kept.cpu(), by_hand(*case, 0.3))


def test_nothing_valid():
    boxes, labels, valid = clusters(5)
    assert not nms_mask(boxes, labels, valid & False, 0.5).any()
