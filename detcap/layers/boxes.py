"""Batched box arithmetic and NMS. Detectron2's own read from the device, one image at a time."""

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor
from torchvision.ops import batched_nms

from .backend import fused, has_triton

# Two boxes show the same object above this IoU.
SAME_OBJECT = 0.5


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick along the second axis: (B, N, ...) by (B, M) gives (B, M, ...)."""
    rest = values.shape[2:]
    return values.gather(1, index.reshape(*index.shape, *[1] * len(rest)).expand(-1, -1, *rest))


def extents(sizes: Tensor) -> Tensor:
    """(B, 1, 4) width, height, width, height, from (B, 2) heights and widths."""
    return sizes.flip(1).repeat(1, 2)[:, None].float()


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip (B, N, 4) boxes to images of (B, 2) heights and widths."""
    return torch.minimum(boxes.clamp(min=0), extents(sizes))


def nonempty(boxes: Tensor, min_size: float = 0.0) -> Tensor:
    """Whether both sides of each (..., 4) box exceed `min_size`."""
    return (boxes[..., 2:] - boxes[..., :2] > min_size).all(-1)


def area(boxes: Tensor) -> Tensor:
    """The area of each (..., 4) box."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


@fused(lambda deltas, boxes, scores, sizes, transform: type(transform) is Box2BoxTransform)
def decode_boxes(
    deltas: Tensor, boxes: Tensor, scores: Tensor, sizes: Tensor, transform: Box2BoxTransform
) -> tuple[Tensor, Tensor]:
    """Move boxes by a detector's deltas, and clip them to their images.

    Args:
        deltas: (B, N, 4 * C), for each of C classes.
        boxes: (B, N, 4) anchors or proposals.
        scores: (B, N, S), which are only checked.
        sizes: (B, 2) heights and widths.
        transform: the detector's.

    Returns:
        (B, N * C, 4) boxes; and (B, N) whether a row's scores and unclipped boxes are all finite.
    """
    moved = transform.apply_deltas(deltas.flatten(0, 1), boxes.flatten(0, 1)).view(deltas.shape)
    finite = moved.isfinite().all(-1) & scores.isfinite().all(-1)
    return clip(moved.view(len(moved), -1, 4), sizes), finite


@fused(lambda a, b: len(a) == len(b) and a.dtype == b.dtype == torch.float32)
def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """(B, N, M) overlaps of (B, N, 4) and (B, M, 4) boxes; zero for empty ones."""
    a, b = a[:, :, None], b[:, None]
    sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    sides = sides.clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return torch.where(shared > 0, shared / (area(a) + area(b) - shared), 0)


@torch.library.custom_op("detcap::nms_mask", mutates_args=())
def nms_mask(boxes: Tensor, labels: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """Exact greedy NMS within each label, as a mask so that the result has a fixed shape.

    Args:
        boxes: (B, N, 4) fp32, each row sorted by falling score.
        labels: (B, N) int64.
        valid: (B, N) bool; other boxes are neither kept nor suppress any.
        threshold: a kept box suppresses later ones that overlap it by a higher IoU.

    Returns:
        (B, N) bool, True at the boxes that are kept.
    """
    if has_triton(boxes.device):
        from .boxes_triton import nms_mask_triton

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
def nms_mask_cpu(boxes: Tensor, labels: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """`nms_mask` by torchvision, with shapes that depend on the values."""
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
