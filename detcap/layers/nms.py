"""Exact greedy NMS that returns a mask, so that its output has a fixed shape."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from .backend import has_triton
from .boxes import pairwise_iou


@torch.library.custom_op("detcap::nms_mask", mutates_args=())
def nms_mask(boxes: Tensor, labels: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """Mark the boxes that no earlier, kept box of the same label overlaps by more than threshold.

    Args:
        boxes: (B, N, 4) fp32, each row sorted by falling score.
        labels: (B, N) int64.
        valid: (B, N) bool; other boxes are neither kept nor suppress any.

    Returns:
        (B, N) bool.
    """
    if has_triton(boxes.device):
        from .nms_triton import nms_mask_triton

        with torch.cuda.device(boxes.device):
            return nms_mask_triton(boxes, labels, valid, threshold)
    return nms_mask_reference(boxes, labels, valid, threshold)


def nms_mask_reference(boxes: Tensor, labels: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """`nms_mask` as a plain sweep: slow, but capturable on any device."""
    same_label = labels[:, :, None] == labels[:, None]
    spares = ~((pairwise_iou(boxes, boxes) > threshold) & same_label).triu(1)
    keep = valid.clone(memory_format=torch.contiguous_format)
    for i in range(boxes.shape[1]):
        keep = torch.where(keep[:, i, None], keep & spares[:, i], keep)
    return keep


@nms_mask.register_kernel("cpu")
def _nms_mask_cpu(boxes: Tensor, labels: Tensor, valid: Tensor, threshold: float) -> Tensor:
    keep = valid.new_zeros(valid.shape)
    for row in range(len(boxes)):
        index = valid[row].nonzero()[:, 0]
        # torchvision shifts each label's boxes apart, which would round them in fp32.
        kept = batched_nms(
            boxes[row, index].double(), -index.double(), labels[row, index], threshold
        )
        keep[row, index[kept]] = True
    return keep


@nms_mask.register_fake
def _nms_mask_fake(boxes: Tensor, labels: Tensor, valid: Tensor, threshold: float) -> Tensor:
    return valid.new_empty(valid.shape)
