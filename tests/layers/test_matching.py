import pytest
import torch
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Boxes, pairwise_iou

from detcap.layers.matching import match_boxes, match_boxes_reference, sample
from tests.helpers import random_boxes


def case(shared):
    corner = torch.cartesian_prod(torch.arange(36.0), torch.arange(31.0)) * 2
    grid = torch.cat([corner, corner + 16], 1).expand(3, -1, -1)  # as with anchors, many tie
    valid = torch.arange(6) < torch.tensor([[6], [2], [0]])
    return grid if shared else random_boxes(3, 50) * 80, random_boxes(3, 6) * 80, valid


def assert_equals_stock(result, boxes, truth, valid):
    overlap, index, closest = (x.cpu() for x in result)
    for i in range(2):
        matrix = pairwise_iou(Boxes(truth[i, valid[i]]), Boxes(boxes[i]))
        stock_index, stock_closest = Matcher([2.0], [0, 1], True)(matrix)
        assert torch.equal(overlap[i], matrix.amax(0))
        assert torch.equal(index[i], stock_index)
        assert torch.equal(closest[i], stock_closest == 1)
    assert not overlap[2].any() and not closest[2].any()


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("function", [match_boxes, match_boxes_reference])
def test_matches_equal_detectron2(function, shared):
    args = case(shared)
    assert_equals_stock(function(*args), *args)


@pytest.mark.parametrize("shared", [True, False])
def test_triton_matches_equal_detectron2(triton_device, shared):
    from detcap.layers.boxes_triton import match_boxes_triton

    boxes, truth, valid = case(shared)
    moved = boxes[:1].to(triton_device).expand_as(boxes) if shared else boxes.to(triton_device)
    result = match_boxes_triton(moved, truth.to(triton_device), valid.to(triton_device))
    assert_equals_stock(result, boxes, truth, valid)


@pytest.mark.parametrize("positives, negatives", [(10, 20), (1, 20), (10, 2), (0, 0), (0, 30)])
def test_sampler_has_stocks_distribution(positives, negatives):
    labels = torch.full((34,), -1)
    labels[:positives], labels[positives : positives + negatives] = 1, 0
    draws = 3000
    index, drawn = sample((labels == 1).expand(draws, -1), (labels == 0).expand(draws, -1), 8, 0.3)
    ours = torch.zeros(draws, 34).scatter_add(1, index, drawn.float())
    stock = torch.zeros(draws, 34)
    for row in stock:
        row[torch.cat(subsample_labels(labels, 8, 0.3, 0))] = 1
    assert ours.max() <= 1
    for label in -1, 0, 1:
        assert torch.equal(ours[:, labels == label].sum(1), stock[:, labels == label].sum(1))
    # How often each entry, and each pair of entries, is drawn.
    torch.testing.assert_close(ours.T @ ours / draws, stock.T @ stock / draws, atol=0.05, rtol=0)
